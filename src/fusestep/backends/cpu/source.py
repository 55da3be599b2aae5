"""Writes a program as LLVM vector code."""

from __future__ import annotations

from llvmlite import ir

from fusestep.backends.cpu import flat, tiled
from fusestep.backends.cpu.items import LaunchWord
from fusestep.backends.cpu.lanes import TYPES, Lanes
from fusestep.backends.interface import (
    UNIFORM_BYTES,
    VECTOR_ITEM,
    Row,
    VectorItem,
    buffer_word,
    field_word,
    number_word,
    row_width,
)
from fusestep.backends.llvm import F64, I1, I32, I64, Function, Word
from fusestep.language.inputs import BLOCK
from fusestep.language.kinds import Kind, Op
from fusestep.language.program import Node, Program
from fusestep.language.reductions import REDUCTIONS


def _scalars(module: ir.Module, program: Program) -> None:
    code = Function(module, "scalars", 1, exported=True)
    (launch,) = code.args
    lanes = Lanes(code, 1, F64)
    with code.loop(0, launch[LaunchWord.ROW_COUNT]) as index, code.when(launch[LaunchWord.GRADIENTS][index]):
        row = launch[LaunchWord.ROWS] + index * (8 * row_width(program))
        uniforms = launch[LaunchWord.UNIFORMS] + index * (UNIFORM_BYTES * len(program.uniforms))

        def place(op: Op, which: int) -> tuple[Word, ir.Type]:
            if op is Op.UNIFORM:
                return uniforms + which * UNIFORM_BYTES, TYPES[program.uniforms[which].dtype]
            if op is Op.NUMBER:
                return row[number_word(program, which)], F64
            return row[buffer_word(which)], TYPES[program.buffers[which].storage.dtype]

        def read(node: Node) -> ir.Value:
            if node.op is Op.FIELD:
                word = row[field_word(program, node.value)].value
                value = code.builder.sitofp(word, F64) if node.kind is Kind.REAL else word
            else:
                value = code.load(*place(node.op, node.value))
            return lanes.convert(lanes.splat(value), lanes.types[node.kind])

        results = lanes.emit(program.scalars, read)
        applies = code.builder.extract_element(results[0], I32(0))
        for output, result in zip(program.scalars.outputs, results, strict=True):
            address, element = place(output.op, output.target)
            with code.builder.if_then(applies if output.op is Op.STORE else I1(1)):
                code.store(address, lanes.convert(result, element, signed=False))
    code.return_()


def _elements(module: ir.Module, program: Program) -> None:
    item = tiled.ItemWriter(module, program).write() if program.tiled else flat.item(module, program)
    code = Function(module, "elements", 1, exported=True)
    (launch,) = code.args
    with code.forever():
        claim = launch[LaunchWord.ITEMS_PER_CLAIM]
        counter = code.pointer(launch + 8 * LaunchWord.NEXT_ITEM, I64)
        first = Word(code, code.builder.atomic_rmw("add", counter, claim.value, "monotonic"))
        code.return_if(first >= launch[LaunchWord.ITEM_COUNT])
        with code.loop(first, code.minimum(first + claim, launch[LaunchWord.ITEM_COUNT])) as index:
            code.call(item, launch, index)


def _sums(module: ir.Module, program: Program) -> None:
    """Adds each row's partial sums in order, so that the result does not depend on the threads."""
    code = Function(module, "sums", 1, exported=True)
    (launch,) = code.args
    lanes = Lanes(code, 1, F64)
    with code.loop(0, launch[LaunchWord.ROW_COUNT]) as index, code.when(launch[LaunchWord.GRADIENTS][index]):
        row = launch[LaunchWord.ROWS] + index * (8 * row_width(program))
        for column, output in enumerate(program.sums):
            total = code.variable(F64(REDUCTIONS[output.op]))
            with code.loop(row[Row.FIRST_ITEM], row[Row.FIRST_ITEM] + row[Row.ITEMS]) as item:
                partial = code.load(launch[LaunchWord.PARTIALS] + (item * len(program.sums) + column) * 8, F64)
                code.builder.store(lanes.combine(output.op, code.builder.load(total), partial), total)
            code.store(row[number_word(program, output.target)], code.builder.load(total))
    code.return_()


def _vector_sums(module: ir.Module, program: Program) -> None:
    code = Function(module, "vector_sums", 1, exported=True)
    (launch,) = code.args
    real, size = TYPES[program.work.dtype], program.work.size
    builder, lanes = code.builder, Lanes(code, BLOCK, real)
    with code.loop(0, launch[LaunchWord.VECTOR_ITEM_COUNT]) as index:
        record = launch[LaunchWord.VECTOR_ITEMS] + index * (8 * len(VectorItem))
        source, target, length, partials, start, is_max = (record[word] for word in VectorItem)
        with code.loop(0, (code.minimum(length - start, VECTOR_ITEM) + (BLOCK - 1)) // BLOCK) as block:
            first = start + block * BLOCK
            run = tiled.masked(lanes, length - first)
            totals = {op: code.variable(lanes.neutral(op, F64)) for op in (Op.AMAX, Op.SUM)}
            with code.loop(0, partials) as partial:
                term = run.load(source[0] + (partial * length + first) * size, real)
                for op, total in totals.items():
                    builder.store(lanes.accumulate(op, builder.load(total), term, None), total)
            result = builder.select(code.truth(is_max), *map(builder.load, totals.values()))
            run.store(target[0] + first * size, lanes.convert(result, real))
    code.return_()


def generate(program: Program) -> str:
    """Defines the functions that `program.kernels` names."""
    module = ir.Module("fusestep")
    writers = {"scalars": _scalars, "elements": _elements, "sums": _sums, "vector_sums": _vector_sums}
    for name in program.kernels:
        writers[name](module, program)
    return str(module)
