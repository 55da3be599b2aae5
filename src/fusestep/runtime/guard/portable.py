"""Checks on every step that the tensors are still those that the plan was made for.

This file does it in Python. `native_watch` does the same several times faster, where it can.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fusestep import torch_compat
from fusestep.runtime.work import Work
from fusestep.sharding.placements import Sharding
from fusestep.state.layout import is_backed, same_strides

ABSENT = 0
AWKWARD = -1  # not laid out like its parameter, or not what the plan expects
EMPTY = 16  # stands in for the address of a gradient with no elements, which is still a gradient

Addresses = NDArray[np.int64]


def fingerprint(tensor: Tensor) -> tuple[Any, ...]:
    shard = torch_compat.local(tensor)
    keys = torch_compat.dispatch_keys(shard)
    common = (id(tensor), id(shard), keys, shard.dtype, shard.device, shard.shape)
    if not torch_compat.has_memory(shard):
        return common
    return (*common, shard.stride(), shard.data_ptr(), shard.untyped_storage().nbytes())


def _contents(held: object, depth: int = 2) -> Iterator[object]:
    if depth and isinstance(held, dict):
        yield len(held)
        for key, value in held.items():
            yield id(key)
            yield from _contents(value, depth - 1)
    elif depth and isinstance(held, list):
        yield len(held)
        for value in held:
            yield from _contents(value, depth - 1)
    else:
        yield held if isinstance(held, Tensor) else id(held)


def gradient_address(param: Tensor, grad: Tensor | None, expected: torch.dtype | None) -> int:
    if grad is None:
        return ABSENT
    if expected is None or not isinstance(grad, Tensor) or Sharding.of(param) != Sharding.of(grad):
        return AWKWARD
    p, g = (
        torch_compat.local(param),
        getattr(grad, torch_compat.LOCAL_TENSOR) if torch_compat.is_dtensor(grad) else grad,
    )
    if not torch_compat.is_plain(g) or (g.dtype, g.device, g.shape) != (expected, p.device, p.shape):
        return AWKWARD
    if not g.numel():
        return EMPTY
    return g.data_ptr() if same_strides(g, p.stride()) and is_backed(g) else AWKWARD


class Watch:
    """Remembers what the tensors look like now. It keeps none of them alive."""

    def __init__(
        self, work: Work, expected: Sequence[torch.dtype | None], written: Sequence[tuple[int, Tensor]]
    ) -> None:
        """`expected` is the dtype of each gradient that a kernel can read in place, if laid out like its parameter.

        `written` lists the tensors that a step changes, each with the index of its parameter.
        """
        self._expected = list(expected)
        self._written = [(index, id(tensor)) for index, tensor in written]
        self._known = self._look(work)

    @staticmethod
    def _look(work: Work) -> list[object]:
        items = (*work.params, *_contents(work.held))
        return [fingerprint(item) if isinstance(item, Tensor) else item for item in items]

    def scan(self, work: Work) -> tuple[Addresses, list[int]] | None:
        """The gradients' addresses, and which are AWKWARD; or None if any other tensor has changed."""
        if len(work.params) != len(self._expected) or self._look(work) != self._known:
            return None
        addresses = np.array(list(map(gradient_address, work.params, work.grads, self._expected)), dtype=np.int64)
        return addresses, np.flatnonzero(addresses == AWKWARD).tolist()

    def mark_written(self, work: Work, addresses: Addresses) -> None:
        """Bumps version counters, so that autograd notices a tensor that changed under it."""
        tensors = [item for item in (*work.params, *_contents(work.held)) if isinstance(item, Tensor)]
        by_id = {id(each): each for tensor in tensors for each in (tensor, torch_compat.local(tensor))}
        torch.autograd.graph.increment_version([by_id[key] for index, key in self._written if addresses[index]])
