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
    ["exp_avg", State("exp_avg_sq", nonnegative=True)],
    ranges={"betas": (FRACTION, FRACTION)},
    imports_group=lambda saved: {key: value for key, value in saved.items() if key != "amsgrad"},  # optimi's is Adam's
)
def radam(
    p: Expr,
    g: Expr,
    m: Expr,
    v: Expr,
    *,
    lr: Expr,
    betas: tuple[Expr, Expr],
    eps: Expr,
    weight_decay: Expr,
    decoupled_weight_decay: bool,
    step: Expr,
) -> tuple[Expr, ...]:
    beta1, beta2 = betas
    p, g = ops.decay(p, g, lr, weight_decay, decoupled_weight_decay)
    m = ops.lerp(m, g, 1 - beta1)
    v = beta2 * v + (1 - beta2) * g * g
    c2, limit = 1 - beta2**step, 2 / (1 - beta2) - 1
    rho = limit - 2 * step * beta2**step / c2
    gain = ops.sqrt(c2 * (rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho))
    return p - lr / (1 - beta1**step) * m * ops.where(rho > 5, gain / (ops.sqrt(v) + eps), 1), m, v


class RAdam(FusedOptimizer):
    """`torch.optim.RAdam`, fused. With Adam's m, v, cᵢ and decay:

        ρ∞ = 2 / (1 − β₂) − 1,  ρ = ρ∞ − 2·t·β₂ᵗ / c₂
        r = √((ρ − 4)·(ρ − 2)·ρ∞ / ((ρ∞ − 4)·(ρ∞ − 2)·ρ))
        p ← p − lr·(m / c₁)·r·√c₂ / (√v + ε)  (or just lr·m / c₁, until ρ passes 5)

    It also takes the keyword options that all fusestep optimizers share.
    """

    _rule = radam

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        defaults = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
        flags = dict(foreach=foreach, maximize=maximize, capturable=capturable, differentiable=differentiable)
        flags["decoupled_weight_decay"] = decoupled_weight_decay
        super().__init__(params, {**defaults, **flags}, {**options, "fused": fused})
