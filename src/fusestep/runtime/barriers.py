"""Combines what the buckets have measured, across tensors, devices and ranks."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from fusestep import torch_compat
from fusestep.backends.uploads import upload
from fusestep.language.inputs import Buffer, Number, Scope
from fusestep.language.kinds import VECTORS, Op, Per
from fusestep.language.reductions import REDUCTIONS
from fusestep.language.schedule import Barrier, Term
from fusestep.runtime.params import ParamInfo
from fusestep.sharding.groups import all_reduce, covering_groups

Barriers = tuple[Barrier, ...]  # of one schedule
Passing = Mapping[Barriers, Barrier]  # the schedules that pass one of the plan's barriers, each with its own


def _align(schedules: Collection[Barriers]) -> Iterator[Passing]:
    """Orders the barriers of several schedules. A total is ready once all have written its terms."""
    done = dict.fromkeys(schedules, 0)
    while waiting := {each: each[count] for each, count in done.items() if count < len(each)}:
        unwritten = {term.key for each in waiting for later in each[done[each] + 1 :] for term in later.totals}
        passing = {each: own for each, own in waiting.items() if unwritten.isdisjoint(t.key for t in own.totals)}
        if not passing:
            raise ValueError("two parameters' rules each wait for a sum that the other gives later: reorder the sums")
        done |= {each: done[each] + 1 for each in passing}
        yield passing


def has_vector_terms(param: ParamInfo) -> bool:
    return any(term.per in VECTORS for barrier in param.schedule.barriers for term in barrier.terms)


class _TermTable:
    """The terms of one barrier and operation: a row for each total, then each sum, and a column for each parameter."""

    def __init__(self, op: Op, passing: Passing, finished: set[object], count: int, start: int) -> None:
        self.op, self._count, self._start = op, count, start
        self._names = sorted({str(t.key) for own in passing.values() for t in own.totals if t.op == op} - finished)
        finished.update(self._names)
        self._sums = {
            each: [t for t in own.terms if t.op == op and t.per is Per.TENSOR] for each, own in passing.items()
        }
        self.rows = len(self._names) + max(map(len, self._sums.values()))
        self._first_result = start + self.rows * count
        self.end = self._first_result + len(self._names) + (self.rows - len(self._names)) * count
        self._weights: Tensor | None = None

    def places(self) -> Iterator[tuple[object, tuple[int, int]]]:
        for row, name in enumerate(self._names):
            yield (Scope.TERM, name), (self._start + row * self._count, 1)
            yield (Scope.RESULT, name), (self._first_result + row, 0)
        for each, sums in self._sums.items():
            for row, term in enumerate(sums):
                yield (Scope.TERM, term.key, each), (self._start + (len(self._names) + row) * self._count, 1)
                yield (Scope.RESULT, term.key, each), (self._first_result + len(self._names) + row * self._count, 1)

    def bind(self, arrays: Collection[Tensor]) -> None:
        """Takes its part of each device's array, the home device's first."""
        self.terms = [array[self._start : self._first_result].view(self.rows, self._count) for array in arrays]
        self.results = [array[self._first_result : self.end] for array in arrays]
        self.totals = self.results[0][: len(self._names)]

    def _terms_of(self, barriers: Barriers) -> list[Term | None]:
        totals = {term.key: term for barrier in barriers for term in barrier.totals}
        return [*map(totals.get, self._names), *self._sums.get(barriers, ())]

    def has_shards(self, schedules: Collection[Barriers]) -> bool:
        return any(term and term.over > Per.TENSOR for each in schedules for term in self._terms_of(each))

    def weigh(self, params: Collection[ParamInfo], ranks: int) -> None:
        """Finds the factors that make a replicated value count once. Unlike a mask, they keep any replica's NaN."""
        weights = np.full((self.rows, self._count), 1 / ranks)
        for param in params:
            if (sharding := param.layout.sharding) is not None:
                for row, term in enumerate(self._terms_of(param.schedule.barriers)):
                    dims = param.layout.dims(term.over.axes) if term else []
                    weights[row, param.index] = sharding.pieces(dims) / ranks
        self._weights = None if self.op is Op.AMAX or (weights == 1).all() else upload(weights, self.totals.device)

    def combine_locally(self) -> None:
        terms, *others = self.terms
        names = len(self._names)
        for other in others:
            terms = (torch.maximum if self.op is Op.AMAX else torch.add)(terms, other.to(terms.device))
        if self._weights is not None:
            terms = terms * self._weights
        if names < self.rows:
            self.results[0][names:].copy_(terms[names:].view(-1))
            terms = terms[:names]
        if names:
            (torch.amax if self.op is Op.AMAX else torch.sum)(terms, 1, out=self.totals)  # type: ignore[operator]


class _AllReduce(NamedTuple):
    group: Any
    op: Op
    pieces: list[Tensor]

    def run(self, home: torch.device) -> None:
        if len(self.pieces) == 1 and self.pieces[0].device == home:
            all_reduce(self.group, self.pieces[0], self.op)
            return
        packed = torch.cat([piece.to(home) for piece in self.pieces])
        all_reduce(self.group, packed, self.op)
        torch_compat.copy_each(self.pieces, list(packed.split(list(map(len, self.pieces)))))


class BarrierSums:
    """Its layout depends on the parameters' indices and not on their buckets, so it is the same on every rank."""

    def __init__(
        self,
        schedules: Collection[Barriers],
        params: Sequence[ParamInfo],
        count: int,
        devices: Sequence[torch.device],
        norm_group: Any,
    ) -> None:
        self._schedules, self._norm_group, self._home = schedules, norm_group, devices[0]
        self.count, aligned = count, list(_align(schedules))
        self.passed_at = {each: [k for k, passing in enumerate(aligned) if each in passing] for each in schedules}
        self._numbers: list[list[_TermTable]] = [[] for _ in aligned]
        finished, end = set[object](), 0
        for passing, sections in zip(aligned, self._numbers, strict=True):
            for op in (Op.SUM, Op.AMAX):
                if (numbers := _TermTable(op, passing, finished, count, end)).rows:
                    sections.append(numbers)
                    end = numbers.end
        self.arrays = {device: torch.zeros(end, dtype=torch.float64, device=device) for device in devices}
        self._all_numbers = [numbers for sections in self._numbers for numbers in sections]
        self._places = dict(place for numbers in self._all_numbers for place in numbers.places())
        for numbers in self._all_numbers:
            numbers.bind(self.arrays.values())
        self.vectors: dict[tuple[int, Buffer], Tensor] = {}  # by the parameter's index
        self._vector_pieces = [list(self._make_vectors(passing, params)) for passing in aligned]
        self._all_reduces: list[list[_AllReduce]] = []

    def __len__(self) -> int:
        return len(self._numbers)

    def _make_vectors(
        self, passing: Passing, params: Sequence[ParamInfo]
    ) -> Iterator[tuple[Sequence[Any], Op, Tensor]]:
        """Allocates the sums for each row, say. Those that go to the same ranks share a tensor."""
        alike: dict[tuple[Any, ...], dict[tuple[int, Buffer], int]] = defaultdict(dict)
        for param in params:
            layout, barrier = param.layout, passing.get(param.schedule.barriers)
            if barrier is None or (sharding := layout.sharding) is None:
                continue
            for term in barrier.terms:
                if isinstance(term.key, Buffer):
                    mesh_dims = sharding.sharding_mesh_dims(layout.dims(term.over.axes_beyond(term.per)))
                    way = tuple(map(sharding.mesh.get_group, mesh_dims)), term.op, term.key.dtype, layout.device
                    alike[way][param.index, term.key] = layout.count(term.per)
        for (groups, op, dtype, device), sizes in alike.items():
            piece = torch.zeros(sum(sizes.values()), dtype=getattr(torch, dtype), device=device)
            self.vectors |= zip(sizes, piece.split(list(sizes.values())), strict=True)
            yield groups, op, piece

    def memory_on(self, device: torch.device) -> list[Tensor]:
        pieces = (piece for each in self._vector_pieces for _, _, piece in each)
        return [self.arrays[device], *(piece for piece in pieces if piece.device == device)]

    def place(self, number: Number, barriers: Barriers) -> tuple[int, int]:
        """Returns where a number of the first parameter is, and how far on the next parameter's is."""
        return self._places[number if isinstance(number.name, str) else (*number, barriers)]

    def set_shardings(self, weights: Sequence[Tensor], params: Collection[ParamInfo]) -> None:
        """Plans one all-reduce for each barrier, operation and set of ranks."""
        self._all_reduces = []
        for sections, vector_pieces in zip(self._numbers, self._vector_pieces, strict=True):
            pieces = []
            for numbers in sections:
                groups = covering_groups(weights) if numbers.has_shards(self._schedules) else []
                numbers.weigh(params, math.prod(map(dist.get_world_size, groups)) if groups else 1)
                pieces.append((groups, numbers.op, numbers.results[0]))
            by_ranks: dict[tuple[Any, ...], _AllReduce] = {}
            for each, op, piece in (*pieces, *vector_pieces):
                for group in each:
                    key = op, *sorted(dist.get_process_group_ranks(group))
                    by_ranks.setdefault(key, _AllReduce(group, op, [])).pieces.append(piece)
            self._all_reduces.append(list(by_ranks.values()))

    def clear(self) -> None:
        """Kernels write no term for a parameter that has no gradient."""
        for numbers in self._all_numbers:
            for terms in numbers.terms:
                terms.fill_(REDUCTIONS[numbers.op])

    def combine(self, index: int) -> None:
        for numbers in self._numbers[index]:
            numbers.combine_locally()
        for each in self._all_reduces[index]:
            each.run(self._home)
        for numbers in self._numbers[index]:
            if self._norm_group is not None and len(numbers.totals):
                all_reduce(self._norm_group, numbers.totals, numbers.op)
            for other in numbers.results[1:]:
                other.copy_(numbers.results[0])
