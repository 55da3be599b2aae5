"""The statements that all of the generated Triton kernels are made of."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from fusestep.backends.interface import (
    UNIFORM_BYTES,
    Row,
    buffer_word,
    number_word,
    row_width,
)
from fusestep.language.inputs import Storage
from fusestep.language.kinds import VECTORS, Kind, Op, Per
from fusestep.language.program import Graph, Node, Program
from fusestep.language.reductions import REDUCTIONS

_OPS = {
    Op.ADD: "{0} + {1}",
    Op.SUB: "{0} - {1}",
    Op.MUL: "{0} * {1}",
    Op.DIV: "{0} / {1}",
    Op.ABS: "tl.abs({0})",
    Op.SQRT: "tl.sqrt({0})",
    Op.EXP: "tl.exp({0})",
    Op.LOG: "tl.log({0})",
    Op.FLOOR: "tl.floor({0})",
    Op.LT: "{0} < {1}",
    Op.LE: "{0} <= {1}",
    Op.EQ: "{0} == {1}",
    Op.WHERE: "tl.where({0}, {1}, {2})",
    Op.AND: "{0} & {1}",
    Op.OR: "{0} | {1}",
    Op.XOR: "{0} ^ {1}",
    Op.SHL: "{0} << {1}",
    Op.SHR: "({0}.to(tl.uint32) >> {1}.to(tl.uint32)).to(tl.int32)",
    Op.MIN: "tl.minimum({0}, {1})",
    Op.MAX: "tl.maximum({0}, {1})",
    Op.UDIV: "({0}.to(tl.uint32) // {1}.to(tl.uint32)).to(tl.int32)",
    Op.TO_INT: "{0}.to(tl.int32)",
    Op.TO_REAL: "{0}.to({real})",
    Op.TO_BITS: "{0}.to(tl.float32).to(tl.int32, bitcast=True)",
    Op.FROM_BITS: "{0}.to(tl.float32, bitcast=True).to({real})",
}
# The plain float32 forms are approximations.
_EXACT_FLOAT32 = {Op.DIV: "tl.div_rn({0}, {1})", Op.SQRT: "tl.sqrt_rn({0})"}


def pointer(address: str, dtype: str) -> str:
    return f"({address}).to(tl.pointer_type(tl.{dtype}))"


def indent(lines: Iterable[str]) -> list[str]:
    return ["    " + line for line in lines]


def _constant(node: Node, real: str, shape: str) -> str:
    if node.kind is Kind.REAL:
        (bits,) = struct.unpack("q", struct.pack("d", node.value))
        return f"tl.full({shape}, {bits}, tl.int64).to(tl.float64, bitcast=True).to({real})  # {float(node.value)}"
    return f"tl.full({shape}, {int(node.value)}, {'tl.int32' if node.kind is Kind.INT else 'tl.int1'})"


def emit(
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
            value = _constant(node, real, shape) if node.op is Op.CONST else read(node, *args)
        lines.append(f"{prefix}{index} = {value}")
    return lines, [f"{prefix}{output.node}" for output in graph.outputs]


def uniform(program: Program, slot: int) -> str:
    address = f"uniforms + (index * {len(program.uniforms)} + {slot}) * {UNIFORM_BYTES}"
    return pointer(address, program.uniforms[slot].dtype)


def number(program: Program, which: int) -> str:
    return pointer(f"tl.load(row + {number_word(program, which)})", "float64")


def find_row(program: Program, index: str) -> list[str]:
    return [
        f"index = {index}",
        f"row = {pointer('rows', 'int64')} + index * {row_width(program)}",
        f"address0 = tl.load({pointer('gradients', 'int64')} + index)",
    ]


def find_item(program: Program, backwards: bool) -> list[str]:
    """Reads the work item's row before any branch, so that the loads overlap."""
    lines = [
        f"item = {'item_count - 1 - tl.program_id(0)' if backwards else 'tl.program_id(0).to(tl.int64)'}",
        *find_row(program, f"tl.load({pointer('item_rows', 'int32')} + item).to(tl.int64)"),
        f"own_item = item - tl.load(row + {Row.FIRST_ITEM})",
    ]
    lines += [f"address{k} = tl.load(row + {buffer_word(k)})" for k in program.streamed if k]
    lines += [f"uniform{k} = tl.load({uniform(program, k)})" for k in range(len(program.uniforms))]
    addresses = " | ".join(f"address{k}" for k in program.streamed if program.pers[k] is Per.ELEMENT)
    applies = "(address0 != 0) & (uniform0 != 0)" if program.uniforms else "(address0 != 0)"
    return [*lines, f"applies = {applies}", f"aligned = (({addresses or 'address0'}) & 15) == 0"]


class Access(NamedTuple):
    """How a tile reaches memory."""

    setup: list[str]
    pointers: Callable[[int], str]  # of a buffer
    mask: Callable[[int], str]  # the arguments that go with them
    element: str  # each one's index in its tensor
    valid: str


def loads(program: Program, prefix: str, access: Access, pers: Sequence[Per] = tuple(Per)) -> list[str]:
    chosen = (k for k in program.elements.reads(Op.LOAD) if program.pers[k] in pers)
    return [f"{prefix}in{k} = tl.load({access.pointers(k)}{access.mask(k)})" for k in chosen]


def arithmetic(program: Program, prefix: str, access: Access) -> list[str]:
    def read(node: Node, *args: str) -> str:
        if node.op is Op.LOAD:
            return f"{prefix}in{node.value}.to(tl.{program.work.dtype if node.kind is Kind.REAL else 'int32'})"
        if node.op is Op.BLOCK_MAX:
            return f"tl.max(tl.where({access.valid}, {args[0]}, 0), axis=-1, keep_dims=True)"
        return access.element if node.op is Op.INDEX else f"uniform{node.value}"

    return emit(program.elements, program.work, prefix, read)[0]


def _is_uniform(graph: Graph, node: Node) -> bool:
    """Tells whether the node has one value for the whole tensor."""
    is_read = node.op in (Op.LOAD, Op.INDEX, Op.BLOCK_MAX)
    return not is_read and all(_is_uniform(graph, graph.nodes[arg]) for arg in node.args)


def stores(program: Program, prefix: str, access: Access) -> list[str]:
    """Writes the stores. Where a whole tensor may keep what it has, a branch leaves them out, which spares a select."""
    graph = program.elements
    by_condition: dict[int | None, list[str]] = {None: []}
    for _, value, k, _ in graph.writes(Op.STORE):
        condition = None
        if graph.nodes[value].op is Op.WHERE:
            choice, new, old = graph.nodes[value].args
            keeps = graph.nodes[old].op is Op.LOAD and graph.nodes[old].value == k
            if keeps and _is_uniform(graph, graph.nodes[choice]):
                condition, value = choice, new
        stored = f"{prefix}{value}.to(tl.{program.buffers[k].storage.dtype})"
        by_condition.setdefault(condition, []).append(f"tl.store({access.pointers(k)}, {stored}{access.mask(k)})")
    lines = by_condition.pop(None)
    for condition, some in by_condition.items():
        lines += branch(f"{prefix}{condition}", some)
    return lines


def branch(condition: str, then: list[str], otherwise: Sequence[str] = ()) -> list[str]:
    if not then:
        return []
    lines = [f"if {condition}:", *indent(then)]
    return [*lines, "else:", *indent(otherwise)] if otherwise else lines


def neutral(op: Op) -> str:
    return f'float("{REDUCTIONS[op]}")'


def summand(op: Op, term: str) -> str:
    return f"{term} * {term}" if op is Op.SUM_SQUARES else term


def accumulate(op: Op, total: str, term: str) -> str:
    """Returns the total with one more term."""
    return f"tl.maximum({total}, {term})" if op is Op.AMAX else f"{total} + {summand(op, term)}"


def fold(op: Op, values: str, *axes: int) -> str:
    """Reduces along the axes, which stay, or else along all."""
    function = "tl.max" if op is Op.AMAX else "tl.sum"
    for axis in axes:
        values = f"{function}({values}, axis={axis}, keep_dims=True)"
    return values if axes else f"{function}({values})"


def packs_partials(program: Program) -> bool:
    """Tells whether its partial sums are those of `summing.py`, and not float64."""
    return program.work is not Storage.FLOAT64


def is_scaled(program: Program, op: Op) -> bool:
    """Tells whether a tensor sum's terms are scaled, because they would leave the working precision's range."""
    return op is Op.SUM_SQUARES and packs_partials(program)


def widest_load(program: Program) -> int:
    """Returns how many elements of its narrowest buffer a thread can load at once."""
    loaded = (k for k in program.elements.reads(Op.LOAD) if program.pers[k] is Per.ELEMENT)
    return 16 // min((program.buffers[k].storage.size for k in loaded), default=16)


def no_squares(k: int, threads: int) -> str:
    """Returns the statement that starts a scaled sum of squares."""
    return f"scale{k}, high{k}, low{k} = summing.no_squares({threads})"


def add_squares(program: Program, k: int, terms: str, run: int, most: int) -> str:
    """Returns the statement that adds to a scaled sum. A thread has `run` neighbouring terms, and `most` in all."""
    # A gradient's norm must not depend on how it is cut up, or shards and copies would be clipped differently.
    # Passes with blocks, rows or columns are short of instructions, and have rounded more than this already.
    precise = not program.blocked and not any(per in VECTORS for per in program.pers)
    state = f"scale{k}, high{k}, low{k}"
    return f"{state} = summing.add_squares({state}, {terms}, {run}, {most}, {precise})"


def partial_pointer(program: Program, item: str, k: int) -> str:
    first = pointer("partials", "int64" if packs_partials(program) else "float64")
    return f"{first} + {item} * {len(program.sums)} + {k}"


def store_partials(program: Program) -> list[str]:
    """Stores the work item's sums. The terms of those that are not scaled are in `lanes0` and so on."""

    def partial(k: int, op: Op) -> str:
        if is_scaled(program, op):
            return f"summing.partial_of_squares(scale{k}, high{k}, low{k})"
        if packs_partials(program):
            return f"summing.partial_of_{'max' if op is Op.AMAX else 'sum'}(lanes{k})"
        return fold(op, f"lanes{k}")

    sums = enumerate(program.sums)
    return [f"tl.store({partial_pointer(program, 'item', k)}, {partial(k, output.op)})" for k, output in sums]


def if_it_applies(program: Program, work: list[str]) -> list[str]:
    """Does the work if the pass applies to the tensor. Otherwise the work item's sums are zero."""
    zeros = [f"tl.store({partial_pointer(program, 'item', k)}, 0)" for k in range(len(program.sums))]
    return branch("applies", work, zeros)
