"""Adds up the rows that a sparse gradient lists more than once, in a fixed order, and leaves the others in place.

torch's sort takes a dozen launches, for which the host needs longer than the GPU does for the whole step. This one
takes one launch for 8,192 rows, and one more each time they grow 16-fold. It sorts keys that have a row in their high
bits and its position in the gradient in their low ones. No two are equal, so a key's place is how many are less.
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
_MOST_RUNS = 16  # that one launch merges into one
_SHORTEST_RUN = tl.constexpr(256)
_SORTED_KEYS, _MERGED_KEYS, _ADDED_KEYS = tl.constexpr(8), tl.constexpr(128), tl.constexpr(128)  # by one program
_RUNS_AT_A_TIME, _ROWS_AT_A_TIME, _COLUMNS_AT_A_TIME = tl.constexpr(4), tl.constexpr(16), tl.constexpr(128)
_LAST_KEY = tl.constexpr(2**63 - 1)


@triton.jit
def _words(address):
    return address.to(tl.pointer_type(tl.int64))


@triton.jit
def _keys_at(positions, indices, count, all_rows, bits):
    """Makes keys. Their rows count from 1, and any index that is out of range becomes 0."""
    index = tl.load(_words(indices) + positions, mask=positions < count, other=0)
    row = tl.where((index >= 0) & (index < all_rows), index + 1, 0)
    return tl.where(positions < count, row << bits | positions, _LAST_KEY)


@triton.jit
def _sort_runs(indices, target, count, run, all_rows, bits):
    """Makes the keys, and sorts each `run` of them."""
    first = tl.program_id(0).to(tl.int64) * _SORTED_KEYS
    positions = first + tl.arange(0, _SORTED_KEYS)
    keys = _keys_at(positions, indices, count, all_rows, bits)
    start = first // run * run
    less = tl.full([_SORTED_KEYS, 32], 0, tl.int32)
    at = start
    while at < tl.minimum(start + run, count):
        for warp in tl.static_range(0, _SHORTEST_RUN, 32):
            others = _keys_at(at + warp + tl.arange(0, 32), indices, count, all_rows, bits)
            less -= (others[None, :] - keys[:, None] >> 63).to(tl.int32)  # fewer instructions than a comparison
        at += _SHORTEST_RUN
    tl.store(_words(target) + start + tl.sum(less, 1), keys, mask=positions < count)


@triton.jit
def _merge_runs(source, target, count, run, longer_run):
    """Merges sorted runs into longer ones, by a binary search of each."""
    first = tl.program_id(0).to(tl.int64) * _MERGED_KEYS
    positions = first + tl.arange(0, _MERGED_KEYS)
    keys = tl.load(_words(source) + positions, mask=positions < count, other=0)
    start = first // longer_run * longer_run
    end = tl.minimum(start + longer_run, count)
    less = tl.full([_RUNS_AT_A_TIME, _MERGED_KEYS], 0, tl.int32)
    at = start
    while at < end:
        starts = at + tl.arange(0, _RUNS_AT_A_TIME)[:, None].to(tl.int64) * run
        lengths = tl.maximum(tl.minimum(end - starts, run), 0).to(tl.int32)
        found = tl.full([_RUNS_AT_A_TIME, _MERGED_KEYS], 0, tl.int32)
        step = run.to(tl.int32)
        while step > 0:
            tried = found + step
            others = tl.load(_words(source) + (starts - 1) + tried, mask=tried <= lengths, other=_LAST_KEY)
            found = tl.where(others < keys[None, :], tried, found)
            step >>= 1
        less += found
        at += _RUNS_AT_A_TIME * run.to(tl.int64)
    tl.store(_words(target) + start + tl.sum(less, 0), keys, mask=positions < count)


@triton.jit
def _add_up(keys, values, sums, last, columns, column, bits, DTYPE: tl.constexpr):
    """Adds the rows of `values` that have the index of the key at `last`, and stores them in that row of `sums`."""
    row = tl.load(_words(keys) + last) >> bits
    total = tl.full([_COLUMNS_AT_A_TIME], 0, DTYPE)
    at = last
    while at >= 0:
        places = at - tl.arange(0, _ROWS_AT_A_TIME)[:, None]
        key = tl.load(_words(keys) + places, mask=places >= 0, other=0)
        is_same = key >> bits == row
        terms = values.to(tl.pointer_type(DTYPE)) + (key - (row << bits)) * columns + column[None, :]
        total += tl.sum(tl.load(terms, mask=is_same & (column[None, :] < columns), other=0), 0)
        at = tl.where(tl.min(is_same.to(tl.int32)) > 0, at - _ROWS_AT_A_TIME, -1)
    tl.store(sums.to(tl.pointer_type(DTYPE)) + last * columns + column, total, mask=column < columns)


@triton.jit
def _add_repeats(keys, values, targets, sources, sums, count, columns, item_size, bits):
    """Fills in a `Merged` from the sorted keys. The last of equal rows stands for them all."""
    strips = tl.maximum(tl.cdiv(columns, _COLUMNS_AT_A_TIME), 1)
    strip = tl.program_id(0) % strips
    places = (tl.program_id(0) // strips).to(tl.int64) * _ADDED_KEYS + tl.arange(0, _ADDED_KEYS)
    key = tl.load(_words(keys) + places, mask=places < count, other=0)
    row = key >> bits
    before = tl.load(_words(keys) + places - 1, mask=(places > 0) & (places < count), other=0) >> bits
    after = tl.load(_words(keys) + places + 1, mask=places + 1 < count, other=0) >> bits
    is_last = (row > 0) & (row != after)
    is_repeated = is_last & (row == before)
    if strip == 0:
        in_values, in_sums = (key - (row << bits)) * columns, (sums - values) // item_size + places * columns
        tl.store(_words(targets) + places, tl.where(is_last, row - 1, -1), mask=places < count)
        tl.store(_words(sources) + places, tl.where(is_repeated, in_sums, in_values), mask=places < count)
    column = strip * _COLUMNS_AT_A_TIME + tl.arange(0, _COLUMNS_AT_A_TIME)
    last = tl.max(tl.where(is_repeated, places, -1))
    while last >= 0:
        if item_size == 8:
            _add_up(keys, values, sums, last, columns, column, bits, tl.float64)
        else:
            _add_up(keys, values, sums, last, columns, column, bits, tl.float32)
        last = tl.max(tl.where(is_repeated & (places < last), places, -1))


THREADS = {_sort_runs: 32, _merge_runs: 128, _add_repeats: 128}


class RowMerger:
    """The kernels, compiled for one device."""

    def __init__(self, device: torch.device) -> None:
        self._sort_runs, self._merge_runs, self._add_repeats = (launcher(*each, device) for each in THREADS.items())

    def merge_rows(self, indices: Tensor, values: Tensor, all_rows: int) -> Merged:
        count, columns = values.shape
        bits, item_size = count.bit_length(), values.itemsize
        if count == 0 or bits > 30 or bits + all_rows.bit_length() > 62:  # a place or a key would overflow
            return merging.merge_rows(indices, values, all_rows)
        # One allocation has four arrays of an int64 for each row, and then the sums, of which few are written.
        memory = values.new_empty(count * (32 // item_size + columns))
        keys = memory.data_ptr()
        spare, targets, sources, sums = range(keys + 8 * count, keys + 40 * count, 8 * count)

        run = max(_MOST_COMPARISONS >> (count - 1).bit_length(), _SHORTEST_RUN.value)
        self._sort_runs(-(-count // _SORTED_KEYS.value), indices.data_ptr(), keys, count, run, all_rows, bits)
        while run < count:
            self._merge_runs(-(-count // _MERGED_KEYS.value), keys, spare, count, run, run * _MOST_RUNS)
            keys, spare, run = spare, keys, run * _MOST_RUNS
        programs = -(-count // _ADDED_KEYS.value) * max(-(-columns // _COLUMNS_AT_A_TIME.value), 1)
        self._add_repeats(programs, keys, values.data_ptr(), targets, sources, sums, count, columns, item_size, bits)
        return Merged(values, targets, sources, memory)


row_merger = cache(RowMerger)
