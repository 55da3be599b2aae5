"""Sums a gradient's squares with the kernel of an ordinary step's norm, so that the bits are the same."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from fusestep.language.expr import Expr
from fusestep.language.inputs import Role
from fusestep.language.reductions import tensor_sum
from fusestep.language.rule import rule
from fusestep.language.update import GRADIENT, Update
from fusestep.options.transform import Transform
from fusestep.runtime.description import Description
from fusestep.runtime.hyperparameters import Hyperparameters
from fusestep.runtime.params import ParamInfo, Tensors
from fusestep.runtime.planner import Planner
from fusestep.runtime.resources import Resources
from fusestep.state.layout import PLAIN_FORMATS, Layout
from fusestep.state.schema import schema_of


@rule()
def _keep(p: Expr, g: Expr, *, lr: Expr) -> Expr:
    return p


class _ReportSquares(Transform):
    def __call__(self, update: Update) -> Update:
        return Update(update.work, {}, reports={"squares": tensor_sum(GRADIENT, squares=True)})


class Measurer:
    """Sums the squares of contiguous gradients of one shape, dtype and device."""

    def __init__(self, like: Tensor, resources: Resources) -> None:
        self._planner = Planner(resources, ())
        self._numbers = Hyperparameters({})
        self._settings = self._numbers.read_group(_keep, {"lr": 0}, "offload='all'", (_ReportSquares(),))
        self._weight = torch.zeros((), dtype=like.dtype, device=like.device).expand(like.shape)  # it is never read

    def squares(self, grad: Tensor) -> Tensor:
        tensors = Tensors([self._weight], [grad], {}, [0])
        plan = self._planner.plan_for(self._settings, tensors, self._numbers, partial(self._describe, tensors))
        plan.run(tensors, self._numbers)
        return plan.reports["squares"].clone()

    def _describe(self, tensors: Tensors, indices: list[int]) -> list[ParamInfo]:
        schema = schema_of(_keep, ((Role.WEIGHT, PLAIN_FORMATS[self._weight.dtype]),))
        name = "a gradient"
        description = Description(name, Layout(self._weight), self._settings, schema, tensors.grads[0])
        param = ParamInfo(description, 0, 0, lambda *_: name)
        param.locate(tensors)
        return [param]
