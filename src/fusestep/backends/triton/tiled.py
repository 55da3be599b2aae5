"""The Triton kernel of a pass that knows the rows and columns. A work item is a stack of tiles, down the rows."""

from __future__ import annotations

import math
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
    add_squares,
    arithmetic,
    branch,
    find_item,
    fold,
    if_it_applies,
    indent,
    is_scaled,
    loads,
    neutral,
    no_squares,
    pointer,
    store_partials,
    stores,
    summand,
    widest_load,
)
from fusestep.language.inputs import BLOCK
from fusestep.language.kinds import Op, Per
from fusestep.language.program import Output, Program

_WIDE = 8  # elements in a thread's widest access
_TILE_ELEMENTS, _ITEM_ELEMENTS = 2**9, 2**12
THREADS = 32  # one warp sums a row with no barrier
_ROWS_IN_A_PARTIAL_SUM = 64  # so that a column's partial sums add little traffic


class Tiling(NamedTuple):
    shape: tuple[int, int, int]  # matrices, rows, columns
    tiles: int  # in a work item

    @property
    def item_shape(self) -> tuple[int, int, int]:
        matrices, rows, columns = self.shape
        return matrices, rows * self.tiles, columns


def tiling(program: Program, tile: Tile) -> Tiling:
    columns = max(tile.columns, BLOCK) if program.blocked else tile.columns
    rows = tile.rows or _TILE_ELEMENTS // columns
    sums_columns = any(program.pers[output.target] is Per.COLUMN for output in program.vector_sums)
    tiles = _ITEM_ELEMENTS // _TILE_ELEMENTS
    if sums_columns:
        tiles = max(tiles, _ROWS_IN_A_PARTIAL_SUM // rows)
    return Tiling((max(_TILE_ELEMENTS // (rows * columns), 1), rows, columns), tiles)


class Writer:
    """Writes the kernel. With blocks, the columns are two axes: the blocks, and the elements of each."""

    def __init__(self, program: Program, tile: Tile) -> None:
        self._program, self._interleaved = program, tile.interleaved
        self._tiling = tiling(program, tile)
        *outer, columns = self._tiling.shape
        self._size = [*outer, columns // BLOCK, BLOCK] if program.blocked else [*outer, columns]
        self._wide = BLOCK if program.blocked else _WIDE
        self._can_be_wide = columns >= self._wide and not tile.interleaved
        # Branches that differed in nothing but their operands would be merged into the narrow one.
        self._masked = self._access('valid, eviction_policy="evict_last"' if self._can_be_wide else "valid")
        self._aligned = self._access("wide_valid")

    def _range(self, axis: int) -> str:
        index = ", ".join(":" if each == axis else "None" for each in range(len(self._size)))
        return f"tl.arange(0, {self._size[axis]})[{index}]"

    def _access(self, valid: str) -> Access:
        places = {
            Per.MATRIX: ("matrix", "matrix_valid"),
            Per.ROW: ("line", "line_valid"),
            Per.COLUMN: ("matrix * columns + column", "column_valid"),
            Per.BLOCK: (f"line * tl.cdiv(columns, {BLOCK}) + block", f"line_valid & (block * {BLOCK} < columns)"),
            Per.ELEMENT: ("element", valid),
        }

        def pointers(which: int) -> str:
            per = self._program.pers[which]
            offset = places[per][0]
            if self._program.gathered and which == 0:
                offset = "source + column"
            place = f"{pointer(f'address{which}', self._program.buffers[which].storage.dtype)} + ({offset})"
            promise = [1] * (len(self._size) - 1) + [16]
            return f"tl.multiple_of({place}, {promise})" if per is Per.ELEMENT and self._can_be_wide else place

        index = "(line * columns + column).to(tl.int32)"
        return Access([], pointers, lambda which: f", mask={places[self._program.pers[which]][1]}", index, "valid")

    def _find_lines(self) -> list[str]:
        """Finds the tile's lines. A line is a row, counted through all the matrices."""
        if not self._program.gathered:
            return ["line = matrix * rows + in_matrix", "line_valid = matrix_valid & (in_matrix < end)"]
        return [
            "line = tl.load(targets + in_matrix, mask=in_matrix < end, other=-1)",
            "source = tl.load(sources + in_matrix, mask=in_matrix < end, other=0)",
            "line_valid = matrix_valid & (line >= 0)",
        ]

    def _find_elements(self) -> list[str]:
        if self._interleaved:
            outer = "(matrix.to(tl.int32) // interleaved * interleaved).to(tl.int64)"
            start = f"({outer} * rows + in_matrix.to(tl.int64) * interleaved) * columns + matrix - {outer}"
            return [f"element = {start} + column.to(tl.int64) * interleaved"]
        return [
            "element = line * columns + column",
            f"wide_valid = line_valid & (column < columns // {self._wide} * {self._wide})",
        ]

    def _by_alignment(self, part: Callable[[Access], list[str]]) -> list[str]:
        """Branches between wide and narrow accesses.

        Both branches promise alignment, so that Triton deals the elements out to the threads in one way, and terms
        are added in one order wherever the tensors lie. Only a mask that changes in wide steps makes an access wide.
        """
        return branch("aligned", part(self._aligned), part(self._masked)) if self._can_be_wide else part(self._masked)

    def _find_tiles(self) -> list[str]:
        program = self._program
        matrices, rows, columns = self._tiling.item_shape
        words = (Tiled.MATRICES, Tiled.ROWS, Tiled.COLUMNS, Tiled.INTERLEAVED)
        lines = [f"{word.name.lower()} = tl.load(row + {tile_word(program, word)}).to(tl.int32)" for word in words]
        if program.gathered:
            for word in (Tiled.TARGETS, Tiled.SOURCES):
                address = f"tl.load(row + {tile_word(program, word)})"
                lines.append(f"{word.name.lower()} = {pointer(address, 'int64')}")
        for k, output in enumerate(program.vector_sums):
            address = f"tl.load(row + {partials_word(program, k)})"
            lines.append(f"partials{k} = {pointer(address, program.buffers[output.target].storage.dtype)}")
        lines += [
            f"aligned = aligned & (columns % {self._wide} == 0)",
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

    def _without_negative_zeros(self) -> list[str]:
        """Makes a listed row of -0.0 into +0.0, as a sum of rows would. To a rule, -0.0 means that it is not listed."""
        return ["ein0 += 0.0"] if self._program.gathered and 0 in self._program.elements.reads(Op.LOAD) else []

    def _term(self, output: Output) -> str:
        return f"tl.where(valid, tl.broadcast_to(e{output.node}, {self._size}), {neutral(output.op)})"

    def lines(self) -> list[str]:
        program = self._program
        before = loads(program, "e", self._masked, (Per.MATRIX, Per.COLUMN))
        after = []
        tile = [
            f"in_matrix = at + {self._range(1)}",
            *self._find_lines(),
            "valid = line_valid & (column < columns)",
            *self._find_elements(),
            *loads(program, "e", self._masked, (Per.ROW, Per.BLOCK)),
            *self._by_alignment(lambda access: loads(program, "e", access, [Per.ELEMENT])),
            *self._without_negative_zeros(),
            *arithmetic(program, "e", self._masked),
            *self._by_alignment(lambda access: stores(program, "e", access)),
        ]
        for k, output in enumerate(program.sums):
            if is_scaled(program, output.op):
                run = widest_load(program) if self._can_be_wide else 1
                first = no_squares(k, THREADS)
                add = add_squares(program, k, f"term{k}", run, math.prod(self._tiling.item_shape) // THREADS)
            else:
                first = f"lanes{k} = tl.full({self._size}, {neutral(output.op)}, tl.{program.work.dtype})"
                add = f"lanes{k} = {accumulate(output.op, f'lanes{k}', f'term{k}')}"
            before.append(first)
            tile += [f"term{k} = {self._term(output)}", add]
        for k, output in enumerate(program.vector_sums):
            op, term = output.op, f"vector_term{k}"
            tile.append(f"{term} = {self._term(output)}")
            if program.pers[output.target] is Per.ROW:
                result = fold(op, summand(op, term), *range(len(self._size) - 1, 1, -1))
                place = "strip.to(tl.int64) * matrices * rows + line"
                tile.append(f"tl.store(partials{k} + {place}, {result}, mask=line_valid)")
            else:
                before.append(f"vector{k} = tl.full({self._size}, {neutral(op)}, tl.{program.work.dtype})")
                tile.append(f"vector{k} = {accumulate(op, f'vector{k}', term)}")
                place = "(band.to(tl.int64) * matrices + matrix) * columns + column"
                after.append(f"tl.store(partials{k} + {place}, {fold(op, f'vector{k}', 1)}, mask=column_valid)")
        work = [*before, "while at < end:", *indent([*tile, f"at += {self._size[1]}"]), *after]
        work = if_it_applies(program, [*work, *store_partials(program)])
        return [*find_item(program, backwards=not program.stored), *self._find_tiles(), *work]
