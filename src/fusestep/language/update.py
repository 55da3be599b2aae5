"""The graph of one parameter's step, and tracing a rule into it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from fusestep.language.bits import from_bits, to_bits
from fusestep.language.expr import Expr, Per, rewrite
from fusestep.language.inputs import STEP, Number, Role, Scope, Storage, stored
from fusestep.language.program import ALWAYS
from fusestep.language.rule import Rule

NUMBER = ...
"""Stands for a run-time input among a rule's keywords. The inputs are the group's numbers, in order."""

GRADIENT, WEIGHT = stored(Role.GRADIENT), stored(Role.WEIGHT)
NEXT_STEP = from_bits(to_bits(stored(STEP, Per.TENSOR) + 1))  # rounded to float32, as the stored count is


class Constant(NamedTuple):
    """A keyword's value that the rule gets as it is, even if it is a number."""

    value: Any


@dataclass(frozen=True, eq=False)
class Update:
    work: Storage  # the precision of element values
    writes: Mapping[Any, Expr]  # new values: by name, and by buffer once they are encoded
    applies: Expr = ALWAYS  # if it is false, nothing is written
    reports: Mapping[str, Expr] = field(default_factory=dict)  # numbers for the optimizer to show

    @property
    def outputs(self) -> list[Expr]:
        return [self.applies, *self.writes.values(), *self.reports.values()]

    def rewritten(self, change: Callable[[Expr], Expr]) -> Update:
        applies, *rest = rewrite(self.outputs, change)
        writes = dict(zip(self.writes, rest, strict=False))
        return Update(self.work, writes, applies, dict(zip(self.reports, rest[len(writes) :], strict=True)))

    def with_gradient(self, gradient: Expr) -> Update:
        return self.rewritten(lambda expr: gradient if expr is GRADIENT else expr)

    def with_write(self, name: str, value: Expr) -> Update:
        return replace(self, writes={**self.writes, name: value})


def trace(rule: Rule, keywords: Mapping[str, Any], in_use: Sequence[bool], counted: bool, work: Storage) -> Update:
    """Each keyword is NUMBER, a bool, None, a `Constant`, or a tuple of these. `in_use` has an item for each state."""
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
    old = [stored(state.name) if used else None for state, used in zip(rule.states, in_use, strict=True)]
    weight, new = rule.trace(WEIGHT, GRADIENT, old, bound)
    states = {state.name: value for state, value in zip(rule.states, new, strict=True) if value is not None}
    return Update(work, {**states, Role.WEIGHT: weight, **({STEP: NEXT_STEP} if counted else {})})
