"""Keeps an optimizer's plan up to date with its groups and tensors, and runs it."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.backends import Selector
from fusestep.backends.cpu.threads import safe_after_fork
from fusestep.describe import Describer
from fusestep.language.rule import Group, Rule
from fusestep.options import OPTIMIZER_OPTIONS, Config
from fusestep.runtime.capture import check_capturable, is_capturing
from fusestep.runtime.explain import explain
from fusestep.runtime.hyperparameters import Hyperparameters, Settings, is_nonzero
from fusestep.runtime.params import Param, Tensors
from fusestep.runtime.plan import Plan
from fusestep.sharding.flat import flat_shard_problem, fsdp1_can_save, has_flat_shards
from fusestep.state import shared
from fusestep.state.dcp import only_asks_for_state
from fusestep.state.validation import write_problem


def _repeats(keys: Sequence[object]) -> dict[int, int]:
    """The later listings of a parameter, each with the first."""
    if len(set(map(id, keys))) == len(keys):
        return {}
    firsts: dict[int, int] = {}
    return {index: first for index, key in enumerate(keys) if (first := firsts.setdefault(id(key), index)) != index}


def _trained(params: Sequence[Tensor]) -> list[int]:
    repeats = _repeats(params)
    return [i for i, param in enumerate(params) if i not in repeats and (param.requires_grad or param.grad is not None)]


class Stepper:
    """An object of its own, so that wrappers which copy an optimizer's attributes, such as Lightning's, share it."""

    def __init__(self, owner: str, config: Config) -> None:
        self.owner, self._config, self.selector = owner, config, Selector(config.backend)
        self.plan: Plan | None = None
        self.captured: list[Plan] = []  # a graph's replays read their tables for as long as the optimizer lives
        self.skipped: Tensor | None = None
        self._planned_for: object = None
        self._repeats: dict[int, int] = {}
        self._warnings: set[str] = set()
        self.unfinished_load: dict[str, Any] | None = None  # the checkpoint, while the state is only partly its

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            warnings.warn(f"fusestep: {message}", stacklevel=3)

    def check_loaded(self) -> None:
        if self.unfinished_load is not None:
            raise RuntimeError("load_state_dict() did not finish, so the state is part old and part new: load again")

    def read(
        self, groups: Sequence[Group], rules: Sequence[Rule], *scales: object
    ) -> tuple[list[Settings], Hyperparameters]:
        config = self._config
        config.check_tensors()
        has_shared = rules and rules[0].shared_states
        numbers = Hyperparameters(
            config.numbers | shared.as_numbers(rules[0], groups) if has_shared else config.numbers, *scales
        )
        common = (self.owner, config.transforms, config.weight_format, config.state_format)
        return [numbers.read_group(rule, group, *common) for rule, group in zip(rules, groups, strict=True)], numbers

    def describer(self, groups: Sequence[Group], rules: Sequence[Rule], tensors: Tensors) -> Describer:
        return Describer(groups, self.read(groups, rules)[0], tensors)

    def explain(self, groups: Sequence[Group], rules: Sequence[Rule], tensors: Tensors) -> str:
        params = map(self.describer(groups, rules, tensors).param, _trained(tensors.keys))
        return explain(self.owner, list(params), self.selector, self.plan)

    @safe_after_fork
    @torch.inference_mode(False)  # state made under it could not be changed outside it
    @torch.no_grad()
    def init_state(
        self, groups: Sequence[Group], rules: Sequence[Rule], tensors: Tensors, sharing: bool = False
    ) -> None:
        describer = self.describer(groups, rules, tensors._replace(grads=[None] * len(tensors.grads)))
        params = list(map(describer.param, _trained(tensors.keys)))
        self._check_flat_shards(params, tensors)
        unready = [param for param in params if not describer.is_ready(param)]
        for param in unready:
            describer.check_state(param)
        for param in unready:
            describer.make_ready(param, sharing)

    @safe_after_fork
    def step(self, groups: Sequence[Group], rules: Sequence[Rule], tensors: Tensors, *scales: object) -> None:
        """`scales` are `grad_scale`, and GradScaler's scale and `found_inf`."""
        self.check_loaded()
        for group, rule in zip(groups, rules, strict=True):
            if not OPTIMIZER_OPTIONS.isdisjoint(group):
                self._config.check_copies(group, rule.keywords)
            if "weight_decay" not in rule.keywords and is_nonzero(group.get("weight_decay")):
                self._warn_once(
                    f"a group sets weight_decay, but rule {rule.name} has no such keyword, so it is not used"
                )
        settings, hyperparameters = self.read(groups, rules, *scales)
        if capturing := is_capturing():
            check_capturable(groups, rules, {"grad_scale": scales[0], **self._config.numbers})
        if not tensors.state and only_asks_for_state(groups, tensors.weights, tensors.grads, self._config.norm_group):
            self.init_state(groups, rules, tensors)
            if tensors.state:  # an algorithm with no state has nothing to protect
                return
        for index, first in self._repeats.items():
            if index < len(tensors.keys) and tensors.keys[index] is tensors.keys[first]:
                tensors.grads[index] = None

        outline = (settings, [len(group["params"]) for group in groups])
        plan = self.plan if outline == self._planned_for else None
        if plan is None or (stale := plan.check(tensors)):
            if capturing:
                raise RuntimeError(
                    "this step would create state or tables inside a CUDA graph, and every replay would reset them. "
                    "Run one ordinary step first, with the same parameters and options, and then capture"
                )
            self._planned_for = None  # until the plan is whole again
            describer = Describer(groups, settings, tensors)
            plan = self.plan = self._replan(plan, stale if plan else [], describer, tensors, hyperparameters)
            self._planned_for = outline
        if capturing:
            self._note_capture(plan)

        publish = partial(shared.replace_values, groups, bool(self.captured)) if rules[0].shared_states else None
        had_gradients = plan.run(tensors, hyperparameters, capturing, publish)
        if self.skipped is not None and (self._config.skip_nonfinite or hyperparameters.may_overflow):
            self.skipped.add_(plan.reports["skipped"])
        if not had_gradients:
            self._warn_once(
                "step() found no parameter with a gradient. Either backward() has not run, or the model's parameters "
                "were replaced after the optimizer was made (by fully_shard, say): make it afterwards"
            )

    @torch.inference_mode(False)
    @torch.no_grad()
    def _replan(
        self, plan: Plan | None, stale: list[int], describer: Describer, tensors: Tensors, numbers: Hyperparameters
    ) -> Plan:
        repeats = _repeats(tensors.keys)
        if plan is None or plan in self.captured or repeats != self._repeats:
            plan = Plan(len(tensors.keys), self.selector, self._config.transforms, self._config.norm_group)
            stale, self._repeats = plan.check(tensors), repeats
            for index in repeats:
                tensors.grads[index] = None
            if repeats:
                self._warn_once(f"{describer.name(min(repeats))} is listed more than once, and is updated once")

        params = {index: None if index in repeats else self._describe(index, describer, tensors) for index in stale}
        self._check_flat_shards(list(filter(None, params.values())), tensors)
        ready, unready = list[Param](), list[Param]()
        for param in filter(None, params.values()):
            if describer.is_ready(param):
                ready.append(param)
            elif tensors.grads[param.index] is not None:
                describer.check_state(param)
                unready.append(param)
        created = [key for param in unready if (key := tensors.keys[param.index]) not in tensors.state]
        try:
            for param in unready:
                describer.make_ready(param)
            for param in (*ready, *unready):
                param.locate(tensors)
            plan.replace(params, tensors, numbers)
        except BaseException:
            for key in created:
                tensors.state.pop(key, None)
            raise
        if self.skipped is None:
            self.skipped = torch.zeros((), dtype=torch.float64, device=plan.home)
        self.skipped = self.skipped.to(plan.home, torch.float64)
        return plan

    def _check_flat_shards(self, params: Sequence[Param], tensors: Tensors) -> None:
        flat = [p for p in params if torch_compat.is_sharded_by_fsdp1(tensors.weights[p.index]) is not None]
        for param in flat if flat and has_flat_shards(tensors.weights) else ():
            if problem := flat_shard_problem(param.schedule, param.sees_shape, self._config.norm_group is not None):
                raise param.error(problem)
        if any(not fsdp1_can_save(buffer) for param in flat for buffer in param.schema.buffers.values()):
            self._warn_once(
                "FSDP1's optim_state_dict() takes only floating-point state, so it cannot save or load the weights' "
                "hidden bits. Use weight_format='stochastic', or FSDP2"
            )

    def _describe(self, index: int, describer: Describer, tensors: Tensors) -> Param | None:
        """A parameter with no gradient gets a Param too, if one may come: it then has a row waiting."""
        if tensors.grads[index] is None:
            may_come = tensors.weights[index].requires_grad or tensors.entry(index)
            return describer.param(index) if may_come and not write_problem(tensors.weights[index]) else None
        return describer.param(index)

    def _note_capture(self, plan: Plan) -> None:
        if plan.home.type != "cuda" or any(bucket.device.type != "cuda" for bucket in plan.buckets):
            raise RuntimeError(
                "some parameters are not on a GPU, so a CUDA graph's replays would leave them out. "
                "Give them to a second optimizer and step it outside the graph"
            )
        if plan not in self.captured:
            self.captured.append(plan)
