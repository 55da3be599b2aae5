"""A tensor that one rank of a mesh holds whole. Import it only once DTensors are in use: that takes a second."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from fusestep import torch_compat
from fusestep.sharding.groups import all_reduce, group_of
from fusestep.sharding.placements import Shape, Sharding, contiguous_strides

_mesh_of_one = cache(torch_compat.mesh_without_groups)


class OnOneRank(DTensor):
    """A DTensor whose mesh is its owner alone, which torch.distributed.checkpoint saves and reshards like any other.

    The other ranks' local tensors are empty. Code that gathers a plain one would get that, so here gathering reaches
    the owner. All ranks of `peers` take part.
    """

    peers: Any

    @staticmethod
    def of(local: Tensor, shape: Shape, owner: int, peers: Any) -> OnOneRank:
        mesh = _mesh_of_one(peers.device_type, owner)
        tensor: Any = torch_compat.make_dtensor(
            local, mesh, (Replicate(),), shape, contiguous_strides(shape), OnOneRank
        )
        tensor.peers = peers
        return tensor

    @property
    def is_here(self) -> bool:
        return self.device_mesh.get_coordinate() is not None

    def _like_this(self, local: Tensor) -> OnOneRank:
        return OnOneRank.of(local, tuple(self.shape), int(self.device_mesh.mesh[0]), self.peers)

    def full_tensor(self, **_: Any) -> Tensor:
        whole = torch.zeros(self.shape, dtype=self.dtype, device=self.peers.device_type)
        if self.is_here:
            whole.copy_(torch_compat.local(self))
        for group in [own] if (own := group_of(self.peers)) else self.peers.get_all_groups():
            all_reduce(group, whole)
        return whole

    def redistribute(self, device_mesh: Any = None, placements: Any = None, **_: Any) -> Any:
        """Returns it replicated over all its peers, which is how torch's `full_state_dict=True` gathers."""
        return Sharding(self.peers, (Replicate(),) * self.peers.ndim).wrap(self.full_tensor(), tuple(self.shape))

    # torch's own would each return a plain DTensor.
    def to(self, *args: Any, **kwargs: Any) -> Any:
        local = torch_compat.local(self)
        return self if (moved := local.to(*args, **kwargs)) is local else self._like_this(moved)

    def cpu(self, *args: Any, **kwargs: Any) -> Any:
        return self.to("cpu")

    def detach(self) -> Any:
        return self._like_this(torch_compat.local(self).detach())

    def clone(self, **_: Any) -> Any:
        return self._like_this(torch_compat.local(self).clone())

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles a plain DTensor, which `weights_only=True` takes."""
        plain = Sharding(self.device_mesh, self.placements).wrap(torch_compat.local(self), tuple(self.shape))
        return plain.__reduce_ex__(protocol)

    def __create_write_items__(self, fqn: str, object: Any) -> Any:
        return super().__create_write_items__(fqn, object) if self.is_here else []

    def __create_chunk_list__(self) -> Any:
        return super().__create_chunk_list__() if self.is_here else []
