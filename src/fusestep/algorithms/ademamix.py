from __future__ import annotations

from typing import Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusestep.language import ops
from fusestep.language.expr import Expr
from fusestep.language.rule import FRACTION, Range, State, algorithm
from fusestep.optimizer import FusedOptimizer
from fusestep.options import OptionsAndFlags


@algorithm(
    ["exp_avg_fast", "exp_avg_slow", State("exp_avg_sq", nonnegative=True)],
    ranges={"betas": (FRACTION,) * 3, "t_alpha": Range(optional=True), "t_beta3": Range(optional=True)},
    keeps_wide=lambda group: ("exp_avg_slow",),  # the noise of ten thousand roundings would swamp it
)
def ademamix(
    p: Expr,
    g: Expr,
    fast: Expr,
    slow: Expr,
    v: Expr,
    *,
    lr: Expr,
    betas: tuple[Expr, Expr, Expr],
    alpha: Expr,
    t_alpha: Expr | None,
    t_beta3: Expr | None,
    eps: Expr,
    weight_decay: Expr,
    step: Expr,
) -> tuple[Expr, ...]:
    beta1, beta2, beta3 = betas
    if t_alpha is not None:
        alpha = alpha * ops.minimum(step / t_alpha, 1)
    if t_beta3 is not None:
        half_life = ops.lerp(1 / ops.log(beta1), 1 / ops.log(beta3), step / t_beta3)  # in units of log(1/2)
        beta3 = ops.where(step < t_beta3, ops.minimum(ops.exp(1 / half_life), beta3), beta3)
    fast, slow = ops.lerp(fast, g, 1 - beta1), ops.lerp(slow, g, 1 - beta3)
    v = beta2 * v + (1 - beta2) * g * g
    mix = lr / (1 - beta1**step) * fast + lr * alpha * slow
    return p * (1 - lr * weight_decay) - mix / (ops.sqrt(v) * ops.rsqrt(1 - beta2**step) + eps), fast, slow, v


class AdEMAMix(FusedOptimizer):
    """AdEMAMix (arXiv 2409.03137). With Adam's m, v and cᵢ:

        s ← β₃·s + (1 − β₃)·g
        p ← p·(1 − lr·λ) − lr·(m / c₁ + α·s) / (√(v / c₂) + ε)

    α rises linearly over `t_alpha` steps. β₃ rises from β₁ over `t_beta3` steps, linearly in its half-life.
    It also takes the keyword options that all fusestep optimizers share.
    """

    _rule = ademamix

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        *,
        maximize: bool = False,
        **options: Unpack[OptionsAndFlags],
    ) -> None:
        defaults = dict(lr=lr, betas=betas, alpha=alpha, t_alpha=t_alpha, t_beta3=t_beta3, eps=eps)
        super().__init__(params, {**defaults, "weight_decay": weight_decay, "maximize": maximize}, options)
