"""A rank's shard of a replicated parameter.

Every tensor is cut along one dimension, as FSDP2 cuts it, so a shard is a DTensor's. The runtime, the norms and
checkpoints then treat `Zero` like any other sharding.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from fusestep import torch_compat
from fusestep.sharding.placements import Shape, Sharding

_TOLERATED_IMBALANCE = 0.02


def shard_dimension(shape: Shape, ranks: int) -> int | None:
    """Picks the first dimension that shares out evenly enough, or else the best."""
    if not shape:  # all ranks keep a scalar
        return None
    padding = [(-size % ranks) / max(size, 1) for size in shape]  # up to a multiple of the ranks, as a fraction
    for dim, fraction in enumerate(padding):
        if fraction * (ranks - 1) <= _TOLERATED_IMBALANCE:
            return dim
    return padding.index(min(padding))


def memory_key(param: Tensor) -> tuple[Any, ...]:
    """Returns all that a shard of the parameter depends on."""
    return (id(param), param.data_ptr(), param.shape, param.stride(), param.dtype, param.device, param.requires_grad)


class ParamShard:
    def __init__(self, param: Tensor, mesh: Any, dims: int | None) -> None:
        """Cuts the parameter along one of its first `dims` dimensions, or along any if that is None."""
        from torch.distributed.tensor import Replicate, Shard

        self.param, self.memory_key = param, memory_key(param)
        self.rank, self.ranks = mesh.get_local_rank(), mesh.size()
        shape = tuple(param.shape)
        self.dim = shard_dimension(shape[:dims], self.ranks)
        self._rows = 1 if self.dim is None else math.ceil(shape[self.dim] / self.ranks)
        self._row_shape = () if self.dim is None else (*shape[: self.dim], *shape[self.dim + 1 :])
        self.width = self._rows * math.prod(self._row_shape)  # of the largest shard
        self._sharding = Sharding(mesh, (Replicate() if self.dim is None else Shard(self.dim),))
        self.weights = self._wrap(self.of(param.detach())).requires_grad_(param.requires_grad)
        self._gradient: Tensor | None = None

    def _wrap(self, local: Tensor) -> Tensor:
        return self._sharding.wrap(local, tuple(self.param.shape))

    def of(self, whole: Tensor, rank: int | None = None) -> Tensor:
        """Returns a rank's part of a tensor of the parameter's shape: by default, this rank's."""
        if self.dim is None:
            return whole
        size = whole.shape[self.dim]
        start = min((self.rank if rank is None else rank) * self._rows, size)
        return whole.narrow(self.dim, start, min(self._rows, size - start))

    def wrap_gradient(self, local: Tensor) -> Tensor:
        """Returns this rank's shard of the gradient as a DTensor, which holds it until `drop_gradient`."""
        if self._gradient is None or self._gradient.dtype is not local.dtype:
            self._gradient = self._wrap(local)
        torch_compat.replace_local(self._gradient, local)
        return self._gradient

    def drop_gradient(self) -> None:
        if self._gradient is not None:
            torch_compat.replace_local(self._gradient, None)

    def resharded(self, value: Any) -> Any:
        """Gathers state that these ranks saved under another sharding, as another format may have."""
        theirs, ours = Sharding.of(value), self._sharding
        same_ranks = theirs and theirs.mesh == ours.mesh and theirs.mesh.get_coordinate() == ours.mesh.get_coordinate()
        return value.full_tensor() if same_ranks and theirs != ours else value

    def in_row(self, row: Tensor) -> Tensor:
        """Returns a view, of the shape of this rank's shard, into a flat buffer of `width` elements."""
        if self.dim is None:
            return row.view(())
        held = torch_compat.local(self.weights).shape[self.dim]
        return row.view(self._rows, *self._row_shape)[:held].movedim(0, self.dim)

    def pair_up(self, whole: Tensor, table: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields matching views of the whole tensor and of a table with `width` columns and a row for each rank."""
        if self.dim is None:
            yield whole.expand(table.shape), table
        elif self.width:
            rows, table = whole.movedim(self.dim, 0), table.unflatten(1, (self._rows, *self._row_shape))
            full, rest = divmod(len(rows), self._rows)
            yield rows[: full * self._rows].unflatten(0, (full, self._rows)), table[:full]
            if rest:
                yield rows[full * self._rows :], table[full, :rest]
