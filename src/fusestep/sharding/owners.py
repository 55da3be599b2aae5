"""Chooses the rank that keeps a sharded parameter's matrix state."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any

from torch import Tensor

from fusestep.sharding.groups import ranks_of
from fusestep.sharding.placements import Sharding


def owners_of(weights: Iterable[tuple[Tensor, Hashable]]) -> list[int | None]:
    """Returns a rank for each DTensor. Each comes with a kind, such as its rule.

    Tensors of one kind and shape are worked on together, so they go to the ranks in turn, starting with the rank that
    has least. An owner depends only on the tensors before it, so adding a group moves none.
    """
    counts, loads = Counter[Any](), Counter[Any]()
    owners: list[int | None] = []
    ranks: dict[int, tuple[int, ...]] = {}
    for weight, kind in weights:
        if (sharding := Sharding.of(weight)) is None:
            owners.append(None)
            continue
        if id(sharding.mesh) not in ranks:
            ranks[id(sharding.mesh)] = ranks_of(sharding.mesh)
        shape = tuple(weight.shape)
        owner = min(ranks[id(sharding.mesh)], key=lambda rank: (counts[kind, shape, rank], loads[kind, rank]))
        counts[kind, shape, owner] += 1
        loads[kind, owner] += math.prod(shape)
        owners.append(owner)
    return owners
