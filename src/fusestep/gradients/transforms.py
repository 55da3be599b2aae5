"""How a step uses what is known about a gradient that waits outside `.grad`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from fusestep.backends.uploads import upload
from fusestep.language.expr import Expr
from fusestep.language.inputs import Number, Scope
from fusestep.language.kinds import Op, Per
from fusestep.language.reductions import total
from fusestep.language.update import GRADIENT, Update
from fusestep.options.transform import Transform
from fusestep.runtime.resources import Resources

SCALE = Number(Scope.KEPT, "gradient's scale")
SQUARES = Number(Scope.KEPT, "gradient's squares")
_SCALED = GRADIENT * SCALE.read(Per.TENSOR)


class ApplyScale(Transform):
    def __call__(self, update: Update) -> Update:
        return update.with_gradient(_SCALED)


class UseMeasuredSquares(Transform):
    """Takes the gradient's sum of squares as known, so that a norm needs no pass over it. It follows `ApplyScale`."""

    def __call__(self, update: Update) -> Update:
        measured = SQUARES.read(Per.TENSOR) * SCALE.read(Per.TENSOR) ** 2

        def change(expr: Expr) -> Expr:
            if expr.op is not Op.SUM_SQUARES or expr.args[0] is not _SCALED or expr.per > Per.TENSOR:
                return expr
            return total(expr.value, measured) if expr.per is Per.ALL else measured

        return update.rewritten(change)


def send(number: Number, values: Mapping[int, Tensor], count: int, resources: Resources) -> None:
    """Puts device scalars, by the index of their parameter, where kernels read them."""
    by_device = defaultdict(list)
    for index, value in values.items():
        by_device[value.device].append(index)
    for device, indices in by_device.items():
        row = resources.kept.row(number.name, device, count)
        row.index_copy_(0, upload(np.array(indices), device), torch.stack([values[index] for index in indices]))
