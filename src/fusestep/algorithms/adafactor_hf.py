from __future__ import annotations

from typing import Any, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusestep.language import ops
from fusestep.language.expr import Expr, RuleError
from fusestep.language.rule import ANY, NONNEGATIVE, Group, Range, State, algorithm, is_vector
from fusestep.optimizer import FusedOptimizer
from fusestep.optimizer.trainers import InPlaceOfAdamW
from fusestep.options import OptionsAndFlags

_NEEDS_A_RATE = "relative_step=False needs a learning rate: set lr"


def _check(group: Group) -> None:
    if group["lr"] is not None and group["relative_step"]:
        raise ValueError("Cannot combine manual `lr` and `relative_step=True` options: pass relative_step=False")
    if group["lr"] is None and not group["relative_step"]:
        raise ValueError(_NEEDS_A_RATE)
    if group["warmup_init"] and not group["relative_step"]:
        raise ValueError("`warmup_init=True` requires `relative_step=True`: use a scheduler to warm up your own lr")


def _in_place_of_adamw(given: Group) -> dict[str, Any]:
    """Uses the rate as it is, as the Trainer's own Adafactor does, unless the user asks for a relative step."""
    if given.get("relative_step", "lr" in given and given["lr"] is None):
        return {"lr": None, "relative_step": True}
    return {"relative_step": False, "scale_parameter": False}


def factored(x: Expr, eps: Expr, row: Expr, column: Expr, beta: Expr) -> tuple[Expr, Expr, Expr]:
    """Averages x² + eps by row and by column. Returns the estimate of 1 / its root, and the new averages."""
    row = beta * row + (1 - beta) * (ops.mean(x * x, per="row") + eps)
    column = beta * column + (1 - beta) * (ops.mean(x * x, per="column") + eps)
    return ops.rsqrt(row / ops.mean(row, per="matrix")) * ops.rsqrt(column), row, column


SECOND_MOMENT = [
    State("exp_avg_sq_row", per="row"),
    State("exp_avg_sq_col", per="column"),
    State("exp_avg_sq", when=is_vector, nonnegative=True),
]


@algorithm(
    [State("exp_avg", when="beta1"), *SECOND_MOMENT, State("RMS", per="tensor")],
    ranges={
        "lr": Range(optional=True),
        "eps": (NONNEGATIVE,) * 2,
        "decay_rate": ANY,
        "clip_threshold": Range(closed=True),
        "beta1": Range(high=1, optional=True),
    },
    check=_check,
    keepdim=False,
)
def adafactor_hf(
    p: Expr,
    g: Expr,
    m: Expr | None,
    row: Expr,
    column: Expr,
    v: Expr | None,
    rms: Expr,
    *,
    lr: Expr,
    eps: tuple[Expr, Expr],
    clip_threshold: Expr,
    decay_rate: Expr,
    beta1: Expr,
    weight_decay: Expr,
    scale_parameter: bool,
    relative_step: bool,
    warmup_init: bool,
    step: Expr,
) -> tuple[Expr | None, ...]:
    rms, beta2 = ops.rms(p), 1 - step**decay_rate
    if relative_step:
        lr = ops.minimum(1e-6 * step if warmup_init else 1e-2, ops.rsqrt(step))
    elif lr is None:
        raise RuleError(_NEEDS_A_RATE)
    if scale_parameter:
        lr = lr * ops.maximum(eps[1], rms)
    if v is not None:
        v = beta2 * v + (1 - beta2) * (g * g + eps[0])
        gain = ops.rsqrt(v)
    else:
        gain, row, column = factored(g, eps[0], row, column, beta2)
    update = g * gain * (lr / ops.maximum(1, ops.rms(g * gain) / clip_threshold))
    if m is not None:
        update = m = beta1 * m + (1 - beta1) * update
    return p * (1 - lr * weight_decay) - update, m, row, column, v, rms


class AdafactorHF(FusedOptimizer):
    """`transformers.Adafactor`, fused. With β = 1 − t^`decay_rate`:

        R ← β·R + (1 − β)·(mean of g² + ε₁ in each row), and C likewise in each column
        U = g / √(R·C / mean of R)  (a vector keeps the whole average)
        α = lr, or min(0.01, 1 / √t) with `relative_step`; times max(ε₂, RMS(p)) with `scale_parameter`
        p ← p·(1 − α·λ) − α·U / max(1, RMS(U) / `clip_threshold`)  (or that step's average, with `beta1`)

    It also takes the keyword options that all fusestep optimizers share.
    """

    _rule = adafactor_hf
    _in_trainers = InPlaceOfAdamW(
        sets=_in_place_of_adamw, lr_unit=lambda group: None if group.get("scale_parameter", True) else 1.0
    )

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor | None = None,
        eps: tuple[float, float] = (1e-30, 1e-3),
        clip_threshold: float = 1.0,
        decay_rate: float = -0.8,
        beta1: float | None = None,
        weight_decay: float = 0.0,
        scale_parameter: bool = True,
        relative_step: bool = True,
        warmup_init: bool = False,
        *,
        maximize: bool = False,
        **options: Unpack[OptionsAndFlags],
    ) -> None:
        defaults: dict[str, Any] = dict(lr=lr, eps=eps, clip_threshold=clip_threshold, decay_rate=decay_rate)
        defaults |= dict(beta1=beta1, weight_decay=weight_decay, scale_parameter=scale_parameter)
        defaults |= dict(relative_step=relative_step, warmup_init=warmup_init, maximize=maximize)
        super().__init__(params, defaults, options)

    @staticmethod
    def _get_lr(group: Group, state: Group) -> float:
        """Returns α, which transformers' AdafactorSchedule asks for under this name. It waits for the device."""
        step, lr = max(float(state.get("step", 0)), 1), group["lr"]
        if group["relative_step"]:
            lr = min(1e-6 * step if group["warmup_init"] else 1e-2, step**-0.5)
        return float(lr) * (max(group["eps"][1], float(state.get("RMS", 0))) if group["scale_parameter"] else 1)
