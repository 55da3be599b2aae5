"""Writes a program as LLVM vector code."""

from __future__ import annotations

from collections.abc import Callable

from llvmlite import ir

from fusestep.backends.interface import UNIFORM_BYTES, Row, buffer_word, field_word, number_word, row_width
from fusestep.backends.llvm import F32, F64, I1, I8, I16, I32, I64, Function, Word
from fusestep.language.expr import Kind, Per
from fusestep.language.inputs import BLOCK, Storage
from fusestep.language.program import Graph, Node, Program

BLOCKS_PER_ITEM = 2**16 // BLOCK
_FETCH_AHEAD_BYTES = 1024  # the hardware's own prefetcher stops at each page's end
_FETCH_AHEAD_FROM_BLOCKS = 256
# Each function takes the address of these words: the tables, then what the threads share out the items with.
_ROWS, _GRADIENTS, _ITEM_ROWS, _UNIFORMS, _PARTIALS, _ROW_COUNT, _ITEM_COUNT, NEXT_ITEM, _ITEMS_PER_CLAIM = range(9)

_TYPES = {"float32": F32, "float64": F64, "int32": I32, "int16": I16, "int8": I8, "uint8": I8}
_INSTRUCTIONS = {
    Kind.REAL: {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"},
    Kind.INT: {"add": "add", "sub": "sub", "mul": "mul", "udiv": "udiv", "shl": "shl", "shr": "lshr"},
}
_BITWISE = {"and": "and_", "or": "or_", "xor": "xor"}
_INTRINSICS = {
    "abs": "fabs",
    "sqrt": "sqrt",
    "exp": "exp",
    "log": "log",
    "floor": "floor",
    "min": "smin",
    "max": "smax",
}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "=="}


class _Lanes:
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

    def intrinsic(self, name: str, *args: ir.Value, returns: ir.Type | None = None) -> ir.Value:
        full_name = f"llvm.{name}.v{self.count}{args[0].type.element.intrinsic_name}"
        return self.builder.call(self.code.declare(full_name, returns or args[0].type, *(a.type for a in args)), args)

    def emit(self, graph: Graph, read: Callable[..., ir.Value]) -> list[ir.Value]:
        values: list[ir.Value] = []
        for node in graph.nodes:
            args = [values[arg] for arg in node.args]
            values.append(self._operation(node, args) or read(node, *args))
        return [values[output.node] for output in graph.outputs]

    def _operation(self, node: Node, args: list[ir.Value]) -> ir.Value | None:
        builder, element = self.builder, self.types[node.kind]
        if instruction := _INSTRUCTIONS.get(node.kind, {}).get(node.op) or _BITWISE.get(node.op):
            return getattr(builder, instruction)(*args)
        if node.op in _INTRINSICS:
            return self.intrinsic(_INTRINSICS[node.op], *args)
        if node.op in _COMPARISONS:
            compare = builder.icmp_signed if args[0].type.element == I32 else builder.fcmp_ordered
            return compare(_COMPARISONS[node.op], *args)
        match node.op:
            case "const":
                return self.convert(self.splat((F64 if node.kind is Kind.REAL else element)(node.value)), element)
            case "where":
                return builder.select(*args)
            case "to_int":
                return builder.fptosi(args[0], self.vector(I32))
            case "to_real":
                return builder.sitofp(args[0], self.vector(element))
            case "to_bits":
                return builder.bitcast(self.convert(args[0], F32), self.vector(I32))
            case "from_bits":
                return self.convert(builder.bitcast(args[0], self.vector(F32)), element)
        return None


def _scalars(module: ir.Module, program: Program) -> None:
    code = Function(module, "scalars", 1, exported=True)
    (launch,) = code.args
    lanes = _Lanes(code, 1, F64)
    with code.loop(0, launch[_ROW_COUNT]) as index, code.when(launch[_GRADIENTS][index]):
        row = launch[_ROWS] + index * (8 * row_width(program))
        uniforms = launch[_UNIFORMS] + index * (UNIFORM_BYTES * len(program.uniforms))

        def place(op: str, which: int) -> tuple[Word, ir.Type]:
            if op == "uniform":
                return uniforms + which * UNIFORM_BYTES, _TYPES[program.uniforms[which].dtype]
            if op == "number":
                return row[number_word(program, which)], F64
            return row[buffer_word(which)], _TYPES[program.buffers[which].storage.dtype]

        def read(node: Node) -> ir.Value:
            if node.op == "field":
                word = row[field_word(program, node.value)].value
                value = code.builder.sitofp(word, F64) if node.kind is Kind.REAL else word
            else:
                value = code.load(*place(node.op, node.value))
            return lanes.convert(lanes.splat(value), lanes.types[node.kind])

        results = lanes.emit(program.scalars, read)
        applies = code.builder.extract_element(results[0], I32(0))
        for output, result in zip(program.scalars.outputs, results, strict=True):
            address, element = place(output.op, output.target)
            with code.builder.if_then(applies if output.op == "store" else I1(1)):
                code.store(address, lanes.convert(result, element, signed=False))
    code.return_()


def _blocks(module: ir.Module, program: Program) -> Function:
    """The inner loop: whole blocks at consecutive addresses, of whose lanes the first `valid` count."""
    code = Function(module, "blocks", 6, "noinline")
    pointers, uniforms, sums, first_index, count, valid = code.args
    builder, lanes = code.builder, _Lanes(code, BLOCK, _TYPES[program.work.dtype])

    def low_half(word: Word) -> ir.Value:
        return lanes.splat(builder.trunc(word.value, I32))

    iota = lanes.vector(I32)([I32(lane) for lane in range(BLOCK)])
    is_valid = builder.icmp_signed("<", iota, low_half(valid))
    bases = {which: pointers[which] for which in program.streamed}
    fixed = [
        lanes.splat(code.load(uniforms + slot * UNIFORM_BYTES, _TYPES[storage.dtype]))
        for slot, storage in enumerate(program.uniforms)
    ]
    totals = [code.variable(lanes.vector(F64)(None)) for _ in program.sums]

    # In a small tensor, what lies ahead is mostly another thread's memory.
    ahead = code.select(count >= _FETCH_AHEAD_FROM_BLOCKS, _FETCH_AHEAD_BYTES, 0)
    with code.loop(0, count) as block:
        addresses = {
            which: base + block * int(program.buffers[which].bytes_per_element * BLOCK) for which, base in bases.items()
        }

        def read(node: Node, *args: ir.Value) -> ir.Value:
            if node.op == "load":
                buffer, address = program.buffers[node.value], addresses[node.value]
                stored = _TYPES[buffer.storage.dtype]
                if buffer.per is Per.BLOCK:
                    value = lanes.splat(code.load(address, stored))
                else:
                    value = code.load(address, lanes.vector(stored))
                    lines = range(0, BLOCK * buffer.storage.size, 64)
                    code.prefetch(*(address + ahead + line for line in lines))
                return lanes.convert(value, lanes.types[node.kind], signed=buffer.storage is not Storage.UINT8)
            if node.op == "index":
                return builder.add(low_half(first_index + block * BLOCK), iota)
            if node.op == "block_max":
                masked = builder.select(is_valid, args[0], iota.type(None))
                return lanes.splat(lanes.intrinsic("vector.reduce.smax", masked, returns=I32))
            return fixed[node.value]

        for output, result in zip(program.elements.outputs, lanes.emit(program.elements, read), strict=True):
            if output.op == "store":
                buffer = program.buffers[output.target]
                value = lanes.convert(result, _TYPES[buffer.storage.dtype])
                one_for_all = buffer.per is Per.BLOCK
                code.store(addresses[output.target], builder.extract_element(value, I32(0)) if one_for_all else value)
                continue
            total = totals[program.sums.index(output)]
            term = lanes.convert(builder.select(is_valid, result, result.type(None)), F64)
            term = builder.fmul(term, term) if output.op == "sum_squares" else term
            builder.store(builder.fadd(builder.load(total), term), total)

    for slot, total in enumerate(totals):
        running, vector = code.load(sums + slot * 8, F64), builder.load(total)
        for lane in range(BLOCK):
            running = builder.fadd(running, builder.extract_element(vector, I32(lane)))
        code.store(sums + slot * 8, running)
    code.return_()
    return code


def _item(module: ir.Module, program: Program) -> Function:
    """One work item: up to BLOCKS_PER_ITEM blocks of one tensor, a segment at a time."""
    blocks = _blocks(module, program)
    code = Function(module, "item", 2, "noinline")
    launch, item = code.args
    index = Word(code, code.builder.sext(code.load(launch[_ITEM_ROWS] + item * 4, I32), I64))
    row = launch[_ROWS] + index * (8 * row_width(program))
    uniforms = launch[_UNIFORMS] + index * (UNIFORM_BYTES * len(program.uniforms))
    sums = launch[_PARTIALS] + item * (8 * len(program.sums))
    gradient = launch[_GRADIENTS][index]
    code.return_if(gradient == 0)
    for slot in range(len(program.sums)):
        sums[slot] = 0
    bases = {which: row[buffer_word(which)] if which else gradient for which in program.streamed}
    if program.uniforms:
        code.return_if(uniforms[0].int32() == 0)

    segment = row[Row.SEGMENT]
    per_segment = (segment + (BLOCK - 1)) // BLOCK
    cursor, pointers = code.stack(1), code.stack(len(program.buffers))
    cursor[0] = (item - row[Row.FIRST_ITEM]) * BLOCKS_PER_ITEM
    end = code.minimum(cursor[0] + BLOCKS_PER_ITEM, row[Row.NUMEL] // segment * per_segment)
    with code.forever():
        block = cursor[0]
        code.return_if(block >= end)
        column = block % per_segment
        count = code.minimum(per_segment - column, end - block)
        start = block // per_segment * segment + column * BLOCK
        length = code.minimum(count * BLOCK, segment - column * BLOCK)
        whole, rest = length // BLOCK, length % BLOCK
        cursor[0] = block + count
        for which, base in bases.items():
            buffer = program.buffers[which]
            pointers[which] = base + (block if buffer.per is Per.BLOCK else start) * buffer.storage.size
        code.call(blocks, pointers, uniforms, sums, start, whole, BLOCK)

        # The last, partial block runs on zero-padded copies, so that nothing past the tensor is touched.
        with code.when(rest):
            copies = {}
            for which in bases:
                size = program.buffers[which].storage.size
                if program.buffers[which].per is Per.BLOCK:
                    pointers[which] = pointers[which] + whole * size
                    continue
                original, copy = pointers[which] + whole * (BLOCK * size), code.stack(BLOCK)
                code.store(copy, ir.VectorType(I8, BLOCK * size)(None))
                code.call("memmove", copy, original, rest * size)
                copies[which], pointers[which] = (original, copy, rest * size), copy
            code.call(blocks, pointers, uniforms, sums, start + whole * BLOCK, 1, rest)
            for which in sorted(program.stored & copies.keys()):
                code.call("memmove", *copies[which])
    return code


def _elements(module: ir.Module, program: Program) -> None:
    item = _item(module, program)
    code = Function(module, "elements", 1, exported=True)
    (launch,) = code.args
    with code.forever():
        claim = launch[_ITEMS_PER_CLAIM]
        counter = code.builder.inttoptr((launch + 8 * NEXT_ITEM).value, I64.as_pointer())
        first = Word(code, code.builder.atomic_rmw("add", counter, claim.value, "monotonic"))
        code.return_if(first >= launch[_ITEM_COUNT])
        with code.loop(first, code.minimum(first + claim, launch[_ITEM_COUNT])) as index:
            code.call(item, launch, index)


def _sums(module: ir.Module, program: Program) -> None:
    """Adds each row's partial sums in order, so that the result does not depend on the threads."""
    code = Function(module, "sums", 1, exported=True)
    (launch,) = code.args
    with code.loop(0, launch[_ROW_COUNT]) as index, code.when(launch[_GRADIENTS][index]):
        row = launch[_ROWS] + index * (8 * row_width(program))
        for column, output in enumerate(program.sums):
            total = code.variable(F64(0))
            with code.loop(row[Row.FIRST_ITEM], row[Row.FIRST_ITEM] + row[Row.ITEMS]) as item:
                partial = code.load(launch[_PARTIALS] + (item * len(program.sums) + column) * 8, F64)
                code.builder.store(code.builder.fadd(code.builder.load(total), partial), total)
            code.store(row[number_word(program, output.target)], code.builder.load(total))
    code.return_()


def generate(program: Program) -> str:
    """Defines the functions that `program.kernels` names."""
    module = ir.Module("fusestep")
    for name in program.kernels:
        {"scalars": _scalars, "elements": _elements, "sums": _sums}[name](module, program)
    return str(module)
