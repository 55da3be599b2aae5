"""The maths of unscaling, norms, clipping and the decision to skip."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from fusestep.language import ops
from fusestep.language.expr import Expr, real
from fusestep.language.program import number


class Shared(IntEnum):
    """The numbers that all tensors of a step see."""

    SUMS = 0  # six: the totals of every tensor's `own` sums
    FOUND_INF = 6  # follows the sums, so that one all-reduce carries them all
    CLIPPED_SUM = 7  # the squared global norm after clipping each tensor
    GRAD_SCALE = 8
    AMP_SCALE = 9
    MAX_VALUE = 10
    MAX_TENSOR_NORM = 11
    MAX_NORM = 12
    EMA_DECAY = 13
    SEED_LOW = 14
    SEED_HIGH = 15

    @property
    def expr(self) -> Expr:
        return number("shared", int(self))


SHARED_COUNT = max(Shared) + 1

_EPSILON = 1e-6  # clip_grad_norm_'s
# Squares of float64 gradients are summed in three ranges, each scaled so that it neither overflows nor vanishes.
_EDGE, _SCALE = 2.0**400, 2.0**600
_TINY, _LIFT = 2.0**-100, 2.0**-60


class _Norm(NamedTuple):
    """size × unit, apart because the product may be past float64."""

    size: Expr
    unit: Expr | float = 1.0

    def coefficient(self, limit: Expr) -> Expr:
        return ops.minimum((limit / self.unit) / (self.size + _EPSILON / self.unit), 1.0)


def unscale() -> Expr:
    return 1 / (Shared.GRAD_SCALE.expr * Shared.AMP_SCALE.expr)


@dataclass(frozen=True)
class Clipping:
    """Which of the options are on. Their limits are run-time inputs."""

    by_value: bool = False
    by_tensor: bool = False
    by_norm: bool = False
    skips: bool = False
    reports: bool = False  # grad_norm is wanted
    wide: bool = False  # some gradient may be float64

    @property
    def measures(self) -> bool:
        """Whether there is a first pass."""
        return self.by_tensor or self.reports

    @property
    def _ranges(self) -> int:
        return 3 if self.wide else 1

    @property
    def _clamps_first(self) -> bool:
        return self.by_value and (self.by_tensor or self.by_norm)

    @property
    def sums(self) -> int:
        """Numbers that the first pass gives for each tensor."""
        return self._ranges * (1 + self._clamps_first) if self.measures else 0

    def squared(self, g: Expr, double: bool) -> dict[int, Expr]:
        """What the first pass squares and sums: the gradient as it is and, if norms are taken after it, clamped."""
        values = [g, self._clamp(g * unscale())] if self._clamps_first else [g]
        terms = {}
        for index, x in enumerate(values):
            first = index * self._ranges
            terms[first] = x
            if double:
                large, small = abs(x) > _EDGE, abs(x) < 1 / _EDGE
                terms[first] = ops.where(large | small, 0, x)
                terms[first + 1] = ops.where(large, x * (1 / _SCALE), 0)
                terms[first + 2] = ops.where(small, x * _SCALE, 0)
        return terms

    def _norm(self, table: str, clamped: bool) -> _Norm:
        first = self._ranges if clamped else 0
        factor = real(1.0) if clamped else abs(unscale())
        middle = number(table, first)
        if not self.wide:
            return _Norm(ops.sqrt(middle) * factor)
        large, small = number(table, first + 1), number(table, first + 2)
        lower = ops.where(middle != 0, middle + small / _SCALE / _SCALE, small)
        total = ops.where(large != 0, large + middle / _SCALE / _SCALE, lower)
        return _Norm(ops.sqrt(total) * factor, ops.where(large != 0, _SCALE, ops.where(middle != 0, 1, 1 / _SCALE)))

    def grad_norm(self) -> Expr:
        norm = self._norm("shared", clamped=False)
        return norm.size * norm.unit

    def clipped_square(self) -> Expr:
        """A tensor's squared norm once it has been clipped by itself."""
        norm = self._norm("own", self._clamps_first)
        return (norm.size * norm.coefficient(Shared.MAX_TENSOR_NORM.expr) * norm.unit) ** 2

    def keep(self) -> Expr:
        """False if the step is to change nothing."""
        # A grad_scale on the device cannot be checked beforehand, and a batch may have no tokens.
        keep = (Shared.FOUND_INF.expr == 0) & (unscale() > 0) & (unscale() < math.inf)
        return keep & (self._norm("shared", clamped=False).size < math.inf) if self.skips else keep

    def _clamp(self, g: Expr) -> Expr:
        return ops.clamp(g, -Shared.MAX_VALUE.expr, Shared.MAX_VALUE.expr)

    def apply(self, g: Expr) -> Expr:
        """Unscales, clamps, clips by tensor and clips globally, in that order."""
        g = g * unscale()
        if self.by_value:
            g = self._clamp(g)
        if self.by_tensor:
            coefficient = self._norm("own", self._clamps_first).coefficient(Shared.MAX_TENSOR_NORM.expr)
            if self.by_norm:
                coefficient = coefficient * _Norm(ops.sqrt(Shared.CLIPPED_SUM.expr)).coefficient(Shared.MAX_NORM.expr)
        elif self.by_norm:
            coefficient = self._norm("shared", self._clamps_first).coefficient(Shared.MAX_NORM.expr)
        else:
            return g
        # For huge gradients the coefficient is below float32's range, so it is applied as two factors.
        lift = ops.where(coefficient < _TINY, _LIFT, 1)
        return g * lift * (coefficient / lift)
