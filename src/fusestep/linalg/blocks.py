"""Where the parts and the blocks of a matrix lie."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

ALIGNMENT = 16  # of a padded side, which tensor cores need. Checkpoints depend on it


class Split(NamedTuple):
    """The parts of a fused matrix, such as Q, K and V, that are treated as matrices of their own."""

    split: int | tuple[int, ...] = 1  # how many equal ones, or their sizes
    transposed: bool = False  # whether they are parts of the columns, and not of the rows

    def sizes(self, rows: int, columns: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Returns the parts' heights, and their widths."""
        outputs, split = columns if self.transposed else rows, self.split
        sizes = (outputs // split,) * split if isinstance(split, int) else split
        return ((rows,), sizes) if self.transposed else (sizes, (columns,))

    def problem(self, rows: int, columns: int) -> str | None:
        if tuple(map(sum, self.sizes(rows, columns))) == (rows, columns):
            return None
        return (
            f"split={self.split} does not fit its {f'{columns} columns' if self.transposed else f'{rows} rows'}. "
            "Give it a group whose split divides that number or adds up to it"
        )


def near_equal(sides: Iterable[int], most: int) -> tuple[int, ...]:
    """Cuts each side into the fewest pieces of at most this size. The larger ones come first, as in `tensor_split`."""
    pieces: list[int] = []
    for side in sides:
        count = -(-side // most)
        pieces += [side // count + (index < side % count) for index in range(count)]
    return tuple(pieces)


def _padded(side: int) -> int:
    return -(-side // ALIGNMENT) * ALIGNMENT


class Block(NamedTuple):
    top: int
    left: int
    rows: int
    columns: int


class Blocks(NamedTuple):
    """A grid of blocks, which are numbered row by row. In a batch, each is padded with zeros to one shape."""

    heights: tuple[int, ...]
    widths: tuple[int, ...]

    @property
    def number(self) -> int:
        return len(self.heights) * len(self.widths)

    @property
    def padded(self) -> tuple[int, int]:
        return _padded(max(self.heights, default=0)), _padded(max(self.widths, default=0))

    def each(self) -> Iterator[Block]:
        down, across = (zip(itertools.accumulate(sides, initial=0), sides, strict=False) for sides in self)
        for (top, rows), (left, columns) in itertools.product(down, across):
            yield Block(top, left, rows, columns)
