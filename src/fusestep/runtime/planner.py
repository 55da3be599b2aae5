"""Keeps a plan up to date with the tensors that it steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from fusestep.options.transform import Transform
from fusestep.runtime.hyperparameters import Hyperparameters
from fusestep.runtime.params import ParamInfo, Tensors
from fusestep.runtime.plan import Plan
from fusestep.runtime.resources import Resources

Describe = Callable[[list[int]], list[ParamInfo]]
"""Makes ParamInfos for those of the indices that have or may get a gradient, and locates those that have one."""


def find_repeats(keys: Sequence[object]) -> dict[int, int]:
    """Finds the later listings of a parameter, each with the first."""
    if len(set(map(id, keys))) == len(keys):
        return {}
    firsts: dict[int, int] = {}
    return {index: first for index, key in enumerate(keys) if (first := firsts.setdefault(id(key), index)) != index}


class Planner:
    def __init__(
        self,
        resources: Resources,
        transforms: tuple[Transform, ...],
        norm_group: Any = None,
        members: Sequence[int] | None = None,
    ) -> None:
        """Its plans step the parameters with these indices, or all."""
        self._new_plan = partial(
            Plan, resources=resources, transforms=transforms, norm_group=norm_group, members=members
        )
        self.plan: Plan | None = None
        self.captured: list[Plan] = []  # a graph's replays read their tables for as long as the optimizer lives
        self._outline: object = None
        self.repeats: dict[int, int] = {}
        self._ids: list[int] = []  # of the parameters, when the repeats were last looked for

    def plan_for(
        self, outline: object, tensors: Tensors, numbers: Hyperparameters, describe: Describe, capturing: bool = False
    ) -> Plan:
        """Returns a plan that is ready to run. One lasts for as long as `outline` stays equal."""
        for index, first in self.repeats.items():
            if index < len(tensors.keys) and tensors.keys[index] is tensors.keys[first]:
                tensors.grads[index] = None
        plan = self.plan if outline == self._outline else None
        stale = [] if plan is None else plan.check(tensors)
        if plan is None or stale:
            if capturing:
                raise RuntimeError(
                    "this step would create state or tables inside a CUDA graph, and every replay would reset them. "
                    "Run one ordinary step first, with the same parameters and options, and then capture"
                )
            self._outline = None  # until the plan is whole again
            plan = self.plan = self._replan(plan, stale, tensors, numbers, describe)
            self._outline = outline
        if capturing:
            self._note_capture(plan)
        return plan

    @torch.inference_mode(False)  # state made under it could not be changed outside it
    @torch.no_grad()
    def _replan(
        self, plan: Plan | None, stale: list[int], tensors: Tensors, numbers: Hyperparameters, describe: Describe
    ) -> Plan:
        keys, repeats = tensors.keys, self.repeats
        if plan in self.captured:
            plan = None
        # A new repeat matters once it has a gradient, and then it is stale where another parameter was listed.
        if plan is None or repeats or any(id(keys[index]) != self._ids[index] for index in stale):
            repeats, self._ids = find_repeats(keys), list(map(id, keys))
        if plan is None or repeats != self.repeats:
            plan = self._new_plan(len(keys))
            stale, self.repeats = plan.check(tensors), repeats
            for index in repeats:
                tensors.grads[index] = None
        without_state = [keys[index] for index in stale if keys[index] not in tensors.state]
        try:
            params = {param.index: param for param in describe([index for index in stale if index not in repeats])}
            plan.replace({index: params.get(index) for index in stale}, tensors, numbers)
        except BaseException:
            for key in without_state:
                tensors.state.pop(key, None)
            raise
        return plan

    def _note_capture(self, plan: Plan) -> None:
        if plan.home.type != "cuda" or any(bucket.device.type != "cuda" for bucket in plan.buckets):
            raise RuntimeError(
                "some parameters are not on a GPU, so a CUDA graph's replays would leave them out. "
                "Give them to a second optimizer and step it outside the graph"
            )
        if any(param.layout.link for param in plan.params.values()):
            raise RuntimeError("a step with offloaded state cannot be captured in a CUDA graph: step outside the graph")
        if any(op.due_operands for param in plan.params.values() for op in param.schedule.function_ops):
            raise RuntimeError(
                "this algorithm does some work only on some steps, but a CUDA graph would replay the same work on all: "
                "step outside the graph"
            )
        if plan not in self.captured:
            self.captured.append(plan)
