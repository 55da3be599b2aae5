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

from fusestep.language.expr import VECTORS, Expr, Kind, Op, Per, real, rewrite, select, walk
from fusestep.language.inputs import Buffer, Name, Number, Role, Scope, Storage
from fusestep.language.matrix_ops import FunctionOp, later_result
from fusestep.language.program import ALWAYS, Program, build_program
from fusestep.language.reductions import REDUCTIONS
from fusestep.language.schedule import Barrier, MatrixStage, Stage, Term
from fusestep.language.update import Update


class Placement(NamedTuple):
    cuts: Mapping[Expr, int]  # in the graph's order, each with its round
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
    def __init__(self, update: Update, gradient: Buffer, sharded_axes: frozenset[str], placement: Placement) -> None:
        self._update, self._gradient, self._sharded_axes, self._placement = update, gradient, sharded_axes, placement
        self._index = {cut: index for index, cut in enumerate(placement.cuts)}
        self._known = {cut: self._result(cut) for cut in placement.cuts}  # what a pass loads and does not compute
        for cut in placement.cuts:
            if cut.op is Op.MATRIX_OP:
                later = enumerate(self._operands(cut)[0][1 : cut.value.op.results], start=1)
                self._known |= {later_result(cut, index): buffer.load() for index, buffer in later}
        self._overwritten: set[Buffer] = set()

    def stages(self, merges_writes: bool) -> Iterator[Stage]:
        """Yields the stages. Without `merges_writes`, no pass that writes state computes what a later one needs."""
        cuts, last, early = self._placement
        numbers = {Number(Scope.REPORT, name): x for name, x in self._update.reports.items()}
        numbers |= {key: x for key, x in self._update.writes.items() if isinstance(key, Number)}
        buffers = {key: x for key, x in self._update.writes.items() if isinstance(key, Buffer)}
        for index in range(last + 1):
            due = [cut for cut in cuts if cuts[cut] == index]
            writes = {buffer: x for buffer, x in buffers.items() if early.get(buffer.name, last) == index}
            for each in self._passes(due, {**writes, **numbers} if index == last else writes, merges_writes):
                yield from self._program(each)
            self._overwritten |= writes.keys()
            for buffer, x in writes.items():
                if buffer.storage is self._update.work and x.per is buffer.per:  # loading gives it back exactly
                    self._known[x] = buffer.load()
            if terms := [self._term(cut) for cut in due if needs_barrier(cut, self._sharded_axes)]:
                yield Barrier(tuple(terms))
            yield from (self._matrix_stage(cut) for cut in due if cut.op is Op.MATRIX_OP)

    def _passes(self, cuts: list[Expr], writes: Mapping[Any, Expr], merges_writes: bool) -> list[_Pass]:
        passes = {domain: _Pass(domain) for domain in (*VECTORS, Per.ELEMENT)}
        writing = passes if merges_writes else {domain: _Pass(domain) for domain in VECTORS}
        for cut in cuts:
            passes[domain_of(cut)].cuts.append(cut)
        for key, x in writes.items():
            writer = writing[key.per] if isinstance(key, Buffer) and key.per in VECTORS else passes[Per.ELEMENT]
            writer.writes[key] = x
        *ordered, elements = passes.values()
        if any(key.name is Role.WEIGHT for key in writes):
            elements.norms = self._update.norms
        if not merges_writes:
            ordered += writing.values()
        ordered.append(elements)
        for each in reversed(ordered):
            others = [per for per in VECTORS if per is not each.domain]
            for x in walk(each.outputs, lambda x, others=others: x in self._known or x.per in others):  # type: ignore[misc]
                if x.per in others and x not in self._known:
                    passes[x.per].for_others[x] = None
        return ordered

    def _program(self, each: _Pass) -> Iterator[Program]:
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
            x = now[cut.args[0]]
            if cut.op is Op.MATRIX_OP:
                buffers, operands = self._operands(cut)
                stores |= zip(buffers, map(now.__getitem__, cut.args), strict=False)
                numbers |= zip(operands, map(now.__getitem__, cut.args[len(buffers) :]), strict=True)
            elif x.per > Per.TENSOR:
                sums[self._places(cut)[0]] = (cut.op, x)
            elif x.per is not Per.CONSTANT or x.value != REDUCTIONS[cut.op]:
                numbers[Number(Scope.TERM, cut.value)] = x * x if cut.op is Op.SUM_SQUARES else x
        runs = now[applies]
        if each.norms:  # a skipped step has them too, so the pass runs, and stores what was there
            stores |= {key: select(runs, x, key.load()) for key, x in stores.items() if key in each.writes}
            runs = ALWAYS
        if stores or numbers or sums:
            yield build_program(self._update.work, self._gradient, stores, numbers, sums, runs, each.domain)

    def _scratch(self, x: Expr, label: str) -> Buffer:
        storage = Storage.INT32 if x.kind is Kind.INT else self._update.work
        return Buffer(Role.SCRATCH, storage, storage.dtype, x.per, label)

    def _places(self, cut: Expr) -> tuple[Number, Number] | tuple[Buffer, Buffer]:
        """Returns where a pass writes a reduction, and where later ones read it."""
        if cut.per in VECTORS:
            buffer = self._scratch(cut, str(self._index[cut]))
            return buffer, buffer
        name = cut.value if cut.per is Per.ALL else self._index[cut]
        if needs_barrier(cut, self._sharded_axes):
            return Number(Scope.TERM, name), Number(Scope.RESULT, name)
        return Number(Scope.SUM, name), Number(Scope.SUM, name)

    def _term(self, cut: Expr) -> Term:
        place = self._places(cut)[0]
        key = place if isinstance(place, Buffer) else place.name
        return Term(key, cut.op.combiner, max(cut.args[0].per, Per.TENSOR), cut.per)

    def _operands(self, cut: Expr) -> tuple[tuple[Buffer, ...], tuple[Number, ...]]:
        """Returns where a pass writes a matrix op's matrices, and its numbers."""
        labels = [f"{self._index[cut]}.{place}" for place in range(len(cut.args))]
        buffers = tuple(each._replace(suffix=label) for each, label in zip(cut.value.scratch, labels, strict=False))
        return buffers, tuple(Number(Scope.OPERAND, label) for label in labels[len(buffers) :])

    def _matrix_stage(self, cut: Expr) -> MatrixStage:
        buffers, numbers = self._operands(cut)
        op, values = cut.value.op, rewrite(cut.args[len(buffers) :], known=self._known)
        wanted = [*op.due_operands, len(numbers) - 1] if isinstance(op, FunctionOp) else []
        conditions = tuple(
            (index, build_program(self._update.work, self._gradient, {}, {numbers[index]: values[index]}))
            for index in wanted
        )
        return cut.value._replace(scratch=buffers, numbers=numbers, conditions=conditions)

    def _result(self, cut: Expr) -> Expr:
        place = self._places(cut)[1] if cut.op in REDUCTIONS else self._operands(cut)[0][0]
        return place.load() if isinstance(place, Buffer) else place.read(cut.per)
