"""The check, in Python."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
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
_FACTS = (attrgetter("shape", "dtype"), Tensor.stride, Tensor.is_neg, Tensor.is_conj, Tensor.data_ptr)


def _plain_fingerprints(tensors: Sequence[Any]) -> list[tuple[Any, ...]] | None:
    """Reads one attribute of all at a time, which runs no Python for each. None unless all are ordinary tensors."""
    if not set(map(type, tensors)).issubset(torch_compat.PLAIN_TYPES):
        return None
    try:
        sizes = map(torch.UntypedStorage.nbytes, map(Tensor.untyped_storage, tensors))
        return list(zip(*[map(read, tensors) for read in _FACTS], sizes, strict=True))
    except (NotImplementedError, RuntimeError):  # one has no storage
        return None


def fingerprints(tensors: Sequence[Any]) -> list[tuple[Any, ...]]:
    return _plain_fingerprints(tensors) or list(map(_fingerprint, tensors))


def _fingerprint(tensor: Any) -> tuple[Any, ...]:
    if plain := _plain_fingerprints([tensor]):
        return plain[0]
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
    if type(weight) not in torch_compat.PLAIN_TYPES or type(grad) is not Tensor:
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


class Guard:
    """Watches one bucket. Only `watch` changes what it expects, so an interrupted check cannot hide a change.

    Its methods take the fields of a `Tensors`.
    """

    def __init__(
        self, indices: Sequence[int], keys: Sequence[str], other_format_keys: Sequence[str], addresses: Addresses
    ):
        """Each row's state must have `keys`, and no `other_format_keys`. `addresses` gets its gradient's address."""
        self._indices, self._addresses = indices, addresses.data  # which is quicker than numpy for one item
        self._keys, self._other_format_keys = keys, other_format_keys
        self._records: list[Record | None] = [None] * len(indices)
        self._in_python: list[int] = []  # the rows that the last check looked at here

    def watch(self, row: int, record: Record | None) -> None:
        self._records[row] = record

    def check(
        self, weights: list[Any], grads: list[Any], state: Any, keys: list[Any]
    ) -> tuple[int, list[int], list[int]]:
        """Returns how many rows have a gradient and, of those, which have CHANGED and which are IRREGULAR."""
        np.asarray(self._addresses).fill(ABSENT)
        self._in_python = [row for row, index in enumerate(self._indices) if grads[index] is not None]
        self._check_rows(weights, grads, state, keys)
        return len(self._in_python), *self._changed_and_irregular(self._in_python)

    def _check_rows(self, weights: list[Any], grads: list[Any], state: Any, keys: list[Any]) -> None:
        indices = list(map(self._indices.__getitem__, self._in_python))
        entries = [dict.get(state, keys[index]) or {} for index in indices]
        watched = [weights[index] for index in indices]
        watched += [entry.get(key) for key in self._keys for entry in entries]
        facts = fingerprints(watched)
        for place, (row, index, entry) in enumerate(zip(self._in_python, indices, entries, strict=True)):
            record = self._records[row]
            has_others = len(entry) > len(self._keys) and not entry.keys().isdisjoint(self._other_format_keys)
            if record is None or has_others or facts[place :: len(indices)] != record.facts:
                self._addresses[row] = CHANGED
            else:
                self._addresses[row] = gradient_address(weights[index], grads[index], record.grad_dtype)

    def _changed_and_irregular(self, rows: list[int]) -> tuple[list[int], list[int]]:
        found = self._addresses
        return [row for row in rows if found[row] == CHANGED], [row for row in rows if found[row] == IRREGULAR]

    def mark_written(self, weights: list[Any], grads: list[Any], state: Any, keys: list[Any]) -> None:
        """Bumps the version counters of the last check's rows, so that autograd notices what changed under it."""
        indices = list(map(self._indices.__getitem__, self._in_python))
        entries: list[Any] = [dict.get(state, keys[index]) for index in indices]
        tensors = [weights[index] for index in indices] + [entry[key] for key in self._keys for entry in entries]
        shards = [torch_compat.local(tensor) for tensor in tensors if type(tensor) not in torch_compat.PLAIN_TYPES]
        torch.autograd.graph.increment_version(tensors + shards)
