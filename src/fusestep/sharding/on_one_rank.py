"""A tensor that one rank of a mesh holds whole. Import it only once DTensors are in use: that takes a second."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from fusestep import torch_compat
from fusestep.sharding.groups import all_reduce, groups_of
from fusestep.sharding.placements import Shape, Sharding, contiguous_strides


class _GroupOfOne(dist.ProcessGroup):
    def broadcast(self, *args: Any, **kwargs: Any) -> Any:
        return None


class _MeshOfOne(DeviceMesh):
    """`distribute_tensor` broadcasts even to one rank. Making a real group could hang the user's `new_group`."""

    def get_group(self, mesh_dim: Any = None) -> Any:
        return _GroupOfOne(0, 1)  # type: ignore[call-arg,arg-type]


@cache
def _mesh(mesh_class: type, device_type: str, owner: int, this_rank: int) -> Any:
    """`this_rank` is only for the cache: a mesh keeps the coordinate of the rank that made it."""
    return torch_compat.mesh_without_groups(mesh_class, device_type, [owner])


def _on_the_local_tensor(name: str) -> Callable[..., Any]:
    def method(self: OnOneRank, *args: Any, **kwargs: Any) -> OnOneRank:
        local = torch_compat.local(self)
        result = getattr(local, name)(*args, **kwargs)
        return self if result is local else OnOneRank.of(result, tuple(self.shape), self.owner, self.peers)

    return method


class OnOneRank(DTensor):
    """A DTensor whose mesh is its owner alone, which torch.distributed.checkpoint saves and reshards like any other.

    The other ranks' local tensors are empty. Code that gathers a plain DTensor would get that, so here gathering
    reaches the owner. All ranks of the mesh `peers` take part.
    """

    owner: int
    peers: Any

    @staticmethod
    def of(local: Tensor, shape: Shape, owner: int, peers: Any) -> OnOneRank:
        mesh, strides = _mesh(_MeshOfOne, peers.device_type, owner, dist.get_rank()), contiguous_strides(shape)
        tensor: Any = torch_compat.make_dtensor(local, mesh, (Replicate(),), shape, strides, OnOneRank)
        tensor.owner, tensor.peers = owner, peers
        return tensor

    def full_tensor(self, **_: Any) -> Tensor:
        whole = torch.zeros(self.shape, dtype=self.dtype, device=self.peers.device_type)
        if self.owner == dist.get_rank():
            whole.copy_(torch_compat.local(self))
        if whole.numel():
            for group in groups_of(self.peers):
                all_reduce(group, whole.view(-1).view(torch.uint8))  # as numbers, -0.0 would become 0.0
        return whole

    def redistribute(self, device_mesh: Any = None, placements: Any = None, **options: Any) -> Any:
        """On its own mesh, returns it replicated over its peers, which is how torch's `full_state_dict` gathers."""
        everywhere = Sharding(self.peers, (Replicate(),) * self.peers.ndim)
        whole: Any = everywhere.wrap(self.full_tensor(), tuple(self.shape))
        if device_mesh in (None, self.device_mesh):
            return whole
        return whole.redistribute(device_mesh, placements, **options)

    # torch's own would each return a plain DTensor.
    to, cpu, cuda, pin_memory = map(_on_the_local_tensor, ("to", "cpu", "cuda", "pin_memory"))
    double, float, half, bfloat16 = map(_on_the_local_tensor, ("double", "float", "half", "bfloat16"))
    detach, clone = map(_on_the_local_tensor, ("detach", "clone"))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles a plain DTensor, which `weights_only=True` takes."""
        plain = Sharding(_mesh(DeviceMesh, self.peers.device_type, self.owner, dist.get_rank()), self.placements)
        return plain.wrap(torch_compat.local(self), tuple(self.shape)).__reduce_ex__(protocol)
