"""Writes a program as Triton source. Only the graph's structure and numbers go in, never a name."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from fusestep.backends.interface import UNIFORM_BYTES, Row, Tables, buffer_word, field_word, number_word, row_width
from fusestep.language.expr import Kind, Per
from fusestep.language.inputs import BLOCK, Storage
from fusestep.language.program import Graph, Node, Program

SCALAR_ROWS = 64  # that one instance of the scalar kernel takes
_PARTIALS_AT_A_TIME = 1024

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
        return Tiling(256, 64, registers=80) if len(program.streamed) == 1 else Tiling(256, 8, tiles=8)
    if program.blocked:
        # Bound by arithmetic, not memory. One warp needs no barriers, and several tiles share one look-up of the row.
        return Tiling(32, 8, tiles=16, registers=72)
    narrowest = min(program.buffers[which].storage.size for which in program.streamed)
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
    return lines, [f"{prefix}{output.node}" for output in graph.outputs]


def _uniform(program: Program, slot: int) -> str:
    address = f"uniforms + (index * {len(program.uniforms)} + {slot}) * {UNIFORM_BYTES}"
    return _pointer(address, program.uniforms[slot].dtype)


def _number(program: Program, which: int) -> str:
    return _pointer(f"tl.load(row + {number_word(program, which)})", "float64")


def _find_row(program: Program, index: str) -> list[str]:
    return [
        f"index = {index}",
        f"row = {_pointer('rows', 'int64')} + index * {row_width(program)}",
        f"address0 = tl.load({_pointer('gradients', 'int64')} + index)",
    ]


def _scalars(program: Program) -> list[str]:
    def place(op: str, which: int) -> tuple[str, str]:
        if op == "uniform":
            return _uniform(program, which), program.uniforms[which].dtype
        if op == "number":
            return _number(program, which), "float64"
        dtype = program.buffers[which].storage.dtype
        return _pointer(f"tl.load(row + {buffer_word(which)})", dtype), dtype

    def read(node: Node) -> str:
        dtype = "float64" if node.kind is Kind.REAL else "int32"
        if node.op == "field":
            return f"tl.load(row + {field_word(program, node.value)}).to(tl.{dtype})"
        return f"tl.load({place(node.op, node.value)[0]}, mask=present, other=0).to(tl.{dtype})"

    lines = [
        f"lane = tl.program_id(0).to(tl.int64) * {SCALAR_ROWS} + tl.arange(0, {SCALAR_ROWS})",
        *_find_row(program, "tl.minimum(lane, row_count - 1)"),
        "present = (lane < row_count) & (address0 != 0)",
    ]
    # Every value has a lane for each row: the interpreter cannot broadcast a comparison of scalars.
    body, results = _emit(program.scalars, Storage.FLOAT64, "s", read, f"[{SCALAR_ROWS}]")
    lines += _loads_first(body)
    for output, result in zip(program.scalars.outputs, results, strict=True):
        pointers, dtype = place(output.op, output.target)
        mask = f"present & {results[0]}" if output.op == "store" else "present"
        lines.append(f"tl.store({pointers}, {result}.to(tl.{dtype}), mask={mask})")
    return lines


def _loads_first(lines: list[str]) -> list[str]:
    """The compiler does not move them up past a division's branch, and their waits must overlap."""
    return sorted(lines, key=lambda line: "tl.load" not in line)


def _find_item(program: Program, item: str) -> list[str]:
    """Reads all of the work item's row before any branch, so that the loads overlap."""
    size = tiling(program).elements
    lines = [
        f"item = {item}",
        *_find_row(program, f"tl.load({_pointer('item_rows', 'int32')} + item).to(tl.int64)"),
        f"numel = tl.load(row + {Row.NUMEL})",
        f"start = (item - tl.load(row + {Row.FIRST_ITEM})) * {size}",
    ]
    lines += [f"address{k} = tl.load(row + {buffer_word(k)})" for k in program.streamed[1:]]
    lines += [f"uniform{k} = tl.load({_uniform(program, k)})" for k in range(len(program.uniforms))]
    lines.append("applies = (address0 != 0)" + " & (uniform0 != 0)" * bool(program.uniforms))
    addresses = " | ".join(f"address{k}" for k in program.streamed if program.buffers[k].per is Per.ELEMENT)
    lines.append(f"full_and_aligned = ((({addresses}) & 15) == 0) & (start + {size} <= numel)")
    if program.blocked:
        lines.append(f"segment = tl.load(row + {Row.SEGMENT})")
        lines.append(f"full_and_aligned = full_and_aligned & (segment % {BLOCK} == 0)")
    return lines


class _Access(NamedTuple):
    """How a tile reaches memory."""

    setup: list[str]
    pointers: Callable[[int], str]  # of a buffer
    mask: Callable[[int], str]  # the arguments that go with them
    element: str  # each one's index in its tensor
    valid: str


def _aligned_access(program: Program, size: int) -> _Access:
    """`size` elements from `at`, with no masks."""
    if program.blocked:
        setup = [f"tile_block = tl.arange(0, {size // BLOCK})[:, None]"]
        setup.append(f"offset = tile_block * {BLOCK} + tl.arange(0, {BLOCK})[None, :]")
    else:
        setup = [f"offset = tl.arange(0, {size})"]

    def pointers(which: int) -> str:
        buffer = program.buffers[which]
        if buffer.per is Per.BLOCK:
            return f"{_pointer(f'address{which}', buffer.storage.dtype)} + at // {BLOCK} + tile_block"
        first = _pointer(f"address{which} + at * {buffer.storage.size}", buffer.storage.dtype)
        return f"tl.multiple_of({first}, 16) + offset"  # without this promise, accesses are not 16 bytes wide

    return _Access(setup, pointers, lambda which: "", "at.to(tl.int32) + offset", "offset >= 0")


def _masked_access(program: Program, size: int) -> _Access:
    """The same for tails, odd addresses and ragged segments. `at` counts segments as padded to whole blocks."""
    if program.blocked:
        setup = [
            f"block = at // {BLOCK} + tl.arange(0, {size // BLOCK})[:, None]",
            f"per_segment = (segment + {BLOCK - 1}) // {BLOCK}",
            "which_segment = block // per_segment",
            f"column = (block - which_segment * per_segment) * {BLOCK} + tl.arange(0, {BLOCK})[None, :]",
            "element = which_segment * segment + column",
            "block_valid = which_segment * segment < numel",
            "valid = block_valid & (column < segment)",
        ]
    else:
        setup = [f"lane = tl.arange(0, {size})", f"valid = lane < tl.minimum(numel - at, {size}).to(tl.int32)"]

    def pointers(which: int) -> str:
        first = _pointer(f"address{which}", program.buffers[which].storage.dtype)
        if program.blocked:
            return f"{first} + {'block' if is_block(which) else 'element'}"
        return f"{first} + at + lane"

    def is_block(which: int) -> bool:
        return program.buffers[which].per is Per.BLOCK

    def mask(which: int) -> str:
        return ", mask=block_valid" if is_block(which) else ", mask=valid"

    return _Access(
        setup, pointers, mask, "element.to(tl.int32)" if program.blocked else "at.to(tl.int32) + lane", "valid"
    )


def _loads(program: Program, prefix: str, access: _Access) -> list[str]:
    return [f"{prefix}in{k} = tl.load({access.pointers(k)}{access.mask(k)})" for k in program.elements.reads("load")]


def _arithmetic(program: Program, prefix: str, access: _Access) -> list[str]:
    def read(node: Node, *args: str) -> str:
        if node.op == "load":
            return f"{prefix}in{node.value}.to(tl.{program.work.dtype if node.kind is Kind.REAL else 'int32'})"
        if node.op == "block_max":
            return f"tl.max(tl.where({access.valid}, {args[0]}, 0), axis=1, keep_dims=True)"
        return access.element if node.op == "index" else f"uniform{node.value}"

    return _emit(program.elements, program.work, prefix, read)[0]


def _stores(program: Program, prefix: str, access: _Access) -> list[str]:
    return [
        f"tl.store({access.pointers(k)}, {prefix}{node}.to(tl.{program.buffers[k].storage.dtype}){access.mask(k)})"
        for _, node, k in program.elements.writes("store")
    ]


def _masked_loop(program: Program, step: int, body: list[str]) -> list[str]:
    padded = f"numel // segment * ((segment + {BLOCK - 1}) // {BLOCK} * {BLOCK})" if program.blocked else "numel"
    head = [f"end = tl.minimum({padded}, start + {tiling(program).elements})", "at = start", "while at < end:"]
    return [*head, *_indent([*body, f"at += {step}"])]


def _if(condition: str, then: list[str], otherwise: Sequence[str] = ()) -> list[str]:
    return [f"if {condition}:", *_indent(then), *["else:"] * bool(otherwise), *_indent(otherwise)] if then else []


def _without_sums(program: Program) -> list[str]:
    """The masked branch takes one element for each thread at a time, so that it needs few registers."""
    shape = tiling(program)

    def body(prefix: str, access: _Access) -> list[str]:
        return [line for part in (_loads, _arithmetic, _stores) for line in part(program, prefix, access)]

    aligned, masked = _aligned_access(program, shape.tile), _masked_access(program, shape.threads)
    fast = [
        *aligned.setup,
        f"for tile in tl.range({shape.tiles}, num_stages=1, loop_unroll_factor=1):",
        *_indent([f"at = start + tile * {shape.tile}", *body("a", aligned)]),
    ]
    slow = _masked_loop(program, shape.threads, [*masked.setup, *body("m", masked)])
    branches = _if("full_and_aligned", fast, slow)
    return [*_find_item(program, "tl.program_id(0).to(tl.int64)"), *_if("applies", branches)]


def _with_sums(program: Program) -> list[str]:
    """Only the loads and stores depend on the alignment, so terms are added in one order wherever the tensors lie."""
    shape = tiling(program)
    aligned, masked = _aligned_access(program, shape.tile), _masked_access(program, shape.tile)
    size = [shape.tile // BLOCK, BLOCK] if program.blocked else [shape.tile]
    # Masks that are made before a branch stay in registers all through the aligned one.
    once, in_each_branch = (masked.setup, []) if program.blocked else (masked.setup[:1], masked.setup[1:])

    def by_alignment(fast: list[str], slow: list[str]) -> list[str]:
        return _if("full_and_aligned", fast, [*in_each_branch, *slow])

    terms = {column: f"tl.broadcast_to(e{output.node}, {size})" for column, output in enumerate(program.sums)}
    tile = [
        *aligned.setup,
        *once,
        *by_alignment(_loads(program, "e", aligned), _loads(program, "e", masked)),
        *_arithmetic(program, "e", masked),
        *by_alignment(_stores(program, "e", aligned), _stores(program, "e", masked)),
        *by_alignment(
            [f"term{column} = {term}" for column, term in terms.items()],
            [f"term{column} = tl.where(valid, {term}, 0)" for column, term in terms.items()],
        ),
    ]
    for column, output in enumerate(program.sums):
        factors = [f"term{column}.to(tl.float64)"] * (2 if output.op == "sum_squares" else 1)
        tile.append(f"lanes{column} {'+' * (shape.tiles > 1)}= {' * '.join(factors)}")
    columns = range(len(program.sums))
    if shape.tiles == 1:
        work = ["at = start", *tile]
    else:
        work = [f"lanes{k} = tl.full({size}, 0, tl.float64)" for k in columns] + _masked_loop(program, shape.tile, tile)
    targets = [f"{_pointer('partials', 'float64')} + item * {len(columns)} + {k}" for k in columns]
    work += [f"tl.store({target}, tl.sum(lanes{k}))" for k, target in enumerate(targets)]
    # Backwards, so that the next pass starts on what is still in the cache.
    lines = _find_item(program, "item_count - 1 - tl.program_id(0)")
    return [*lines, *_if("applies", work, [f"tl.store({target}, 0)" for target in targets])]


def _elements(program: Program) -> list[str]:
    return _with_sums(program) if program.sums else _without_sums(program)


def _sums(program: Program) -> list[str]:
    """Adds a row's partial sums in a fixed order. Atomics would change the last bits from run to run."""
    lines = [
        *_find_row(program, "tl.program_id(0).to(tl.int64)"),
        f"first = tl.load(row + {Row.FIRST_ITEM})",
        f"items = tl.load(row + {Row.ITEMS})",
    ]
    for column, output in enumerate(program.sums):
        source = f"{_pointer('partials', 'float64')} + (first + item) * {len(program.sums)} + {column}"
        lines += [
            f"total = tl.full([{_PARTIALS_AT_A_TIME}], 0, tl.float64)",
            "done = items * 0",
            "while done < items:",
            f"    item = done + tl.arange(0, {_PARTIALS_AT_A_TIME})",
            f"    total += tl.load({source}, mask=item < items, other=0)",
            f"    done += {_PARTIALS_AT_A_TIME}",
            f"tl.store({_number(program, output.target)}, tl.sum(total), mask=address0 != 0)",
        ]
    return lines


def generate(program: Program) -> str:
    """Defines the functions that `program.kernels` names."""
    lines = ["import triton.language as tl", "", ""]
    for name in program.kernels:
        lines += _function(name, {"scalars": _scalars, "elements": _elements, "sums": _sums}[name](program))
    return "\n".join(lines).rstrip() + "\n"
