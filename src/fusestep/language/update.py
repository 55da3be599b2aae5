"""The graph of one parameter's step, and tracing a rule into it."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from fusestep.language.bits import from_bits, to_bits
from fusestep.language.calling import call_rule
from fusestep.language.expr import Expr, rewrite, select, walk
from fusestep.language.inputs import LISTED, STEP, Constant, Number, Role, Scope, Storage, shared, stored
from fusestep.language.kinds import PER_WORDS, VECTORS, Op, Per
from fusestep.language.matrix_ops import MatrixOp
from fusestep.language.ops import floor
from fusestep.language.program import ALWAYS
from fusestep.language.reductions import REDUCTIONS
from fusestep.language.rule import Rule, State
from fusestep.language.tracing import Trace

NUMBER = ...
"""Stands for a run-time input among a rule's keywords. The inputs are the group's numbers, in order."""

GRADIENT, WEIGHT = stored(Role.GRADIENT), stored(Role.WEIGHT)
LAST_WHOLE_COUNT = 2**24  # float32 counts no further in ones
_CYCLE = 2**18 - 1
_FIRST_DITHERED_STEP = 2**12  # before it, a running sum's roundings add up to under 0.03%
_GOLDEN_RATIO = 0.6180339887498949  # its multiples spread evenly from 0 to 1 over any run of steps


def _next(count: Expr) -> Expr:
    """Adds 1 while float32 can. Then it goes round the next few percent of float32s, so that noise keeps changing."""
    bits = to_bits(count)
    return from_bits(select(count < LAST_WHOLE_COUNT, to_bits(count + 1), (bits & ~_CYCLE) | ((bits + 1) & _CYCLE)))


NEXT_STEP = _next(stored(STEP, Per.TENSOR))


def _dithered(x: Expr) -> Expr:
    """Rounds a tensor's own number to float32 without bias, late in a run. A sum would grow too fast, and then stop."""
    nearest = from_bits(to_bits(x))
    other = from_bits(select(abs(x) > abs(nearest), to_bits(x) + 1, to_bits(x) - 1))
    threshold = NEXT_STEP * _GOLDEN_RATIO - floor(NEXT_STEP * _GOLDEN_RATIO)
    return select((NEXT_STEP > _FIRST_DITHERED_STEP) & ((x - nearest) / (other - nearest) > threshold), other, x)


@dataclass(frozen=True, eq=False)
class Update:
    work: Storage  # the precision of element values
    writes: Mapping[Any, Expr]  # new values: by name, and by buffer once encoded; a shared state's by number
    applies: Expr = ALWAYS  # if it is false, the parameter and its own state are not written
    reports: Mapping[str, Expr] = field(default_factory=dict)  # numbers for the optimizer to show
    asked_ndim: bool = False
    writes_vectors: bool = False
    needs_sparse: bool = False  # it asks which elements the gradient lists
    norms: Mapping[str, Expr] = field(default_factory=dict)  # each shard's squares are summed as its weights are stored

    @property
    def outputs(self) -> list[Expr]:
        return [self.applies, *self.writes.values(), *self.reports.values(), *self.norms.values()]

    @property
    def shared_names(self) -> list[str]:
        """The states that it writes and that are one for all parameters."""
        return [str(key.name) for key in self.writes if isinstance(key, Number)]

    @cached_property
    def has_vectors(self) -> bool:
        """Whether it has a value for each row, column or matrix."""
        return self.writes_vectors or any(expr.per in VECTORS for expr in walk(self.outputs))

    @cached_property
    def matrix_ops(self) -> list[MatrixOp]:
        return [expr.value for expr in walk(self.outputs) if expr.op is Op.MATRIX_OP]

    @cached_property
    def needs_all_gradients(self) -> bool:
        """Whether what it writes depends on other parameters' gradients, or is one for all."""
        parts = walk([self.applies, *self.writes.values()])
        return bool(self.shared_names) or any(expr.op in REDUCTIONS and expr.per is Per.ALL for expr in parts)

    def rewritten(self, change: Callable[[Expr], Expr]) -> Update:
        """Returns it with every expression replaced by what `change` makes of it."""
        new = dict(zip(self.outputs, rewrite(self.outputs, change), strict=True))

        def changed(values: Mapping[Any, Expr]) -> dict[Any, Expr]:
            return {key: new[x] for key, x in values.items()}

        writes, reports, norms = changed(self.writes), changed(self.reports), changed(self.norms)
        return replace(self, writes=writes, applies=new[self.applies], reports=reports, norms=norms)

    def with_gradient(self, gradient: Expr) -> Update:
        return self.rewritten(lambda expr: gradient if expr is GRADIENT else expr)

    def with_write(self, name: str, value: Expr) -> Update:
        return replace(self, writes={**self.writes, name: value})

    def only_if(self, condition: Expr) -> Update:
        """Leaves the parameter and its own state as they are unless the condition holds."""
        return replace(self, applies=self.applies & condition)

    def shared_only_if(self, condition: Expr) -> Update:
        """Does the same for the states that are one for all. The condition must be the same for all parameters."""
        writes = dict(self.writes)
        for name in self.shared_names:
            key = Number(Scope.SHARED, name)
            writes[key] = select(condition, writes[key], shared(name))
        return replace(self, writes=writes)


def trace(
    rule: Rule,
    keywords: Mapping[str, Any],
    in_use: Sequence[bool],
    counted: bool,
    work: Storage,
    ndim: int,
    stacked: bool,
) -> Update:
    """Runs the rule on symbolic values, and returns what it writes.

    Each keyword is NUMBER, a bool, None, a `Constant`, or a tuple of these. `in_use` has an item for each state.
    """
    indices = itertools.count()

    def bind(value: Any) -> Any:
        if isinstance(value, Constant):
            return value.value
        if isinstance(value, tuple):
            return tuple(map(bind, value))
        return Number(Scope.GROUP, next(indices)).read(Per.TENSOR) if value is NUMBER else value

    bound = {name: bind(value) for name, value in keywords.items()}
    if rule.uses_step:
        # Without a count, the rule only asks whether this is the first step, and the answer makes no difference.
        bound.setdefault(STEP, NEXT_STEP if counted else 2)
    old = [_before(state) if used else None for state, used in zip(rule.states, in_use, strict=True)]
    context = Trace(ndim, stacked, sys.float_info.epsilon if work is Storage.FLOAT64 else 2.0**-23)
    weight, new = context.run(partial(call_rule, rule, WEIGHT, GRADIENT, old, bound))
    writes: dict[Any, Expr] = {Role.WEIGHT: weight}
    for state, before, value in zip(rule.states, old, new, strict=True):
        if value is None or value is before:
            continue
        if state.per == "tensor" and counted and work is Storage.FLOAT32 and before in set(walk([value])):
            value = _dithered(value)
        writes[Number(Scope.SHARED, state.name) if state.per == "all" else state.name] = value
    if counted:
        writes[STEP] = NEXT_STEP
    writes_vectors = any(x is not None and x.per in VECTORS for x in old)
    needs_sparse = any(expr is LISTED for expr in walk(writes.values()))
    return Update(work, writes, asked_ndim=context.asked_ndim, writes_vectors=writes_vectors, needs_sparse=needs_sparse)


def _before(state: State) -> Expr:
    return shared(state.name) if state.per == "all" else stored(state.name, PER_WORDS[state.per])
