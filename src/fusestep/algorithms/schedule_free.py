from __future__ import annotations

from functools import partial
from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusestep import torch_compat
from fusestep.backends.interface import run_calls
from fusestep.language import ops
from fusestep.language.expr import Expr
from fusestep.language.rule import ANY, FRACTION, POSITIVE, Group, Range, State, algorithm
from fusestep.offload.weights import device_of
from fusestep.optimizer import FusedOptimizer
from fusestep.options import Options
from fusestep.state.decoding import calls_to_set_master_weight, master_weight
from fusestep.state.layout import Layout
from fusestep.state.schema import without_outdated
from fusestep.state.validation import entry_problem
from fusestep.step.groups import param_name, positions


def _check_mode(group: Group) -> None:
    if not group["train_mode"]:
        raise RuntimeError(
            "the optimizer is not in train mode, so the weights are their average: call optimizer.train()"
        )


def _imported_group(saved: Group) -> Group:
    """Renames `schedulefree`'s count, and drops the rate that it logs."""
    return {"step" if key == "k" else key: value for key, value in saved.items() if key != "scheduled_lr"}


@algorithm(
    [
        State("z", weights=True),
        State("exp_avg_sq", nonnegative=True),
        State("weight_sum", per="tensor"),
        State("lr_max", per="tensor"),
    ],
    ranges={"betas": (Range(POSITIVE.low, 1), FRACTION), "r": ANY, "weight_lr_power": ANY},
    check_step=_check_mode,
    lacks={"inner_momentum": 0},
    imports_group=_imported_group,
)
def adamw_schedule_free(
    y: Expr,
    g: Expr,
    z: Expr,
    v: Expr,
    weight_sum: Expr,
    lr_max: Expr,
    *,
    lr: Expr,
    betas: tuple[Expr, Expr],
    eps: Expr,
    weight_decay: Expr,
    warmup_steps: Expr,
    r: Expr,
    weight_lr_power: Expr,
    step: Expr,
) -> tuple[Expr, ...]:
    beta1, beta2 = betas
    z = ops.where(step == 1, y, z)  # the weights may have been loaded since the state was made
    lr = lr * ops.minimum(step / warmup_steps, 1)
    lr_max = ops.maximum(lr, lr_max)
    weight = step**r * lr_max**weight_lr_power
    weight_sum = weight_sum + weight
    share = ops.where(weight_sum == 0, 0, weight / weight_sum)
    v = beta2 * v + (1 - beta2) * g * g
    update = ops.add_decay(g / (ops.sqrt(v) * ops.rsqrt(1 - beta2**step) + eps), y, weight_decay)
    return ops.lerp(y, z, share) + lr * (beta1 * (1 - share) - 1) * update, z - lr * update, v, weight_sum, lr_max


class AdamWScheduleFree(FusedOptimizer):
    """Schedule-free AdamW (arXiv 2405.15682), as in `schedulefree`. With Adam's v and c₂, and gradients taken at y:

        z ← z − γ·(g / (√(v / c₂) + ε) + λ·y), where γ is lr after its warm-up
        x ← x + (w / Σw)·(z − x), with w = tʳ·(the largest γ so far)^`weight_lr_power`
        y = β₁·x + (1 − β₁)·z

    The weights are y after `train()`, which must come before the first step, and x after `eval()`.
    It also takes the keyword options that all fusestep optimizers share.
    """

    _rule = adamw_schedule_free

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.0025,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = True,
        *,
        maximize: bool = False,
        fused: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        **options: Unpack[Options],
    ) -> None:
        defaults: dict[str, Any] = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, maximize=maximize)
        defaults |= dict(warmup_steps=warmup_steps, r=r, weight_lr_power=weight_lr_power)
        # foreach is on by default, as in the package, so it cannot conflict with fused.
        flags = dict(foreach=foreach and not fused, fused=fused, capturable=capturable, differentiable=differentiable)
        super().__init__(params, defaults, {**options, **flags})

    def _defaults_for(self, group: Group) -> dict[str, Any]:
        is_training = bool(self.param_groups) and self.param_groups[0]["train_mode"]
        return super()._defaults_for(group) | {"train_mode": is_training}

    def train(self) -> None:
        """Puts the point at which gradients are taken in the weights."""
        self._set_mode(train=True)

    def eval(self) -> None:
        """Puts the average in the weights, to evaluate or to save."""
        self._set_mode(train=False)

    def master_state_dict(self, model: torch.nn.Module, *, ema: bool = False) -> dict[str, Any]:
        """Returns the model's state dict with master weights. In train mode it refuses, as they are not the model."""
        if not ema and any(self._is_training(group, p) and self._has_moved(p) for group, p in self._own_params()):
            raise RuntimeError("in train mode the weights are not the model to use: call optimizer.eval() first")
        return super().master_state_dict(model, ema=ema)

    def _start(self, defaults: dict[str, Any]) -> None:
        super()._start(defaults)
        # While the mode is changing, the groups say eval, and this has the ids of the parameters that are not there.
        self._still_training: set[int] = set()

    def _bring_up_to_date(self) -> None:
        if self._still_training:
            raise RuntimeError("train() or eval() did not finish, so the weights are in both modes: call it again")
        super()._bring_up_to_date()

    def _load(self, state_dict: dict[str, Any]) -> None:
        super()._load(state_dict)
        self._still_training.clear()

    def _own_params(self) -> list[tuple[Group, Tensor]]:
        groups = (group for group in self.param_groups if self._rules.of(group) is adamw_schedule_free)
        return [(group, param) for group in groups for param in group["params"]]

    def _name_of(self, param: Tensor) -> str:
        groups = self.param_groups
        index, place = next((i, place) for i, place in positions(groups) if groups[i]["params"][place] is param)
        return param_name(groups[index], index, place)

    def _is_training(self, group: Group, param: Tensor) -> bool:
        return group["train_mode"] or id(param) in self._still_training

    def _has_moved(self, param: Tensor) -> bool:
        return "z" in self.state[param] and self.state[param].get("step", 0) > 0

    def _set_mode(self, train: bool) -> None:
        # Trainers ask on every batch.
        if self._still_training or any(group["train_mode"] != train for group in self.param_groups):
            self._change_weights(partial(self._move_weights, train))

    def _move_weights(self, train: bool) -> None:
        """Moves the master weights along the line through z: from y to x, or back. It can go on after an exception."""
        params, moves = self._tensors().keys, {}
        for group, param in self._own_params():
            if self._is_training(group, param) == train:
                continue
            (weight,) = self._step_strategy.weights([param])
            entry = without_outdated(self.state[param], adamw_schedule_free, tuple(param.shape))
            if problem := entry_problem(entry, adamw_schedule_free, Layout(weight)):
                raise ValueError(f"{self._name_of(param)} cannot change its mode: {problem}")
            if self._has_moved(param):
                beta1 = float(group["betas"][0])
                moves[id(param)] = weight, entry, (1 - beta1 if train else 1 - beta1**-1)
        torch_compat.reshard(torch_compat.fsdp_modules_of(params))
        self._note_mode(False, {id(param) for group, param in self._own_params() if self._is_training(group, param)})
        for key, (weight, entry, share) in moves.items():
            values = torch_compat.local(master_weight(weight, entry)).to(device_of(weight))
            values.lerp_(torch_compat.local(entry["z"]).to(values), share)
            note = self._still_training.add if train else self._still_training.remove
            run_calls([*calls_to_set_master_weight(weight, entry, values), partial(note, key)])
        self._note_mode(train, set())

    def _note_mode(self, train: bool, still_training: set[int]) -> None:
        calls = [partial(group.update, train_mode=train) for group in self.param_groups]
        run_calls([*calls, self._still_training.clear, partial(self._still_training.update, still_training)])
