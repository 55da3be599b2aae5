"""`max_grad_spike`: clips each gradient to a multiple of the running mean of its own norms."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from fusestep.language import ops
from fusestep.language.inputs import stored
from fusestep.language.kinds import Per
from fusestep.language.rule import Range
from fusestep.language.update import Update
from fusestep.options.clipping import Clip, read_limit
from fusestep.options.transform import OptionState, Transform

_OPTION = "max_grad_spike"
_LEAST_WEIGHT = 0.02  # of a new norm in the mean
MEAN, COUNT = (
    OptionState(name, per="tensor", option=_OPTION, meaning="running mean", of="each gradient's norm")
    for name in ("grad_norm_mean", "grad_norm_count")
)


class ClipSpikes(Clip):
    """`Clip`, with the spike clip before the global one. All of them go by one norm of each tensor."""

    states = (MEAN, COUNT)
    numbers: ClassVar = {_OPTION: Range(closed=True)}

    @classmethod
    def chosen_by(cls, options: Mapping[str, Any]) -> Transform | None:
        return None if options[_OPTION] is None else cls._with_limits(options)

    @classmethod
    def check_number(cls, name: str, value: Any) -> None:
        super().check_number(name, value)
        if not (isinstance(value, Tensor) and value.is_meta) and 0 < value < 1:
            raise ValueError(
                f"Invalid {name} value: {value}. It is a multiple of a gradient's mean norm, so below 1 it would "
                "shrink every gradient towards zero. Pass at least 1, such as 2.0, or 0 for off"
            )

    def __call__(self, update: Update) -> Update:
        own = self._own_norm(update.work)
        coefficient = self._own_coefficient(own)
        size = own.size * coefficient
        mean, count = stored(MEAN.name, Per.TENSOR), stored(COUNT.name, Per.TENSOR)
        is_counted = (size > 0) & own.is_finite
        has_mean = (mean > 0) & (count > 0)  # a mean that underflowed to 0 would clip all gradients to 0 for good
        limit = read_limit(_OPTION) * mean
        is_spike = is_counted & has_mean & (size * own.unit > limit)
        update = self._scaled_by_tensor(update, own, coefficient * ops.where(is_spike, limit / own.unit / size, 1))

        # The norm of finite numbers may be past the range of the state's dtype.
        clipped = ops.minimum(ops.where(is_spike, limit, size * own.unit), float(np.finfo(update.work.dtype).max))
        new_count = ops.where(has_mean, count + 1, 1)
        new_mean = ops.where(has_mean, mean + (clipped - mean) * ops.maximum(1 / new_count, _LEAST_WEIGHT), clipped)
        update = update.with_write(MEAN.name, ops.where(is_counted, new_mean, mean))
        return update.with_write(COUNT.name, ops.where(is_counted, new_count, count))
