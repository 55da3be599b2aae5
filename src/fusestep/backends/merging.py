"""Adds up the rows that a sparse gradient lists more than once, and leaves the others in place."""

from __future__ import annotations

import torch
from torch import Tensor

from fusestep.backends.interface import Merged


def merge_rows(indices: Tensor, values: Tensor, all_rows: int) -> Merged:
    """Does `TableKernel.merge_rows`. It counts the repeated rows, for which it would wait for a GPU."""
    rows, order = indices.view(-1).sort(stable=True)
    columns = values.shape[1]
    is_first, is_last = torch.ones(2, len(rows), dtype=torch.bool, device=rows.device)
    is_first[1:] = is_last[:-1] = rows[1:] != rows[:-1]
    targets = rows.masked_fill(~is_last | (rows < 0) | (rows >= all_rows), -1)
    sources, sums = order * columns, None
    if values.numel() and not is_first.all():
        is_repeated = ~(is_first & is_last)
        sums = torch.embedding_bag(values, order[is_repeated], is_first[is_repeated].nonzero().view(-1))[0]
        offset = (sums.data_ptr() - values.data_ptr()) // values.itemsize
        sources[is_last & is_repeated] = offset + columns * torch.arange(len(sums), device=rows.device)
    return Merged(values, targets.data_ptr(), sources.data_ptr(), (targets, sources, sums))
