"""Keeps an optimizer's plan up to date with its groups and tensors, and runs it."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from fusestep.backends import Selector
from fusestep.backends.cpu.threads import safe_after_fork
from fusestep.describe import Describer
from fusestep.language.rule import Group, Rule
from fusestep.options import Config
from fusestep.runtime.capture import check_capturable, is_capturing
from fusestep.runtime.explain import explain
from fusestep.runtime.hyperparameters import Hyperparameters, Settings
from fusestep.runtime.params import Param, Tensors
from fusestep.runtime.plan import Plan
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
        self._warned_of_no_gradients = False

    def read(
        self, groups: Sequence[Group], rules: Sequence[Rule], *scales: object
    ) -> tuple[list[Settings], Hyperparameters]:
        config = self._config
        numbers = Hyperparameters(config.numbers, *scales)
        shared = (self.owner, config.transforms, config.weight_format, config.state_format)
        return [numbers.read_group(rule, group, *shared) for rule, group in zip(rules, groups, strict=True)], numbers

    def describer(self, groups: Sequence[Group], rules: Sequence[Rule], tensors: Tensors) -> Describer:
        return Describer(groups, self.read(groups, rules)[0], tensors)

    def explain(self, groups: Sequence[Group], rules: Sequence[Rule], tensors: Tensors) -> str:
        params = map(self.describer(groups, rules, tensors).param, _trained(tensors.keys))
        return explain(self.owner, list(params), self.selector, self.plan)

    def init_state(self, groups: Sequence[Group], rules: Sequence[Rule], tensors: Tensors) -> None:
        describer = self.describer(groups, rules, tensors._replace(grads=[None] * len(tensors.grads)))
        unready = [param for param in map(describer.param, _trained(tensors.keys)) if not describer.is_ready(param)]
        for param in unready:
            describer.check_state(param)
        with torch.inference_mode(False), torch.no_grad():
            for param in unready:
                describer.make_ready(param)

    @safe_after_fork
    def step(self, groups: Sequence[Group], rules: Sequence[Rule], tensors: Tensors, *scales: object) -> None:
        """`scales` are `grad_scale`, and GradScaler's scale and `found_inf`. Call it with gradients disabled."""
        settings, hyperparameters = self.read(groups, rules, *scales)
        if capturing := is_capturing():
            check_capturable(groups, rules, scales[0])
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

        had_gradients = plan.run(tensors, hyperparameters, capturing)
        if self.skipped is not None and (self._config.skip_nonfinite or hyperparameters.may_overflow):
            self.skipped.add_(plan.reports["skipped"])
        if not had_gradients and not self._warned_of_no_gradients:
            self._warned_of_no_gradients = True
            warnings.warn(
                "fusestep: step() found no parameter with a gradient. Either backward() has not run, or the model's "
                "parameters were replaced after the optimizer was made (by fully_shard, say): make it afterwards",
                stacklevel=2,
            )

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
                name = describer.name(min(repeats))
                warnings.warn(f"fusestep: {name} is listed more than once, and is updated once", stacklevel=2)

        params = {index: None if index in repeats else self._describe(index, describer, tensors) for index in stale}
        ready, unready = list[Param](), list[Param]()
        for param in filter(None, params.values()):
            if describer.is_ready(param):
                ready.append(param)
            elif tensors.grads[param.index] is not None:
                describer.check_state(param)
                unready.append(param)
        created = [key for param in unready if (key := tensors.keys[param.index]) not in tensors.state]
        # State made under inference mode could not be changed outside it.
        with torch.inference_mode(False), torch.no_grad():
            try:
                for param in unready:
                    describer.make_ready(param)
                for param in (*ready, *unready):
                    param.locate(tensors)
                plan.replace(params, tensors, numbers)
            except Exception:
                for key in created:
                    tensors.state.pop(key, None)
                raise
            zero = torch.zeros((), dtype=torch.float64, device=plan.home)
            self.skipped = zero if self.skipped is None else self.skipped.to(zero)
        return plan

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
