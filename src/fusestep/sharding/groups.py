"""Which process groups reach a mesh's ranks, and sums across them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fusestep.language.kinds import Op
from fusestep.sharding.placements import Sharding


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def ranks_of(mesh: Any) -> tuple[int, ...]:
    return tuple(sorted(mesh.mesh.flatten().tolist()))


def group_of(mesh: Any) -> Any:
    """Finds a process group with just a mesh's ranks, if any. Making one could hang the user's `new_group`."""
    ranks = ranks_of(mesh)
    for dim, size in enumerate(mesh.shape):
        if size == len(ranks):
            return mesh.get_group(dim)
    return dist.group.WORLD if len(ranks) == dist.get_world_size() else None


def groups_of(mesh: Any) -> list[Any]:
    """Returns groups over which sums, in turn, reach all of a mesh's ranks."""
    return [group] if (group := group_of(mesh)) else mesh.get_all_groups()


def covering_groups(params: Iterable[Tensor]) -> list[Any]:
    """Returns groups over which sums, in turn, reach all the tensors' shards. A mesh inside another needs none."""
    meshes = {id(s.mesh): s.mesh for s in map(Sharding.of, params) if s and s.mesh.get_coordinate() is not None}
    by_ranks = {frozenset(ranks_of(mesh)): mesh for mesh in meshes.values()}
    groups: list[Any] = []
    for ranks, mesh in by_ranks.items():
        if not any(ranks < other for other in by_ranks):
            groups += groups_of(mesh)
    return groups


def transport(group: Any, device_type: str) -> str | None:
    """Returns the library that carries this kind of device's tensors in a process group, such as "gloo", if any."""
    libraries = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
    return libraries.get(device_type)


def all_reduce(group: Any, values: Tensor, op: Op = Op.SUM) -> None:
    """Reduces in place, through the GPU if the group cannot carry CPU tensors."""
    carried = values.cuda(group.bound_device_id) if values.is_cpu and transport(group, "cpu") is None else values
    dist.all_reduce(carried, dist.ReduceOp.MAX if op is Op.AMAX else dist.ReduceOp.SUM, group=group)
    if carried is not values:
        values.copy_(carried)


@contextmanager
def failing_together(groups: Sequence[Any], device: torch.device | str, on_the_others: Exception) -> Iterator[None]:
    """If the block raises on any rank of the groups, raises `on_the_others` on the rest. They vote on `device`."""

    def any_failed(has_failed: bool) -> bool:
        votes = torch.tensor(float(has_failed), device=device if groups else "cpu")
        for group in groups:
            all_reduce(group, votes)
        return bool(votes)

    try:
        yield
    except Exception:
        any_failed(True)
        raise
    if any_failed(False):
        raise on_the_others
