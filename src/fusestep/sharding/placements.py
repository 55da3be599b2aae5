"""Where a DTensor's local shard lies in its whole tensor, and which ranks hold the rest."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from fusestep import torch_compat

Shape = tuple[int, ...]


def contiguous_strides(shape: Sequence[int]) -> Shape:
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= max(size, 1)
    return tuple(reversed(strides))


class Box(NamedTuple):
    """What one rank holds of a tensor."""

    sizes: Shape
    offsets: Shape

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    def of(self, whole: Tensor) -> Tensor:
        return whole[tuple(slice(start, start + size) for size, start in zip(self.sizes, self.offsets, strict=True))]


class Sharding(NamedTuple):
    mesh: Any
    placements: tuple[Any, ...]

    @staticmethod
    def of(tensor: Any) -> Sharding | None:
        return Sharding(tensor.device_mesh, tuple(tensor.placements)) if torch_compat.is_dtensor(tensor) else None

    @property
    def place(self) -> list[int]:
        """Which shard this is. A mesh that was pickled still has its saver's coordinate."""
        pairs = zip(self.mesh.get_coordinate() or (), self.placements, strict=False)
        return [at for at, placement in pairs if torch_compat.sharded_dim(placement) is not None]

    def pieces(self, dim: int | None = None) -> int:
        """How many different shards there are, along one dimension or in all."""
        dims = map(torch_compat.sharded_dim, self.placements)
        return math.prod(
            size for size, cut in zip(self.mesh.shape, dims, strict=True) if cut is not None and dim in (None, cut)
        )

    def box(self, shape: Shape, coordinate: Sequence[int] | None = None) -> Box:
        """The part of a tensor of this shape at a coordinate of the mesh: by default, this rank's."""
        sizes, offsets = torch_compat.box_at(shape, *self, list(coordinate or self.mesh.get_coordinate()))
        return Box(tuple(sizes), tuple(offsets) or (0,) * len(sizes))

    def boxes(self, shape: Shape) -> dict[int, Box]:
        """`box` for every rank of the mesh."""
        coordinates = itertools.product(*map(range, self.mesh.shape))
        ranks = self.mesh.mesh.flatten().tolist()
        return {rank: self.box(shape, at) for rank, at in zip(ranks, coordinates, strict=True)}

    def is_boxes(self) -> bool:
        """A strided shard is one run of rows only if later mesh dimensions make the other cuts, as in FSDP2."""
        dims = list(map(torch_compat.sharded_dim, self.placements))
        for index, placement in enumerate(self.placements):
            later = [
                size for size, dim in list(zip(self.mesh.shape, dims, strict=True))[index + 1 :] if dim == dims[index]
            ]
            if getattr(placement, "split_factor", 1) not in (1, math.prod(later)):
                return False
        return True

    def wrap(self, shard: Tensor, shape: Shape) -> Tensor:
        return torch_compat.make_dtensor(shard, *self, shape, contiguous_strides(shape))

    def position(self, shape: Shape) -> Shape:
        """The integers that `global_position` reads."""
        sizes, offsets = self.box(shape)
        strides = contiguous_strides(shape)
        fields = [sum(offset * stride for offset, stride in zip(offsets, strides, strict=True))]
        for dim in range(1, len(shape)):
            if sizes[dim] != shape[dim]:
                fields += [max(math.prod(sizes[dim:]), 1), (shape[dim] - sizes[dim]) * strides[dim]]
        return tuple(fields)

    def __str__(self) -> str:
        return f"{self.placements} over a mesh of shape {tuple(self.mesh.shape)}"


def ranks_of(mesh: Any) -> tuple[int, ...]:
    return tuple(sorted(mesh.mesh.flatten().tolist()))


def group_of(mesh: Any) -> Any:
    """One process group with all the ranks of a mesh."""
    ranks = ranks_of(mesh)
    for dim, size in enumerate(mesh.shape):
        if size == len(ranks):
            return mesh.get_group(dim)
    return dist.group.WORLD if len(ranks) == dist.get_world_size() else _subgroup(dist.group.WORLD, ranks)


@lru_cache(maxsize=32)
def _subgroup(world: Any, ranks: tuple[int, ...]) -> Any:
    return dist.new_group(list(ranks), use_local_synchronization=True)


def covering_groups(params: Iterable[Tensor]) -> list[Any]:
    """Process groups that reach every shard of these tensors. A mesh that lies inside another needs none."""
    meshes = {id(s.mesh): s.mesh for s in map(Sharding.of, params) if s and s.mesh.get_coordinate() is not None}
    by_ranks = {frozenset(ranks_of(mesh)): mesh for mesh in meshes.values()}
    return [group_of(mesh) for ranks, mesh in by_ranks.items() if not any(ranks < other for other in by_ranks)]


def transport(group: Any, device_type: str) -> str | None:
    """The library that carries this kind of device's tensors in a process group, such as "gloo", if any does."""
    pairs = (pair.split(":") for pair in dist.get_backend_config(group).split(","))
    return next((library for kind, library in pairs if kind == device_type), None)


def sum_over(group: Any, values: Tensor) -> None:
    """An in-place all-reduce, through the GPU if the group cannot carry CPU tensors."""
    if values.is_cpu and transport(group, "cpu") is None:
        on_device = values.cuda()
        dist.all_reduce(on_device, group=group)
        values.copy_(on_device)
    else:
        dist.all_reduce(values, group=group)
