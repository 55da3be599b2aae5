from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusestep.algorithms.muon import DEFAULT_EPS, LR_ADJUSTMENTS, Muon, decayed, muon, orthogonalized
from fusestep.algorithms.parts import Parts
from fusestep.language import ops
from fusestep.language.expr import Expr
from fusestep.language.rule import FRACTION, Rule, State, algorithm
from fusestep.linalg.newton_schulz import MUON_COEFFICIENTS, Coefficients
from fusestep.options import OptionsAndFlags
from fusestep.options.arguments import flags_that_are_on


def normuon(
    p: Expr,
    g: Expr,
    buffer: Expr,
    v: Expr,
    *,
    lr: Expr,
    weight_decay: Expr,
    momentum: Expr,
    beta2: Expr,
    nesterov: bool,
    ns_coefficients: tuple[Coefficients, ...],
    ns_steps: int,
    eps: float,
    adjust_lr_fn: str,
    matrices: str | None = None,
    split: int | tuple[int, ...] = 1,
    transposed: bool = False,
    cautious_weight_decay: bool = False,
) -> tuple[Expr, ...]:
    parts = Parts(split, transposed)
    update, buffer = orthogonalized(g, buffer, momentum, nesterov, ns_coefficients, ns_steps, eps, parts)
    square = ops.mean(update * update, per=parts.per)
    v = ops.lerp(v, square, 1 - beta2)
    gain = 1 / (ops.sqrt(v) + 1e-10)
    before, after = parts.sum(square), parts.sum(square * gain * gain)
    keeps_norm = ops.where(after == 0, 0, ops.sqrt(before / after))
    scale = LR_ADJUSTMENTS[adjust_lr_fn](parts.outputs, parts.inputs) * keeps_norm
    return decayed(p, update, lr * weight_decay, cautious_weight_decay) - lr * scale * gain * update, buffer, v


def _with_a_mean_for_each(per: str, **fields: Any) -> Rule:
    states: list[str | State] = ["momentum_buffer", State("second_momentum_buffer", per=per)]
    muons = dict(constants=muon.constants, check_new_group=muon.check_new_group, flattens=muon.flattens)
    return algorithm(states, {"beta2": FRACTION}, **muons, **fields)(normuon)


_BY_COLUMN = _with_a_mean_for_each("column")
_BY_ROW = _with_a_mean_for_each("row", variant=lambda group: _BY_COLUMN if group.get("transposed") else None)


class NorMuon(Muon):
    """NorMuon (arXiv 2510.05491): `Muon`, with its arguments and groups, and with each output's updates evened out.

        v ← β₂·v + (1 − β₂)·(mean of O² in each row)
        O ← O / (√v + 10⁻¹⁰), rescaled to the Frobenius norm that O had

    It also takes the keyword options that all fusestep optimizers share.
    """

    _rule = _BY_ROW
    _algorithms: ClassVar = {**Muon._algorithms, "muon": _BY_ROW}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Coefficients | Sequence[Coefficients] = MUON_COEFFICIENTS,
        eps: float = DEFAULT_EPS,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        beta2: float = 0.95,
        *,
        betas: tuple[float, float] | None = None,
        adamw_lr: float | Tensor | None = None,
        assign: Literal["auto"] | None = None,
        cautious_weight_decay: bool = False,
        **options: Unpack[OptionsAndFlags],
    ) -> None:
        defaults: dict[str, Any] = dict(lr=lr, weight_decay=weight_decay, momentum=momentum, nesterov=nesterov)
        defaults |= dict(ns_coefficients=ns_coefficients, eps=eps, ns_steps=ns_steps, adjust_lr_fn=adjust_lr_fn)
        defaults |= dict(beta2=beta2, **flags_that_are_on(cautious_weight_decay=cautious_weight_decay))
        self._init_with(params, defaults, options, betas=betas, adamw_lr=adamw_lr, assign=assign)
