"""Adds up what the buckets have measured, across tensors, devices and ranks."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from fusestep.language.inputs import Number, Scope
from fusestep.language.schedule import Barrier
from fusestep.runtime.table import upload
from fusestep.sharding.groups import covering_groups, sum_over
from fusestep.sharding.placements import Sharding

Barriers = tuple[Barrier, ...]  # of one schedule


def _align(schedules: Collection[Barriers]) -> Iterator[dict[Barriers, Barrier]]:
    """For each of the plan's barriers, the schedules that pass it. A total is ready once all have written its terms."""
    done = dict.fromkeys(schedules, 0)
    while waiting := {each: each[count] for each, count in done.items() if count < len(each)}:
        unwritten = {name for each in waiting for barrier in each[done[each] + 1 :] for name in barrier.totals}
        passing = {each: barrier for each, barrier in waiting.items() if unwritten.isdisjoint(barrier.totals)}
        if not passing:
            raise ValueError("two parameters' rules each wait for a sum that the other gives later: reorder the sums")
        done |= {each: done[each] + 1 for each in passing}
        yield passing


class _Meeting(NamedTuple):
    """The memory of one of the plan's barriers. The lists have an item for each device, the home device first."""

    terms: list[Tensor]  # a row for each total and then each sum, and a column for each parameter
    results: list[Tensor]  # the totals, then a row of each sum
    totals: Tensor  # the start of the home device's results
    whole: list[bool]  # for each total: see `Barrier`


class Sums:
    """Its layout depends on the parameters' indices and not on their buckets, so it is the same on every rank."""

    def __init__(self, schedules: Collection[Barriers], count: int, devices: Sequence[torch.device], norm_group: Any):
        self._norm_group, self._count = norm_group, count
        self.passed_at: dict[Barriers, list[int]] = {each: [] for each in schedules}
        self._places: dict[object, tuple[int, int]] = {}
        shapes, finished, terms, results = [], set[str](), 0, 0
        aligned = list(_align(schedules))
        first_result = count * sum(len(b.totals) + len(b.sums) for passing in aligned for b in passing.values())
        for index, passing in enumerate(aligned):
            totals = sorted({name for barrier in passing.values() for name in barrier.totals} - finished)
            sums = max(len(barrier.sums) for barrier in passing.values())
            for row, name in enumerate(totals):
                self._places[Scope.TERM, name] = terms + row * count, 1
                self._places[Scope.RESULT, name] = first_result + results + row, 0
            for each, barrier in passing.items():
                self.passed_at[each].append(index)
                for row, number in enumerate(barrier.sums):
                    self._places[Scope.TERM, number, each] = terms + (len(totals) + row) * count, 1
                    self._places[Scope.RESULT, number, each] = first_result + results + len(totals) + row * count, 1
            whole = [any(name in barrier.whole for barrier in passing.values()) for name in totals]
            shapes.append((terms, first_result + results, whole, sums))
            finished |= {*totals}
            terms, results = terms + (len(totals) + sums) * count, results + len(totals) + sums * count

        self.arrays = {d: torch.zeros(first_result + results, dtype=torch.float64, device=d) for d in devices}
        self._all_terms = [array[:terms] for array in self.arrays.values()]
        self._meetings = [self._meeting(*shape) for shape in shapes]
        self._groups: list[list[Any]] = []
        self._weights: list[Tensor | None] = []

    def __len__(self) -> int:
        return len(self._meetings)

    def _meeting(self, first_term: int, first_result: int, whole: list[bool], sums: int) -> _Meeting:
        rows, arrays = len(whole) + sums, self.arrays.values()
        terms = [array[first_term:][: rows * self._count].view(rows, self._count) for array in arrays]
        results = [array[first_result:][: len(whole) + sums * self._count] for array in arrays]
        return _Meeting(terms, results, results[0][: len(whole)], whole)

    def place(self, number: Number, barriers: Barriers) -> tuple[int, int]:
        """Where a number of the first parameter is, and how far on the next parameter's is."""
        return self._places[number if isinstance(number.name, str) else (*number, barriers)]

    def set_shardings(self, params: Sequence[Tensor]) -> None:
        """A sum over the ranks meets each element several times, so each term gets a weight.

        Unlike a mask, a weight lets a NaN on any replica through.
        """
        self._groups, self._weights = [], []
        for terms, _, _, whole in self._meetings:
            by_shard = np.array([not each for each in whole] + [True] * (len(terms[0]) - len(whole)))
            groups = covering_groups(params) if by_shard.any() else []
            shards = [(sharding.pieces() if (sharding := Sharding.of(param)) else 1) for param in params]
            weights = np.where(by_shard[:, None], shards, 1) / math.prod(dist.get_world_size(g) for g in groups)
            self._groups.append(groups)
            self._weights.append(None if (weights == 1).all() else upload(weights, terms[0].device))

    def clear(self) -> None:
        """Kernels write no term for a parameter that has no gradient."""
        for terms in self._all_terms:
            terms.zero_()

    def combine(self, index: int) -> None:
        (terms, *other_terms), (results, *other_results), totals, whole = self._meetings[index]
        for other in other_terms:
            terms = terms + other.to(terms.device)
        if (weights := self._weights[index]) is not None:
            terms = terms * weights
        if len(whole) < terms.shape[0]:
            results[len(whole) :].copy_(terms[len(whole) :].view(-1))
            terms = terms[: len(whole)]
        torch.sum(terms, 1, out=totals)
        for group in self._groups[index]:
            sum_over(group, results)
        if self._norm_group is not None and whole:
            sum_over(self._norm_group, totals)
        for other in other_results:
            other.copy_(results)
