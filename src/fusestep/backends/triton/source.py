"""Writes a program as Triton source. Only the graph's structure and numbers go in, never a name."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable
from typing import NamedTuple

from fusestep.backends.interface import UNIFORM_BYTES, Field, Tables, address_field, position_field, row_width
from fusestep.language.expr import Kind
from fusestep.language.program import BLOCK, Graph, Node, Program, Storage

PREPARE_ROWS = 64
_FOLD_WIDTH = 1024

_OPS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "abs": "tl.abs({0})",
    "sqrt": "tl.sqrt({0})",
    "exp": "tl.exp({0})",
    "log": "tl.log({0})",
    "floor": "tl.floor({0})",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "eq": "{0} == {1}",
    "where": "tl.where({0}, {1}, {2})",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "shl": "{0} << {1}",
    "shr": "({0}.to(tl.uint32) >> {1}.to(tl.uint32)).to(tl.int32)",
    "min": "tl.minimum({0}, {1})",
    "max": "tl.maximum({0}, {1})",
    "udiv": "({0}.to(tl.uint32) // {1}.to(tl.uint32)).to(tl.int32)",
    "to_int": "{0}.to(tl.int32)",
    "to_real": "{0}.to({real})",
    "to_bits": "{0}.to(tl.float32).to(tl.int32, bitcast=True)",
    "from_bits": "{0}.to(tl.float32, bitcast=True).to({real})",
}
# The plain float32 forms are approximations.
_EXACT_FLOAT32 = {"div": "tl.div_rn({0}, {1})", "sqrt": "tl.sqrt_rn({0})"}


class Tiling(NamedTuple):
    threads: int
    per_thread: int  # in a tile
    tiles: int = 1  # in a work item
    registers: int | None = None  # a limit, on NVIDIA GPUs

    @property
    def tile(self) -> int:
        return self.threads * self.per_thread

    @property
    def elements(self) -> int:
        return self.tile * self.tiles


def tiling(program: Program) -> Tiling:
    if program.sums:
        return Tiling(256, 64)
    if program.blocked:
        # Bound by arithmetic, not memory. One warp needs no barriers, and several tiles share one look-up of the row.
        return Tiling(32, 8, tiles=16, registers=72)
    narrowest = min(buffer.storage.size for buffer in program.buffers)
    return Tiling(256, 4) if narrowest >= 4 else Tiling(128, 8)


def _pointer(address: str, dtype: str) -> str:
    return f"({address}).to(tl.pointer_type(tl.{dtype}))"


def _indent(lines: Iterable[str]) -> list[str]:
    return ["    " + line for line in lines]


def _function(name: str, body: list[str]) -> list[str]:
    # One signature for all, so that Triton builds one launcher.
    return [f"def {name}({', '.join(field + ': tl.int64' for field in Tables._fields)}):", *_indent(body), "", ""]


def _constant(node: Node, real: str, shape: str) -> str:
    if node.kind is Kind.REAL:
        (bits,) = struct.unpack("q", struct.pack("d", node.value))
        return f"tl.full({shape}, {bits}, tl.int64).to(tl.float64, bitcast=True).to({real})  # {float(node.value)}"
    return f"tl.full({shape}, {int(node.value)}, {'tl.int32' if node.kind is Kind.INT else 'tl.int1'})"


def _emit(
    graph: Graph, work: Storage, prefix: str, read: Callable[..., str], shape: str = "[]"
) -> tuple[list[str], list[str]]:
    """Returns the statements, and the names of the outputs."""
    real = f"tl.{work.dtype}"
    ops = _OPS | _EXACT_FLOAT32 if work is Storage.FLOAT32 else _OPS
    lines = []
    for index, node in enumerate(graph.nodes):
        args = [f"{prefix}{arg}" for arg in node.args]
        if node.op in ops:
            value = ops[node.op].format(*args, real=real)
        else:
            value = _constant(node, real, shape) if node.op == "const" else read(node, *args)
        lines.append(f"{prefix}{index} = {value}")
    return lines, [f"{prefix}{output}" for output in graph.outputs]


def _prepare(program: Program) -> list[str]:
    def read(node: Node) -> str:
        if node.op == "step":
            return "step.to(tl.float64)"
        if node.op == "ordinal":
            return f"tl.load(row + {Field.ORDINAL}).to(tl.float64)"
        first = " + owner * 0" if node.op == "shared" else f" + tl.load(row + {Field[node.op.upper()]})"
        return f"tl.load({_pointer('numbers', 'float64')}{first} + {int(node.value)})"

    lines = [
        f"lane = tl.program_id(0).to(tl.int64) * {PREPARE_ROWS} + tl.arange(0, {PREPARE_ROWS})",
        "owner = tl.minimum(lane, row_count - 1)",
        f"row = {_pointer('rows', 'int64')} + owner * {row_width(program)}",
        f"present = (lane < row_count) & (tl.load({_pointer('gradients', 'int64')} + owner) != 0)",
    ]
    if program.counted:
        lines += [f"count = {_pointer(f'tl.load(row + {Field.COUNT})', 'float32')}", "step = tl.load(count) + 1"]
    # Every value has a lane for each row: the interpreter cannot broadcast a comparison of scalars.
    body, results = _emit(program.scalars, Storage.FLOAT64, "s", read, f"[{PREPARE_ROWS}]")
    lines += body
    for slot, (result, storage) in enumerate(zip(results, program.uniforms, strict=True)):
        lines.append(f"tl.store({_uniform(program, slot)}, {result}.to(tl.{storage.dtype}), mask=lane < row_count)")
    if program.advances:
        lines.append(f"tl.store(count, step, mask=present & {results[0]})")
    return _function("prepare", lines)


def _uniform(program: Program, slot: int) -> str:
    address = f"uniforms + (owner * {len(program.uniforms)} + {slot}) * {UNIFORM_BYTES}"
    return _pointer(address, program.uniforms[slot].dtype)


def _preamble(program: Program, item: str) -> list[str]:
    """Finds the work item's row, and everything in it, before any branch: the loads then overlap."""
    lines = [
        f"item = {item}",
        f"owner = tl.load({_pointer('owners', 'int32')} + item).to(tl.int64)",
        f"row = {_pointer('rows', 'int64')} + owner * {row_width(program)}",
        f"numel = tl.load(row + {Field.NUMEL})",
        f"start = (item - tl.load(row + {Field.FIRST_ITEM})) * {tiling(program).elements}",
        f"address0 = tl.load({_pointer('gradients', 'int64')} + owner)",
    ]
    lines += [f"address{k} = tl.load(row + {address_field(k)})" for k in range(1, len(program.buffers))]
    lines += [f"uniform{k} = tl.load({_uniform(program, k)})" for k in range(len(program.uniforms))]
    for k in program.elements.reads("position"):
        lines.append(f"position{k} = tl.load(row + {position_field(program, k)}).to(tl.int32)")
    addresses = " | ".join(f"address{k}" for k, buffer in enumerate(program.buffers) if not buffer.per_block)
    lines.append(f"easy = ((({addresses}) & 15) == 0) & (start + {tiling(program).elements} <= numel)")
    if program.blocked:
        lines += [f"segment = tl.load(row + {Field.SEGMENT})", f"easy = easy & (segment % {BLOCK} == 0)"]
    return lines


def _aligned(program: Program, which: int, start: str = "start") -> str:
    """`multiple_of` is a promise, which `easy` has checked. Without it the accesses are not 16 bytes wide."""
    storage = program.buffers[which].storage
    return f"tl.multiple_of({_pointer(f'address{which} + {start} * {storage.size}', storage.dtype)}, 16)"


def _body(program: Program, prefix: str, index: str, access: Callable[[int], tuple[str, str]], valid: str) -> list[str]:
    """`access(buffer)` gives its pointers, and the mask argument that goes with them."""

    def read(node: Node, *args: str) -> str:
        which = int(node.value)
        if node.op == "load":
            kind = program.work.dtype if node.kind is Kind.REAL else "int32"
            return "tl.load({}{}).to(tl.{})".format(*access(which), kind)
        if node.op == "index":
            return index
        if node.op == "block_max":
            return f"tl.max(tl.where({valid}, {args[0]}, 0), axis=1, keep_dims=True)"
        return f"{node.op}{which}"

    lines, results = _emit(program.elements, program.work, prefix, read)
    # All loads first: the compiler does not move them up past a division's branch, and their waits must overlap.
    lines.sort(key=lambda line: "tl.load" not in line)
    for which, result in zip(program.stores, results, strict=True):
        pointers, mask = access(which)
        lines.append(f"tl.store({pointers}, {result}.to(tl.{program.buffers[which].storage.dtype}){mask})")
    return lines


def _easy_tile(program: Program) -> list[str]:
    """A full, aligned tile: no masks."""
    size = tiling(program).tile
    if program.blocked:
        lines = [f"tile_block = tl.arange(0, {size // BLOCK})[:, None]"]
        lines.append(f"offset = tile_block * {BLOCK} + tl.arange(0, {BLOCK})[None, :]")
    else:
        lines = [f"offset = tl.arange(0, {size})"]

    def access(which: int) -> tuple[str, str]:
        buffer = program.buffers[which]
        if buffer.per_block:
            return f"{_pointer(f'address{which}', buffer.storage.dtype)} + at // {BLOCK} + tile_block", ""
        return f"{_aligned(program, which, 'at')} + offset", ""

    body = _body(program, "e", "at.to(tl.int32) + offset", access, "offset >= 0")
    loop = f"for tile in tl.range({tiling(program).tiles}, num_stages=1, loop_unroll_factor=1):"
    return [*lines, loop, *_indent([f"at = start + tile * {size}", *body])]


def _any_tile(program: Program) -> list[str]:
    """Tails, odd addresses and ragged segments: an element for each thread at a time, to spare registers."""
    shape = tiling(program)
    if program.blocked:
        lines = [
            f"block = part // {BLOCK} + tl.arange(0, {shape.threads // BLOCK})[:, None]",
            f"per_segment = (segment + {BLOCK - 1}) // {BLOCK}",
            "which_segment = block // per_segment",
            f"column = (block - which_segment * per_segment) * {BLOCK} + tl.arange(0, {BLOCK})[None, :]",
            "element = which_segment * segment + column",
            "block_valid = which_segment * segment < numel",
            "valid = block_valid & (column < segment)",
        ]
    else:
        lines = [f"element = part + tl.arange(0, {shape.threads})", "valid = element < numel"]

    def access(which: int) -> tuple[str, str]:
        buffer = program.buffers[which]
        base = _pointer(f"address{which}", buffer.storage.dtype)
        return (f"{base} + block", ", mask=block_valid") if buffer.per_block else (f"{base} + element", ", mask=valid")

    body = _body(program, "a", "element.to(tl.int32)", access, "valid")
    # Ragged segments are padded to whole blocks, so their items count more than their elements.
    end = f"numel // segment * ((segment + {BLOCK - 1}) // {BLOCK} * {BLOCK})" if program.blocked else "numel"
    loop = [f"end = tl.minimum({end}, start + {shape.elements})", "part = start", "while part < end:"]
    return [*loop, *_indent([*lines, *body, f"part += {shape.threads}"])]


def _update(program: Program) -> list[str]:
    branches = ["if easy:", *_indent(_easy_tile(program)), "else:", *_indent(_any_tile(program))]
    active = "if (address0 != 0) & (uniform0 != 0):"
    return _function("elements", [*_preamble(program, "tl.program_id(0).to(tl.int64)"), active, *_indent(branches)])


def _measure(program: Program) -> list[str]:
    """Only the load depends on the alignment, so the sums are added in one order wherever the gradient lies."""
    storage = program.buffers[0].storage
    # Backwards, so that the update starts on the gradients that are still in the cache.
    lines = _preamble(program, "item_count - 1 - tl.program_id(0)")
    valid = "offset < tl.where(address0 != 0, numel - start, 0)"
    lines += [
        f"offset = tl.arange(0, {tiling(program).elements})",
        "if easy & (address0 != 0):",
        f"    gradient = tl.load({_aligned(program, 0)} + offset)",
        "else:",
        f"    gradient = tl.load({_pointer('address0', storage.dtype)} + start + offset, mask={valid}, other=0)",
    ]

    def read(node: Node) -> str:
        if node.op == "load":
            return f"gradient.to(tl.{program.work.dtype if node.kind is Kind.REAL else 'int32'})"
        return f"uniform{int(node.value)}"

    body, results = _emit(program.elements, program.work, "e", read)
    lines += body
    for column, result in enumerate(results):
        target = f"{_pointer('partials', 'float64')} + item * {len(results)} + {column}"
        square = f"{result}.to(tl.float64) * {result}.to(tl.float64)"
        lines.append(f"tl.store({target}, tl.where(address0 != 0, tl.sum({square}), 0))")
    return _function("elements", lines)


def _fold(program: Program) -> list[str]:
    """Adds a row's partial sums in a fixed order. Atomics would change the last bits from run to run."""
    lines = [
        f"row = {_pointer('rows', 'int64')} + tl.program_id(0).to(tl.int64) * {row_width(program)}",
        f"first = tl.load(row + {Field.FIRST_ITEM})",
        f"items = tl.load(row + {Field.ITEMS})",
        f"own = {_pointer('numbers', 'float64')} + tl.load(row + {Field.OWN})",
    ]
    for column, slot in enumerate(program.sums):
        source = f"{_pointer('partials', 'float64')} + (first + item) * {len(program.sums)} + {column}"
        lines += [
            f"total = tl.full([{_FOLD_WIDTH}], 0, tl.float64)",
            "done = items * 0",
            "while done < items:",
            f"    item = done + tl.arange(0, {_FOLD_WIDTH})",
            f"    total += tl.load({source}, mask=item < items, other=0)",
            f"    done += {_FOLD_WIDTH}",
            f"tl.store(own + {slot}, tl.sum(total))",
        ]
    return _function("fold", lines)


def generate(program: Program) -> str:
    """Defines `elements`, and `prepare` and `fold` where the program needs them."""
    lines = ["import triton.language as tl", "", ""]
    if program.uniforms:
        lines += _prepare(program)
    lines += _measure(program) + _fold(program) if program.sums else _update(program)
    return "\n".join(lines).rstrip() + "\n"
