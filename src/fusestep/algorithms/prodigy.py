from __future__ import annotations

import math
from typing import Any, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusestep.language import ops
from fusestep.language.expr import Expr
from fusestep.language.rule import FRACTION, POSITIVE, Range, State, algorithm
from fusestep.optimizer import FusedOptimizer
from fusestep.optimizer.trainers import InPlaceOfAdamW
from fusestep.options import OptionsAndFlags


def _unflattened(entry: dict[str, Any], shape: tuple[int, ...]) -> dict[str, Any]:
    """Reshapes prodigyopt's state: flat `s` and `p0`, one zero for a `p0` of zeros, no `exp_avg` at β₁ = 0."""
    if isinstance(s := entry.get("s"), Tensor) and s.numel() == math.prod(shape) and "exp_avg_sq" in entry:
        entry.setdefault("exp_avg", s.new_zeros(()))
        for key in ("s", "p0", "exp_avg"):
            if isinstance(value := entry.get(key), Tensor) and value.shape != shape:
                if value.dim() == 0:
                    entry[key] = value.expand(shape)
                elif value.shape == s.shape:
                    entry[key] = value.reshape(shape)
    return entry


@algorithm(
    [
        "s",
        State("p0", weights=True),
        "exp_avg",
        State("exp_avg_sq", nonnegative=True),
        *(State(name, "d0", per="all") for name in ("d", "d_max", "d_hat")),
        *(State(name, per="all") for name in ("d_numerator", "d_denom", "k")),
    ],
    ranges={
        "betas": (FRACTION, FRACTION),
        "beta3": Range(high=1, closed=True, optional=True),
        "growth_rate": Range(closed=True),
        "d0": POSITIVE,
        "eps": POSITIVE,
    },
    counted=True,
    lacks={"slice_p": 1},
    imports_entry=_unflattened,
)
def prodigy(
    p: Expr,
    g: Expr,
    s: Expr,
    p0: Expr,
    m: Expr,
    v: Expr,
    d: Expr,
    d_max: Expr,
    d_hat: Expr,
    numerator: Expr,
    denominator: Expr,
    k: Expr,
    *,
    lr: Expr,
    betas: tuple[Expr, Expr],
    beta3: Expr | None,
    eps: Expr,
    weight_decay: Expr,
    decouple: bool,
    use_bias_correction: bool,
    safeguard_warmup: bool,
    d0: Expr,
    d_coef: Expr,
    growth_rate: Expr,
) -> tuple[Expr, ...]:
    beta1, beta2 = betas
    beta3 = ops.sqrt(beta2) if beta3 is None else beta3
    rate = d * lr * (ops.sqrt(1 - beta2 ** (k + 1)) / (1 - beta1 ** (k + 1)) if use_bias_correction else 1)
    if not decouple:
        g = ops.add_decay(g, p, weight_decay)
    g = ops.where(lr > 0, g, 0)  # a group at lr 0 stands still
    keep1, keep2, keep3 = (ops.where(lr > 0, beta, 1) for beta in (*betas, beta3))
    m = keep1 * m + d * (1 - keep1) * g
    v = keep2 * v + d * d * (1 - keep2) * g * g
    s = keep3 * s + d / d0 * (d if safeguard_warmup else rate) * g

    top = beta3 * numerator + ops.sum(d / d0 * rate * g * (p0 - p), per="all")
    bottom = ops.sum(ops.where(lr > 0, abs(s), 0), per="all")
    estimate = d_coef * top / bottom
    largest = ops.maximum(d_max, estimate)
    new_d = ops.minimum(largest, growth_rate * ops.where(d == d0, ops.maximum(d, estimate), d))
    before, after = (d, d_max, d_hat, numerator, denominator), (new_d, largest, estimate, top, bottom)
    new_d, *shared = (ops.where(abs(estimate) < math.inf, new, old) for old, new in zip(before, after, strict=True))
    rate, k = ops.where(bottom == 0, 0, rate), k + ops.where(bottom != 0, 1, 0)

    gain = ops.where(beta1 > 0, 1, new_d / d)  # with no momentum, prodigyopt scales by the new d
    decayed = p * (1 - rate * weight_decay) if decouple else p
    return decayed - rate * gain * m / (ops.sqrt(v) + new_d * eps), s, p0, m, v, new_d, *shared, k


class Prodigy(FusedOptimizer):
    """Prodigy (arXiv 2306.06101), as in `prodigyopt`: Adam that estimates its own step size d. With γ = d·lr:

        m ← β₁·m + (1 − β₁)·d·g,  v ← β₂·v + (1 − β₂)·d²·g²,  s ← β₃·s + (d / d₀)·γ·g
        r ← β₃·r + (d / d₀)·γ·⟨g, p₀ − p⟩, over all parameters
        d ← the largest `d_coef`·r / ‖s‖₁ so far, growing by at most `growth_rate`
        p ← p·(1 − γ·λ) − γ·m / (√v + d·ε)

    Each group has the estimate under "d": a number on a CPU, and a scalar tensor on a GPU, so that no step waits.
    `fsdp_in_use` has no effect: sums cover DTensors' shards by themselves, and FSDP1's with `norm_group`.
    It also takes the keyword options that all fusestep optimizers share.
    """

    _rule = prodigy
    _in_trainers = InPlaceOfAdamW(
        lowest_lr=0.1, lr_unit=lambda group: float(group["d"]) if group.get("k") else None, logs=("d",)
    )

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        betas: tuple[float, float] = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = math.inf,
        fsdp_in_use: bool = False,
        *,
        maximize: bool = False,
        **options: Unpack[OptionsAndFlags],
    ) -> None:
        defaults: dict[str, Any] = dict(lr=lr, betas=betas, beta3=beta3, eps=eps, weight_decay=weight_decay)
        defaults |= dict(decouple=decouple, use_bias_correction=use_bias_correction, safeguard_warmup=safeguard_warmup)
        defaults |= dict(d0=d0, d_coef=d_coef, growth_rate=growth_rate, fsdp_in_use=fsdp_in_use, maximize=maximize)
        super().__init__(params, defaults, options)
