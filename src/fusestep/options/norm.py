"""The norms that the clips and the skips go by. Equal expressions are one, so they share a pass."""

from __future__ import annotations

import math
from typing import NamedTuple

from fusestep.language import ops
from fusestep.language.expr import Expr, real
from fusestep.language.inputs import Storage
from fusestep.language.reductions import tensor_sum, total
from fusestep.language.update import GRADIENT
from fusestep.options.transform import UNSCALE

_EPSILON = 1e-6  # clip_grad_norm_'s
# Squares of float64 gradients are summed in three ranges, each scaled so that it neither overflows nor vanishes.
_EDGE, _SCALE = 2.0**400, 2.0**600


class Norm(NamedTuple):
    """size × unit, kept apart because the product may be past float64."""

    size: Expr
    unit: Expr | float = 1.0

    @property
    def is_finite(self) -> Expr:
        """Whether all the elements are."""
        return self.size < math.inf

    def coefficient(self, limit: Expr) -> Expr:
        """Returns the factor that clips the norm to `limit`."""
        return ops.minimum((limit / self.unit) / (self.size + _EPSILON / self.unit), 1.0)


def norm_of(x: Expr, factor: Expr | float, work: Storage, total_name: str | None = None) -> Norm:
    """Takes the norm of `factor·x`: over the tensor, or over all parameters if it has a name."""

    def sum_squares(part: Expr, index: int) -> Expr:
        if total_name is None:
            return tensor_sum(part, squares=True)
        return total(f"{total_name} {index}", part, squares=True)

    if work is Storage.FLOAT64:
        is_large, is_small = abs(x) > _EDGE, abs(x) < 1 / _EDGE
        middle = ops.where(is_large | is_small, 0, x)
        large, small = ops.where(is_large, x * (1 / _SCALE), 0), ops.where(is_small, x * _SCALE, 0)
    elif total_name is None:
        return Norm(ops.sqrt(tensor_sum(x, squares=True)) * factor)
    else:
        middle, large, small = x, real(0), real(0)  # other parameters may be float64
    middle, large, small = sum_squares(middle, 0), sum_squares(large, 1), sum_squares(small, 2)
    lower = ops.where(middle != 0, middle + small / _SCALE / _SCALE, small)
    squares = ops.where(large != 0, large + middle / _SCALE / _SCALE, lower)
    return Norm(ops.sqrt(squares) * factor, ops.where(large != 0, _SCALE, ops.where(middle != 0, 1, 1 / _SCALE)))


def own_gradient_norm(work: Storage) -> Norm:
    return norm_of(GRADIENT, abs(UNSCALE), work)


def global_gradient_norm(work: Storage) -> Norm:
    return norm_of(GRADIENT, abs(UNSCALE), work, "gradient")
