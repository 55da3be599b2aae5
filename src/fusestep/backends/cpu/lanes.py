"""A graph's operations as LLVM vector code."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from llvmlite import ir

from fusestep.backends.llvm import F32, F64, I1, I8, I16, I32, I64, Function, Word
from fusestep.language.inputs import BLOCK
from fusestep.language.kinds import Kind, Op
from fusestep.language.program import Graph, Node
from fusestep.language.reductions import REDUCTIONS

TYPES = {"float32": F32, "float64": F64, "int32": I32, "int16": I16, "int8": I8, "uint8": I8}
_ON_REALS = {Op.ADD: "fadd", Op.SUB: "fsub", Op.MUL: "fmul", Op.DIV: "fdiv"}
_BITWISE = {Op.AND: "and_", Op.OR: "or_", Op.XOR: "xor", Op.SHL: "shl", Op.SHR: "lshr"}
_ON_INTEGERS = {Op.ADD: "add", Op.SUB: "sub", Op.MUL: "mul", Op.UDIV: "udiv", **_BITWISE}
_INTRINSICS = {
    Op.ABS: "fabs",
    Op.SQRT: "sqrt",
    Op.EXP: "exp",
    Op.LOG: "log",
    Op.FLOOR: "floor",
    Op.MIN: "smin",
    Op.MAX: "smax",
}
_COMPARISONS = {Op.LT: "<", Op.LE: "<=", Op.EQ: "=="}


class Lanes:
    """Emits a graph's operations on vectors of one width."""

    def __init__(self, code: Function, count: int, real: ir.Type) -> None:
        self.code, self.builder, self.count = code, code.builder, count
        self.types = {Kind.REAL: real, Kind.INT: I32, Kind.BOOL: I1}

    def vector(self, element: ir.Type) -> ir.Type:
        return ir.VectorType(element, self.count)

    def splat(self, scalar: ir.Value) -> ir.Value:
        single = self.builder.insert_element(self.vector(scalar.type)(None), scalar, I32(0))
        return self.builder.shuffle_vector(single, single, self.vector(I32)(None))

    def convert(self, value: ir.Value, to: ir.Type, signed: bool = True) -> ir.Value:
        """Widens or narrows integers to integers, and floats to floats."""
        have = value.type.element
        if have == to:
            return value
        if isinstance(to, ir.IntType):
            change = "trunc" if to.width < have.width else "sext" if signed else "zext"
        else:
            change = "fpext" if to == F64 else "fptrunc"
        return getattr(self.builder, change)(value, self.vector(to))

    def intrinsic(self, name: str, *args: ir.Value) -> ir.Value:
        full_name = f"llvm.{name}.v{args[0].type.count}{args[0].type.element.intrinsic_name}"
        return self.code.call_external(full_name, args[0].type, *args)

    def neutral(self, op: Op, element: ir.Type) -> ir.Value:
        return self.vector(element)([element(REDUCTIONS[op])] * self.count)

    def combine(self, op: Op, a: ir.Value, b: ir.Value) -> ir.Value:
        """Combines two results of a reduction, which may also be scalars."""
        if op is Op.AMAX:
            return self.builder.select(self.builder.fcmp_ordered("<", a, b), b, a)
        return self.builder.fadd(a, b)

    def accumulate(self, op: Op, total: ir.Value, term: ir.Value, is_valid: ir.Value | None) -> ir.Value:
        term = self.convert(term, total.type.element)
        if is_valid is not None:
            term = self.builder.select(is_valid, term, self.neutral(op, term.type.element))
        return self.combine(op, total, self.builder.fmul(term, term) if op is Op.SUM_SQUARES else term)

    def fold(self, op: Op, total: ir.Value) -> ir.Value:
        """Reduces the lanes to one result."""
        while (half := total.type.count // 2) > 0:
            total = self.combine(op, *(self._pick(total, range(start, start + half)) for start in (0, half)))
        return self.builder.extract_element(total, I32(0))

    def numbered(self, first: Word, element: ir.Type = I32) -> ir.Value:
        """Returns first, first + 1, and so on."""
        start = first.value if element == I64 else self.builder.trunc(first.value, element)
        return self.builder.add(self.splat(start), self.vector(element)([element(lane) for lane in range(self.count)]))

    def below(self, count: Word) -> ir.Value:
        """Returns a mask of the first `count` lanes."""
        return self.builder.icmp_signed("<", self.numbered(count * 0), self.splat(self.builder.trunc(count.value, I32)))

    def block_max(self, value: ir.Value, is_valid: ir.Value | None) -> ir.Value:
        """Returns each block's maximum, as a vector with a lane for each block."""
        if is_valid is not None:
            value = self.builder.select(is_valid, value, value.type(None))
        half = BLOCK
        while half := half // 2:
            firsts = [lane for lane in range(value.type.count) if not lane & half]
            halves = (self._pick(value, [lane + start for lane in firsts]) for start in (0, half))
            value = self.intrinsic("smax", *halves)
        return value

    def _pick(self, value: ir.Value, lanes: Sequence[int]) -> ir.Value:
        return self.builder.shuffle_vector(value, value, ir.VectorType(I32, len(lanes))(list(map(I32, lanes))))

    def spread(self, value: ir.Value) -> ir.Value:
        """Resizes it to this width: repeats each block's lane, or keeps each block's first."""
        have = value.type.count
        return value if have == self.count else self._pick(value, [k * have // self.count for k in range(self.count)])

    def emit(self, graph: Graph, read: Callable[..., ir.Value]) -> list[ir.Value]:
        """Emits the graph. An operation is as wide as its widest argument, so a block's value is computed once."""
        values: list[ir.Value] = []
        for node in graph.nodes:
            args = [values[arg] for arg in node.args]
            lanes = Lanes(self.code, max((arg.type.count for arg in args), default=self.count), self.types[Kind.REAL])
            value = lanes._operation(node, list(map(lanes.spread, args)))
            values.append(read(node, *args) if value is None else value)
        return [values[output.node] for output in graph.outputs]

    def _operation(self, node: Node, args: list[ir.Value]) -> ir.Value | None:
        builder, element = self.builder, self.types[node.kind]
        instructions = _ON_REALS if node.kind is Kind.REAL else _ON_INTEGERS
        if node.op in instructions:
            return getattr(builder, instructions[node.op])(*args)
        if node.op in _INTRINSICS:
            return self.intrinsic(_INTRINSICS[node.op], *args)
        if node.op in _COMPARISONS:
            compare = builder.icmp_signed if args[0].type.element == I32 else builder.fcmp_ordered
            return compare(_COMPARISONS[node.op], *args)
        match node.op:
            case Op.CONST:
                return self.convert(self.splat((F64 if node.kind is Kind.REAL else element)(node.value)), element)
            case Op.WHERE:
                return builder.select(*args)
            case Op.TO_INT:
                return builder.fptosi(args[0], self.vector(I32))
            case Op.TO_REAL:
                return builder.sitofp(args[0], self.vector(element))
            case Op.TO_BITS:
                return builder.bitcast(self.convert(args[0], F32), self.vector(I32))
            case Op.FROM_BITS:
                return self.convert(builder.bitcast(args[0], self.vector(F32)), element)
        return None
