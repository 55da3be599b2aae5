"""A step is `begin`, then `run` for all the parameters or for some at a time, then `end`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusestep.backends.cpu.threads import safe_after_fork
from fusestep.language.inputs import STEP
from fusestep.language.rule import Group
from fusestep.options import Config
from fusestep.runtime.capture import check_capturable, is_capturing
from fusestep.runtime.hyperparameters import Settings
from fusestep.runtime.norms import TrackedNorms
from fusestep.runtime.params import ParamInfo, Tensors
from fusestep.runtime.plan import Plan
from fusestep.runtime.planner import Planner
from fusestep.runtime.resources import Resources
from fusestep.state import shared
from fusestep.state.dcp import only_asks_for_state
from fusestep.state.schema import weight_copies
from fusestep.state.unstarted import Unstarted
from fusestep.step.describe import Describer, Descriptions, Warner
from fusestep.step.group_reader import GroupReader
from fusestep.step.groups import GroupRules
from fusestep.step.strategy import Strategy


class Stepper:
    """What lasts from step to step. Wrappers that copy an optimizer's attributes, such as Lightning's, share it."""

    def __init__(self, owner: str, config: Config, rules: GroupRules, resources: Resources, strategy: Strategy) -> None:
        self.owner, self.config, self.resources, self.strategy = owner, config, resources, strategy
        self.staging = resources.staging
        self.warn_once = Warner()
        self.reader = GroupReader(owner, config, rules, self.warn_once)
        self.norms = TrackedNorms(resources.kept) if config.track_norms else None
        self.planner = self.new_planner()
        self._descriptions = Descriptions()
        self.unstarted = Unstarted(strategy.weights)
        self.has_stepped = False  # since the state was made or loaded
        self.has_new_masters = False  # the hidden bits are those that `load_master_state_dict` set
        self.before_new_masters: dict[int, dict[Any, Tensor]] = {}  # by index: the weights, and their copies
        self.reports: Mapping[Any, Tensor] = {}  # of the last step
        self.skipped: Tensor | None = None
        self.unfinished_load: dict[str, Any] | None = None  # the checkpoint, while the state is only partly its
        self.swapped_by: str | None = None  # the context manager that has put other values in the parameters

    @property
    def plan(self) -> Plan | None:
        return self.planner.plan

    def new_planner(self, members: Sequence[int] | None = None) -> Planner:
        return Planner(self.resources, self.config.transforms, self.config.norm_group, members)

    def describer(
        self,
        groups: Sequence[Group],
        tensors: Tensors,
        settings: list[Settings] | None = None,
        in_backward: bool = False,
    ) -> Describer:
        settings = settings or self.reader.read(groups)[0].settings
        gradients, known = self.strategy.gradients, self._descriptions
        return Describer(groups, settings, tensors, self.config, gradients, self.warn_once, known, in_backward)

    def init_state(self, groups: Sequence[Group], tensors: Tensors, sharing: bool = False) -> None:
        """Creates all state that is missing. With `sharing`, other processes may step it before this one does."""
        had = [set(tensors.entry(index)) for index in range(len(tensors.keys))]
        for param in self.describer(groups, tensors).init_state(sharing):
            entry = tensors.entry(param.index)
            for key in (weight_copies(param.settings.rule) & entry.keys()) - had[param.index]:
                self.unstarted.add(tensors.keys[param.index], key, entry[key])
        if sharing:
            self.unstarted.refresh(self.unstarted.params, tensors.state)
            for each in self.unstarted.params:
                if STEP not in tensors.state[each]:  # nothing would tell of another process's step
                    self.unstarted.forget(each)

    def check_loaded(self) -> None:
        if self.unfinished_load is not None:
            raise RuntimeError("load_state_dict() did not finish, so the state is part old and part new: load again")

    def check_own_weights(self, action: str) -> None:
        if self.swapped_by is not None:
            raise RuntimeError(
                f"{action} inside {self.swapped_by} would take the parameters' values there for the trained weights: "
                "leave the `with` block first"
            )

    def begin(self, groups: Sequence[Group], tensors: Tensors, *scales: object) -> Step:
        """Starts a step. `scales` are `grad_scale`, and GradScaler's scale and `found_inf`."""
        return Step(self, groups, tensors, *scales)

    def step(self, groups: Sequence[Group], tensors: Tensors, *scales: object) -> None:
        step = self.begin(groups, tensors, *scales)
        try:
            step.run()
        finally:
            if not step.capturing:  # which refuses offloading, and must not see its streams
                self.staging.join()
        step.end()


class Step:
    def __init__(self, stepper: Stepper, groups: Sequence[Group], tensors: Tensors, *scales: object) -> None:
        """Reads the groups. It changes nothing."""
        self._stepper, self.groups, self.tensors = stepper, groups, tensors
        self.reading, self._numbers = stepper.reader.read_for_a_step(groups, *scales)
        self.outline = self.reading.settings, [len(group["params"]) for group in groups]
        self.capturing = is_capturing()
        if self.capturing:
            check_capturable(groups, self.reading.rules, {"grad_scale": scales[0], **stepper.config.numbers})
        self._reports: list[Mapping[Any, Tensor]] = []
        self.is_in_backward = False  # where gradients are used as they come, on the device
        self._had_gradients = False
        self._visited: set[int] = set()  # by a kernel. It is kept only for the tracked norms

    def describer(self) -> Describer:
        return self._stepper.describer(self.groups, self.tensors, self.reading.settings, self.is_in_backward)

    def _describe(self, planner: Planner, indices: list[int]) -> list[ParamInfo]:
        return self.describer().params_for_a_step(indices, planner.repeats)

    def check(self) -> None:
        """Refuses to update now. In backward, any code may have run since the last check."""
        self._stepper.check_loaded()
        self._stepper.check_own_weights("a step")
        for index, check_step in self.reading.checks:
            check_step(self.groups[index])

    @safe_after_fork
    def run(self, members: Sequence[int] | None = None, planner: Planner | None = None) -> None:
        """Updates those that have a gradient: of all parameters, or of these, with a planner that was made for them."""
        stepper, tensors, gradients = self._stepper, self.tensors, self._stepper.strategy.gradients
        try:
            gradients.read(tensors, members)
            if members is None and not tensors.state and self._only_makes_state():
                return
            self.check()
            if stepper.unstarted and not self.capturing:
                stepper.unstarted.refresh([p for p in stepper.unstarted.params if p.grad is not None], tensors.state)
            stepper.has_stepped, stepper.has_new_masters = True, False
            stepper.before_new_masters.clear()
            planner = planner or stepper.planner
            describe = partial(self._describe, planner)
            plan = planner.plan_for(self.outline, tensors, self._numbers, describe, self.capturing)
            publish = None
            if self.reading.shared:
                in_place = bool(stepper.planner.captured)
                publish = partial(shared.replace_values, self.groups, self.reading.shared, in_place)
            if stepper.norms:
                self._note_visits(range(len(tensors.keys)) if members is None else members)
            self._had_gradients |= plan.run(tensors, self._numbers, self.capturing, publish)
        finally:
            gradients.release()
        if members is not None and stepper.config.reports_norm:  # the planner's next run overwrites them
            self._reports.append({name: value.clone() for name, value in plan.reports.items()})
        else:
            self._reports.append(plan.reports)

    def has_skipped(self) -> bool:
        """Tells whether a run so far has skipped anything. It waits for the device."""
        return any(reports["skipped"] for reports in self._reports)

    def _only_makes_state(self) -> bool:
        """Makes the state, and returns True, if this step is only how torch.distributed.checkpoint asks for it."""
        self._stepper.staging.wait()
        tensors = self.tensors
        if not only_asks_for_state(self.groups, tensors.weights, tensors.grads, self._stepper.config.norm_group):
            return False
        self._had_gradients = True
        self._stepper.init_state(self.groups, tensors)
        return bool(tensors.state)  # an algorithm with no state has nothing to protect

    def _note_visits(self, members: Sequence[int]) -> None:
        assert self._stepper.norms is not None
        if not self._reports:
            self._stepper.norms.clear(self.tensors.weights)
        self._visited.update(index for index in members if self.tensors.grads[index] is not None)

    @safe_after_fork
    def end(self) -> None:
        """Completes what the runs have measured, and makes the parameters whole."""
        stepper, tensors = self._stepper, self.tensors
        stepper.reports = self._reports[0] if self._reports else {}
        if len(self._reports) > 1 and "grad_norm" in stepper.reports:
            norms, skips = (torch.stack([each[name] for each in self._reports]) for name in ("grad_norm", "skipped"))
            stepper.reports = {"grad_norm": torch.linalg.vector_norm(norms), "skipped": skips.amax()}
        if stepper.reports:
            self._count_skip(stepper.reports["skipped"])
        if stepper.norms:
            self._note_visits([])
            stepper.norms.complete(tensors.weights, sorted(set(range(len(tensors.keys))) - self._visited))
        stepper.strategy.gather(param for param in tensors.keys if param.requires_grad or param.grad is not None)
        if not self._had_gradients:
            stepper.warn_once(
                "step() found no parameter with a gradient. Either backward() has not run, or the model's parameters "
                "were replaced after the optimizer was made (by fully_shard, say): make it afterwards"
            )

    def _count_skip(self, skipped: Tensor) -> None:
        stepper = self._stepper
        if stepper.skipped is None or stepper.skipped.device != skipped.device:
            with torch.inference_mode(False):
                count = torch.zeros_like(skipped)
                stepper.skipped = count if stepper.skipped is None else count.copy_(stepper.skipped)
        if stepper.config.skip_nonfinite or self._numbers.may_overflow:
            stepper.skipped.add_(skipped)
