"""Frees and refills the memory of autocast's cached casts, as their weights leave the device and come back.

Autocast keeps its cast of each fp32 weight until the region ends, which for all blocks would be half the model.
Clearing that cache would change how the gradients of a repeated block add up, so the casts stay in it.
"""

from __future__ import annotations

import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from fusestep import torch_compat


class _Cast(NamedTuple):
    storage: weakref.ref[torch.UntypedStorage]
    dtype: torch.dtype


class CachedCasts:
    def __init__(self) -> None:
        self._casts: list[_Cast] = []

    def note(self, weight: Tensor) -> None:
        """Finds the cast of a weight that has just been used, by giving it to a product that has no elements."""
        is_cached = weight.dtype is torch.float32 and weight.requires_grad and weight.dim() > 1
        if not (is_cached and torch.is_autocast_enabled(weight.device.type) and torch.is_autocast_cache_enabled()):
            return
        dtype = torch.get_autocast_dtype(weight.device.type)
        with torch_compat.seen_tensors() as seen:
            torch.matmul(weight, weight.new_empty((weight.shape[-1], 0)))
        cast = next((each for each in seen if (each.dtype, each.shape) == (dtype, weight.shape)), None)
        self._casts = [each for each in self._casts if each.storage() is not None]
        if cast is not None and not any(each.storage() is cast.untyped_storage() for each in self._casts):
            self._casts.append(_Cast(weakref.ref(cast.untyped_storage()), dtype))

    def has(self, tensor: Tensor) -> bool:
        return any(cast.storage() is tensor.untyped_storage() for cast in self._casts)

    def release(self) -> None:
        for cast in self._casts:
            if (storage := cast.storage()) is not None:
                storage.resize_(0)

    def restore(self, values: Tensor) -> None:
        for cast in self._casts:
            if (storage := cast.storage()) is not None and not storage.nbytes():
                storage.resize_(values.numel() * cast.dtype.itemsize)
                values.new_empty(0, dtype=cast.dtype).set_(storage, 0, values.shape, values.stride()).copy_(values)
