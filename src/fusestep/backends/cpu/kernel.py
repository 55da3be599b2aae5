"""The CPU back end: LLVM vector code for this processor, on torch's threads."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from fusestep.backends import cache, llvm
from fusestep.backends.cpu.threads import NATIVE, run_in_parallel
from fusestep.backends.interface import (
    UNIFORM_BYTES,
    Field,
    TableKernel,
    Tables,
    address_field,
    position_field,
    row_width,
)
from fusestep.backends.llvm import F32, F64, I1, I8, I16, I32, I64, Function, Word
from fusestep.language.expr import Kind
from fusestep.language.program import BLOCK, Graph, Node, Program, Storage

_SPAN = 2**16 // BLOCK
_ELEMENTS_PER_CLAIM = 2**14  # small tensors are claimed several at a time, to spare the shared counter
_FETCH_AHEAD_BYTES = 1024  # the hardware's own prefetcher stops at each page's end
_FETCH_AHEAD_FROM_BLOCKS = 256
_SERIAL_BELOW = 2**15
_ROWS, _GRADIENTS, _NUMBERS, _OWNERS, _UNIFORMS, _PARTIALS, _ROW_COUNT, _ITEM_COUNT, _NEXT_ITEM, _CLAIM = range(10)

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
        return [values[output] for output in graph.outputs]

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


def _prepare(module: ir.Module, program: Program) -> None:
    """Runs the scalar graph for each row, and advances the counts."""
    code = Function(module, "prepare", 1, exported=True)
    (launch,) = code.args
    lanes = _Lanes(code, 1, F64)
    with code.loop(0, launch[_ROW_COUNT]) as index:
        row = launch[_ROWS] + index * (8 * row_width(program))
        step = code.builder.fadd(code.load(row[Field.COUNT], F32), F32(1)) if program.counted else None

        def read(node: Node) -> ir.Value:
            if node.op == "step":
                return lanes.convert(lanes.splat(step), F64)
            if node.op == "ordinal":
                return lanes.splat(code.builder.sitofp(row[Field.ORDINAL].value, F64))
            first = 0 if node.op == "shared" else row[Field[node.op.upper()]]
            return code.load(launch[_NUMBERS] + (first + int(node.value)) * 8, lanes.vector(F64))

        results = lanes.emit(program.scalars, read)
        uniforms = launch[_UNIFORMS] + index * (UNIFORM_BYTES * len(results))
        for slot, (result, storage) in enumerate(zip(results, program.uniforms, strict=True)):
            code.store(uniforms + slot * UNIFORM_BYTES, lanes.convert(result, _TYPES[storage.dtype], signed=False))
        if program.advances:
            keep = code.builder.extract_element(results[0], I32(0))
            with code.when(launch[_GRADIENTS][index]), code.builder.if_then(keep):
                code.store(row[Field.COUNT], step)
    code.give()


def _blocks(module: ir.Module, program: Program) -> Function:
    """The inner loop: whole blocks at consecutive addresses, of whose lanes the first `valid` count."""
    code = Function(module, "blocks", 7, "noinline")
    pointers, row, uniforms, sums, first_index, count, valid = code.args
    builder, lanes = code.builder, _Lanes(code, BLOCK, _TYPES[program.work.dtype])

    def low_half(word: Word) -> ir.Value:
        return lanes.splat(builder.trunc(word.value, I32))

    iota = lanes.vector(I32)([I32(lane) for lane in range(BLOCK)])
    bases = [pointers[index] for index in range(len(program.buffers))]
    fixed = {("position", k): low_half(row[position_field(program, k)]) for k in program.elements.reads("position")}
    for slot, storage in enumerate(program.uniforms):
        fixed["uniform", slot] = lanes.splat(code.load(uniforms + slot * UNIFORM_BYTES, _TYPES[storage.dtype]))
    totals = [code.variable(lanes.vector(F64)(None)) for _ in program.sums]

    # In a small tensor, what lies ahead is mostly another thread's memory.
    ahead = code.select(count >= _FETCH_AHEAD_FROM_BLOCKS, _FETCH_AHEAD_BYTES, 0)
    with code.loop(0, count) as block:
        addresses = [
            base + block * (buffer.storage.size * (1 if buffer.per_block else BLOCK))
            for base, buffer in zip(bases, program.buffers, strict=True)
        ]

        def read(node: Node, *args: ir.Value) -> ir.Value:
            which = int(node.value)
            if node.op == "load":
                buffer, address = program.buffers[which], addresses[which]
                stored = _TYPES[buffer.storage.dtype]
                if buffer.per_block:
                    value = lanes.splat(code.load(address, stored))
                else:
                    value = code.load(address, lanes.vector(stored))
                    lines = range(0, BLOCK * buffer.storage.size, 64)
                    code.prefetch(*(address + ahead + line for line in lines))
                return lanes.convert(value, lanes.types[node.kind], signed=buffer.storage is not Storage.UINT8)
            if node.op == "index":
                return builder.add(low_half(first_index + block * BLOCK), iota)
            if node.op == "block_max":
                masked = builder.select(builder.icmp_signed("<", iota, low_half(valid)), args[0], iota.type(None))
                return lanes.splat(lanes.intrinsic("vector.reduce.smax", masked, returns=I32))
            return fixed[node.op, which]

        results = lanes.emit(program.elements, read)
        for which, result in zip(program.stores, results, strict=False):
            buffer = program.buffers[which]
            value = lanes.convert(result, _TYPES[buffer.storage.dtype])
            code.store(addresses[which], builder.extract_element(value, I32(0)) if buffer.per_block else value)
        for total, result in zip(totals, results[len(program.stores) :], strict=True):
            wide = lanes.convert(result, F64)
            builder.store(builder.fadd(builder.load(total), builder.fmul(wide, wide)), total)

    for slot, total in enumerate(totals):
        running, vector = code.load(sums + slot * 8, F64), builder.load(total)
        for lane in range(BLOCK):
            running = builder.fadd(running, builder.extract_element(vector, I32(lane)))
        code.store(sums + slot * 8, running)
    code.give()
    return code


def _item(module: ir.Module, program: Program) -> Function:
    """One work item: up to _SPAN blocks of one tensor, a segment at a time."""
    blocks = _blocks(module, program)
    code = Function(module, "item", 2, "noinline")
    launch, item = code.args
    owner = Word(code, code.builder.sext(code.load(launch[_OWNERS] + item * 4, I32), I64))
    row = launch[_ROWS] + owner * (8 * row_width(program))
    uniforms = launch[_UNIFORMS] + owner * (UNIFORM_BYTES * len(program.uniforms))
    sums = launch[_PARTIALS] + item * (8 * len(program.sums))
    for slot in range(len(program.sums)):
        sums[slot] = 0
    bases = [launch[_GRADIENTS][owner], *(row[address_field(index)] for index in range(1, len(program.buffers)))]
    code.give_if(bases[0] == 0)
    if program.uniforms:
        code.give_if(uniforms[0].int32() == 0)

    segment = row[Field.SEGMENT]
    per_segment = (segment + (BLOCK - 1)) // BLOCK
    cursor, pointers = code.stack(1), code.stack(len(bases))
    cursor[0] = (item - row[Field.FIRST_ITEM]) * _SPAN
    end = code.minimum(cursor[0] + _SPAN, row[Field.NUMEL] // segment * per_segment)
    with code.forever():
        block = cursor[0]
        code.give_if(block >= end)
        column = block % per_segment
        count = code.minimum(per_segment - column, end - block)
        start = block // per_segment * segment + column * BLOCK
        length = code.minimum(count * BLOCK, segment - column * BLOCK)
        whole, rest = length // BLOCK, length % BLOCK
        cursor[0] = block + count
        for index, (base, buffer) in enumerate(zip(bases, program.buffers, strict=True)):
            pointers[index] = base + (block if buffer.per_block else start) * buffer.storage.size
        code.call(blocks, pointers, row, uniforms, sums, start, whole, BLOCK)

        # The last, partial block runs on zero-padded copies, so that nothing past the tensor is touched.
        with code.when(rest):
            copies = {}
            for index, buffer in enumerate(program.buffers):
                size = buffer.storage.size
                if buffer.per_block:
                    pointers[index] = pointers[index] + whole * size
                    continue
                original, copy = pointers[index] + whole * (BLOCK * size), code.stack(BLOCK)
                code.store(copy, ir.VectorType(I8, BLOCK * size)(None))
                code.call("memmove", copy, original, rest * size)
                copies[index], pointers[index] = (original, copy, rest * size), copy
            code.call(blocks, pointers, row, uniforms, sums, start + whole * BLOCK, 1, rest)
            for index in program.stores:
                if index in copies:
                    code.call("memmove", *copies[index])
    return code


def _worker(module: ir.Module, program: Program) -> None:
    item = _item(module, program)
    code = Function(module, "worker", 1, exported=True)
    (launch,) = code.args
    with code.forever():
        claim = launch[_CLAIM]
        counter = code.builder.inttoptr((launch + 8 * _NEXT_ITEM).value, I64.as_pointer())
        first = Word(code, code.builder.atomic_rmw("add", counter, claim.value, "monotonic"))
        code.give_if(first >= launch[_ITEM_COUNT])
        with code.loop(first, code.minimum(first + claim, launch[_ITEM_COUNT])) as index:
            code.call(item, launch, index)


def _fold(module: ir.Module, program: Program) -> None:
    """Adds each row's partial sums in order, so that the result does not depend on the threads."""
    code = Function(module, "fold", 1, exported=True)
    (launch,) = code.args
    with code.loop(0, launch[_ROW_COUNT]) as index:
        row = launch[_ROWS] + index * (8 * row_width(program))
        for column, slot in enumerate(program.sums):
            total = code.variable(F64(0))
            with code.loop(row[Field.FIRST_ITEM], row[Field.FIRST_ITEM] + row[Field.ITEMS]) as item:
                partial = code.load(launch[_PARTIALS] + (item * len(program.sums) + column) * 8, F64)
                code.builder.store(code.builder.fadd(code.builder.load(total), partial), total)
            code.store(launch[_NUMBERS] + (row[Field.OWN] + slot) * 8, code.builder.load(total))
    code.give()


def generate(program: Program) -> str:
    module = ir.Module("fusestep")
    if program.uniforms:
        _prepare(module, program)
    _worker(module, program)
    if program.sums:
        _fold(module, program)
    return str(module)


class CpuKernel(TableKernel):
    span = _SPAN

    def __init__(self, program: Program) -> None:
        source = generate(program)
        engine = llvm.build(source)
        self.path = cache.publish(source, ".ll")

        def function(name: str, present: object) -> Any:
            return NATIVE(engine.get_function_address(name)) if present else None

        self._prepare = function("prepare", program.uniforms)
        self._worker = function("worker", True)
        self._fold = function("fold", program.sums)

    def bind(self, tables: Tables, elements: int) -> Callable[[], None]:
        claim = max(1, _ELEMENTS_PER_CLAIM * tables.item_count // max(elements, 1))
        arguments = (ctypes.c_int64 * (_CLAIM + 1))(*tables, 0, claim)
        address = ctypes.addressof(arguments)

        def launch() -> None:
            arguments[_NEXT_ITEM] = 0
            if self._prepare:
                self._prepare(address)
            if elements < _SERIAL_BELOW:
                self._worker(address)
            else:
                run_in_parallel(self._worker, address)
            if self._fold:
                self._fold(address)

        return launch
