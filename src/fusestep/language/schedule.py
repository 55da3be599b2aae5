"""Cuts an update into stages, at the values that need more than one element: sums and matrix operations.

The stages come in rounds. A round has a pass, which computes the arguments of its cuts, and then whatever completes
them: a barrier, a matrix operation, or nothing for a sum over a tensor that is all here. Later passes recompute what
they need from the inputs and the cuts' results. The last round writes the new values.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple, TypeAlias

from fusestep.language.expr import Expr, Per, rewrite, walk
from fusestep.language.inputs import Buffer, Name, Number, Role, Scope
from fusestep.language.ops import Iteration
from fusestep.language.program import ALWAYS, Program, build_program
from fusestep.language.reductions import REDUCTIONS
from fusestep.language.update import Update


class Barrier(NamedTuple):
    """Adds up terms from other tensors and other ranks, so every bucket must reach it."""

    totals: tuple[str, ...]  # sums over all parameters
    sums: tuple[int, ...]  # sums over the shards of each tensor
    whole: tuple[str, ...]  # the totals whose terms are of a whole tensor already, and so alike on all its shards


class MatrixOp(NamedTuple):
    """Orthogonalises the matrices in a scratch buffer, in place."""

    iteration: Iteration
    scratch: Buffer
    result_dtype: str  # as wide as the scratch's own


Stage: TypeAlias = Program | Barrier | MatrixOp


@dataclass(frozen=True, eq=False)
class Schedule:
    stages: tuple[Stage, ...]

    @cached_property
    def passes(self) -> list[Program]:
        return [stage for stage in self.stages if isinstance(stage, Program)]

    @cached_property
    def barriers(self) -> tuple[Barrier, ...]:
        return tuple(stage for stage in self.stages if isinstance(stage, Barrier))

    @cached_property
    def matrix_ops(self) -> list[MatrixOp]:
        return [stage for stage in self.stages if isinstance(stage, MatrixOp)]

    @cached_property
    def buffers(self) -> dict[Buffer, bool]:
        """The parameter and the state that it uses, and whether it writes each."""
        written = {program.buffers[index] for program in self.passes for index in program.stored}
        used = (buffer for program in self.passes for buffer in program.buffers)
        return {buffer: buffer in written for buffer in used if buffer.name not in (Role.GRADIENT, Role.SCRATCH)}

    @property
    def bytes_moved(self) -> float:
        return sum(program.bytes_moved for program in self.passes)


def _is_cut(expr: Expr) -> bool:
    return expr.op in (*REDUCTIONS, "orthogonalize")


def _cuts_under(outputs: Iterable[Expr]) -> list[Expr]:
    """The cuts that the outputs use directly."""
    return list(filter(_is_cut, walk(outputs, _is_cut)))


class _Scheduler:
    def __init__(self, update: Update, gradient: Buffer, sharded: bool) -> None:
        self.update, self._gradient, self._sharded = update, gradient, sharded
        self._cuts = list(filter(_is_cut, walk(update.outputs)))
        self._index = {cut: index for index, cut in enumerate(self._cuts)}
        self._needs = {cut: _cuts_under(cut.args) for cut in self._cuts}
        self._round: dict[Expr, int] = {}
        self._place_early()
        self.last = self.first_round_for(update.outputs)
        self._delay_tensor_sums()

    def _needs_barrier(self, cut: Expr) -> bool:
        return cut.op in REDUCTIONS and (cut.per is Per.ALL or self._sharded)

    def first_round_for(self, outputs: Iterable[Expr]) -> int:
        return max((self._round[cut] + 1 for cut in _cuts_under(outputs)), default=0)

    def after_barriers(self, cuts: Iterable[Expr] | None = None) -> int:
        waiting = filter(self._needs_barrier, self._cuts if cuts is None else cuts)
        return max((self._round[cut] + 1 for cut in waiting), default=0)

    def _place_early(self) -> None:
        sums = [cut for cut in self._cuts if all(expr.op != "orthogonalize" for expr in walk([cut]))]
        for cut in sums:
            self._round[cut] = self.first_round_for(cut.args)
        # Scratch that is filled before a barrier is held by all buckets at once, so matrices wait where they can.
        earliest = self.after_barriers(sums)
        for cut in self._cuts:
            if cut not in self._round:
                self._round[cut] = max(self.first_round_for(cut.args), earliest)

    def _delay_tensor_sums(self) -> None:
        """A later pass reads more of the state, so it may have loaded a sum's inputs anyway."""
        with_elements = {self._round[cut] for cut in self._cuts if cut.args[0].per is Per.ELEMENT}
        for cut in reversed(self._cuts):
            if cut.per is Per.TENSOR:
                users = [self._round[user] for user in self._cuts if any(need is cut for need in self._needs[user])]
                self._round[cut] = max(index for index in with_elements if index < min(users, default=self.last))

    def _numbers(self, cut: Expr) -> tuple[Number, Number]:
        """Where a pass writes a sum, and where later ones read it."""
        name = cut.value if cut.per is Per.ALL else self._index[cut]
        if self._needs_barrier(cut):
            return Number(Scope.TERM, name), Number(Scope.RESULT, name)
        return Number(Scope.SUM, name), Number(Scope.SUM, name)

    def _matrix_op(self, cut: Expr) -> MatrixOp:
        return cut.value._replace(scratch=cut.value.scratch._replace(suffix=str(self._index[cut])))

    def _result(self, cut: Expr) -> Expr:
        return self._numbers(cut)[1].read(cut.per) if cut.op in REDUCTIONS else self._matrix_op(cut).scratch.load()

    def stages(self, early: Mapping[Name, int]) -> Iterator[Stage]:
        """`early` has the values to write before the last round, and in which.

        Raises LookupError if one of them is still needed as it was.
        """
        known = {cut: self._result(cut) for cut in self._cuts}
        overwritten: set[Buffer] = set()
        for index in range(self.last + 1):
            cuts = [cut for cut in self._cuts if self._round[cut] == index]
            writes = {b: x for b, x in self.update.writes.items() if early.get(b.name, self.last) == index}
            reports = self.update.reports if index == self.last else {}
            yield from self._pass(cuts, writes, reports, known, overwritten)
            overwritten |= writes.keys()
            for buffer, x in writes.items():
                if buffer.storage is self.update.work and x.per is Per.ELEMENT:  # loading gives it back exactly
                    known[x] = buffer.load()
            if waiting := list(filter(self._needs_barrier, cuts)):
                totals = {cut.value: cut.args[0].per for cut in waiting if cut.per is Per.ALL}
                sums = tuple(self._index[cut] for cut in waiting if cut.per is not Per.ALL)
                whole = (name for name, per in totals.items() if Per.CONSTANT < per <= Per.TENSOR)
                yield Barrier(tuple(sorted(totals)), sums, tuple(sorted(whole)))
            yield from (self._matrix_op(cut) for cut in cuts if cut.op == "orthogonalize")

    def _pass(
        self,
        cuts: list[Expr],
        writes: Mapping[Buffer, Expr],
        reports: Mapping[str, Expr],
        known: Mapping[Expr, Expr],
        overwritten: set[Buffer],
    ) -> Iterator[Program]:
        applies = self.update.applies if writes else ALWAYS
        outputs = [applies, *writes.values(), *reports.values(), *(cut.args[0] for cut in cuts)]
        computed = (expr for expr in walk(outputs, known.__contains__) if expr not in known)
        if any(expr.op == "load" and expr.value in overwritten for expr in computed):
            raise LookupError
        now = dict(zip(outputs, rewrite(outputs, known=known), strict=True))

        stores = {buffer: now[x] for buffer, x in writes.items()}
        numbers = {Number(Scope.REPORT, name): now[x] for name, x in reports.items()}
        sums = {}
        for cut in cuts:
            x = now[cut.args[0]]
            if cut.op == "orthogonalize":
                stores[self._matrix_op(cut).scratch] = x
            elif x.per is Per.ELEMENT:
                sums[self._numbers(cut)[0]] = (cut.op, x)
            elif x.per is not Per.CONSTANT or x.value != 0:
                numbers[self._numbers(cut)[0]] = x * x if cut.op == "sum_squares" else x
        if stores or numbers or sums:
            yield build_program(self.update.work, self._gradient, stores, numbers, sums, now[applies])


_shared = lru_cache(maxsize=1024)(Schedule)  # equal schedules are one object, so their parameters share a bucket


@lru_cache(maxsize=1024)
def schedule(update: Update, gradient: Buffer, sharded: bool, writes_early: bool) -> Schedule:
    """`update` is encoded. With `writes_early`, state is written before the last round where that moves fewer bytes.

    That is for back ends that can run several stages without returning to Python, where an exception could come
    between the state's write and the weight's. For the same reason, it is never done before a collective.
    """
    scheduler, early = _Scheduler(update, gradient, sharded), dict[Name, int]()
    best = _shared(tuple(scheduler.stages(early)))
    if not writes_early or (sharded and best.matrix_ops):
        return best
    for name in dict.fromkeys(b.name for b in update.writes if b.per is Per.ELEMENT and b.name is not Role.WEIGHT):
        values = [x for buffer, x in update.writes.items() if buffer.name == name]
        index = max(scheduler.first_round_for([update.applies, *values]), scheduler.after_barriers())
        if index < scheduler.last:
            try:
                candidate = _shared(tuple(scheduler.stages({**early, name: index})))
            except LookupError:
                continue
            if candidate.bytes_moved <= best.bytes_moved:
                best, early[name] = candidate, index
    return best
