"""The check, in Python."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fusestep import torch_compat
from fusestep.sharding.placements import Sharding
from fusestep.state.strides import is_backed, same_strides

# What stands in the place of a gradient's address.
ABSENT = 0
IRREGULAR = -1  # it is not laid out like its parameter, or is not of the expected kind
CHANGED = -2  # the parameter or its state is not as recorded
NO_ADDRESS = 16  # a gradient that is there, but is empty or is not read by address

Addresses = NDArray[np.int64]
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def fingerprint(tensor: Any) -> tuple[Any, ...]:
    if type(tensor) in _PLAIN_TYPES and tensor.layout is torch.strided:
        sign = tensor.is_neg() or tensor.is_conj()
        try:
            return (
                tensor.shape,
                tensor.stride(),
                tensor.dtype,
                sign,
                tensor.data_ptr(),
                tensor.untyped_storage().nbytes(),
            )
        except RuntimeError:  # it has no storage
            pass
    if not isinstance(tensor, Tensor):
        return ()
    shard = torch_compat.local(tensor)
    facts = (id(tensor), torch_compat.dispatch_keys(shard), shard.dtype, shard.device, shard.shape)
    if not torch_compat.has_memory(shard):
        return facts
    return (*facts, shard.stride(), shard.data_ptr(), shard.untyped_storage().nbytes())


def gradient_address(weight: Tensor, grad: Any, dtype: torch.dtype | None) -> int:
    if dtype is None or not isinstance(grad, Tensor):
        return IRREGULAR
    if type(weight) not in _PLAIN_TYPES or type(grad) is not Tensor:
        if Sharding.of(weight) != Sharding.of(grad):
            return IRREGULAR
        weight, grad = torch_compat.local(weight), getattr(grad, torch_compat.LOCAL_TENSOR, grad)
    if (grad.dtype, grad.device, grad.shape) != (dtype, weight.device, weight.shape) or not torch_compat.is_plain(grad):
        return IRREGULAR
    if not same_strides(grad, weight.stride()) or not is_backed(grad):
        return IRREGULAR
    return grad.data_ptr() if grad.numel() else NO_ADDRESS


@dataclass
class Record:
    """What a parameter and its declared state looked like. It keeps none of them alive."""

    facts: Any
    grad_dtype: torch.dtype | None

    @staticmethod
    def of(tensors: Iterable[Tensor], grad_dtype: torch.dtype | None) -> Record:
        return Record(list(map(fingerprint, tensors)), grad_dtype)


class Guard:
    """Watches one bucket. Only `watch` changes what it expects, so an interrupted check cannot hide a change.

    Its methods take the fields of a `Tensors`.
    """

    def __init__(self, indices: Sequence[int], keys: Sequence[str], rival_keys: Sequence[str], addresses: Addresses):
        """Each row's state must have `keys`, and none of `rival_keys`. Its gradient's address goes in `addresses`."""
        self._indices, self._keys, self._rival_keys, self._addresses = indices, keys, rival_keys, addresses
        self._records: list[Record | None] = [None] * len(indices)
        self._in_python: list[int] = []  # the rows that the last check looked at here

    def watch(self, row: int, record: Record | None) -> None:
        self._records[row] = record

    def check(
        self, weights: list[Any], grads: list[Any], state: Any, keys: list[Any]
    ) -> tuple[int, list[int], list[int]]:
        """Returns how many rows have a gradient and, of those, which have CHANGED and which are IRREGULAR."""
        self._addresses[:] = ABSENT
        self._in_python = [row for row, index in enumerate(self._indices) if grads[index] is not None]
        return len(self._in_python), *self._check_rows(weights, grads, state, keys)

    def _check_rows(
        self, weights: list[Any], grads: list[Any], state: Any, keys: list[Any]
    ) -> tuple[list[int], list[int]]:
        addresses = []
        for row in self._in_python:
            index, record = self._indices[row], self._records[row]
            entry = state.get(keys[index]) or {}
            facts = list(map(fingerprint, (weights[index], *map(entry.get, self._keys))))
            has_rivals = len(entry) > len(self._keys) and not entry.keys().isdisjoint(self._rival_keys)
            if record is None or has_rivals or facts != record.facts:
                addresses.append(CHANGED)
            else:
                addresses.append(gradient_address(weights[index], grads[index], record.grad_dtype))
        self._addresses[self._in_python] = addresses
        changed, irregular = (np.flatnonzero(self._addresses == code).tolist() for code in (CHANGED, IRREGULAR))
        return changed, irregular

    def mark_written(self, weights: list[Any], grads: list[Any], state: Any, keys: list[Any]) -> None:
        """Bumps the version counters of the last check's rows, so that autograd notices what changed under it."""
        tensors = []
        for index in map(self._indices.__getitem__, self._in_python):
            tensors += [weights[index], *map((state.get(keys[index]) or {}).__getitem__, self._keys)]
        shards = [torch_compat.local(tensor) for tensor in tensors if type(tensor) not in _PLAIN_TYPES]
        torch.autograd.graph.increment_version(tensors + shards)
