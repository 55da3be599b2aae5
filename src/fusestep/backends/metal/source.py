"""Writes a program as Metal source. Only the graph's structure and numbers go in, never a name."""

from __future__ import annotations

import struct
from collections.abc import Callable

from fusestep.language.expr import Kind
from fusestep.language.program import BLOCK, Node, Program, Storage

# Metal has 31 buffer slots, and the table takes one. torch would also pass a list of tensors, as an array of GPU
# addresses, but from Python it cannot call useResource on them, as its own fused optimizers do. Nothing would then keep
# them resident or order the writes, so each tensor is bound to a slot of its own.
TENSOR_SLOTS = 30
# A list of ints goes through setBytes as int64, and Metal takes 4 KB that way.
TABLE_WORDS = 4096 // 8

SUM_TILE_THREADS, SUM_LANES = 32, 512
# Metal has no float64, so squares are summed in three ranges, each scaled so that it neither overflows nor vanishes.
SUM_SCALES = (2.0**-80, 1.0, 2.0**90)
_SUM_EDGE = 2.0**50

_TYPES = {"float32": "float", "int32": "int", "int16": "short", "int8": "char", "uint8": "uchar"}
_KINDS = {Kind.REAL: "float", Kind.INT: "int", Kind.BOOL: "bool"}
_OPS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "precise::divide({0}, {1})",
    "abs": "as_type<float>(as_type<int>({0}) & 0x7fffffff)",
    "sqrt": "precise::sqrt({0})",
    "exp": "precise::exp({0})",
    "log": "precise::log({0})",
    "floor": "floor({0})",
    "lt": "ordered({0}, {1}) && {0} < {1}",
    "le": "ordered({0}, {1}) && {0} <= {1}",
    "eq": "ordered({0}, {1}) && {0} == {1}",
    "where": "{0} ? {1} : {2}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "shl": "int(uint({0}) << {1})",
    "shr": "int(uint({0}) >> {1})",
    "min": "min({0}, {1})",
    "max": "max({0}, {1})",
    "udiv": "int(uint({0}) / uint({1}))",
    "to_int": "int({0})",
    "to_real": "float({0})",
    "to_bits": "as_type<int>({0})",
    "from_bits": "as_type<float>({0})",
}
# Signed overflow is undefined, and the graph's integers wrap.
_WRAPPING = {op: f"int(uint({{0}}) {sign} uint({{1}}))" for op, sign in (("add", "+"), ("sub", "-"), ("mul", "*"))}

_HEADER = """#include <metal_stdlib>
using namespace metal;
#pragma clang fp contract(off)

// With PYTORCH_MPS_FAST_MATH the compiler may assume that there are no NaNs, so they are found by their bits.
inline bool is_nan(float x) { return (as_type<int>(x) & 0x7fffffff) > 0x7f800000; }
inline bool ordered(float a, float b) { return !is_nan(a) && !is_nan(b); }
inline bool ordered(int, int) { return true; }
"""


def lanes(program: Program) -> int:
    """Consecutive elements that a thread updates."""
    return BLOCK if program.blocked else 4


def row_words(program: Program) -> int:
    """A row is: one past its last thread, its elements, its segment, its uniforms' bits, and its position."""
    return 3 + len(program.uniforms) + len(program.elements.reads("position"))


def tensors_per_dispatch(program: Program) -> int:
    return min((TENSOR_SLOTS - bool(program.sums)) // len(program.buffers), TABLE_WORDS // row_words(program))


def _float(value: float) -> str:
    try:
        (bits,) = struct.unpack("I", struct.pack("f", value))
    except OverflowError:
        return _float(value * float("inf"))
    return f"as_type<float>({bits}u)"


def _value(program: Program, node: Node, name: Callable[[int], str]) -> str:
    """For one element, at `element`; zero where `valid` is false."""
    which, ops = int(node.value) if node.op != "const" else 0, _OPS | _WRAPPING if node.kind is Kind.INT else _OPS
    if node.op in ops:
        return ops[node.op].format(*map(name, node.args))
    if node.op == "const":
        return _float(node.value) if node.kind is Kind.REAL else f"int({int(node.value) % 2**32}u)"
    if node.op == "load":
        return f"b{which}[item]" if program.buffers[which].per_block else f"valid ? b{which}[element] : 0"
    if node.op == "uniform":
        return f"as_type<{_KINDS[node.kind]}>(int(row[{3 + which}]))"
    return "int(element)" if node.op == "index" else f"int(row[{3 + len(program.uniforms) + which}])"


def _update(program: Program) -> list[str]:
    """Each value is an array with a cell for each lane, so that a block's maximum can sit between two loops."""
    count, graph = lanes(program), program.elements
    lines = [
        f"const long per_segment = (row[2] + {count - 1}) / {count};",
        f"const long column = item % per_segment * {count};",
        "const long first = item / per_segment * row[2] + column;",
    ]

    def each(statement: str) -> str:
        place = "const long element = first + lane; const bool valid = column + lane < row[2];"
        return f"for (int lane = 0; lane < {count}; ++lane) {{ {place} {statement} }}"

    for index, node in enumerate(graph.nodes):
        lines.append(f"{_KINDS[node.kind]} v{index}[{count}];")
        if node.op == "block_max":
            lines += [f"int m{index} = 0;", each(f"if (valid) m{index} = max(m{index}, v{node.args[0]}[lane]);")]
        value = f"m{index}" if node.op == "block_max" else _value(program, node, lambda arg: f"v{arg}[lane]")
        lines.append(each(f"v{index}[lane] = {value};"))
    for which, output in zip(program.stores, graph.outputs, strict=True):
        buffer = program.buffers[which]
        stored = f"{_TYPES[buffer.storage.dtype]}(v{output}[{0 if buffer.per_block else 'lane'}])"
        lines.append(
            f"b{which}[item] = {stored};" if buffer.per_block else each(f"if (valid) b{which}[element] = {stored};")
        )
    return lines


def _measure(program: Program) -> list[str]:
    graph, cells = program.elements, 3 * len(program.sums)
    large, _, small = map(_float, SUM_SCALES)
    body = [
        f"const long tile = item / {SUM_TILE_THREADS} * {SUM_LANES} + lane;",
        f"const long element = tile * {SUM_TILE_THREADS} + item % {SUM_TILE_THREADS};",
        "const bool valid = element < row[1];",
        "if (!valid) break;",
    ]
    body += [
        f"const {_KINDS[node.kind]} v{index} = {_value(program, node, lambda arg: f'v{arg}')};"
        for index, node in enumerate(graph.nodes)
    ]
    for column, output in enumerate(graph.outputs):
        size = f"(as_type<int>(v{output}) & 0x7fffffff)"
        edges = [f"as_type<int>({_float(edge)})" for edge in (_SUM_EDGE, 1 / _SUM_EDGE)]
        body += [
            f"const int range{column} = {size} > {edges[0]} ? 0 : {size} < {edges[1]} ? 2 : 1;",
            f"const float scale{column} = range{column} == 0 ? {large} : range{column} == 2 ? {small} : 1.0f;",
            f"const float x{column} = v{output} * scale{column};",
            f"totals[{3 * column} + range{column}] += x{column} * x{column};",
        ]
    return [
        f"float totals[{cells}] = {{}};",
        f"for (int lane = 0; lane < {SUM_LANES}; ++lane) {{",
        *("    " + line for line in body),
        "}",
        f"for (int cell = 0; cell < {cells}; ++cell) partials[long(thread_index) * {cells} + cell] = totals[cell];",
    ]


def generate(program: Program) -> str:
    """The kernel takes the table, each tensor's buffers in turn and, for sums, the partial sums."""
    assert program.work is Storage.FLOAT32
    count = tensors_per_dispatch(program)
    types = [
        f"{'' if which in program.stores else 'const '}device {_TYPES[buffer.storage.dtype]}*"
        for which, buffer in enumerate(program.buffers)
    ]
    slots = ["constant long* table", *(f"{kind} t{k}_{b}" for k in range(count) for b, kind in enumerate(types))]
    slots += ["device float* partials"] * bool(program.sums)
    arguments = [f"{slot} [[buffer({index})]]" for index, slot in enumerate(slots)]
    lines = [
        "constant long* row = table;",
        "long item = thread_index;",
        *(f"{kind} b{b} = t0_{b};" for b, kind in enumerate(types)),
    ]
    for k in range(1, count):
        end, pointers = (
            f"table[{(k - 1) * row_words(program)}]",
            " ".join(f"b{b} = t{k}_{b};" for b in range(len(types))),
        )
        chosen = f"row = table + {k * row_words(program)}; item = long(thread_index) - {end}; {pointers}"
        lines.append(f"if (long(thread_index) >= {end}) {{ {chosen} }}")
    if program.uniforms:
        lines.append("if (row[3] == 0) return;")
    lines += _measure(program) if program.sums else _update(program)
    signature = ",\n    ".join([*arguments, "uint thread_index [[thread_position_in_grid]]"])
    return (
        f"{_HEADER}\nkernel void elements(\n    {signature}) {{\n" + "".join(f"    {line}\n" for line in lines) + "}\n"
    )
