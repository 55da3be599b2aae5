"""Merging a sparse gradient's repeated rows, against `index_add`."""

from unittest import mock

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fusestep.backends import merging as merging_in_torch

merging = pytest.importorskip("fusestep.backends.triton.merging")
DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def read(merged, address, count, dtype):
    """Returns the elements at an address, which must all be inside the values or the merge's own memory."""
    memory = [merged.memory] if isinstance(merged.memory, torch.Tensor) else merged.memory
    for tensor in (merged.values, *(each for each in memory if each is not None)):
        start = address - tensor.data_ptr()
        if 0 <= start <= tensor.nbytes - count * dtype.itemsize:
            return tensor.view(-1).view(torch.uint8)[start:][: count * dtype.itemsize].cpu().clone().view(dtype)
    raise AssertionError("the address is in neither")


def check_merge(way, indices, columns, all_rows, dtype, offset=0):
    count = len(indices)
    memory = torch.randint(-8, 9, (offset + count * columns,)).to(dtype)  # whose sums are exact
    values = memory[offset:].view(count, columns)
    inside = (indices >= 0) & (indices < all_rows)
    rows, places = indices[inside].unique(return_inverse=True)
    wanted = torch.zeros(len(rows), columns, dtype=dtype).index_add(0, places, values[inside])

    on_device = memory.to(DEVICE, copy=True)[offset:].view(count, columns)
    with mock.patch.multiple(merging, _MOST_COMPARISONS=1, _MOST_RUNS=2, _MOST_IN_ONE_SEGMENT=256):  # as with many rows
        merger = merging.row_merger(DEVICE) if way == "triton" else merging_in_torch
        merged = merger.merge_rows(indices.to(DEVICE), on_device, all_rows)

    targets, sources = (read(merged, address, count, torch.int64) for address in (merged.targets, merged.sources))
    assert targets[targets != -1].tolist() == rows.tolist()
    for source, total in zip(sources[targets != -1].tolist(), wanted, strict=True):
        address = merged.values.data_ptr() + source * dtype.itemsize
        assert torch.equal(read(merged, address, columns, dtype), total)
        if offset == 0 and columns % 8 == 0:  # the pass then loads 16 bytes at a time
            assert address % 16 == 0
    assert torch.equal(on_device.cpu(), values)


@pytest.mark.parametrize("way", ["triton", "torch"])
@settings(max_examples=12)
@given(
    count=st.integers(1, 70) | st.sampled_from([255, 256, 257]),
    distinct=st.integers(1, 12),
    columns=st.sampled_from([1, 3, 8, 128, 131]),
    all_rows=st.sampled_from([1, 2, 1000, 2**31 - 3]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    offset=st.integers(0, 3),
    seed=st.integers(0, 99),
)
@example(count=520, distinct=9, columns=8, all_rows=2**31 - 3, dtype=torch.float32, offset=0, seed=0)
def test_each_row_is_updated_once_with_its_sum(way, count, distinct, columns, all_rows, dtype, offset, seed):
    torch.manual_seed(seed)
    edges = torch.tensor([0, all_rows - 1, all_rows, -1, 2**32, -(2**63)])
    choices = torch.cat([torch.randint(all_rows, (distinct,)), edges])
    indices = choices[torch.randint(len(choices), (count,))]
    check_merge(way, indices, columns, all_rows, dtype, offset)


# The lengths of the rows' runs among the sorted keys, whose segments have 256.
@pytest.mark.parametrize(
    ("lengths", "columns", "dtype"),
    [
        ([255, 2, 255, 256, 1], 131, torch.float32),
        ([256, 257, 3], 3, torch.float64),
        ([5, 18 * 256, 2], 8, torch.float32),
    ],
    ids=str,
)
def test_a_row_that_spans_segments(lengths, columns, dtype):
    indices = torch.repeat_interleave(torch.tensor(lengths))
    check_merge("triton", indices[torch.randperm(len(indices))], columns, len(lengths), dtype)
