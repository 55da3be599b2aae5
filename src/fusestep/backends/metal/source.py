"""Writes a program as Metal source. Only the graph's structure and numbers go in, never a name."""

from __future__ import annotations

import struct

from fusestep.language.inputs import BLOCK, Storage
from fusestep.language.kinds import Kind, Op, Per
from fusestep.language.program import Node, Program

# Metal has 31 buffer slots, and the table takes one. torch would also pass a list of tensors, as an array of GPU
# addresses, but from Python it cannot call useResource on them, as its own fused optimizers do. Nothing would then keep
# them resident or order the writes, so each tensor is bound to a slot of its own.
TENSOR_SLOTS = 30
# A list of ints goes through setBytes as int64, and Metal takes 4 KB that way.
TABLE_WORDS = 4096 // 8

# A thread that sums takes many runs of elements, in turn with its neighbours, so that there are few partial sums.
_NEIGHBOURS, _ELEMENTS_PER_SUM = 32, 512
# Metal has no float64, so squares are summed in three ranges, each scaled so that it neither overflows nor vanishes.
SUM_SCALES = (2.0**-80, 1.0, 2.0**90)
_SUM_EDGE = 2.0**50

_TYPES = {"float32": "float", "int32": "int", "int16": "short", "int8": "char", "uint8": "uchar"}
_KINDS = {Kind.REAL: "float", Kind.INT: "int", Kind.BOOL: "bool"}
_OPS = {
    Op.ADD: "{0} + {1}",
    Op.SUB: "{0} - {1}",
    Op.MUL: "{0} * {1}",
    Op.DIV: "precise::divide({0}, {1})",
    Op.ABS: "as_type<float>(as_type<int>({0}) & 0x7fffffff)",
    Op.SQRT: "precise::sqrt({0})",
    Op.EXP: "precise::exp({0})",
    Op.LOG: "precise::log({0})",
    Op.FLOOR: "floor({0})",
    Op.LT: "ordered({0}, {1}) && {0} < {1}",
    Op.LE: "ordered({0}, {1}) && {0} <= {1}",
    Op.EQ: "ordered({0}, {1}) && {0} == {1}",
    Op.WHERE: "{0} ? {1} : {2}",
    Op.AND: "{0} & {1}",
    Op.OR: "{0} | {1}",
    Op.XOR: "{0} ^ {1}",
    Op.SHL: "int(uint({0}) << {1})",
    Op.SHR: "int(uint({0}) >> {1})",
    Op.MIN: "min({0}, {1})",
    Op.MAX: "max({0}, {1})",
    Op.UDIV: "int(uint({0}) / uint({1}))",
    Op.TO_INT: "int({0})",
    Op.TO_REAL: "float({0})",
    Op.TO_BITS: "as_type<int>({0})",
    Op.FROM_BITS: "as_type<float>({0})",
}
# Signed overflow is undefined, and the graph's integers wrap.
_WRAPPING = {op: f"int(uint({{0}}) {sign} uint({{1}}))" for op, sign in ((Op.ADD, "+"), (Op.SUB, "-"), (Op.MUL, "*"))}

_HEADER = """#include <metal_stdlib>
using namespace metal;
#pragma clang fp contract(off)

// With PYTORCH_MPS_FAST_MATH the compiler may assume that there are no NaNs, so they are found by their bits.
inline bool is_nan(float x) { return (as_type<int>(x) & 0x7fffffff) > 0x7f800000; }
inline bool ordered(float a, float b) { return !is_nan(a) && !is_nan(b); }
inline bool ordered(int, int) { return true; }
"""


def _lanes(program: Program) -> int:
    """Returns the elements in a run, which one thread takes."""
    return BLOCK if program.blocked else 4


def threads_for(program: Program, numel: int, segment: int) -> int:
    runs = numel // segment * -(-segment // _lanes(program))
    return -(-runs * _lanes(program) // (_NEIGHBOURS * _ELEMENTS_PER_SUM)) * _NEIGHBOURS if program.sums else runs


def row_words(program: Program) -> int:
    """Counts a row's words: one past its last thread, its elements, its segment, and its uniforms' bits."""
    return 3 + len(program.uniforms)


def tensors_per_dispatch(program: Program) -> int:
    slots = TENSOR_SLOTS - 1 if program.sums else TENSOR_SLOTS  # the partial sums take one
    return min(slots // len(program.streamed), TABLE_WORDS // row_words(program))


def _float(value: float) -> str:
    try:
        (bits,) = struct.unpack("I", struct.pack("f", value))
    except OverflowError:
        return _float(value * float("inf"))
    return f"as_type<float>({bits}u)"


def _value(program: Program, node: Node) -> str:
    """Returns a node's value for one lane, at `element`."""
    ops = _OPS | _WRAPPING if node.kind is Kind.INT else _OPS
    if node.op in ops:
        return ops[node.op].format(*(f"v{arg}[lane]" for arg in node.args))
    if node.op is Op.CONST:
        return _float(node.value) if node.kind is Kind.REAL else f"int({int(node.value) % 2**32}u)"
    if node.op is Op.LOAD:
        is_block = program.buffers[node.value].per is Per.BLOCK
        return f"b{node.value}[run]" if is_block else f"valid ? b{node.value}[element] : 0"
    return "int(element)" if node.op is Op.INDEX else f"as_type<{_KINDS[node.kind]}>(int(row[{3 + node.value}]))"


def _add_term(column: int, op: Op, x: str) -> str:
    if op is Op.SUM:
        return f"totals[{3 * column + 1}] += {x};"
    large, _, small = map(_float, SUM_SCALES)
    size = f"(as_type<int>({x}) & 0x7fffffff)"
    high, low = (f"as_type<int>({_float(edge)})" for edge in (_SUM_EDGE, 1 / _SUM_EDGE))
    return (
        f"const int range = {size} > {high} ? 0 : {size} < {low} ? 2 : 1; "
        f"const float scaled = {x} * (range == 0 ? {large} : range == 2 ? {small} : 1.0f); "
        f"totals[{3 * column} + range] += scaled * scaled;"
    )


def _one_run(program: Program) -> list[str]:
    """Writes one run. Each value is an array of lanes, so that a block's maximum can sit between two loops."""
    count, graph = _lanes(program), program.elements
    lines = [
        f"const long column = run % per_segment * {count};",
        "const long first = run / per_segment * row[2] + column;",
    ]

    def each(statement: str) -> str:
        place = "const long element = first + lane; const bool valid = column + lane < row[2];"
        return f"for (int lane = 0; lane < {count}; ++lane) {{ {place} {statement} }}"

    for index, node in enumerate(graph.nodes):
        lines.append(f"{_KINDS[node.kind]} v{index}[{count}];")
        if node.op is Op.BLOCK_MAX:
            lines += [f"int m{index} = 0;", each(f"if (valid) m{index} = max(m{index}, v{node.args[0]}[lane]);")]
        lines.append(each(f"v{index}[lane] = {f'm{index}' if node.op is Op.BLOCK_MAX else _value(program, node)};"))
    for _, result, which, _ in graph.writes(Op.STORE):
        kind = _TYPES[program.buffers[which].storage.dtype]
        if program.buffers[which].per is Per.BLOCK:
            lines.append(f"b{which}[run] = {kind}(v{result}[0]);")
        else:
            lines.append(each(f"if (valid) b{which}[element] = {kind}(v{result}[lane]);"))
    for column, (op, result, *_) in enumerate(program.sums):
        lines.append(each(f"if (valid) {{ {_add_term(column, op, f'v{result}[lane]')} }}"))
    return lines


def _one_thread(program: Program) -> list[str]:
    lines = [f"const long per_segment = (row[2] + {_lanes(program) - 1}) / {_lanes(program)};"]
    if not program.sums:
        return [*lines, "const long run = item;", *_one_run(program)]
    cells, turns = 3 * len(program.sums), _ELEMENTS_PER_SUM // _lanes(program)
    body = [
        f"const long run = (item / {_NEIGHBOURS} * {turns} + turn) * {_NEIGHBOURS} + item % {_NEIGHBOURS};",
        "if (run >= row[1] / row[2] * per_segment) break;",
        *_one_run(program),
    ]
    return [
        *lines,
        f"float totals[{cells}] = {{}};",
        f"for (int turn = 0; turn < {turns}; ++turn) {{",
        *("    " + line for line in body),
        "}",
        f"for (int cell = 0; cell < {cells}; ++cell) partials[long(thread_index) * {cells} + cell] = totals[cell];",
    ]


def generate(program: Program) -> str:
    """Defines a kernel that takes the table, each tensor's buffers in turn and, for sums, the partial sums."""
    assert program.work is Storage.FLOAT32
    count = tensors_per_dispatch(program)
    types = {
        which: f"{'' if which in program.stored else 'const '}device {_TYPES[program.buffers[which].storage.dtype]}*"
        for which in program.streamed
    }
    slots = ["constant long* table", *(f"{kind} t{k}_{b}" for k in range(count) for b, kind in types.items())]
    if program.sums:
        slots.append("device float* partials")
    arguments = [f"{slot} [[buffer({index})]]" for index, slot in enumerate(slots)]
    lines = [
        "constant long* row = table;",
        "long item = thread_index;",
        *(f"{kind} b{b} = t0_{b};" for b, kind in types.items()),
    ]
    for k in range(1, count):
        end = f"table[{(k - 1) * row_words(program)}]"
        pointers = " ".join(f"b{b} = t{k}_{b};" for b in types)
        chosen = f"row = table + {k * row_words(program)}; item = long(thread_index) - {end}; {pointers}"
        lines.append(f"if (long(thread_index) >= {end}) {{ {chosen} }}")
    if program.uniforms:
        lines.append("if (row[3] == 0) return;")
    lines += _one_thread(program)
    signature = ",\n    ".join([*arguments, "uint thread_index [[thread_position_in_grid]]"])
    body = "".join(f"    {line}\n" for line in lines)
    return f"{_HEADER}\nkernel void elements(\n    {signature}) {{\n{body}}}\n"
