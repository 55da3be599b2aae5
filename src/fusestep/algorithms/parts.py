"""The parts of a fused matrix, such as Q, K and V, inside a rule."""

from __future__ import annotations

import itertools
from typing import Any

from fusestep.language import ops
from fusestep.language.expr import Expr, Value, count_along, real
from fusestep.language.inputs import position
from fusestep.language.kinds import Per
from fusestep.linalg.blocks import Split
from fusestep.options.arguments import plain


def checked_split(value: Any) -> int | tuple[int, ...]:
    split = 1 if value is None else plain(value)
    sizes = split if isinstance(split, tuple) else (split,)
    if not sizes or any(type(size) is not int or size < 1 for size in sizes):
        raise ValueError(f"Invalid split: {value!r}. Pass a count of equal parts, or a tuple of their sizes")
    return split


class Parts(Split):
    """A matrix is split along its outputs, which are the rows unless it is `transposed`."""

    @property
    def per(self) -> str:
        """The word for each output."""
        return "column" if self.transposed else "row"

    @property
    def inputs(self) -> Expr:
        return count_along(["rows" if self.transposed else "columns"])

    @property
    def outputs(self) -> Expr:
        """For each output, the number of outputs in its part."""
        if isinstance(self.split, int):
            return count_along(["columns" if self.transposed else "rows"]) / self.split
        return self._choose(self.split)

    def sum(self, x: Expr) -> Expr:
        """Adds up a value for each output, over the part that the output is in."""
        if self.split == 1:
            return ops.sum(x, per="matrix")
        return self._choose(tuple(ops.sum(ops.where(inside, x, 0), per="matrix") for inside in self._members()))

    def _members(self) -> list[Expr]:
        """Returns, for each part, whether an output is in it."""
        sizes: Any = [self.outputs] * self.split if isinstance(self.split, int) else self.split
        at = position(Per.COLUMN if self.transposed else Per.ROW)
        return [(start <= at) & (at < end) for start, end in itertools.pairwise([0, *itertools.accumulate(sizes)])]

    def _choose(self, values: tuple[Value, ...]) -> Expr:
        """Gives each output the value of its part."""
        chosen = real(0)
        for inside, value in zip(self._members(), values, strict=True):
            chosen = ops.where(inside, value, chosen)
        return chosen
