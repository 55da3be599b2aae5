"""Unscaling, the clips with a fixed limit, and the global norm."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from torch import Tensor

from fusestep.language import ops
from fusestep.language.expr import Expr, real
from fusestep.language.inputs import Storage, option
from fusestep.language.rule import Range
from fusestep.language.update import GRADIENT, Update
from fusestep.options.norm import Norm, global_gradient_norm, norm_of, own_gradient_norm
from fusestep.options.transform import UNSCALE, Transform

_TINY_COEFFICIENT, _FIRST_FACTOR = 2.0**-100, 2.0**-60


def may_clip(limit: object) -> bool:
    """Tells whether a clip's limit is on, or is a tensor that may be filled with one that is."""
    return isinstance(limit, Tensor) or limit not in (None, 0, math.inf)


def read_limit(name: str) -> Expr:
    """Reads a clip's limit. 0 means off, also when it comes in a tensor."""
    return ops.where(option(name) == 0, math.inf, option(name))


@dataclass(frozen=True)
class Clip(Transform):
    """Unscales the gradient, clamps it, clips it by tensor and clips it globally, in that order."""

    numbers: ClassVar = dict.fromkeys(("max_grad_value", "max_tensor_grad_norm", "max_grad_norm"), Range(closed=True))
    zero_is_off = True

    by_value: bool
    by_tensor: bool
    by_norm: bool

    @classmethod
    def chosen_by(cls, options: Mapping[str, Any]) -> Transform | None:
        # `ClipSpikes` does all of this too.
        return cls._with_limits(options) if options["max_grad_spike"] is None else None

    @classmethod
    def _with_limits(cls, options: Mapping[str, Any]) -> Transform:
        return cls(
            by_value=may_clip(options["max_grad_value"]),
            by_tensor=may_clip(options["max_tensor_grad_norm"]),
            by_norm=may_clip(options["max_grad_norm"]),
        )

    def __call__(self, update: Update) -> Update:
        work = update.work
        if self.by_tensor:
            own = self._own_norm(work)
            return self._scaled_by_tensor(update, own, self._own_coefficient(own))
        if not self.by_norm:
            return update.with_gradient(self._clamped)
        norm = norm_of(self._clamped, 1.0, work, "clamped gradient") if self.by_value else global_gradient_norm(work)
        return self._scaled(update, norm.coefficient(read_limit("max_grad_norm")))

    @property
    def _clamped(self) -> Expr:
        g, limit = GRADIENT * UNSCALE, read_limit("max_grad_value")
        return ops.clamp(g, -limit, limit) if self.by_value else g

    def _own_norm(self, work: Storage) -> Norm:
        return norm_of(self._clamped, 1.0, work) if self.by_value else own_gradient_norm(work)

    def _own_coefficient(self, own: Norm) -> Expr:
        return own.coefficient(read_limit("max_tensor_grad_norm")) if self.by_tensor else real(1)

    def _scaled_by_tensor(self, update: Update, own: Norm, coefficient: Expr) -> Update:
        """Scales each gradient by its own coefficient. A global clip after that needs no other pass."""
        if self.by_norm:
            clipped = norm_of(own.size * coefficient * own.unit, 1.0, Storage.FLOAT64, "clipped gradient")
            coefficient = coefficient * clipped.coefficient(read_limit("max_grad_norm"))
        return self._scaled(update, coefficient)

    def _scaled(self, update: Update, coefficient: Expr) -> Update:
        # For huge gradients the coefficient is below float32's range, so it is applied as two factors.
        first = ops.where(coefficient < _TINY_COEFFICIENT, _FIRST_FACTOR, 1)
        return update.with_gradient(self._clamped * first * (coefficient / first))


class ReportNorm(Transform):
    @classmethod
    def chosen_by(cls, options: Mapping[str, Any]) -> Transform | None:
        return cls() if options["skip_nonfinite"] or options["max_grad_norm"] is not None else None

    def __call__(self, update: Update) -> Update:
        norm = global_gradient_norm(update.work)
        return replace(update, reports={**update.reports, "grad_norm": norm.size * norm.unit})
