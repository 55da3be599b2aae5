"""Cuts an update at its reductions and matrix operations, and chooses the rounds that move the fewest bytes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from fusestep.language.expr import Expr, walk
from fusestep.language.inputs import Buffer, Name, Role
from fusestep.language.kinds import Op, Per
from fusestep.language.rounds import Assignment, OverwrittenError, Rounds, domain_of, is_cut, needs_barrier
from fusestep.language.schedule import Schedule
from fusestep.language.update import Update


def _cuts_under(outputs: Iterable[Expr]) -> list[Expr]:
    """Returns the cuts that the outputs use directly."""
    return list(filter(is_cut, walk(outputs, is_cut)))


def _first_round_for(outputs: Iterable[Expr], rounds: Mapping[Expr, int]) -> int:
    """Returns the first round in which the outputs can be computed."""
    return max((rounds[cut] + 1 for cut in _cuts_under(outputs)), default=0)


class _Candidate(NamedTuple):
    assignment: Assignment
    schedule: Schedule


class _Scheduler:
    def __init__(self, update: Update, gradient: Buffer, sharded_axes: frozenset[str]) -> None:
        self._update, self._gradient, self._sharded_axes = update, gradient, sharded_axes
        self._cuts = list(filter(is_cut, walk(update.outputs)))
        self._users: dict[Expr, list[Expr]] = {cut: [] for cut in self._cuts}
        for user in self._cuts:
            for cut in _cuts_under(user.args):
                self._users[cut].append(user)
        self._large_writes: dict[Name, list[Expr]] = {}  # those that take a pass, and what each depends on
        for key, x in update.writes.items():
            if isinstance(key, Buffer) and key.per > Per.TENSOR:
                self._large_writes.setdefault(key.name, [update.applies]).append(x)
        if Role.WEIGHT in self._large_writes:
            self._large_writes[Role.WEIGHT] += update.norms.values()

    def cheapest(self, assignments: Iterable[Assignment], merges_writes: bool) -> _Candidate:
        """Picks the one that moves the fewest bytes, and then has the fewest stages. Ties go to the last."""
        found = []
        for assignment in assignments:
            with suppress(OverwrittenError):
                rounds = Rounds(self._update, self._gradient, self._sharded_axes, assignment)
                found.append(_Candidate(assignment, Schedule(tuple(rounds.stages(merges_writes)))))
        return min(reversed(found), key=lambda each: (each.schedule.bytes_moved, len(each.schedule.stages)))

    def _after_barriers(self, rounds: Mapping[Expr, int]) -> int:
        return max((index + 1 for cut, index in rounds.items() if needs_barrier(cut, self._sharded_axes)), default=0)

    def with_late_writes(self) -> Iterator[Assignment]:
        """Yields assignments that write only in the last round: with early cuts, and with tensor sums delayed."""
        rounds: dict[Expr, int] = {}
        for cut in self._cuts:
            if all(expr.op is not Op.MATRIX_OP for expr in walk([cut])):
                rounds[cut] = _first_round_for(cut.args, rounds)
        # Scratch that is filled before a barrier is held by all buckets at once, so matrices wait where they can.
        earliest = self._after_barriers(rounds)
        for cut in self._cuts:
            if cut not in rounds:
                rounds[cut] = max(_first_round_for(cut.args, rounds), earliest)
        rounds = {cut: rounds[cut] for cut in self._cuts}  # an assignment has them in the graph's order
        last = _first_round_for(self._update.outputs, rounds)
        yield Assignment(rounds, last)

        # A later pass reads more of the state, so it may have loaded a tensor sum's inputs anyway.
        delayed = dict(rounds)
        for cut in reversed(self._cuts):
            if cut.per is not Per.TENSOR:
                continue
            needed_in = min((delayed[user] for user in self._users[cut]), default=last)
            alike = (rounds[other] for other in self._cuts if other.args[0].per is cut.args[0].per)
            delayed[cut] = max(index for index in alike if index < needed_in)
        if delayed != rounds:
            yield Assignment(delayed, last)

    def with_trailing_sums(self, assignment: Assignment) -> Iterator[Assignment]:
        """Moves the sums that only a tensor's own numbers need into the pass that writes the rest."""
        rounds = dict(assignment.cuts)
        outputs = [x for values in self._large_writes.values() for x in values]
        writing = max(_first_round_for(outputs, rounds), self._after_barriers(rounds))
        needed = set(walk(outputs))
        for cut in self._cuts:
            is_free = cut not in needed and not self._users[cut] and not needs_barrier(cut, self._sharded_axes)
            if is_free and cut.per is Per.TENSOR and domain_of(cut) is Per.ELEMENT:
                rounds[cut] = max(rounds[cut], writing)
        if (last := _first_round_for(self._update.outputs, rounds)) > writing:
            yield Assignment(rounds, last, dict.fromkeys(self._large_writes, writing))

    def with_early_writes(self, assignment: Assignment) -> _Candidate:
        """Moves each value's write in turn to the round where it costs least."""
        best = self.cheapest([*self.with_trailing_sums(assignment), assignment], merges_writes=True)
        for name, outputs in self._large_writes.items():
            assignment = best.assignment
            first = max(_first_round_for(outputs, assignment.cuts), self._after_barriers(assignment.cuts))
            if earlier := range(first, assignment.early.get(name, assignment.last)):
                moved = (assignment._replace(early={**assignment.early, name: index}) for index in earlier)
                best = self.cheapest([assignment, *moved], merges_writes=True)
        return best


_shared = lru_cache(maxsize=1024)(Schedule)  # equal schedules are one object, so their parameters share a bucket


@lru_cache(maxsize=1024)
def schedule(update: Update, gradient: Buffer, sharded_axes: frozenset[str] | None, writes_early: bool) -> Schedule:
    """Cuts an encoded update into stages. With `writes_early`, it writes state before the last pass if that is cheaper.

    That is for back ends that can run several stages without returning to Python, where an exception could come
    between the state's write and the weight's. For the same reason, it is never done before a collective or a matrix
    op that is a Python function.
    """
    scheduler = _Scheduler(update, gradient, sharded_axes or frozenset())
    assignment, best = scheduler.cheapest(scheduler.with_late_writes(), merges_writes=False)
    needs_python = best.matrix_ops if sharded_axes is not None else best.function_ops
    if writes_early and len(best.passes) > 1 and not needs_python:
        best = scheduler.with_early_writes(assignment).schedule
    return _shared(best.stages)
