from __future__ import annotations

from typing import Any, ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusestep.language import ops
from fusestep.language.expr import Expr
from fusestep.language.rule import FRACTION, State, algorithm
from fusestep.optimizer import FusedOptimizer

_DEFAULT_CLIP = 1.0


@algorithm(
    ["exp_avg", State("exp_avg_sq", nonnegative=True)],
    ranges={"betas": (FRACTION, FRACTION)},
    lacks={"caution": False, "decoupled_decay": False},
)
def lamb(
    p: Expr,
    g: Expr,
    m: Expr,
    v: Expr,
    *,
    lr: Expr,
    bias_correction: bool,
    betas: tuple[Expr, Expr],
    eps: Expr,
    weight_decay: Expr,
    grad_averaging: bool,
    trust_clip: bool,
    always_adapt: bool,
    step: Expr,
) -> tuple[Expr, ...]:
    beta1, beta2 = betas
    m = ops.lerp(m, g, 1 - beta1) if grad_averaging else beta1 * m + g
    v = beta2 * v + (1 - beta2) * g * g
    c1, c2 = (1 - beta**step if bias_correction else 1.0 for beta in betas)
    update = ops.add_decay(m * (1 / c1) / (ops.sqrt(v) * ops.rsqrt(c2) + eps), p, weight_decay)
    trust = ops.where((ops.norm(p) > 0) & (ops.norm(update) > 0), ops.norm(p) / ops.norm(update), 1)
    if trust_clip:
        trust = ops.minimum(trust, 1)
    return p - lr * ops.where(always_adapt or weight_decay != 0, trust, 1) * update, m, v


class Lamb(FusedOptimizer):
    """LAMB (arXiv 1904.00962), as in `timm.optim`. With Adam's m, v and corrections cᵢ:

        u = (m / c₁) / (√(v / c₂) + ε) + λ·p
        p ← p − lr·(‖p‖ / ‖u‖)·u

    The ratio is 1 if either norm is 0, or if λ is and `always_adapt` is off. `trust_clip` keeps it from passing 1.
    `max_grad_norm` is the option of that name, and here it is on by default.
    It also takes the other keyword options that all fusestep optimizers share.
    """

    _rule = lamb
    _default_options: ClassVar = {"max_grad_norm": _DEFAULT_CLIP}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        grad_averaging: bool = True,
        max_grad_norm: float | Tensor | None = _DEFAULT_CLIP,
        trust_clip: bool = False,
        always_adapt: bool = False,
        *,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        defaults: dict[str, Any] = dict(lr=lr, bias_correction=bias_correction, betas=betas, eps=eps)
        defaults |= dict(weight_decay=weight_decay, grad_averaging=grad_averaging, trust_clip=trust_clip)
        defaults |= dict(always_adapt=always_adapt, maximize=maximize)
        # Only a value that was passed, even 1.0, overrides that of an optimizer whose groups these are.
        if max_grad_norm is not _DEFAULT_CLIP:
            options["max_grad_norm"] = max_grad_norm
        super().__init__(params, defaults, options)
