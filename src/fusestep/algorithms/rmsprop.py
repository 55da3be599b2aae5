from __future__ import annotations

from typing import Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusestep.language import ops
from fusestep.language.expr import Expr
from fusestep.language.rule import State, algorithm
from fusestep.optimizer import FusedOptimizer
from fusestep.options import Options


@algorithm(
    [
        State("square_avg", nonnegative=True),
        State("momentum_buffer", when="momentum"),
        State("grad_avg", when="centered"),
    ],
    counted=True,
    # The variance is the difference of these two, which rounding either of them would swamp.
    keeps_wide=lambda group: ("square_avg", "grad_avg") if group["centered"] else (),
)
def rmsprop(
    p: Expr,
    g: Expr,
    v: Expr,
    buffer: Expr | None,
    mean: Expr,
    *,
    lr: Expr,
    alpha: Expr,
    eps: Expr,
    weight_decay: Expr,
    momentum: Expr,
    centered: bool,
) -> tuple[Expr | None, ...]:
    g = ops.add_decay(g, p, weight_decay)
    variance = v = alpha * v + (1 - alpha) * g * g
    if centered:
        mean = ops.lerp(mean, g, 1 - alpha)
        # Rounding can take this to zero or below. Then v is the safe divisor.
        variance = v - mean * mean
        variance = ops.where(variance <= 0, v, variance)
    update = g / (ops.sqrt(variance) + eps)
    if buffer is not None:
        update = buffer = momentum * buffer + update
    return p - lr * update, v, buffer, mean


class RMSprop(FusedOptimizer):
    """`torch.optim.RMSprop`, fused.

        g ← g + λ·p
        v ← α·v + (1 − α)·g²
        u = g / (√v + ε)   (`centered` takes the square of g's average off v first)
        p ← p − lr·u       (or b ← μ·b + u and p ← p − lr·b, with `momentum`)

    It also takes the keyword options that all fusestep optimizers share.
    """

    _rule = rmsprop

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        defaults = dict(lr=lr, momentum=momentum, alpha=alpha, eps=eps, centered=centered, weight_decay=weight_decay)
        flags = dict(capturable=capturable, foreach=foreach, maximize=maximize, differentiable=differentiable)
        super().__init__(params, {**defaults, **flags}, {**options, "fused": fused})
