"""Sparse gradients: merges the rows that are listed more than once, and launches a pass over just the listed ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.backends import interface
from fusestep.backends.interface import Call, Row, TableKernel, Tiled, View
from fusestep.runtime.launches import TableLaunch
from fusestep.runtime.params import Param, Tensors


class Merged(NamedTuple):
    rows: Tensor  # sorted
    values: Tensor  # the last of equal rows has their sum


def merge(grad: Tensor, view: View, dtype: torch.dtype) -> Merged:
    """Unlike `coalesce()`, this never asks how many different rows there are, so it does not wait for the GPU."""
    indices, values = torch_compat.listed_parts(grad.detach().to_sparse_coo())
    rows = indices[0]
    for index, size in zip(indices[1:], grad.shape[1:], strict=False):
        rows = rows * size + index
    rows, order = rows.sort(stable=True)
    values = values.reshape(len(rows), view.columns).to(dtype)
    if values.numel():  # each bag starts where its row's first does, so all but the last of equal ones are empty
        values = torch.nn.functional.embedding_bag(order, values, torch.searchsorted(rows, rows), mode="sum")
    return Merged(rows, values)


class GatheredLaunch(TableLaunch):
    """For a bucket of one parameter. How many work items it has changes on every step."""

    def bind(self, kernel: TableKernel) -> GatheredLaunch:
        super().bind(kernel)
        self._kernel, self._capacity = kernel, self._tables.item_count
        self._items: int = 0
        self._elements: int = 0
        self._words = self._rows[0, interface.tile_word(self.program, 0) :]
        self._words[Tiled.ALL_ROWS] = self._words[Tiled.ROWS]
        return self

    def _view(self, param: Param) -> View:
        return param.listed_view

    def before_sending(self, tensors: Tensors) -> None:
        super().before_sending(tensors)
        merged, words = tensors.grads[self._params[0].index], self._words
        assert isinstance(merged, Merged)
        words[Tiled.ROWS], words[Tiled.LISTED] = len(merged.rows), merged.rows.data_ptr()
        down, across = -(-words[Tiled.ROWS : Tiled.COLUMNS + 1] // words[Tiled.ITEM_ROWS : Tiled.ITEM_COLUMNS + 1])
        self._rows[0, Row.ITEMS] = self._items = max(int(down), 1) * max(int(across), 1)
        self._elements, self._table.rows_changed = merged.values.numel(), True
        if self._items > self._capacity:  # rows are listed more often than there are rows
            self._capacity = 2 * self._items
            sizes = 4 * self._capacity, 8 * self._capacity * len(self.program.sums)
            memory = (torch.zeros(size, dtype=torch.uint8, device=self._table.device) for size in sizes)
            item_rows, partials = map(self._table.keep, memory)
            self._tables = self._tables._replace(item_rows=item_rows, partials=partials)

    def _launches_now(self, tensors: Tensors) -> Sequence[Call]:
        return self._kernel.bind(self._tables._replace(item_count=self._items), self._elements, self.program.kernels)()
