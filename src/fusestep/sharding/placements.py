"""Where a DTensor's local shard lies in its whole tensor."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fusestep import torch_compat
from fusestep.language.kinds import Field, FieldKind

Shape = tuple[int, ...]


def contiguous_strides(shape: Sequence[int]) -> Shape:
    strides = []
    stride = 1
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

    def sharding_mesh_dims(self, dims: Collection[int] | None = None) -> list[int]:
        """Returns the dimensions of the mesh that cut any of these of the tensor, or any at all."""
        cut = enumerate(map(torch_compat.sharded_dim, self.placements))
        return [index for index, dim in cut if dim is not None and (dims is None or dim in dims)]

    def pieces(self, dims: Collection[int] | None = None) -> int:
        """Counts the different shards, along some dimensions or in all."""
        return math.prod(self.mesh.shape[index] for index in self.sharding_mesh_dims(dims))

    def keeping(self, dims: Sequence[int | None]) -> Sharding:
        """Returns the sharding of a tensor that has these of the dimensions, in order. None is one of size 1."""
        placements = list(self.placements)
        for index in self.sharding_mesh_dims():
            dim = torch_compat.sharded_dim(placements[index])
            placements[index] = torch_compat.moved_to_dim(placements[index], dims.index(dim) if dim in dims else None)
        return Sharding(self.mesh, tuple(placements))

    def share_of(self, whole: Tensor) -> Tensor:
        """Returns a DTensor with this rank's shard of a tensor that every rank has."""
        from torch.distributed.tensor import distribute_tensor

        return distribute_tensor(whole, self.mesh, self.placements, src_data_rank=None)

    def box(self, shape: Shape, coordinate: Sequence[int] | None = None) -> Box:
        """Returns the part of a tensor of this shape at a coordinate of the mesh: by default, this rank's."""
        coordinate = list(coordinate or self.mesh.get_coordinate())
        sizes, offsets = torch_compat.box_at(shape, self.mesh, self.placements, coordinate)
        return Box(tuple(sizes), tuple(offsets) or (0,) * len(sizes))

    def boxes(self, shape: Shape) -> dict[int, Box]:
        """Returns the `box` for every rank of the mesh."""
        coordinates = itertools.product(*map(range, self.mesh.shape))
        ranks = self.mesh.mesh.flatten().tolist()
        return {rank: self.box(shape, at) for rank, at in zip(ranks, coordinates, strict=True)}

    def is_boxes(self) -> bool:
        """Whether each shard is a box. A strided one is if later mesh dimensions make the other cuts, as in FSDP2."""
        dims = list(map(torch_compat.sharded_dim, self.placements))
        for index, placement in enumerate(self.placements):
            later = [self.mesh.shape[other] for other in range(index + 1, len(dims)) if dims[other] == dims[index]]
            if getattr(placement, "split_factor", 1) not in (1, math.prod(later)):
                return False
        return True

    def wrap(self, shard: Tensor, shape: Shape) -> Tensor:
        return torch_compat.make_dtensor(shard, self.mesh, self.placements, shape, contiguous_strides(shape))

    def inner_dims(self, ndim: int) -> list[int]:
        """Returns the dimensions after the first that are sharded."""
        return [dim for dim in range(1, ndim) if self.pieces([dim]) > 1]

    def position(self, shape: Shape) -> dict[Field, int]:
        """Returns the fields that give a local element's index in the whole tensor.

        That is the first element's and, for each inner dimension, the length of a run of elements and the gap after it.
        """
        sizes, offsets = self.box(shape)
        strides = contiguous_strides(shape)
        first = sum(offset * stride for offset, stride in zip(offsets, strides, strict=True))
        fields = {Field(FieldKind.FIRST_POSITION): first}
        for count, dim in enumerate(self.inner_dims(len(shape))):
            fields[Field(FieldKind.RUN, dim=count)] = max(math.prod(sizes[dim:]), 1)
            fields[Field(FieldKind.GAP, dim=count)] = (shape[dim] - sizes[dim]) * strides[dim]
        return fields

    def __str__(self) -> str:
        return f"{self.placements} over a mesh of shape {tuple(self.mesh.shape)}"
