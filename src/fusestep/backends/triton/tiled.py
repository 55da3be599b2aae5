"""The Triton kernel of a pass that knows the rows and columns. A work item is a stack of tiles, down the rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from fusestep.backends.interface import (
    Tiled,
    partials_word,
    tile_word,
)
from fusestep.backends.tiles import Tile
from fusestep.backends.triton.statements import (
    Access,
    accumulate,
    arithmetic,
    branch,
    find_item,
    fold,
    indent,
    loads,
    neutral,
    pointer,
    store_sums,
    stores,
)
from fusestep.language.expr import Per
from fusestep.language.inputs import BLOCK
from fusestep.language.program import Output, Program

_WIDE = 8  # elements in a thread's widest access
_ITEM_ELEMENTS = 2**13
_ROWS_IN_A_PARTIAL_SUM = 64  # so that a column's partial sums add little traffic


class Tiling(NamedTuple):
    threads: int
    shape: tuple[int, int, int]  # matrices, rows, columns
    tiles: int  # in a work item
    registers: int | None = None

    @property
    def item_shape(self) -> tuple[int, int, int]:
        matrices, rows, columns = self.shape
        return matrices, rows * self.tiles, columns


def tiling(program: Program, tile: Tile) -> Tiling:
    streams = sum(
        program.buffers[which].storage.size for which in program.streamed if program.pers[which] is Per.ELEMENT
    )
    threads, size = 128, 2048 if streams <= 4 and not program.blocked else 1024
    columns = max(tile.columns, BLOCK) if program.blocked else tile.columns
    rows = tile.rows or size // columns
    sums_columns = any(program.pers[output.target] is Per.COLUMN for output in program.vector_sums)
    tiles = max(_ITEM_ELEMENTS // size, _ROWS_IN_A_PARTIAL_SUM // rows * sums_columns)
    return Tiling(threads, (max(size // (rows * columns), 1), rows, columns), tiles)


class _Writer:
    """With blocks, the columns are two axes: the blocks, and the elements of each."""

    def __init__(self, program: Program, shape: Tiling) -> None:
        self._program, self._tiling = program, shape
        *outer, columns = shape.shape
        self._size = [*outer, columns // BLOCK, BLOCK] if program.blocked else [*outer, columns]
        self._wide = BLOCK if program.blocked else _WIDE
        self._masked = self._access("element", "valid")
        self._aligned = self._access("wide_element", "wide_valid")

    def _range(self, axis: int) -> str:
        index = ", ".join(":" if each == axis else "None" for each in range(len(self._size)))
        return f"tl.arange(0, {self._size[axis]})[{index}]"

    def _access(self, element: str, valid: str) -> Access:
        places = {
            Per.MATRIX: ("matrix", "matrix_valid"),
            Per.ROW: ("line", "line_valid"),
            Per.COLUMN: ("matrix * columns + column", "column_valid"),
            Per.BLOCK: (f"line * tl.cdiv(columns, {BLOCK}) + block", f"line_valid & (block * {BLOCK} < columns)"),
            Per.ELEMENT: (element, valid),
        }

        def pointers(which: int) -> str:
            per, first = (
                self._program.pers[which],
                pointer(f"address{which}", self._program.buffers[which].storage.dtype),
            )
            # Without this promise, accesses are not 16 bytes wide.
            first = f"tl.multiple_of({first}, 16)" if per is Per.ELEMENT and valid != "valid" else first
            return f"{first} + ({places[per][0]})"

        index = "(line * columns + column).to(tl.int32)"
        return Access([], pointers, lambda which: f", mask={places[self._program.pers[which]][1]}", index, "valid")

    def _by_alignment(self, part: Callable[[Access], list[str]]) -> list[str]:
        """Only the loads and stores depend on it, so terms are added in one order wherever the tensors lie."""
        if not part(self._masked):
            return []
        outer = "(matrix.to(tl.int32) // interleaved * interleaved).to(tl.int64)"
        slow = [
            f"outer = {outer}",
            "element = (outer * rows + in_matrix.to(tl.int64) * interleaved) * columns + (matrix - outer)",
            "element += column.to(tl.int64) * interleaved",
            *part(self._masked),
        ]
        if self._tiling.shape[2] < self._wide:
            return slow
        fast = [
            f"wide_columns = columns // {self._wide} * {self._wide}",
            "wide_element = line * wide_columns + column",
            "wide_valid = line_valid & (column < wide_columns)",
            *part(self._aligned),
        ]
        return branch("aligned", fast, slow)

    def _find_tiles(self) -> list[str]:
        program, (matrices, rows, columns) = self._program, self._tiling.item_shape
        words = (Tiled.MATRICES, Tiled.ROWS, Tiled.COLUMNS, Tiled.INTERLEAVED)
        lines = [f"{word.name.lower()} = tl.load(row + {tile_word(program, word)}).to(tl.int32)" for word in words]
        for k, output in enumerate(program.vector_sums):
            address = f"tl.load(row + {partials_word(program, k)})"
            lines.append(f"partials{k} = {pointer(address, program.buffers[output.target].storage.dtype)}")
        lines += [
            f"aligned = aligned & (columns % {self._wide} == 0) & (interleaved == 1)",
            f"across = tl.maximum(tl.cdiv(columns, {columns}), 1)",
            f"down = tl.maximum(tl.cdiv(rows, {rows}), 1)",
            "strip = own_item.to(tl.int32) % across",
            "band = own_item.to(tl.int32) // across % down",
            f"matrix = (own_item.to(tl.int32) // (across * down)).to(tl.int64) * {matrices} + {self._range(0)}",
        ]
        if program.blocked:
            lines += [
                f"block = strip * {columns // BLOCK} + {self._range(2)}",
                f"column = block * {BLOCK} + {self._range(3)}",
            ]
        else:
            lines.append(f"column = strip * {columns} + {self._range(2)}")
        return [
            *lines,
            "matrix_valid = matrix < matrices",
            "column_valid = matrix_valid & (column < columns)",
            f"at = band * {rows}",
            f"end = at + tl.minimum(rows - at, {rows})",
        ]

    def _term(self, output: Output) -> str:
        return f"tl.where(valid, tl.broadcast_to(e{output.node}, {self._size}), {neutral(output.op)})"

    def lines(self) -> list[str]:
        program, real = self._program, f"tl.{self._program.work.dtype}"
        before, after = loads(program, "e", self._masked, (Per.MATRIX, Per.COLUMN)), []
        tile = [
            f"in_matrix = at + {self._range(1)}",
            "line = matrix * rows + in_matrix",
            "line_valid = matrix_valid & (in_matrix < end)",
            "valid = line_valid & (column < columns)",
            *loads(program, "e", self._masked, (Per.ROW, Per.BLOCK)),
            *self._by_alignment(lambda access: loads(program, "e", access, [Per.ELEMENT])),
            *arithmetic(program, "e", self._masked),
            *self._by_alignment(lambda access: stores(program, "e", access)),
        ]
        for k, output in enumerate(program.sums):
            before.append(f"lanes{k} = tl.full({self._size}, {neutral(output.op)}, tl.float64)")
            tile += [
                f"term = {self._term(output)}.to(tl.float64)",
                f"lanes{k} = {accumulate(output.op, f'lanes{k}', 'term')}",
            ]
        for k, output in enumerate(program.vector_sums):
            op, term = output.op, f"vector_term{k}"
            tile.append(f"{term} = {self._term(output)}")
            if program.pers[output.target] is Per.ROW:
                result = fold(op, accumulate(op, None, term), *range(len(self._size) - 1, 1, -1))
                place = "strip.to(tl.int64) * matrices * rows + line"
                tile.append(f"tl.store(partials{k} + {place}, {result}, mask=line_valid)")
            else:
                before.append(f"vector{k} = tl.full({self._size}, {neutral(op)}, {real})")
                tile.append(f"vector{k} = {accumulate(op, f'vector{k}', term)}")
                place = "(band.to(tl.int64) * matrices + matrix) * columns + column"
                after.append(f"tl.store(partials{k} + {place}, {fold(op, f'vector{k}', 1)}, mask=column_valid)")
        work = [*before, "while at < end:", *indent([*tile, f"at += {self._size[1]}"]), *after]
        return [*find_item(program, backwards=not program.stored), *self._find_tiles(), *store_sums(program, work)]


def elements(program: Program, tile: Tile) -> list[str]:
    return _Writer(program, tiling(program, tile)).lines()
