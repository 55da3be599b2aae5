"""Orders the updates of tensors that share memory, so that they never race."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator

from torch import Tensor

from fusestep.state.strides import extent, is_dense

Span = tuple[int, int, int, bool]
"""A tensor's first address, the one after its last byte, its owner, and whether it is dense.

CPUs and CUDA devices never share an address.
"""


def start_of(tensor: Tensor) -> int:
    """Returns where the tensor's span starts."""
    if tensor.is_mps:  # its data pointer is a buffer object's, plus the offset
        return (tensor.untyped_storage().data_ptr() << 64) + int(tensor.storage_offset()) * tensor.itemsize
    return tensor.data_ptr()


def spans_of(tensor: Tensor, owner: int) -> list[Span]:
    """Returns the tensor's one span, or none if it is empty."""
    start, size = start_of(tensor), extent(tensor)
    return [(start, start + size, owner, is_dense(tensor))] if size else []


def _overlaps(spans: Iterable[Span]) -> Iterator[tuple[int, int, bool]]:
    """Yields the owners of each two spans that overlap, and whether they are sure to share an element.

    Tensors with gaps may lie in each other's, as the columns of one matrix do.
    """
    unfinished: list[Span] = []
    for span in sorted(spans):
        start, _, owner, dense = span
        unfinished = [earlier for earlier in unfinished if earlier[1] > start]
        for other_start, _, other, other_dense in unfinished:
            yield other, owner, (dense and other_dense) or start == other_start
        unfinished.append(span)


def sharing_memory(spans: Iterable[Span]) -> set[int]:
    """Returns the owners that overlap another."""
    return {owner for a, b, _ in _overlaps(spans) for owner in (a, b)}


def overlaps_itself(spans: Iterable[Span]) -> bool:
    """Tells whether two of one owner's spans share an element."""
    return any(is_sure for _, _, is_sure in _overlaps(spans))


class MemoryMap:
    """Gives each owner a turn, after those of the lower owners that it overlaps."""

    def __init__(self, spans: Iterable[Span]) -> None:
        spans = sorted(spans)
        pairs = [(max(a, b), min(a, b)) for a, b, _ in _overlaps(spans)]
        self.is_disjoint = not pairs
        self._starts = [start for start, _, _, _ in spans]
        self._end_of = {start: end for start, end, _, _ in spans}
        self.turns: dict[int, int] = defaultdict(int)
        for later, earlier in sorted(pairs):
            if later != earlier:
                self.turns[later] = max(self.turns[later], self.turns[earlier] + 1)

    def move(self, old: Iterable[Span], new: Iterable[Span]) -> bool:
        """Replaces spans, and returns whether nothing overlaps, before or after. If something does, make a new map."""
        if not self.is_disjoint:
            return False
        starts, end_of = self._starts, self._end_of
        for start, _, _, _ in old:
            del starts[bisect_left(starts, start)], end_of[start]
        for start, end, _, _ in new:
            place = bisect_left(starts, start)
            if (place and end_of[starts[place - 1]] > start) or (place < len(starts) and starts[place] < end):
                return False
            starts[place:place] = (start,)  # unlike insert(), it moves the rest in one copy
            end_of[start] = end
        return True
