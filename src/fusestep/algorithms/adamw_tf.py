from __future__ import annotations

from typing import Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusestep.language import ops
from fusestep.language.expr import Expr
from fusestep.language.rule import FRACTION, State, algorithm
from fusestep.optimizer import FusedOptimizer
from fusestep.optimizer.trainers import InPlaceOfAdamW
from fusestep.options import OptionsAndFlags
from fusestep.options.arguments import as_flag


@algorithm(["exp_avg", State("exp_avg_sq", nonnegative=True)], ranges={"betas": (FRACTION, FRACTION)})
def adamw_tf(
    p: Expr,
    g: Expr,
    m: Expr,
    v: Expr,
    *,
    lr: Expr,
    betas: tuple[Expr, Expr],
    eps: Expr,
    weight_decay: Expr,
    use_nesterov: bool,
    step: Expr,
) -> tuple[Expr, ...]:
    beta1, beta2 = betas
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g * g
    u = beta1 * m + (1 - beta1) * g if use_nesterov else m
    step_size = lr * ops.sqrt(1 - beta2**step) / (1 - beta1**step)
    return p * (1 - weight_decay) - step_size * u / (ops.sqrt(v) + eps), m, v


class AdamWTF(FusedOptimizer):
    """The decay is not multiplied by lr, so the default `weight_decay` takes 1% off the weights on every step.

    This is AdamW as TensorFlow and RecIS compute it. With cᵢ = 1 − βᵢᵗ:

        m ← β₁·m + (1 − β₁)·g
        v ← β₂·v + (1 − β₂)·g²
        u = m  (or β₁·m + (1 − β₁)·g with `use_nesterov`)
        p ← p·(1 − λ) − lr·(√c₂ / c₁)·u / (√v + ε)

    `fuse=False` means `backend="torch"`. It also takes the keyword options that all fusestep optimizers share.
    """

    _rule = adamw_tf
    _in_trainers = InPlaceOfAdamW(decays_without_lr=True)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        use_nesterov: bool = False,
        *,
        fuse: bool = True,
        maximize: bool = False,
        **options: Unpack[OptionsAndFlags],
    ) -> None:
        if not as_flag("fuse", fuse):
            if options.get("backend", "auto") not in ("auto", "torch"):
                raise ValueError(f"fuse=False means backend='torch', but backend={options['backend']!r}: drop one")
            options["backend"] = "torch"
        defaults = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, use_nesterov=use_nesterov)
        super().__init__(params, {**defaults, "maximize": maximize}, options)
