from __future__ import annotations

from typing import Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusestep.language import ops
from fusestep.language.expr import Expr
from fusestep.language.rule import State, algorithm
from fusestep.optimizer import FusedOptimizer
from fusestep.options import Options
from fusestep.runtime.hyperparameters import is_nonzero


@algorithm(
    [State("sum", init="initial_accumulator_value", nonnegative=True)],
    ignores_zeros=lambda group: not is_nonzero(group["weight_decay"]),
)
def adagrad(
    p: Expr,
    g: Expr,
    total: Expr,
    *,
    lr: Expr,
    lr_decay: Expr,
    eps: Expr,
    weight_decay: Expr,
    step: Expr,
    initial_accumulator_value: Expr | float = 0.0,
) -> tuple[Expr, Expr]:
    g = ops.add_decay(g, p, weight_decay)
    total = total + g * g
    # At eps = 0, an element that has never had a gradient would be 0 / 0.
    update = ops.where(g == 0, 0, g / (ops.sqrt(total) + eps))
    return p - lr / (1 + (step - 1) * lr_decay) * update, total


class Adagrad(FusedOptimizer):
    """`torch.optim.Adagrad`, fused.

        g ← g + λ·p
        s ← s + g²
        p ← p − lr / (1 + (t − 1)·lr_decay) · g / (√s + ε)

    It takes sparse gradients, and the keyword options that all fusestep optimizers share.
    """

    _rule = adagrad

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        capturable: bool = False,  # not kept: torch's groups have no such key
        **options: Unpack[Options],
    ) -> None:
        defaults = dict(lr=lr, lr_decay=lr_decay, eps=eps, weight_decay=weight_decay)
        defaults["initial_accumulator_value"] = initial_accumulator_value
        flags = dict(foreach=foreach, maximize=maximize, differentiable=differentiable, fused=fused)
        super().__init__(params, {**defaults, **flags}, options)
