"""Sparse gradients: merges the rows that are listed more than once, and launches a pass over just the listed ones."""

from __future__ import annotations

import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.backends import interface
from fusestep.backends.interface import Merged, Row, TableKernel, Tiled, View
from fusestep.runtime.description import cannot_update
from fusestep.runtime.launches import TableLaunch
from fusestep.runtime.params import ParamInfo, Tensors
from fusestep.state.validation import check_indices


def _as_rows(grad: Tensor, param: ParamInfo) -> tuple[Tensor, Tensor]:
    """Returns an index for each row that the gradient lists, and their values as a matrix. Both are contiguous."""
    indices, values = torch_compat.listed_parts(grad if grad.is_sparse else grad.to_sparse_coo())
    dims, count = indices.shape
    if count >= 2**31:  # kernels count rows in int32
        raise cannot_update(param.name, "its sparse gradient lists 2**31 or more rows: coalesce it, or make it dense")
    if dims > 1:
        rows = indices[0]
        for dim in range(1, dims):
            is_inside = (indices[dim] >= 0) & (indices[dim] < grad.shape[dim]) & (rows >= 0)
            rows = torch.where(is_inside, rows * grad.shape[dim] + indices[dim], -1)
        indices = rows
    if values.dim() != 2 or values.dtype is not param.read_dtype or values.is_neg():
        values = values.reshape(count, param.listed_view.columns).to(param.read_dtype).resolve_neg()
    return indices.contiguous(), values.contiguous()


def merge(grad: Tensor, param: ParamInfo, kernel: TableKernel) -> Merged:
    if grad.is_cpu:  # on a GPU that would wait, so rows that are out of range are only left out
        check_indices(grad, param.name)
    return kernel.merge_rows(*_as_rows(grad, param), param.listed_view.rows)


class GatheredLaunch(TableLaunch):
    """Runs over the listed rows of a bucket's one parameter. How many work items it has changes on every step."""

    def bind(self, kernel: TableKernel) -> GatheredLaunch:
        super().bind(kernel)
        self._kernel = kernel
        self._listed = -1  # rows, in the last step
        self._words = self._rows[0, interface.tile_word(self.program, 0) :].data  # quicker than numpy for one word
        return self

    def _view(self, param: ParamInfo) -> View:
        return param.listed_view

    def before_sending(self, tensors: Tensors) -> None:
        super().before_sending(tensors)
        merged = tensors.grads[self._params[0].index]
        assert isinstance(merged, Merged)
        self._words[Tiled.TARGETS], self._words[Tiled.SOURCES] = merged.targets, merged.sources
        self._table.rows_changed = True
        if (listed := merged.values.shape[0]) != self._listed:
            self._resize(listed)

    def _resize(self, listed: int) -> None:
        self._listed = -1  # until it is done, in case of an interruption
        words = self._words
        words[Tiled.ROWS] = listed
        down, across = -(-listed // words[Tiled.ITEM_ROWS]), -(-words[Tiled.COLUMNS] // words[Tiled.ITEM_COLUMNS])
        self._rows[0, Row.ITEMS] = items = max(down, 1) * max(across, 1)
        if items > self._tables.item_count:  # rows are listed more often than there are rows
            sizes = 4 * 2 * items, 8 * 2 * items * len(self.program.sums)
            memory = (torch.zeros(size, dtype=torch.uint8, device=self._table.device) for size in sizes)
            item_rows, partials = map(self._table.keep, memory)
            self._tables = self._tables._replace(item_rows=item_rows, partials=partials, item_count=2 * items)
        elements = listed * words[Tiled.COLUMNS]
        self._launches = self._kernel.bind(self._tables._replace(item_count=items), elements, self.program.kernels)
        self._listed = listed
