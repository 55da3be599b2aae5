"""State that is decoded only when its turn comes, so that a model's worth of it is never held in fp32."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.sharding.placements import Sharding
from fusestep.state.schema import Entry

_MOST_ELEMENTS_ON_A_GPU = 2**26  # a larger tensor is decoded on the host, which is slower but has room


@dataclass(frozen=True)
class Deferred:
    """A tensor of the shape and sharding of `like`. `decode` gives this rank's values, in `dtype`."""

    like: Tensor
    decode: Callable[[], Tensor]
    dtype: torch.dtype = torch.float32
    more_dims: tuple[int, ...] = ()

    def stand_in(self) -> Tensor:
        """Returns a tensor that passes the same checks as the values would, and takes no memory."""
        zero = torch.zeros((), dtype=self.dtype, device="cpu")
        return self._sharded(zero.expand(self._local_shape))

    def values(self) -> Tensor:
        return self._sharded(self.decode().view(self._local_shape))

    @property
    def _local_shape(self) -> tuple[int, ...]:
        return *torch_compat.local(self.like).shape, *self.more_dims

    def _sharded(self, shard: Tensor) -> Tensor:
        sharding = Sharding.of(self.like)
        return shard if sharding is None else sharding.wrap(shard, (*self.like.shape, *self.more_dims))


def copied(tensor: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Returns a contiguous copy of this rank's part."""
    shard = torch_compat.local(tensor).detach()
    if shard.numel() > _MOST_ELEMENTS_ON_A_GPU:
        shard = shard.cpu()
    return shard.to(dtype, copy=True, memory_format=torch.contiguous_format)


def scaled(tensor: Tensor, factor: float) -> Deferred:
    """Defers `tensor * factor`, in fp32 or wider."""
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    return Deferred(tensor, lambda: copied(tensor, dtype).mul_(factor), dtype)


def looked_up(codes: Tensor, table: Tensor) -> Tensor:
    """Returns the table's value for each code, flat."""
    indices = copied(codes, torch.int32).view(-1)
    return copied(table).to(indices.device).index_select(0, indices)


def scale_blocks(values: Tensor, scales: Tensor, size: int) -> Tensor:
    """Multiplies each block of flat values by its scale, in place. The last block may be short."""
    scales, whole = copied(scales).to(values.device).view(-1), len(values) // size
    values[: whole * size].view(whole, size).mul_(scales[:whole, None])
    values[whole * size :].mul_(scales[-1:])
    return values


def with_stand_ins(entry: Mapping[str, Any]) -> Entry:
    return {key: value.stand_in() if isinstance(value, Deferred) else value for key, value in entry.items()}


def with_values(entry: Mapping[str, Any]) -> Entry:
    return {key: value.values() if isinstance(value, Deferred) else value for key, value in entry.items()}
