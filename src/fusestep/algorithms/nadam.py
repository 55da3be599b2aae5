from __future__ import annotations

from typing import Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusestep.language import ops
from fusestep.language.expr import Expr
from fusestep.language.rule import FRACTION, State, algorithm
from fusestep.optimizer import FusedOptimizer
from fusestep.options import Options


@algorithm(
    [State("mu_product", 1.0, per="tensor"), "exp_avg", State("exp_avg_sq", nonnegative=True)],
    ranges={"betas": (FRACTION, FRACTION)},
)
def nadam(
    p: Expr,
    g: Expr,
    product: Expr,
    m: Expr,
    v: Expr,
    *,
    lr: Expr,
    betas: tuple[Expr, Expr],
    eps: Expr,
    weight_decay: Expr,
    momentum_decay: Expr,
    decoupled_weight_decay: bool,
    step: Expr,
) -> tuple[Expr, ...]:
    beta1, beta2 = betas
    p, g = ops.decay(p, g, lr, weight_decay, decoupled_weight_decay)
    mu, mu_next = (beta1 * (1 - 0.5 * 0.96 ** (t * momentum_decay)) for t in (step, step + 1))
    product = product * mu
    m = ops.lerp(m, g, 1 - beta1)
    v = beta2 * v + (1 - beta2) * g * g
    ahead = lr * (1 - mu) / (1 - product) * g + lr * mu_next / (1 - product * mu_next) * m
    return p - ahead / (ops.sqrt(v) * ops.rsqrt(1 - beta2**step) + eps), product, m, v


class NAdam(FusedOptimizer):
    """`torch.optim.NAdam`, fused. With Adam's m, v, c₂ and decay, and ψ = `momentum_decay`:

        μₜ = β₁·(1 − 0.96^(t·ψ) / 2),  Π ← Π·μₜ
        p ← p − lr·((1 − μₜ)·g / (1 − Π) + μₜ₊₁·m / (1 − Π·μₜ₊₁)) / (√(v / c₂) + ε)

    It also takes the keyword options that all fusestep optimizers share.
    """

    _rule = nadam

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        defaults = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, momentum_decay=momentum_decay)
        flags = dict(foreach=foreach, maximize=maximize, capturable=capturable, differentiable=differentiable)
        flags["decoupled_weight_decay"] = decoupled_weight_decay
        super().__init__(params, {**defaults, **flags}, {**options, "fused": fused})
