"""Chooses the rank that keeps a sharded parameter's matrix state."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

from torch import Tensor

from fusestep.sharding.groups import ranks_of
from fusestep.sharding.placements import Sharding
from fusestep.torch_compat import dtensor_type, is_dtensor, local


def sole_rank(tensor: Any) -> int | None:
    """Returns the only rank of a DTensor's mesh. It is None for any other mesh or tensor."""
    return ranks_of(tensor.device_mesh)[0] if is_dtensor(tensor) and tensor.device_mesh.size() == 1 else None


def lacks_peers(tensor: Tensor) -> bool:
    """Tells whether it is the plain DTensor that a pickle, or a user's operation, makes of an `OnOneRank`."""
    return type(tensor) is dtensor_type() and sole_rank(tensor) is not None


def with_peers(weight: Tensor, tensor: Tensor) -> Tensor:
    """Makes it an `OnOneRank` again, if the weight that it belongs to is on several ranks."""
    sharding, owner = Sharding.of(weight), sole_rank(tensor)
    if sharding is None or sharding.mesh.size() == 1 or owner is None:
        return tensor
    from fusestep.sharding.on_one_rank import OnOneRank

    return OnOneRank.of(local(tensor), tuple(tensor.shape), owner, sharding.mesh)


def owners_of(weights: Iterable[tuple[Tensor, Hashable]]) -> list[int | None]:
    """Returns a rank for each DTensor. Each comes with a kind, such as its rule.

    Tensors of one kind and shape are worked on together, so they go to the ranks in turn, starting with the rank that
    has least. An owner depends only on the tensors before it, so adding a group moves none. Each mesh is balanced by
    itself, because the ranks of one mesh do not know the same other meshes.
    """
    counts, loads = defaultdict[Any, Counter[int]](Counter), defaultdict[Any, Counter[int]](Counter)
    owners: list[int | None] = []
    ranks_by_mesh: dict[int, tuple[int, ...]] = {}
    for weight, kind in weights:
        if (sharding := Sharding.of(weight)) is None:
            owners.append(None)
            continue
        if id(sharding.mesh) not in ranks_by_mesh:
            ranks_by_mesh[id(sharding.mesh)] = ranks_of(sharding.mesh)
        ranks = ranks_by_mesh[id(sharding.mesh)]
        count, load = counts[ranks, kind, weight.shape], loads[ranks, kind]
        owner = min(ranks, key=lambda rank: (count[rank], load[rank]))
        count[owner] += 1
        load[owner] += weight.numel()
        owners.append(owner)
    return owners
