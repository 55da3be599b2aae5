from __future__ import annotations

from typing import Any, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusestep.language import ops
from fusestep.language.expr import Expr
from fusestep.language.rule import FRACTION, Group, State, algorithm
from fusestep.optimizer import FusedOptimizer
from fusestep.optimizer.trainers import InPlaceOfAdamW
from fusestep.options import Options
from fusestep.options.arguments import flags_that_are_on


def _check(group: Group) -> None:
    # These would work here. They are refused because torch refuses them, so that code can move both ways.
    lr_is_tensor, beta1_is_tensor, beta2_is_tensor = (isinstance(x, Tensor) for x in (group["lr"], *group["betas"]))
    if "foreach" in group and beta1_is_tensor != beta2_is_tensor:
        raise ValueError(f"betas must be either both floats or both Tensors, but they are {group['betas']}")
    if group.get("foreach") and not group.get("capturable") and (lr_is_tensor or beta1_is_tensor):
        name = "lr" if lr_is_tensor else "betas[0]"
        raise ValueError(f"{name} as a Tensor is not supported for capturable=False and foreach=True: drop foreach")
    if group.get("cautious_weight_decay") and not group.get("decoupled_weight_decay", True):
        raise ValueError("cautious_weight_decay needs decoupled weight decay: use AdamW")


@algorithm(
    ["exp_avg", State("exp_avg_sq", nonnegative=True), State("max_exp_avg_sq", when="amsgrad", nonnegative=True)],
    ranges={"betas": (FRACTION, FRACTION)},
    check=_check,
)
def adam(
    p: Expr,
    g: Expr,
    m: Expr,
    v: Expr,
    v_max: Expr,
    *,
    lr: Expr,
    betas: tuple[Expr, Expr],
    eps: Expr,
    weight_decay: Expr,
    amsgrad: bool,
    step: Expr,
    decoupled_weight_decay: bool = True,
    cautious_weight_decay: bool = False,
) -> tuple[Expr, ...]:
    beta1, beta2 = betas
    if not decoupled_weight_decay:
        g = ops.add_decay(g, p, weight_decay)
    m = ops.lerp(m, g, 1 - beta1)
    v = beta2 * v + (1 - beta2) * g * g
    if amsgrad:
        v_max = ops.maximum(v_max, v)
    if decoupled_weight_decay:
        decayed = p * (1 - lr * weight_decay)
        p = ops.where((p >= 0) ^ (m >= 0), p, decayed) if cautious_weight_decay else decayed
    denominator = ops.sqrt(v_max if amsgrad else v) * ops.rsqrt(1 - beta2**step) + eps
    return p - lr / (1 - beta1**step) * m / denominator, m, v, v_max


class Adam(FusedOptimizer):
    """`torch.optim.Adam`, fused. With cᵢ = 1 − βᵢᵗ:

        g ← g + λ·p             (or p ← p·(1 − lr·λ) with `decoupled_weight_decay`)
        m ← β₁·m + (1 − β₁)·g
        v ← β₂·v + (1 − β₂)·g²  (`amsgrad` divides by the largest v so far)
        p ← p − lr·(m / c₁) / (√(v / c₂) + ε)

    It also takes the keyword options that all fusestep optimizers share.
    """

    _rule = adam
    _in_trainers = InPlaceOfAdamW(ignores=("decoupled_weight_decay",))  # the choice of class says which

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None:
        defaults = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad, maximize=maximize)
        flags = dict(foreach=foreach, capturable=capturable, differentiable=differentiable, fused=fused)
        super().__init__(params, {**defaults, **flags, "decoupled_weight_decay": decoupled_weight_decay}, options)


class AdamW(Adam):
    """`torch.optim.AdamW`, fused: `Adam` with p ← p·(1 − lr·λ) in place of a decay term in the gradient.

    `cautious_weight_decay` decays only the elements where p ≥ 0 agrees with the new m ≥ 0.
    It also takes the keyword options that all fusestep optimizers share.
    """

    _never_loaded = ("decoupled_weight_decay",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        cautious_weight_decay: bool = False,
        decoupled_weight_decay: bool = True,  # so that AdamW(params, **optimizer.defaults) works
        **options: Unpack[Options],
    ) -> None:
        if not decoupled_weight_decay:
            raise ValueError("AdamW's weight decay is always decoupled: for decoupled_weight_decay=False, use Adam")
        defaults: dict[str, Any] = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad)
        defaults |= dict(maximize=maximize, foreach=foreach, capturable=capturable, differentiable=differentiable)
        defaults |= dict(fused=fused, decoupled_weight_decay=True)
        defaults |= flags_that_are_on(cautious_weight_decay=cautious_weight_decay)
        FusedOptimizer.__init__(self, params, defaults, options)
