"""Makes the stages of an update, once each reduction, matrix operation and write has been given a round.

A round has a pass for each kind of value that needs one: matrices, rows, columns and then elements. The passes compute
the arguments of the round's cuts. Then comes whatever completes those: a barrier, a matrix operation, or nothing for a
sum whose terms are all here. Later passes recompute what they need from the inputs and the cuts' results. Only what one
kind of pass needs of another, such as a row's value for its elements, goes through scratch memory.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fusestep.language.expr import Expr, real, rewrite, select, walk
from fusestep.language.inputs import Buffer, Name, Number, Role, Scope, Storage
from fusestep.language.kinds import VECTORS, Kind, Op, Per
from fusestep.language.matrix_ops import FunctionOp, later_result
from fusestep.language.program import ALWAYS, Program, build_program
from fusestep.language.reductions import REDUCTIONS
from fusestep.language.schedule import Barrier, MatrixStage, Stage, Term
from fusestep.language.update import Update


class Assignment(NamedTuple):
    """The round of each cut and each write."""

    cuts: Mapping[Expr, int]  # in the graph's order
    last: int
    early: Mapping[Name, int] = {}  # the values that are written before the last round


class OverwrittenError(Exception):
    """A value that was written early is still needed as it was."""


def is_cut(expr: Expr) -> bool:
    return expr.op in (*REDUCTIONS, Op.MATRIX_OP)


def needs_barrier(cut: Expr, sharded_axes: frozenset[str]) -> bool:
    if cut.op not in REDUCTIONS:
        return False
    return cut.per is Per.ALL or not sharded_axes.isdisjoint(cut.args[0].per.axes_beyond(cut.per))


def domain_of(cut: Expr) -> Per:
    """Returns which kind of pass computes the cut's argument."""
    return cut.args[0].per if cut.op in REDUCTIONS and cut.args[0].per in VECTORS else Per.ELEMENT


@dataclass
class _Pass:
    domain: Per
    writes: dict[Any, Expr] = field(default_factory=dict)  # by buffer or number
    cuts: list[Expr] = field(default_factory=list)
    for_others: dict[Expr, None] = field(default_factory=dict)  # values that other passes load
    norms: Mapping[str, Expr] = field(default_factory=dict)

    @property
    def outputs(self) -> list[Expr]:
        return [
            *self.writes.values(),
            *self.for_others,
            *self.norms.values(),
            *(x for cut in self.cuts for x in cut.args),
        ]


class Rounds:
    def __init__(self, update: Update, gradient: Buffer, sharded_axes: frozenset[str], assignment: Assignment) -> None:
        self._update, self._gradient, self._sharded_axes, self._assignment = update, gradient, sharded_axes, assignment
        self._index = {cut: index for index, cut in enumerate(assignment.cuts)}
        self._known: dict[Expr, Expr] = {}  # what a pass loads and does not compute
        for cut in assignment.cuts:
            if cut.op is not Op.MATRIX_OP:
                self._known[cut] = self._reduced(cut)
                continue
            buffers = self._matrix_buffers(cut)
            self._known[cut] = buffers[0].load()
            self._known |= {later_result(cut, index): buffers[index].load() for index in range(1, cut.value.op.results)}
        self._overwritten: set[Buffer] = set()

    def stages(self, merges_writes: bool) -> Iterator[Stage]:
        """Yields the stages. Without `merges_writes`, no pass that writes state computes what a later one needs."""
        cuts, last, early = self._assignment
        numbers = {Number(Scope.REPORT, name): x for name, x in self._update.reports.items()}
        numbers |= {key: x for key, x in self._update.writes.items() if isinstance(key, Number)}
        buffers = {key: x for key, x in self._update.writes.items() if isinstance(key, Buffer)}
        for index in range(last + 1):
            due = [cut for cut in cuts if cuts[cut] == index]
            writes = {buffer: x for buffer, x in buffers.items() if early.get(buffer.name, last) == index}
            for each in self._passes(due, {**writes, **numbers} if index == last else writes, merges_writes):
                if program := self._program(each):
                    yield program
            self._overwritten |= writes.keys()
            for buffer, x in writes.items():
                if buffer.storage is self._update.work and x.per is buffer.per:  # loading gives it back exactly
                    self._known[x] = buffer.load()
            if terms := [self._term(cut) for cut in due if needs_barrier(cut, self._sharded_axes)]:
                yield Barrier(tuple(terms))
            yield from (self._matrix_stage(cut) for cut in due if cut.op is Op.MATRIX_OP)

    def _passes(self, cuts: list[Expr], writes: Mapping[Any, Expr], merges_writes: bool) -> list[_Pass]:
        """Divides a round's cuts and writes among its passes, and returns those in order."""
        vectors, elements = {domain: _Pass(domain) for domain in VECTORS}, _Pass(Per.ELEMENT)
        if merges_writes:
            writers, ordered = vectors, [*vectors.values(), elements]
        else:
            writers = {domain: _Pass(domain) for domain in VECTORS}
            ordered = [*vectors.values(), *writers.values(), elements]
        for cut in cuts:
            vectors.get(domain_of(cut), elements).cuts.append(cut)
        for key, x in writes.items():
            writer = writers[key.per] if isinstance(key, Buffer) and key.per in VECTORS else elements
            writer.writes[key] = x
        if any(key.name is Role.WEIGHT for key in writes):
            elements.norms = self._update.norms
        for each in reversed(ordered):
            for x in self._needed_from_others(each):
                vectors[x.per].for_others[x] = None
        return ordered

    def _needed_from_others(self, each: _Pass) -> list[Expr]:
        """Returns the values for each row, column or matrix that another kind of pass must store for this one."""
        others = [per for per in VECTORS if per is not each.domain]
        used = walk(each.outputs, stop_at=lambda x: x in self._known or x.per in others)
        return [x for x in used if x.per in others and x not in self._known]

    def _program(self, each: _Pass) -> Program | None:
        """Builds a pass, unless it has nothing to do. What it stores for other passes is known from then on."""
        known = self._known
        applies = self._update.applies if any(isinstance(key, Buffer) for key in each.writes) else ALWAYS
        outputs = [applies, *each.outputs]
        computed = (expr for expr in walk(outputs, known.__contains__) if expr not in known)
        if any(expr.op is Op.LOAD and expr.value in self._overwritten for expr in computed):
            raise OverwrittenError
        now = dict(zip(outputs, rewrite(outputs, known=known), strict=True))

        stores = {key: now[x] for key, x in each.writes.items() if isinstance(key, Buffer)}
        numbers = {key: now[x] for key, x in each.writes.items() if isinstance(key, Number)}
        for x in each.for_others:
            buffer = self._scratch(x, f"value {len(known)}")
            stores[buffer] = real(now[x])
            known[x] = buffer.load() != 0 if x.kind is Kind.BOOL else buffer.load()
        sums: dict[Number | Buffer, tuple[Op, Expr]] = {
            Number(Scope.KEPT, name): (Op.SUM_SQUARES, now[x]) for name, x in each.norms.items()
        }
        for cut in each.cuts:
            arguments = [now[arg] for arg in cut.args]
            if cut.op is Op.MATRIX_OP:
                buffers = self._matrix_buffers(cut)
                stores |= zip(buffers, arguments[: len(buffers)], strict=True)
                numbers |= zip(self._matrix_numbers(cut), arguments[len(buffers) :], strict=True)
                continue
            (x,) = arguments
            if x.per > Per.TENSOR:
                sums[self._target(cut)] = (cut.op, x)
            elif x.per is not Per.CONSTANT or x.value != REDUCTIONS[cut.op]:
                numbers[Number(Scope.TERM, cut.value)] = x * x if cut.op is Op.SUM_SQUARES else x
        runs = now[applies]
        if each.norms:  # a skipped step has them too, so the pass runs, and stores what was there
            stores |= {key: select(runs, x, key.load()) for key, x in stores.items() if key in each.writes}
            runs = ALWAYS
        if not (stores or numbers or sums):
            return None
        return build_program(self._update.work, self._gradient, stores, numbers, sums, runs, each.domain)

    def _scratch(self, x: Expr, label: str) -> Buffer:
        storage = Storage.INT32 if x.kind is Kind.INT else self._update.work
        return Buffer(Role.SCRATCH, storage, storage.dtype, x.per, label)

    def _target(self, cut: Expr) -> Number | Buffer:
        """Returns where a pass writes a reduction."""
        if cut.per in VECTORS:
            return self._scratch(cut, str(self._index[cut]))
        name = cut.value if cut.per is Per.ALL else self._index[cut]
        return Number(Scope.TERM if needs_barrier(cut, self._sharded_axes) else Scope.SUM, name)

    def _reduced(self, cut: Expr) -> Expr:
        """Returns a reduction's result, as later passes read it."""
        target = self._target(cut)
        if isinstance(target, Buffer):
            return target.load()
        result = Number(Scope.RESULT, target.name) if target.scope is Scope.TERM else target
        return result.read(cut.per)

    def _term(self, cut: Expr) -> Term:
        target = self._target(cut)
        key = target if isinstance(target, Buffer) else target.name
        return Term(key, cut.op.combiner, max(cut.args[0].per, Per.TENSOR), cut.per)

    def _matrix_buffers(self, cut: Expr) -> tuple[Buffer, ...]:
        """Returns where a pass writes a matrix op's matrices, and where the op leaves its results."""
        return tuple(each._replace(suffix=f"{self._index[cut]}.{at}") for at, each in enumerate(cut.value.scratch))

    def _matrix_numbers(self, cut: Expr) -> tuple[Number, ...]:
        """Returns where a pass writes a matrix op's numbers, which follow its matrices among the arguments."""
        places = range(len(cut.value.scratch), len(cut.args))
        return tuple(Number(Scope.OPERAND, f"{self._index[cut]}.{at}") for at in places)

    def _matrix_stage(self, cut: Expr) -> MatrixStage:
        op, buffers, numbers = cut.value.op, self._matrix_buffers(cut), self._matrix_numbers(cut)
        conditions = []
        if isinstance(op, FunctionOp):
            values = rewrite(cut.args[len(buffers) :], known=self._known)
            for index in (*op.due_operands, len(numbers) - 1):  # the last says whether the step applies
                program = build_program(self._update.work, self._gradient, {}, {numbers[index]: values[index]})
                conditions.append((index, program))
        return cut.value._replace(scratch=buffers, numbers=numbers, conditions=tuple(conditions))
