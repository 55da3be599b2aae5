from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Literal, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusestep.algorithms.adam import adam
from fusestep.algorithms.adamw_groups import WithAdamWGroups, adamw_for_the_rest, check_no_adamw_keys
from fusestep.algorithms.muon_groups import muon_groups
from fusestep.algorithms.parts import Parts, checked_split
from fusestep.language import ops
from fusestep.language.expr import Expr
from fusestep.language.kinds import Per
from fusestep.language.rule import Group, algorithm
from fusestep.linalg.newton_schulz import (
    MUON_COEFFICIENTS,
    Coefficients,
    NewtonSchulz,
    checked_coefficients,
    checked_steps,
    diverges_when_rounded,
    each_iteration,
)
from fusestep.optimizer.trainers import InPlaceOfAdamW
from fusestep.options import OptionsAndFlags
from fusestep.options.arguments import check_choice, checked_number, flags_that_are_on, plain
from fusestep.state.layout import Layout
from fusestep.step.groups import param_name

DEFAULT_EPS = 1e-7
LR_ADJUSTMENTS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "original": lambda rows, columns: ops.sqrt(ops.maximum(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * ops.sqrt(ops.maximum(rows, columns)),
    "spectral_unclamped": lambda rows, columns: ops.sqrt(rows / columns),
}


def _coefficients(value: Any) -> tuple[Coefficients, ...]:
    return checked_coefficients("ns_coefficients", plain(value))


def _adjustment(name: Any) -> str:
    if name not in (None, *LR_ADJUSTMENTS):
        raise ValueError(f"Adjust learning rate function {name} is not supported: use one of {[*LR_ADJUSTMENTS]}")
    return name or "original"


checked_matrices = partial(check_choice, "matrices", choices=(None, "flatten", "stack"))
_CONSTANTS: dict[str, Callable[[Any], Any]] = {
    "ns_coefficients": _coefficients,
    "ns_steps": partial(checked_steps, "ns_steps"),
    "eps": partial(checked_number, "eps"),
    "adjust_lr_fn": _adjustment,
    "matrices": checked_matrices,
    "split": checked_split,
}


def orthogonalized(
    g: Expr,
    buffer: Expr,
    momentum: Expr,
    nesterov: bool,
    coefficients: Sequence[Coefficients],
    steps: int,
    eps: float,
    parts: Parts,
) -> tuple[Expr, Expr]:
    """Returns the direction, and the new buffer."""
    buffer = ops.lerp(buffer, g, 1 - momentum)
    newton_schulz = NewtonSchulz(each_iteration(coefficients, steps), eps, parts)
    return newton_schulz(ops.lerp(g, buffer, momentum) if nesterov else buffer), buffer


def decayed(p: Expr, update: Expr, rate: Expr, cautious: bool) -> Expr:
    """Returns the weights after decay. If it is `cautious`, those that the update moves away from zero have none."""
    shrunk = p * (1 - rate)
    return ops.where(p * update >= 0, shrunk, p) if cautious else shrunk


def check_hidden_matrices(owner: str, group: Group, index: int) -> None:
    """Refuses a group of `owner`'s own rule unless it has only matrices that its `split` fits."""
    check_no_adamw_keys(owner, group, index)
    parts = Parts(checked_split(group.get("split")), group.get("transposed", False))
    for place, param in enumerate(group["params"]):
        name = param_name(group, index, place)
        if param.dim() < 2:
            raise ValueError(
                f"{owner} only supports 2D parameters, and {name} is no matrix. Pass assign='auto', or "
                "fusestep.muon_groups(model) in the place of model.parameters(). Both put such parameters in a group "
                "with algorithm='adamw'"
            )
        if param.dim() == 3 and group.get("matrices") is None:
            raise ValueError(
                f"{owner} only supports 2D parameters unless it is told what others are, and {name} could be either "
                "of two things. Set matrices='stack' in its group if it is a stack of matrices, such as experts, or "
                "matrices='flatten' if it is a convolution kernel"
            )
        view = Layout(param, muon.flattens(group)).view(Per.ELEMENT, local=False)
        if problem := parts.problem(view.rows, view.columns):
            raise ValueError(f"{name}: {problem}")


def _check_new_group(group: Group, index: int) -> None:
    check_hidden_matrices("Muon", group, index)
    if diverges_when_rounded(each_iteration(_coefficients(group["ns_coefficients"]), group["ns_steps"])):
        warnings.warn(
            "fusestep: these ns_coefficients leave no margin for rounding, so an update of low rank can blow up. "
            "Use (a / 1.01, b / 1.01**3, c / 1.01**5) in place of each (a, b, c)",
            stacklevel=6,
        )


@algorithm(
    ["momentum_buffer"],
    constants=_CONSTANTS,
    check_new_group=_check_new_group,
    flattens=lambda group: group.get("matrices") != "stack",
)
def muon(
    p: Expr,
    g: Expr,
    buffer: Expr,
    *,
    lr: Expr,
    weight_decay: Expr,
    momentum: Expr,
    nesterov: bool,
    ns_coefficients: tuple[Coefficients, ...],
    ns_steps: int,
    eps: float,
    adjust_lr_fn: str,
    matrices: str | None = None,
    split: int | tuple[int, ...] = 1,
    transposed: bool = False,
    cautious_weight_decay: bool = False,
) -> tuple[Expr, Expr]:
    parts = Parts(split, transposed)
    update, buffer = orthogonalized(g, buffer, momentum, nesterov, ns_coefficients, ns_steps, eps, parts)
    scale = LR_ADJUSTMENTS[adjust_lr_fn](parts.outputs, parts.inputs)
    return decayed(p, update, lr * weight_decay, cautious_weight_decay) - lr * scale * update, buffer


@algorithm(adam.states, ranges=adam.ranges)
def cycled_adamw(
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
    momentum: Expr | float = 0.9,
    decoupled_weight_decay: bool = True,
    cautious_weight_decay: bool = False,
) -> Any:
    """Runs AdamW with `momentum` as β₁. OneCycleLR and CyclicLR cycle that in Muon's AdamW groups too."""
    numbers = dict(lr=lr, betas=(momentum, betas[1]), eps=eps, weight_decay=weight_decay, step=step)
    decay = dict(decoupled_weight_decay=decoupled_weight_decay, cautious_weight_decay=cautious_weight_decay)
    return adam.function(p, g, m, v, v_max, **numbers, **decay, amsgrad=amsgrad)


adamw_beside_muon = replace(
    adamw_for_the_rest,
    variant=lambda group: cycled_adamw if "max_momentum" in group and "momentum" in group else None,
)


class Muon(WithAdamWGroups):
    """`torch.optim.Muon`, batched, right under any sharding, and with AdamW for the rest of the model.

        b ← μ·b + (1 − μ)·g
        O = NewtonSchulz(μ·b + (1 − μ)·g)  (of b, without `nesterov`)
        p ← p·(1 − lr·λ) − lr·s·O

    `adjust_lr_fn` picks s: √max(1, rows / columns) by default, 0.2·√max(rows, columns) with "match_rms_adamw", and
    √(rows / columns) with "spectral_unclamped".
    `ns_coefficients` is one triple, or one for each iteration, of which the last repeats.
    `cautious_weight_decay` decays only the elements where p·O ≥ 0.

    A group with `algorithm="adamw"` runs AdamW. It has AdamW's keys, and inherits `adamw_lr` (or else `lr`),
    `weight_decay`, `cautious_weight_decay` and `betas`, which is only for such groups.
    `assign="auto"` makes such groups for the vectors, embeddings and heads, which it tells by their names or shapes.
    An `eps` other than the default is then AdamW's too.
    A group's `matrices` says what parameters of more than two dimensions are: "flatten" (convolution kernels: one
    matrix of the first dimension by the rest) or "stack" (experts: a matrix in each last two dimensions).
    Its `split`, a count or a tuple of sizes, trains parts of the rows as if they were separate parameters, and
    `transposed=True` swaps what is said here of rows and columns.
    `fusestep.muon_groups` makes the usual groups.

    It also takes the keyword options that all fusestep optimizers share.
    """

    _rule = muon
    _algorithms: ClassVar = {"muon": muon, "adamw": adamw_beside_muon}
    _in_trainers = InPlaceOfAdamW(
        ignores=("eps",),
        sets=lambda given: {} if "lr" in given else {"adjust_lr_fn": "match_rms_adamw"},
        lr_unit=lambda group: 1.0 if group.get("adjust_lr_fn") == "match_rms_adamw" else None,
        groups=muon_groups,
    )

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
        *,
        betas: tuple[float, float] | None = None,
        adamw_lr: float | Tensor | None = None,
        assign: Literal["auto"] | None = None,
        cautious_weight_decay: bool = False,
        **options: Unpack[OptionsAndFlags],
    ) -> None:
        defaults: dict[str, Any] = dict(lr=lr, weight_decay=weight_decay, momentum=momentum, nesterov=nesterov)
        defaults |= dict(ns_coefficients=ns_coefficients, eps=eps, ns_steps=ns_steps, adjust_lr_fn=adjust_lr_fn)
        defaults |= flags_that_are_on(cautious_weight_decay=cautious_weight_decay)
        self._init_with(params, defaults, options, betas=betas, adamw_lr=adamw_lr, assign=assign)

    def _defaults_for(self, group: Group) -> dict[str, Any]:
        defaults = super()._defaults_for(group)
        if self._assign and group.get("algorithm") == "adamw" and self.defaults["eps"] != DEFAULT_EPS:
            defaults["eps"] = self.defaults["eps"]  # a framework that passes one means AdamW's
        return defaults
