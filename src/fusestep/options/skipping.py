"""Leaves a whole step, or one parameter's, undone."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from fusestep.language import ops
from fusestep.language.expr import Expr
from fusestep.language.inputs import option
from fusestep.language.kinds import Per
from fusestep.language.reductions import REDUCTIONS, reduce, total
from fusestep.language.update import Update
from fusestep.options.arguments import as_flag
from fusestep.options.clipping import ReportNorm, may_clip
from fusestep.options.norm import global_gradient_norm, own_gradient_norm
from fusestep.options.transform import UNSCALE, Transform


def checked_skip(value: object) -> bool | Literal["tensor"]:
    """Checks a value of `skip_nonfinite`."""
    if not isinstance(value, str):
        return as_flag("skip_nonfinite", value)
    if value != "tensor":
        raise TypeError(
            f"skip_nonfinite must be True or False, or 'tensor', but it is the str {value!r}. In a config file, write "
            "true and false without quotes"
        )
    return "tensor"


def _report_skip(update: Update, is_skipped: Expr) -> Update:
    skipped = ops.where(is_skipped, 1, update.reports.get("skipped", 0))
    return replace(update, reports={**update.reports, "skipped": skipped})


@dataclass(frozen=True)
class Skip(Transform):
    """Leaves everything as it is after an overflow, and reports "skipped"."""

    nonfinite: bool  # also after any inf or NaN in the gradients
    together: bool  # ranks that hold other parameters hear of this rank's overflow

    @classmethod
    def chosen_by(cls, options: Mapping[str, Any]) -> Transform:
        by_tensor = may_clip(options["max_tensor_grad_norm"]) or options["max_grad_spike"] is not None
        takes_norms = by_tensor or ReportNorm.chosen_by(options) is not None
        return cls(options["skip_nonfinite"] is True, together=takes_norms and options["norm_group"] is not None)

    def __call__(self, update: Update) -> Update:
        overflows = total("overflows", option("found_inf") != 0) if self.together else option("found_inf")
        # A grad_scale on the device cannot be checked beforehand, and a batch may have no tokens.
        applies = (overflows == 0) & (UNSCALE > 0) & (math.inf > UNSCALE)
        if self.nonfinite:
            applies &= global_gradient_norm(update.work).is_finite
        return _report_skip(update.only_if(applies).shared_only_if(applies), ~applies)


class SkipTensors(Transform):
    """Treats a parameter whose gradient has an inf or a NaN as if it had no gradient, and reports "skipped"."""

    @classmethod
    def chosen_by(cls, options: Mapping[str, Any]) -> Transform | None:
        return cls() if options["skip_nonfinite"] == "tensor" else None

    def __call__(self, update: Update) -> Update:
        is_finite = own_gradient_norm(update.work).is_finite

        def without_this_tensor(expr: Expr) -> Expr:
            if expr.op not in REDUCTIONS or expr.per is not Per.ALL:
                return expr
            op, (share,) = expr.op, expr.args
            if share.per > Per.TENSOR:  # to mask its result, and not its elements, saves a pass
                op, share = op.combiner, reduce(op, share, Per.TENSOR)
            return reduce(op, ops.where(is_finite, share, REDUCTIONS[op]), Per.ALL, f"{expr.value}, if finite")

        update = update.rewritten(without_this_tensor).only_if(is_finite)
        update = update.shared_only_if(total(f"finite gradients for {update.shared_names}", is_finite) > 0)
        # The global norm already covers all buckets, devices and ranks.
        return _report_skip(update, ~global_gradient_norm(update.work).is_finite)
