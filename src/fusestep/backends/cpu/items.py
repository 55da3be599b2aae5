"""What a kernel is launched with, and how it finds a work item's tensor."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from llvmlite import ir

from fusestep.backends.cpu.lanes import TYPES, Lanes
from fusestep.backends.interface import (
    UNIFORM_BYTES,
    Row,
    buffer_word,
    row_width,
)
from fusestep.backends.llvm import F64, I32, I64, Function, Word
from fusestep.language.program import Program
from fusestep.language.reductions import REDUCTIONS


class LaunchWord(IntEnum):
    """Each function takes the address of these words: the `Tables`, then what the threads share out the items with."""

    ROWS, GRADIENTS, ITEM_ROWS, UNIFORMS, PARTIALS, VECTOR_ITEMS, ROW_COUNT, ITEM_COUNT, VECTOR_ITEM_COUNT = range(9)
    NEXT_ITEM = 9
    ITEMS_PER_CLAIM = 10


class Item(NamedTuple):
    number: Word  # among its tensor's
    row: Word
    uniforms: Word
    sums: Word
    bases: dict[int, Word]  # by buffer


def find_item(code: Function, program: Program) -> Item:
    """Starts a function of the launch and an item's number, and returns from it if the pass does not apply."""
    launch, item = code.args
    index = Word(code, code.builder.sext(code.load(launch[LaunchWord.ITEM_ROWS] + item * 4, I32), I64))
    row = launch[LaunchWord.ROWS] + index * (8 * row_width(program))
    uniforms = launch[LaunchWord.UNIFORMS] + index * (UNIFORM_BYTES * len(program.uniforms))
    sums = launch[LaunchWord.PARTIALS] + item * (8 * len(program.sums))
    gradient = launch[LaunchWord.GRADIENTS][index]
    code.return_if(gradient == 0)
    for slot, output in enumerate(program.sums):
        code.store(sums + slot * 8, F64(REDUCTIONS[output.op]))
    if program.uniforms:
        code.return_if(uniforms[0].int32() == 0)
    bases = {which: row[buffer_word(which)] if which else gradient for which in program.streamed}
    return Item(item - row[Row.FIRST_ITEM], row, uniforms, sums, bases)


def load_uniforms(lanes: Lanes, program: Program, uniforms: Word) -> list[ir.Value]:
    slots = enumerate(program.uniforms)
    return [lanes.splat(lanes.code.load(uniforms + slot * UNIFORM_BYTES, TYPES[each.dtype])) for slot, each in slots]
