from __future__ import annotations

from typing import Any, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusestep.algorithms.sgd import sgd
from fusestep.language import ops
from fusestep.language.expr import Expr
from fusestep.language.rule import ANY, algorithm
from fusestep.optimizer import FusedOptimizer
from fusestep.options import OptionsAndFlags


@algorithm(sgd.states, {"dampening": ANY}, check=sgd.check, counted=sgd.counted)
def lars(
    p: Expr,
    g: Expr,
    buffer: Expr | None,
    *,
    lr: Expr,
    momentum: Expr,
    dampening: Expr,
    weight_decay: Expr,
    nesterov: bool,
    trust_coeff: Expr,
    eps: Expr,
    trust_clip: bool,
    always_adapt: bool,
    step: Expr,
) -> Any:
    size, change = ops.norm(p), ops.norm(g)
    trust = ops.where((size > 0) & (change > 0), trust_coeff * size / (change + weight_decay * size + eps), 1)
    if trust_clip:
        trust = ops.minimum(trust / lr, 1)
    g = ops.add_decay(g, p, weight_decay) * ops.where(always_adapt or weight_decay != 0, trust, 1)
    numbers = dict(lr=lr, momentum=momentum, dampening=dampening, weight_decay=0, step=step)
    return sgd.function(p, g, buffer, **numbers, nesterov=nesterov)


class Lars(FusedOptimizer):
    """LARS (arXiv 1708.03888), as in `timm.optim`: `SGD` on

        g ← r·(g + λ·p), with r = `trust_coeff`·‖p‖ / (‖g‖ + λ·‖p‖ + ε)

    r is 1 if either norm is 0, or if λ is and `always_adapt` is off. `trust_clip` makes it min(r / lr, 1), as in LARC.
    It also takes the keyword options that all fusestep optimizers share.
    """

    _rule = lars

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        trust_coeff: float = 0.001,
        eps: float = 1e-8,
        trust_clip: bool = False,
        always_adapt: bool = False,
        *,
        maximize: bool = False,
        **options: Unpack[OptionsAndFlags],
    ) -> None:
        defaults: dict[str, Any] = dict(lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay)
        defaults |= dict(nesterov=nesterov, trust_coeff=trust_coeff, eps=eps, trust_clip=trust_clip)
        super().__init__(params, defaults | dict(always_adapt=always_adapt, maximize=maximize), options)
