"""Numbers with one value for each parameter, which outlast any plan, and the tracked norms."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parameter import is_lazy

from fusestep import torch_compat
from fusestep.backends.uploads import upload
from fusestep.options.tracking import TRACKED_NORMS
from fusestep.sharding.groups import all_reduce, covering_groups
from fusestep.sharding.placements import Sharding
from fusestep.state.layout import PLAIN_FORMATS, home_device


class KeptNumbers:
    """The numbers of `Scope.KEPT`: on each device, a row for each name and a column for each parameter."""

    def __init__(self) -> None:
        self._arrays: dict[tuple[tuple[object, ...], torch.device, int], Tensor] = {}

    def _array(self, names: tuple[object, ...], device: torch.device, count: int) -> Tensor:
        if (names, device, count) not in self._arrays:
            with torch.inference_mode(False):
                self._arrays[names, device, count] = torch.zeros(len(names), count, dtype=torch.float64, device=device)
        return self._arrays[names, device, count]

    def row(self, name: object, device: torch.device, count: int) -> Tensor:
        names: tuple[object, ...] = TRACKED_NORMS if name in TRACKED_NORMS else (name,)
        return self._array(names, device, count)[names.index(name)]

    def tracked(self, home: torch.device, count: int) -> list[Tensor]:
        """Returns the rows of `TRACKED_NORMS` on each device, the home device's first."""
        devices = dict.fromkeys([home, *(device for _, device, size in self._arrays if size == count)])
        return [self._array(TRACKED_NORMS, device, count) for device in devices]


def norms_by_index(tensors: Mapping[int, Tensor], count: int, device: torch.device, order: float = 2) -> Tensor:
    """Returns a float64 vector with each tensor's norm at its index, and otherwise zeros. It does not wait."""
    alike = defaultdict(list)
    for index, tensor in tensors.items():
        alike[tensor.device, tensor.dtype].append(index)
    norms = [torch.zeros((), dtype=torch.float64, device=device)] * count
    for indices in alike.values():
        found = torch_compat.norm_of_each([tensors[index] for index in indices], order).to(device, torch.float64)
        for index, norm in zip(indices, found, strict=True):
            norms[index] = norm
    return torch.stack(norms)


class TrackedNorms:
    """For `track_norms`. Kernels leave each shard's sums, and this completes them once the step has been taken."""

    def __init__(self, kept: KeptNumbers) -> None:
        self._kept = kept
        self._shardings: list[Any] | None = None
        self._groups: list[Any] = []
        self._shares: Tensor | None = None

    def read(self, weights: Sequence[Tensor]) -> dict[str, Tensor]:
        return dict(zip(TRACKED_NORMS, self._on_each_device(weights)[0].sqrt(), strict=True))

    def _on_each_device(self, weights: Sequence[Tensor]) -> list[Tensor]:
        return self._kept.tracked(home_device(weights), len(weights))

    def clear(self, weights: Sequence[Tensor]) -> None:
        for rows in self._on_each_device(weights):
            rows.zero_()

    @torch.no_grad()
    def complete(self, weights: Sequence[Tensor], left_out: Sequence[int]) -> None:
        """Adds up devices and ranks, and measures the weights that no kernel has visited, which are `left_out`."""
        rows, *others = self._on_each_device(weights)
        for other in others:
            rows += other.to(rows.device)
        shards = {index: torch_compat.local(weights[index]) for index in left_out if not is_lazy(weights[index])}
        shards = {i: t for i, t in shards.items() if torch_compat.has_memory(t) and t.dtype in PLAIN_FORMATS}
        if shards:
            rows[TRACKED_NORMS.index("weight")] += norms_by_index(shards, len(weights), rows.device).square()
        if (shardings := torch_compat.sharding_specs(weights)) != self._shardings:
            self._plan_all_reduce(weights, rows.device)
            self._shardings = shardings
        if self._shares is not None:
            rows *= self._shares
        for group in self._groups:
            all_reduce(group, rows)

    def _plan_all_reduce(self, weights: Sequence[Tensor], device: torch.device) -> None:
        """Finds the process groups, and the factors that make a replicated tensor count once."""
        self._groups = covering_groups(weights)
        ranks = math.prod(map(dist.get_world_size, self._groups)) if self._groups else 1
        shares = np.array([sharding.pieces() if sharding else 1 for sharding in map(Sharding.of, weights)]) / ranks
        self._shares = None if (shares == 1).all() else upload(shares, device)
