"""A rank's part of a replicated parameter.

Every tensor is cut along one dimension, as FSDP2 cuts it, so a part is a DTensor's shard. The engine, the norms and
checkpoints then treat `Zero` like any other sharding.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from fusestep.backends import compat
from fusestep.runtime.layout import first_block_dim
from fusestep.runtime.shards import Shape, Sharding

_TOLERATED_IMBALANCE = 0.02
_SMALL = 2**16


def cut_dimension(shape: Shape, ranks: int, keep_blocks: bool) -> int | None:
    """The first dimension that shares out evenly enough, or else the best. None for a scalar, which all ranks keep."""
    if not shape:
        return None
    excess = [-size % ranks / max(size, 1) for size in shape]
    block_dim = first_block_dim(shape) if keep_blocks else None
    # Cutting a block costs int8 state, which doubles it: only a worse imbalance than that is worth it.
    if block_dim is not None and (min(excess[:block_dim]) <= 1 or math.prod(shape) < _SMALL):
        excess = excess[:block_dim]
    even = (dim for dim, value in enumerate(excess) if value * (ranks - 1) <= _TOLERATED_IMBALANCE)
    return next(even, excess.index(min(excess)))


def identity(param: Tensor) -> tuple[Any, ...]:
    return (id(param), param.data_ptr(), param.shape, param.stride(), param.dtype, param.device, param.requires_grad)


class Part:
    def __init__(self, param: Tensor, mesh: Any, keep_blocks: bool) -> None:
        from torch.distributed.tensor import Replicate, Shard

        self.param, self.identity = param, identity(param)
        self.rank, self.ranks = mesh.get_local_rank(), mesh.size()
        shape = tuple(param.shape)
        self.dim = cut_dimension(shape, self.ranks, keep_blocks)
        self._rows = 1 if self.dim is None else -(-shape[self.dim] // self.ranks)
        self._row_shape = () if self.dim is None else (*shape[: self.dim], *shape[self.dim + 1 :])
        self.width = self._rows * math.prod(self._row_shape)  # of the largest part
        self._sharding = Sharding(mesh, (Replicate() if self.dim is None else Shard(self.dim),))
        self.shard = self._wrap(self.of(param.detach())).requires_grad_(param.requires_grad)
        self._gradient: Tensor | None = None

    def _wrap(self, local: Tensor) -> Tensor:
        return self._sharding.wrap(local, tuple(self.param.shape))

    def of(self, whole: Tensor, rank: int | None = None) -> Tensor:
        if self.dim is None:
            return whole
        size = whole.shape[self.dim]
        start = min((self.rank if rank is None else rank) * self._rows, size)
        return whole.narrow(self.dim, start, min(self._rows, size - start))

    def lend_gradient(self, local: Tensor) -> Tensor:
        """This rank's part of the gradient as a DTensor, until `drop_gradient`."""
        if self._gradient is None or self._gradient.dtype is not local.dtype:
            self._gradient = self._wrap(local)
        compat.replace_local(self._gradient, local)
        return self._gradient

    def drop_gradient(self) -> None:
        if self._gradient is not None:
            compat.replace_local(self._gradient, None)

    def on_wire(self, row: Tensor) -> Tensor:
        """This rank's part, in a flat buffer of `width` elements."""
        if self.dim is None:
            return row.view(())
        held = compat.local(self.shard).shape[self.dim]
        return row.view(self._rows, *self._row_shape)[:held].movedim(0, self.dim)

    def pair_up(self, whole: Tensor, table: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Matching views of the whole tensor and of a table with `width` columns and a row for each rank."""
        if self.dim is None:
            yield whole.expand(table.shape), table
        elif self.width:
            rows, table = whole.movedim(self.dim, 0), table.unflatten(1, (self._rows, *self._row_shape))
            full, rest = divmod(len(rows), self._rows)
            yield rows[: full * self._rows].unflatten(0, (full, self._rows)), table[:full]
            if rest:
                yield rows[full * self._rows :], table[full, :rest]
