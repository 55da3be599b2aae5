from __future__ import annotations

import math
import numbers
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusestep.algorithms.adam import adam
from fusestep.algorithms.muon_batches import Job, add_phases
from fusestep.backends.newton_schulz import Coefficients, Recipe, diverges_when_rounded
from fusestep.language import ops
from fusestep.language.expr import Expr
from fusestep.language.rule import Rule, rule
from fusestep.optimizer import FusedOptimizer, Group
from fusestep.options import OptionsAndFlags, check_choice, check_range, plain
from fusestep.runtime.describe import Member
from fusestep.runtime.hyperparameters import Numbers
from fusestep.runtime.slots import Setting
from fusestep.runtime.work import Description
from fusestep.state.checkpoints import refusal

_ADAMW_DEFAULTS = {"betas": (0.9, 0.999), "eps": 1e-8, "amsgrad": False}
_ONLY_ADAMWS = ("betas", "amsgrad", "cautious_weight_decay", "decoupled_weight_decay")
_ITERATION_KEYS = ("ns_coefficients", "ns_steps", "eps", "adjust_lr_fn", "matrices")
_LR_ADJUSTMENTS: dict[str, Callable[[int, int], float]] = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "spectral_unclamped": lambda rows, columns: math.sqrt(rows / columns),
}


# The two rules read one group's numbers, so they take the same keywords.
@rule(["momentum_buffer"])
def muon(
    p: Expr, g: Expr, buffer: Expr, *, lr: Expr, weight_decay: Expr, momentum: Expr, nesterov: bool
) -> tuple[Expr, Expr]:
    """Returns the direction to orthogonalise in place of a new parameter."""
    buffer = ops.lerp(buffer, g, 1 - momentum)
    return ops.lerp(g, buffer, momentum) if nesterov else buffer, buffer


@rule()
def muon_apply(p: Expr, update: Expr, *, lr: Expr, weight_decay: Expr, momentum: Expr, nesterov: bool) -> Expr:
    return p * (1 - lr * weight_decay) - lr * update


def _is_adamw(group: Group) -> bool:
    return group.get("algorithm") == "adamw"


class Muon(FusedOptimizer):
    """`torch.optim.Muon`, batched, right under any sharding, and with AdamW for the rest of the model.

        b ← μ·b + (1 − μ)·g
        O = NewtonSchulz(μ·b + (1 − μ)·g)  (of b, without `nesterov`)
        p ← p·(1 − lr·λ) − lr·s·O

    `adjust_lr_fn` picks s: √max(1, rows / columns) by default, 0.2·√max(rows, columns) with "match_rms_adamw", and
    √(rows / columns) with "spectral_unclamped".
    `ns_coefficients` is one triple, or one for each iteration, of which the last repeats.

    A group with `algorithm="adamw"` runs AdamW. It inherits `lr` and `weight_decay`, and has AdamW's other keys.
    A group's `matrices` says what parameters of more than two dimensions are: "flatten" (convolution kernels: one
    matrix of the first dimension by the rest) or "stack" (experts: a matrix in each last two dimensions).
    `fusestep.muon_groups` makes the usual groups.

    It also takes the keyword options that all fusestep optimizers share.
    """

    _rule = muon
    _optional_keys = ("algorithm", "matrices")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Coefficients | Sequence[Coefficients] = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        **options: Unpack[OptionsAndFlags],
    ) -> None:
        if misplaced := [key for key in _ONLY_ADAMWS if key in options]:
            raise TypeError(
                f"Muon() does not take {misplaced[0]}, which is AdamW's: set it in the group with algorithm='adamw'"
            )
        defaults: Group = dict(lr=lr, weight_decay=weight_decay, momentum=momentum, nesterov=nesterov)
        defaults |= dict(ns_coefficients=ns_coefficients, eps=eps, ns_steps=ns_steps, adjust_lr_fn=adjust_lr_fn)
        super().__init__(params, defaults, options)

    def _rule_for(self, group: Group) -> Rule:
        return adam if _is_adamw(group) else muon

    def _has_count(self, group: Group) -> bool:
        return _is_adamw(group)

    def _defaults_for(self, group: Group) -> Group:
        if not _is_adamw(group):
            return self.defaults
        return {name: self.defaults[name] for name in ("lr", "weight_decay")} | _ADAMW_DEFAULTS

    def _normalised(self, group: Group) -> Group:
        return super()._normalised(group | {key: plain(group[key]) for key in _ITERATION_KEYS if key in group})

    def _check_group(self, group: Group) -> None:
        check_choice("algorithm", group.get("algorithm", "muon"), ("muon", "adamw"))
        super()._check_group(group)
        if not _is_adamw(group):
            self._check_iteration(group)

    @staticmethod
    def _check_iteration(group: Group) -> None:
        check_range("eps", group["eps"])
        check_choice("matrices", group.get("matrices"), (None, "flatten", "stack"))
        if group["adjust_lr_fn"] not in (None, *_LR_ADJUSTMENTS):
            name = group["adjust_lr_fn"]
            raise ValueError(f"Adjust learning rate function {name} is not supported: use one of {[*_LR_ADJUSTMENTS]}")
        _iterations(group)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        try:
            if not _is_adamw(param_group):
                _check_new_muon_group(param_group, len(self.param_groups) - 1)
        except Exception:
            self.param_groups.pop()
            raise

    def _merged_group(self, ours: Group, saved: Group) -> Group:
        if (needed := "betas" if _is_adamw(ours) else "ns_steps") not in saved:
            raise refusal(f"a group has no {needed!r}, so another algorithm saved it: make the same groups, in order")
        return super()._merged_group(ours, saved)

    def _setting(self, group: Group, numbers: Numbers) -> Setting:
        if not _is_adamw(group):
            iteration = repr([group.get(key) for key in _ITERATION_KEYS])
            return super()._setting(group, numbers)._replace(in_logical_order=True, extra=iteration)
        if "max_momentum" in group and "momentum" in group:
            # OneCycleLR and CyclicLR go by the defaults, and so cycle `momentum` in every group.
            group = group | {"betas": (group["momentum"], group["betas"][1])}
        return super()._setting(group, numbers)

    def _arrange(self, description: Description, listed: Sequence[Member]) -> None:
        for group in self.param_groups:
            if not _is_adamw(group):
                self._check_iteration(group)
        jobs = []
        for slot in description.slots:
            member = listed[slot.index]
            if _is_adamw(member.group):
                continue
            if slot.layout.dtype.is_complex or slot.layout.opaque:
                kind = "complex parameters" if slot.layout.dtype.is_complex else "tensors with no plain storage"
                raise RuntimeError(f"Muon does not support {kind}: put {member.name} in a group with algorithm='adamw'")
            if slot.layout.sharding is not None and not slot.layout.sharding.is_boxes():
                raise RuntimeError(
                    f"Muon cannot reassemble {member.name} from {slot.layout.sharding}: use plain shards"
                )
            rows, columns = _matrix_shape(member)
            gain = _LR_ADJUSTMENTS[member.group["adjust_lr_fn"] or "original"](rows, max(columns, 1))
            use_triton = self._config.backend in ("auto", "triton")
            recipe = Recipe(rows, columns, _iterations(member.group), float(member.group["eps"]), gain, use_triton)
            jobs.append(Job(slot, recipe, member.group.get("matrices") == "stack"))
        description.slots = [slot for slot in description.slots if _is_adamw(listed[slot.index].group)]
        add_phases(description, jobs, muon_apply)


def _check_new_muon_group(group: Group, index: int) -> None:
    for key in ("use_muon", *_ONLY_ADAMWS):
        if key in group and not (key == "use_muon" and group[key]):
            raise ValueError(
                f"group {index} has {key}={group[key]!r}, but would run Muon: set algorithm='adamw', or drop {key}"
            )
    for place, param in enumerate(group["params"]):
        _matrix_shape(Member(0, param, index, group, place))
    if diverges_when_rounded(_iterations(group)):
        warnings.warn(
            "fusestep: these ns_coefficients leave no margin for rounding, so an update of low rank can blow up. "
            "Use (a / 1.01, b / 1.01**3, c / 1.01**5) in place of each (a, b, c)",
            stacklevel=3,
        )


def _matrix_shape(member: Member) -> tuple[int, int]:
    shape, matrices = member.param.shape, member.group.get("matrices")
    if len(shape) < 2:
        raise ValueError(
            f"Muon only supports 2D parameters, and {member.name} is no matrix. Put it in a group with "
            "algorithm='adamw', or let fusestep.muon_groups(model) make the groups"
        )
    if len(shape) == 3 and matrices is None:
        raise ValueError(
            f"Muon only supports 2D parameters unless it is told what others are, and {member.name} could be either of "
            "two things. Set matrices='stack' in its group if it is a stack of matrices, such as experts, or "
            "matrices='flatten' if it is a convolution kernel"
        )
    return (shape[-2], shape[-1]) if matrices == "stack" else (shape[0], math.prod(shape[1:]))


def _iterations(group: Group) -> tuple[Coefficients, ...]:
    steps, given = group["ns_steps"], plain(group["ns_coefficients"])
    if type(steps) is not int or not 0 <= steps < 100:
        raise ValueError(f"Invalid ns_steps: {steps!r}. It must be an int from 0 to 99")
    triples: Any = given if isinstance(given, tuple) and given and isinstance(given[0], tuple) else (given,)
    for triple in triples:
        is_triple = isinstance(triple, tuple) and len(triple) == 3
        if not is_triple or not all(isinstance(x, numbers.Real) and math.isfinite(x) for x in triple):
            raise ValueError(f"Invalid ns_coefficients: {given!r}. Pass (a, b, c), or such a triple for each iteration")
    return tuple(triples[min(index, len(triples) - 1)] for index in range(steps))
