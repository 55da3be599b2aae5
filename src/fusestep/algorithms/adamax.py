from __future__ import annotations

from typing import Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusestep.language import ops
from fusestep.language.expr import Expr
from fusestep.language.rule import FRACTION, State, algorithm
from fusestep.optimizer import FusedOptimizer
from fusestep.options import Options


@algorithm(["exp_avg", State("exp_inf", nonnegative=True)], ranges={"betas": (FRACTION, FRACTION)})
def adamax(
    p: Expr, g: Expr, m: Expr, u: Expr, *, lr: Expr, betas: tuple[Expr, Expr], eps: Expr, weight_decay: Expr, step: Expr
) -> tuple[Expr, ...]:
    beta1, beta2 = betas
    g = ops.add_decay(g, p, weight_decay)
    m = ops.lerp(m, g, 1 - beta1)
    u = ops.maximum(beta2 * u, abs(g) + eps)
    return p - lr / (1 - beta1**step) * m / u, m, u


class Adamax(FusedOptimizer):
    """`torch.optim.Adamax`, fused.

        g ← g + λ·p
        m ← β₁·m + (1 − β₁)·g,  u ← max(β₂·u, |g| + ε)
        p ← p − lr·m / ((1 − β₁ᵗ)·u)

    It also takes the keyword options that all fusestep optimizers share.
    """

    _rule = adamax

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        defaults = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
        flags = dict(foreach=foreach, maximize=maximize, capturable=capturable, differentiable=differentiable)
        super().__init__(params, {**defaults, **flags}, {**options, "fused": fused})
