from __future__ import annotations

from typing import Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusestep.language import ops
from fusestep.language.expr import Expr
from fusestep.language.rule import ANY, Group, State, algorithm
from fusestep.optimizer import FusedOptimizer
from fusestep.options import Options
from fusestep.runtime.hyperparameters import is_nonzero


def _check(group: Group) -> None:
    if group["nesterov"] and (not is_nonzero(group["momentum"]) or is_nonzero(group["dampening"])):
        raise ValueError(
            "Nesterov momentum requires a momentum and zero dampening, "
            f"but momentum={group['momentum']} and dampening={group['dampening']}"
        )


@algorithm(
    [State("momentum_buffer", when="momentum")],
    ranges={"dampening": ANY},
    check=_check,
    # Only dampening makes the first step differ from one on a buffer of zeros.
    counted=lambda group: is_nonzero(group["momentum"]) and is_nonzero(group["dampening"]),
    ignores_zeros=lambda group: not is_nonzero(group["momentum"]) and not is_nonzero(group["weight_decay"]),
)
def sgd(
    p: Expr,
    g: Expr,
    buffer: Expr | None,
    *,
    lr: Expr,
    momentum: Expr,
    dampening: Expr,
    weight_decay: Expr,
    nesterov: bool,
    step: Expr,
) -> tuple[Expr, Expr | None]:
    g = ops.add_decay(g, p, weight_decay)
    if buffer is not None:
        buffer = momentum * buffer + ops.where(step == 1, 1, 1 - dampening) * g
        g = g + momentum * buffer if nesterov else buffer
    return p - lr * g, buffer


class SGD(FusedOptimizer):
    """`torch.optim.SGD`, fused.

        g ← g + λ·p
        b ← μ·b + (1 − dampening)·g, and b = g on the first step
        p ← p − lr·b  (or lr·(g + μ·b) with `nesterov`, or lr·g with no momentum)

    It takes sparse gradients, and the keyword options that all fusestep optimizers share.
    """

    _rule = sgd

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        capturable: bool = False,  # not kept: torch's groups have no such key
        **options: Unpack[Options],
    ) -> None:
        defaults = dict(lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay, nesterov=nesterov)
        flags = dict(maximize=maximize, foreach=foreach, differentiable=differentiable, fused=fused)
        super().__init__(params, {**defaults, **flags}, options)
