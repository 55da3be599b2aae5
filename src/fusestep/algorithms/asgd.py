from __future__ import annotations

from typing import Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusestep.language import ops
from fusestep.language.expr import Expr
from fusestep.language.rule import ANY, Range, State, algorithm
from fusestep.optimizer import FusedOptimizer
from fusestep.options import Options


@algorithm(
    [State("eta", "lr", per="tensor"), State("mu", 1.0, per="tensor"), "ax"],
    ranges=dict.fromkeys(("lambd", "alpha"), ANY) | {"t0": Range(ANY.low, closed=True)},
    keeps_wide=lambda group: ("ax",),  # it is the result of the training
)
def asgd(
    p: Expr,
    g: Expr,
    eta: Expr,
    mu: Expr,
    average: Expr,
    *,
    lr: Expr,
    lambd: Expr,
    alpha: Expr,
    t0: Expr,
    weight_decay: Expr,
    step: Expr,
) -> tuple[Expr, ...]:
    eta = ops.where(step == 1, lr, eta)  # the state may have been made at another rate
    p = p * (1 - lambd * eta) - eta * ops.add_decay(g, p, weight_decay)
    return p, lr / (1 + lambd * lr * step) ** alpha, 1 / ops.maximum(1, step - t0), ops.lerp(average, p, mu)


class ASGD(FusedOptimizer):
    """`torch.optim.ASGD`, fused. η starts at lr and μ at 1, and a is the state `ax`:

        p ← p·(1 − `lambd`·η) − η·(g + λ·p),  a ← a + μ·(p − a)
        η ← lr / (1 + `lambd`·lr·t)^α,  μ ← 1 / max(1, t − t₀)

    It also takes the keyword options that all fusestep optimizers share.
    """

    _rule = asgd

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        *,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        defaults = dict(lr=lr, lambd=lambd, alpha=alpha, t0=t0, weight_decay=weight_decay)
        flags = dict(foreach=foreach, maximize=maximize, capturable=capturable, differentiable=differentiable)
        super().__init__(params, {**defaults, **flags}, {**options, "fused": fused})
