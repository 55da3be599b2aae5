"""Adds up the rows that a sparse gradient lists more than once, in plain torch."""

from __future__ import annotations

import torch
from torch import Tensor

from fusestep.backends.interface import Merged


def merge_rows(indices: Tensor, values: Tensor, all_rows: int) -> Merged:
    """Does `TableKernel.merge_rows`. Unlike `coalesce()`, it never counts the rows, so it does not wait for a GPU."""
    rows, order = indices.view(-1).sort(stable=True)
    if values.numel():  # each bag starts where its row's first does, so all but the last of equal ones are empty
        values = torch.embedding_bag(values, order, torch.searchsorted(rows, rows))[0]
    is_left_out = (rows < 0) | (rows >= all_rows)
    is_left_out[:-1] |= rows[:-1] == rows[1:]
    targets = rows.masked_fill(is_left_out, -1)
    sources = torch.arange(len(rows), device=rows.device) * values.shape[1]
    return Merged(values, targets.data_ptr(), sources.data_ptr(), (targets, sources))
