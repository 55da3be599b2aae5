"""Sorts shapes into the few kinds that a GPU's tiled kernels are compiled for."""

from typing import NamedTuple

from fusestep.backends.interface import View

WIDEST = 256
_SMALL_MATRIX = 1024  # elements


class Tile(NamedTuple):
    columns: int
    rows: int | None = None  # set if matrices are so small that a tile takes several
    interleaved: bool = False


def _power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def tile_for(view: View) -> Tile:
    rows, columns = _power_of_two(view.rows), min(_power_of_two(view.columns), WIDEST)
    return Tile(columns, rows if view.matrices > 1 and rows * columns < _SMALL_MATRIX else None, view.interleaved > 1)
