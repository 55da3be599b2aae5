"""Adds up the rows that a sparse gradient lists more than once, on a GPU and in a fixed order.

torch's sort takes a dozen launches, for which the host needs longer than the GPU does for the whole step. This one
takes one launch for 8,192 rows, and a few for a million. It sorts int64 keys, whose high half is a row's index and
whose low half is its position in the gradient. Each key moves to the place that the number of lesser ones gives.

A common word is listed thousands of times. So that many programs share its sum, the sorted keys are cut into
segments. One launch adds up equal rows within each segment, and another adds the sums of those that span several.
"""

# mypy: disable-error-code="no-untyped-def"

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusestep.backends import merging
from fusestep.backends.interface import Merged
from fusestep.backends.triton.compiler import launcher

_MOST_COMPARISONS = 2**26  # in sorting the first runs, which compares all pairs in each
_MOST_RUNS = 4  # that one launch merges into one
_MOST_LISTED, _MOST_ROWS = 2**26, 2**31 - 3  # so that the lengths of runs, and indices, fit int32
_SHORTEST_RUN = tl.constexpr(256)
_SEGMENT = tl.constexpr(256)  # keys
_MOST_IN_ONE_SEGMENT = 2**13  # for so few keys, another launch would take longer than it saves
# What one program takes.
_SORTED_KEYS = tl.constexpr(16)
_MERGED_KEYS = tl.constexpr(128)
_ADDED_KEYS, _ADDED_COLUMNS = tl.constexpr(64), tl.constexpr(128)


@triton.jit
def _words(address):
    return address.to(tl.pointer_type(tl.int64))


@triton.jit
def _keys_at(positions, indices, count, all_rows):
    """Makes keys. Their rows count from 1, an index that is out of range becomes 0, and padding comes last."""
    index = tl.load(_words(indices) + positions, mask=positions < count, other=0)
    row = tl.where(index.to(tl.uint64) < all_rows.to(tl.uint64), index.to(tl.int32) + 1, 0)
    return tl.where(positions < count, row, 2**31 - 1).to(tl.int64) << 32 | positions.to(tl.uint32).to(tl.int64)


@triton.jit
def _sort_runs(indices, target, count, run, all_rows):
    """Makes the keys, and sorts each `run` of them."""
    count, run = count.to(tl.int32), run.to(tl.int32)
    first = tl.program_id(0) * _SORTED_KEYS
    positions = first + tl.arange(0, _SORTED_KEYS)
    keys = _keys_at(positions, indices, count, all_rows)
    start = first // run * run
    less = tl.full([_SORTED_KEYS, 32], 0, tl.int32)
    at = start
    while at < tl.minimum(start + run, count):
        for warp in tl.static_range(0, _SHORTEST_RUN, 32):
            others = _keys_at(at + warp + tl.arange(0, 32), indices, count, all_rows)
            less -= (others[None, :] - keys[:, None] >> 63).to(tl.int32)  # fewer instructions than a comparison
        at += _SHORTEST_RUN
    tl.store(_words(target) + start + tl.sum(less, 1), keys, mask=positions < count)


@triton.jit
def _merge_runs(source, target, count, run, longer_run):
    """Merges sorted runs into longer ones, by a binary search of the other runs for each key."""
    count, run, longer_run = count.to(tl.int32), run.to(tl.int32), longer_run.to(tl.int32)
    first = tl.program_id(0) * _MERGED_KEYS
    positions = first + tl.arange(0, _MERGED_KEYS)
    keys = tl.load(_words(source) + positions, mask=positions < count, other=0)
    own, start = first // run * run, first // longer_run * longer_run
    less = positions - own
    at = start
    while at < tl.minimum(start + longer_run, count):
        if at != own:
            # Only the high halves are compared. Equal rows of an earlier run have lower positions, so they count.
            high_halves = _words(source + 8 * at.to(tl.int64) - 4)  # counted from 1
            bound = (keys >> 32).to(tl.int32) + (at < own).to(tl.int32)
            length = tl.minimum(count - at, run)
            found = tl.full([_MERGED_KEYS], 0, tl.int32)
            step = run
            while step > 0:
                tried = tl.minimum(found + step, length)
                row = tl.load((high_halves + tried).to(tl.pointer_type(tl.int32)))
                found = tl.where(row < bound, tried, found)
                step >>= 1
            less += found
        at += run
    tl.store(_words(target) + start + less, keys, mask=positions < count)


@triton.jit
def _row_at(keys, places, end):
    """Returns the rows of sorted keys, and 0 for a place that is not in `range(end)`."""
    return tl.load(_words(keys) + places, mask=(places >= 0) & (places < end), other=0) >> 32


@triton.jit
def _add_up(keys, values, sums, first, last, columns, column, DTYPE: tl.constexpr, ROWS: tl.constexpr):
    """Adds the rows of `values` whose keys are in `first..last` and have the last one's index, into `sums[last]`."""
    row = tl.load(_words(keys) + last) >> 32
    total = tl.full([_ADDED_COLUMNS], 0, DTYPE)
    at = last
    while at >= first:
        places = at - tl.arange(0, ROWS)[:, None]
        key = tl.load(_words(keys) + places, mask=places >= first, other=0)
        has_more = _row_at(keys, at - ROWS, last) == row  # loaded now, so that it arrives with the terms
        terms = values.to(tl.pointer_type(DTYPE)) + (key & 0x7FFFFFFF) * columns + column[None, :]
        total += tl.sum(tl.load(terms, mask=(key >> 32 == row) & (column[None, :] < columns), other=0), 0)
        at = tl.where(has_more, at - ROWS, -1)  # Triton has no break
    tl.store(sums.to(tl.pointer_type(DTYPE)) + last.to(tl.int64) * columns + column, total, mask=column < columns)


@triton.jit
def _add_repeats(keys, values, targets, sources, sums, sums_offset, count, segment, columns, item_size):
    """Fills in a `Merged` from the sorted keys, with sums that stop at the start of each `segment` of them.

    The last of equal rows stands for them all. `sums_offset` is where `sums` starts, in elements from `values`.
    """
    strips = tl.cdiv(columns, _ADDED_COLUMNS).to(tl.int32)
    strip = tl.program_id(0) % strips
    start = tl.program_id(0) // strips * _ADDED_KEYS
    places = start + tl.arange(0, _ADDED_KEYS)
    key = tl.load(_words(keys) + places, mask=places < count, other=0)
    row = key >> 32
    is_last = (row > 0) & (row != _row_at(keys, places + 1, count))
    is_repeated = is_last & (row == _row_at(keys, places - 1, count))
    if strip == 0:
        in_values = (key & 0x7FFFFFFF) * columns
        in_sums = sums_offset + places.to(tl.int64) * columns
        tl.store(_words(targets) + places, tl.where(is_last, row - 1, -1), mask=places < count)
        tl.store(_words(sources) + places, tl.where(is_repeated, in_sums, in_values), mask=places < count)
    column = strip * _ADDED_COLUMNS + tl.arange(0, _ADDED_COLUMNS)
    segment = segment.to(tl.int32)
    first = start // segment * segment
    ends_a_sum = is_repeated | ((row > 0) & ~is_last & (places == first + segment - 1))
    last = tl.max(tl.where(ends_a_sum, places, -1))
    while last >= 0:
        if item_size == 8:
            _add_up(keys, values, sums, first, last, columns, column, tl.float64, 16)
        elif _row_at(keys, last - 4, count) != _row_at(keys, last, count):  # most rows are repeated only a few times
            _add_up(keys, values, sums, first, last, columns, column, tl.float32, 4)
        else:
            _add_up(keys, values, sums, first, last, columns, column, tl.float32, 32)
        last = tl.max(tl.where(ends_a_sum & (places < last), places, -1))


@triton.jit
def _add_earlier_sums(keys, sums, first, last, columns, column, DTYPE: tl.constexpr):
    """Adds to `sums[last]` the sums that its row has at the ends of the segments before `first`."""
    row = tl.load(_words(keys) + last) >> 32
    sums = sums.to(tl.pointer_type(DTYPE))
    own = sums + last.to(tl.int64) * columns + column
    total = tl.load(own, mask=column < columns)
    at = first - 1
    while _row_at(keys, at, last) == row:
        places = at - _SEGMENT * tl.arange(0, 16)[:, None]
        is_term = (_row_at(keys, places, last) == row) & (column[None, :] < columns)
        total += tl.sum(tl.load(sums + places.to(tl.int64) * columns + column[None, :], mask=is_term, other=0), 0)
        at -= _SEGMENT * 16
    tl.store(own, total, mask=column < columns)


@triton.jit
def _join_segments(keys, sums, count, columns, item_size):
    """Completes the sum of a row that began in an earlier segment and ends in this program's."""
    strips = tl.cdiv(columns, _ADDED_COLUMNS).to(tl.int32)
    column = tl.program_id(0) % strips * _ADDED_COLUMNS + tl.arange(0, _ADDED_COLUMNS)
    first = tl.program_id(0) // strips * _SEGMENT
    row = _row_at(keys, first, count)
    if (row > 0) & (row == _row_at(keys, first - 1, count)) & (row != _row_at(keys, first + _SEGMENT, count)):
        places = first + tl.arange(0, _SEGMENT)
        last = tl.max(tl.where(_row_at(keys, places, count) == row, places, -1))
        if item_size == 8:
            _add_earlier_sums(keys, sums, first, last, columns, column, tl.float64)
        else:
            _add_earlier_sums(keys, sums, first, last, columns, column, tl.float32)


THREADS = {_sort_runs: 32, _merge_runs: 128, _add_repeats: 128, _join_segments: 128}


class RowMerger:
    """The kernels, compiled for one device."""

    def __init__(self, device: torch.device) -> None:
        self._sort_runs = launcher(_sort_runs, THREADS[_sort_runs], device)
        self._merge_runs = launcher(_merge_runs, THREADS[_merge_runs], device)
        self._add_repeats = launcher(_add_repeats, THREADS[_add_repeats], device)
        self._join_segments = launcher(_join_segments, THREADS[_join_segments], device)

    def merge_rows(self, indices: Tensor, values: Tensor, all_rows: int) -> Merged:
        count, columns = values.shape
        item_size = values.itemsize
        if not count or not columns or count > _MOST_LISTED or all_rows > _MOST_ROWS:
            return merging.merge_rows(indices, values, all_rows)
        # One allocation has four arrays of an int64 for each row, and then the sums, of which few are written.
        # The pass counts on those being aligned to 16 bytes.
        memory = values.new_empty(count * (32 // item_size + columns))
        keys = memory.data_ptr()
        spare, targets, sources, sums = keys + 8 * count, keys + 16 * count, keys + 24 * count, keys + 32 * count

        run = max(_MOST_COMPARISONS >> (count - 1).bit_length(), _SHORTEST_RUN.value)
        self._sort_runs(-(-count // _SORTED_KEYS.value), indices.data_ptr(), keys, count, run, all_rows)
        while run < count:
            self._merge_runs(-(-count // _MERGED_KEYS.value), keys, spare, count, run, run * _MOST_RUNS)
            keys, spare, run = spare, keys, run * _MOST_RUNS

        segment = _SEGMENT.value if count > _MOST_IN_ONE_SEGMENT else count
        strips = -(-columns // _ADDED_COLUMNS.value)
        programs = -(-count // _ADDED_KEYS.value) * strips
        first = values.data_ptr()
        offset = (sums - first) // item_size
        self._add_repeats(programs, keys, first, targets, sources, sums, offset, count, segment, columns, item_size)
        if segment < count:
            self._join_segments(-(-count // segment) * strips, keys, sums, count, columns, item_size)
        return Merged(values, targets, sources, memory)


row_merger = cache(RowMerger)
