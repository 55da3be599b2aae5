"""A rank's part of a replicated parameter.

Every tensor is cut along one dimension, as FSDP2 cuts it, so a part is a DTensor's shard. The engine, the norms and
checkpoints then treat `Zero` like any other sharding.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.runtime.aliasing import waves
from fusestep.runtime.describe import members
from fusestep.sharding.placements import Shape, Sharding
from fusestep.state.layout import first_block_dim

_TOLERATED_IMBALANCE = 0.02


def cut_dimension(shape: Shape, ranks: int, keep_blocks: bool) -> int | None:
    """The first dimension that shares out evenly enough, or else the best. None for a scalar, which all ranks keep."""
    if not shape:
        return None
    excess = [-size % ranks / max(size, 1) for size in shape]
    if keep_blocks:  # cutting one would cost the int8 state, and change a checkpoint's keys
        excess = excess[: first_block_dim(shape)]
    even = (dim for dim, value in enumerate(excess) if value * (ranks - 1) <= _TOLERATED_IMBALANCE)
    return next(even, excess.index(min(excess)))


def _identity(param: Tensor) -> tuple[Any, ...]:
    return (id(param), param.data_ptr(), param.shape, param.stride(), param.dtype, param.device, param.requires_grad)


class Part:
    def __init__(self, param: Tensor, mesh: Any, keep_blocks: bool) -> None:
        from torch.distributed.tensor import Replicate, Shard

        self.param, self.identity = param, _identity(param)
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
        torch_compat.replace_local(self._gradient, local)
        return self._gradient

    def drop_gradient(self) -> None:
        if self._gradient is not None:
            torch_compat.replace_local(self._gradient, None)

    def loadable(self, entry: Any) -> Any:
        """Gathers state that these ranks saved under another cut, as another format may have."""

        def convert(value: Any) -> Any:
            theirs, ours = Sharding.of(value), self._sharding
            same_ranks = (
                theirs and theirs.mesh == ours.mesh and theirs.mesh.get_coordinate() == ours.mesh.get_coordinate()
            )
            return value.full_tensor() if same_ranks and theirs != ours else value

        return {key: convert(value) for key, value in entry.items()} if isinstance(entry, Mapping) else entry

    def on_wire(self, row: Tensor) -> Tensor:
        """This rank's part, in a flat buffer of `width` elements."""
        if self.dim is None:
            return row.view(())
        held = torch_compat.local(self.shard).shape[self.dim]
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


class Cutter:
    """Keeps a part for each parameter, and makes a new one when the parameter has moved."""

    def __init__(self, group: Any, state_format: str) -> None:
        self._group, self._state_format = group, state_format
        self._meshes: dict[str, Any] = {}
        self._parts: dict[int, Part] = {}
        self._checked = False

    def part(self, param: Tensor, group: Mapping[str, Any]) -> Part:
        part = self._parts.get(id(param))
        if part is None or part.identity != _identity(param):
            kind = param.device.type
            if kind not in self._meshes:
                self._meshes[kind] = torch.distributed.device_mesh.DeviceMesh.from_group(self._group, kind)
            keep_blocks = group.get("state_format", self._state_format) == "int8"
            part = self._parts[id(param)] = Part(param, self._meshes[kind], keep_blocks)
            self._checked = False
        return part

    def cut(self, groups: Sequence[dict[str, Any]]) -> list[list[Part]]:
        by_group = [[self.part(param, group) for param in group["params"]] for group in groups]
        self._parts = {id(part.param): part for parts in by_group for part in parts}
        if not self._checked:
            # Equal views are cut alike. Others would have two ranks update one element, and one update would be lost.
            views = list(
                {(*_identity(m.param)[1:-1], self._parts[id(m.param)].dim): m for m in members(groups)}.values()
            )
            for member, wave in zip(views, waves([[member.param] for member in views]), strict=True):
                if wave:
                    raise ValueError(
                        f"Zero cannot shard {member.name}: it shares memory with another parameter that is laid out "
                        "differently. Use one Parameter for both, or clone() it"
                    )
            self._checked = True
        return by_group
