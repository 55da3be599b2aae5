"""The CPU kernel of a pass that knows the rows and columns."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from llvmlite import ir

from fusestep.backends.cpu.flat import FETCH_AHEAD_BYTES
from fusestep.backends.cpu.items import find_item, load_uniforms
from fusestep.backends.cpu.lanes import TYPES, Lanes
from fusestep.backends.interface import (
    Tiled,
    View,
    partials_word,
    tile_word,
)
from fusestep.backends.llvm import F64, I32, I64, Function, Word
from fusestep.language.inputs import BLOCK, Storage
from fusestep.language.kinds import Op, Per
from fusestep.language.program import Node, Output, Program
from fusestep.language.reductions import REDUCTIONS

_ITEM_ELEMENTS = 2**16
# A lane adds this few terms one after another, so that rows and columns can be summed in the working precision.
_MOST_COLUMNS, _MOST_ROWS = 4096, 256
_FEWEST_ROWS = 32  # so that a column's partial sums add little traffic
_ROWS_AHEAD = 4  # how early the rows that a sparse gradient lists are fetched


def item_shape(view: View) -> tuple[int, int, int]:
    columns = min(max(view.columns, 1), _MOST_COLUMNS)
    rows = min(max(view.rows, 1), max(_ITEM_ELEMENTS // columns, _FEWEST_ROWS), _MOST_ROWS)
    return max(_ITEM_ELEMENTS // (rows * max(columns, BLOCK)), 1), rows, columns


class _Run(NamedTuple):
    """Up to BLOCK columns of one row."""

    lanes: Lanes
    is_valid: ir.Value | None  # None if all are, and lie side by side

    def _access(self, address: Word, element: ir.Type, stride: Word | None) -> tuple[str, ir.Value]:
        lanes, suffix = self.lanes, f"v{BLOCK}{element.intrinsic_name}"
        if stride is None:
            return f"{suffix}.p0", lanes.code.pointer(address, lanes.vector(element))
        offsets = lanes.builder.mul(lanes.numbered(stride * 0, I64), lanes.splat(stride.value))
        addresses = lanes.builder.add(lanes.splat(address.value), offsets)
        return f"{suffix}.v{BLOCK}p0", lanes.builder.inttoptr(addresses, lanes.vector(element.as_pointer()))

    def load(self, address: Word, element: ir.Type, stride: Word | None = None) -> ir.Value:
        vector = self.lanes.vector(element)
        if self.is_valid is None:
            return self.lanes.code.load(address, vector)
        suffix, where = self._access(address, element, stride)
        name = f"llvm.masked.{Op.LOAD if stride is None else 'gather'}.{suffix}"
        return self.lanes.code.call_external(name, vector, where, I32(1), self.is_valid, vector(None))

    def store(self, address: Word, value: ir.Value, stride: Word | None = None) -> None:
        if self.is_valid is None:
            self.lanes.code.store(address, value)
            return
        suffix, where = self._access(address, value.type.element, stride)
        name = f"llvm.masked.{Op.STORE if stride is None else 'scatter'}.{suffix}"
        self.lanes.code.call_external(name, ir.VoidType(), value, where, I32(1), self.is_valid)


def masked(lanes: Lanes, count: Word) -> _Run:
    return _Run(lanes, lanes.below(lanes.code.minimum(count, BLOCK)))


class ItemWriter:
    def __init__(self, module: ir.Module, program: Program) -> None:
        self._code = code = Function(module, "item", 2, "noinline")
        self._program = program
        self._real = TYPES[program.work.dtype]
        self._lanes = lanes = Lanes(code, BLOCK, self._real)
        self._item = item = find_item(code, program)
        self._size = {word: item.row[tile_word(program, word)] for word in Tiled}
        self._uniforms = load_uniforms(lanes, program, item.uniforms)
        self._partials = {output: item.row[partials_word(program, k)] for k, output in enumerate(program.vector_sums)}
        self._by_row = [output for output in program.vector_sums if program.pers[output.target] is Per.ROW]
        self._by_column = [output for output in program.vector_sums if output not in self._by_row]
        self._totals = {output: code.variable(lanes.neutral(output.op, F64)) for output in program.sums}
        self._totals |= {output: code.variable(lanes.neutral(output.op, self._real)) for output in self._by_row}

    def write(self) -> Function:
        code, lanes, size, number = self._code, self._lanes, self._size, self._item.number
        places, spans = [], []
        for whole, part in (
            (Tiled.COLUMNS, Tiled.ITEM_COLUMNS),
            (Tiled.ROWS, Tiled.ITEM_ROWS),
            (Tiled.MATRICES, Tiled.ITEM_MATRICES),
        ):
            count = code.select(size[whole], (size[whole] + size[part] - 1) // size[part], 1)
            places.append(number % count)
            spans.append((places[-1] * size[part], code.minimum((places[-1] + 1) * size[part], size[whole])))
            number = number // count
        strip, band, _ = places
        columns, rows, matrices = spans
        write_row = self._listed_row if self._program.gathered else self._row
        with code.loop(*matrices) as matrix:
            self._column_partials = (band * size[Tiled.MATRICES] + matrix) * size[Tiled.COLUMNS]
            for output in self._by_column:
                with code.loop(*columns) as column:
                    code.store(self._partial(output, self._column_partials + column), self._real(REDUCTIONS[output.op]))
            with code.loop(*rows) as row:
                write_row(matrix, row, *columns)
                for output in self._by_row:
                    place = (strip * size[Tiled.MATRICES] + matrix) * size[Tiled.ROWS] + row
                    total = self._totals[output]
                    code.store(self._partial(output, place), lanes.fold(output.op, code.builder.load(total)))
                    code.builder.store(lanes.neutral(output.op, self._real), total)
        for slot, output in enumerate(self._program.sums):
            code.store(self._item.sums + slot * 8, lanes.fold(output.op, code.builder.load(self._totals[output])))
        code.return_()
        return code

    def _partial(self, output: Output, place: Word) -> Word:
        return self._partials[output] + place * self._program.work.size

    def _listed_row(self, matrix: Word, row: Word, first: Word, end: Word) -> None:
        """Does `_row` for the parameter's row that this row of a sparse gradient belongs to, if any."""
        code, size = self._code, self._size
        targets = size[Tiled.TARGETS]
        line = targets[row]
        ahead = targets[code.minimum(row + _ROWS_AHEAD, size[Tiled.ROWS] - 1)] * size[Tiled.COLUMNS] + first
        for which in self._program.used:
            if which == 0 or self._program.pers[which] is not Per.ELEMENT:
                continue
            item_size = self._program.buffers[which].storage.size
            with code.loop(0, code.minimum((end - first) * item_size // 64 + 1, 16)) as cache_line:
                code.prefetch(self._item.bases[which] + ahead * item_size + cache_line * 64)
        with code.when(line >= 0):
            self._gradient_shift = size[Tiled.SOURCES][row] - line * size[Tiled.COLUMNS]
            self._row(matrix, line, first, end)

    def _row(self, matrix: Word, row: Word, first: Word, end: Word) -> None:
        code, size = self._code, self._size
        rows, columns, interleaved = size[Tiled.ROWS], size[Tiled.COLUMNS], size[Tiled.INTERLEAVED]
        line = matrix * rows + row
        outer = code.variable(matrix.value)
        with code.when(interleaved > 1):  # a division is slow beside a short row
            code.builder.store((matrix // interleaved * interleaved).value, outer)
        outermost = Word(code, code.builder.load(outer))
        start = (outermost * rows + row * interleaved) * columns + matrix - outermost
        whole = code.select(interleaved == 1, (end - first) // BLOCK, 0)
        for span, is_whole in (((0, whole), True), ((whole, (end - first + (BLOCK - 1)) // BLOCK), False)):
            with code.loop(*span) as block:
                column = first + block * BLOCK
                places = {
                    Per.MATRIX: matrix,
                    Per.ROW: line,
                    Per.COLUMN: matrix * columns + column,
                    Per.BLOCK: line * ((columns + (BLOCK - 1)) // BLOCK) + column // BLOCK,
                    Per.ELEMENT: start + (column if is_whole else column * interleaved),
                }
                run = _Run(self._lanes, None) if is_whole else masked(self._lanes, end - column)
                self._run(run, places, column, line * columns + column)

    def _run(self, run: _Run, places: Mapping[Per, Word], column: Word, index: Word) -> None:
        code, lanes, program = self._code, self._lanes, self._program

        def locate(which: int) -> tuple[Word, ir.Type, Word | None]:
            storage, per = program.buffers[which].storage, program.pers[which]
            stride = self._size[Tiled.INTERLEAVED] * storage.size if per is Per.ELEMENT else None
            place = places[per] + self._gradient_shift if program.gathered and which == 0 else places[per]
            return self._item.bases[which] + place * storage.size, TYPES[storage.dtype], stride

        def read(node: Node, *args: ir.Value) -> ir.Value:
            if node.op is Op.LOAD:
                address, stored, stride = locate(node.value)
                per = program.pers[node.value]
                if per is Per.ELEMENT and run.is_valid is None and not program.gathered:
                    code.prefetch(address + FETCH_AHEAD_BYTES)
                is_one = per not in (Per.ELEMENT, Per.COLUMN)
                value = lanes.splat(code.load(address, stored)) if is_one else run.load(address, stored, stride)
                if program.gathered and node.value == 0:  # to a rule, -0.0 would mean that the row is not listed
                    value = code.builder.fadd(value, value.type(None))
                signed = program.buffers[node.value].storage is not Storage.UINT8
                return lanes.convert(value, lanes.types[node.kind], signed)
            if node.op is Op.INDEX:
                return lanes.numbered(index)
            if node.op is Op.BLOCK_MAX:
                return lanes.spread(lanes.block_max(args[0], run.is_valid))
            return self._uniforms[node.value]

        for output, result in zip(program.elements.outputs, lanes.emit(program.elements, read), strict=True):
            if output in self._totals:
                total = self._totals[output]
                code.builder.store(lanes.accumulate(output.op, code.builder.load(total), result, run.is_valid), total)
            elif output.is_vector:
                address = self._partial(output, self._column_partials + column)
                run.store(address, lanes.accumulate(output.op, run.load(address, self._real), result, None))
            elif program.pers[output.target] is Per.BLOCK:
                address, stored, _ = locate(output.target)
                code.store(address, code.builder.extract_element(lanes.convert(result, stored), I32(0)))
            else:
                address, stored, stride = locate(output.target)
                run.store(address, lanes.convert(result, stored), stride)
