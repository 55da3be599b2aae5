from __future__ import annotations

from typing import Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusestep.language import ops
from fusestep.language.expr import Expr
from fusestep.language.rule import FRACTION, algorithm
from fusestep.optimizer import FusedOptimizer
from fusestep.options import OptionsAndFlags


@algorithm(["exp_avg"], ranges={"betas": (FRACTION, FRACTION)})
def lion(p: Expr, g: Expr, m: Expr, *, lr: Expr, betas: tuple[Expr, Expr], weight_decay: Expr) -> tuple[Expr, Expr]:
    beta1, beta2 = betas
    direction = ops.sign(beta1 * m + (1 - beta1) * g)
    return p * (1 - lr * weight_decay) - lr * direction, beta2 * m + (1 - beta2) * g


class Lion(FusedOptimizer):
    """Lion (arXiv 2302.06675).

        p ← p·(1 − lr·λ) − lr·sign(β₁·m + (1 − β₁)·g)
        m ← β₂·m + (1 − β₂)·g

    It also takes the keyword options that all fusestep optimizers share.
    """

    _rule = lion

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        **options: Unpack[OptionsAndFlags],
    ) -> None:
        super().__init__(params, dict(lr=lr, betas=betas, weight_decay=weight_decay, maximize=maximize), options)
