"""Turns an optimizer's groups and state into slots, checking every tensor on the way."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusestep.language.clipping import Clipping
from fusestep.language.pipeline import Spec
from fusestep.runtime import gradients
from fusestep.runtime.hyperparameters import keyword
from fusestep.runtime.slots import Setting, state_formats, weight_format, write_problem
from fusestep.runtime.work import STEP, Description, Slot
from fusestep.state.conversion import Conformer, entry_problem, is_ready
from fusestep.state.layout import PLAIN_FORMATS, Layout


class Member(NamedTuple):
    """A parameter, and where it stands among the groups."""

    ordinal: int
    param: Tensor
    group_index: int
    group: dict[str, Any]
    place: int

    @property
    def is_trained(self) -> bool:
        return self.param.requires_grad or self.param.grad is not None

    @property
    def name(self) -> str:
        names = self.group.get("param_names", ())
        label = repr(names[self.place]) if self.place < len(names) else f"{self.place} of group {self.group_index}"
        return f"parameter {label} {tuple(getattr(self.param, 'shape', ()))}"


def members(groups: Sequence[dict[str, Any]]) -> Iterator[Member]:
    ordinal = 0
    for group_index, group in enumerate(groups):
        for place, param in enumerate(group["params"]):
            yield Member(ordinal, param, group_index, group, place)
            ordinal += 1


def first_values(member: Member, spec: Spec) -> list[float]:
    firsts = (state.init for state in spec.rule.states)
    return [float(keyword(spec.rule, member.group, first) if isinstance(first, str) else first) for first in firsts]


def _expected_grad_dtype(param: Tensor) -> torch.dtype:
    dtype = getattr(param, "grad_dtype", None) if param.is_leaf else None
    return dtype if dtype in PLAIN_FORMATS else param.dtype


class Describer:
    def __init__(self, settings: Sequence[Setting], offsets: Sequence[int], clipping: Clipping, ema: bool) -> None:
        self._settings, self._offsets, self.clipping, self._ema = settings, offsets, clipping, ema
        self._specs: dict[object, Spec] = {}

    def slot(self, member: Member, grad_dtype: torch.dtype | None = None) -> Slot:
        """Decides the formats. It looks at neither the gradient nor the state."""
        layout, setting = Layout(member.param), self._settings[member.group_index]
        grad_dtype = grad_dtype or _expected_grad_dtype(member.param)
        key = (member.group_index, layout.dtype, grad_dtype, setting.state_format == "int8" and layout.has_blocks)
        if (spec := self._specs.get(key)) is None:
            spec = self._specs[key] = self._spec(setting, layout, grad_dtype)
        if spec.noisy or setting.in_logical_order:
            layout.follow_logical_order()
        if spec.noisy and len(layout.position) > 1:
            spec = spec._replace(cuts=len(layout.position) // 2)
        return Slot(member.ordinal, self._offsets[member.group_index], spec, layout, grad_dtype, setting.keeps_count)

    def _spec(self, setting: Setting, layout: Layout, grad_dtype: torch.dtype) -> Spec:
        rule = setting.rule
        spec = Spec(
            rule,
            tuple(zip(rule.keywords, setting.shapes, strict=True)),
            weight_format(layout.dtype, setting.weight_format),
            PLAIN_FORMATS[grad_dtype],
            state_formats(layout, setting),
            self.clipping,
            setting.maximize,
            self._ema,
        )
        if setting.counted or spec.noisy:
            return spec._replace(counted=True)
        # A rule that goes uncounted only asks whether this is the first step, and the answer makes no difference.
        return spec._replace(keywords=(*spec.keywords, (STEP, 2))) if rule.uses_step else spec

    def describe(
        self, listed: Sequence[Member], grads: Sequence[Tensor | None], state: dict[Any, Any], owner: str
    ) -> tuple[Description, list[tuple[Member, Slot]]]:
        """Changes nothing. Also returns the slots whose state must be made or converted."""
        description, unready, seen = Description([], self.clipping), [], set()
        for member, grad in zip(listed, grads, strict=True):
            if id(member.param) in seen:
                description.repeats.add(member.ordinal)
                continue
            seen.add(id(member.param))
            entry = state.get(member.param) or {}
            if grad is None:
                # Its gradient may come on other steps: a slot now saves making a new plan each time.
                if (entry or member.param.requires_grad) and not write_problem(member.param):
                    slot = self.slot(member)
                    if is_ready(entry, slot.spec, slot.layout):
                        description.slots.append(slot)
                continue
            slot = self.checked_slot(member, entry, grad)
            if gradients.is_sparse(grad):
                if (ignores_zeros := self._settings[member.group_index].ignores_zeros) is None:
                    raise RuntimeError(
                        f"{owner} does not support sparse gradients, and {member.name} has one. "
                        "Build the embedding with sparse=False, or give it to SGD or Adagrad"
                    )
                slot.sparse = True
                simple = not (slot.spec.noisy or slot.spec.ema or slot.layout.opaque or slot.layout.sharding)
                slot.gathers = ignores_zeros and simple
            description.slots.append(slot)
            if not is_ready(entry, slot.spec, slot.layout):
                unready.append((member, slot))
        if description.repeats:
            name = listed[min(description.repeats)].name
            warnings.warn(f"fusestep: {name} is listed more than once, and is updated once", stacklevel=2)
        return description, unready

    def checked_slot(self, member: Member, entry: dict[str, Any], grad: Tensor | None = None) -> Slot:
        if problem := write_problem(member.param):
            raise ValueError(f"{member.name} cannot be updated: {problem}")
        slot = self.slot(member, grad.dtype if isinstance(grad, Tensor) and grad.dtype in PLAIN_FORMATS else None)
        problem = None if grad is None else gradients.gradient_problem(grad, slot.layout)
        if entry and not problem and not is_ready(entry, slot.spec, slot.layout):
            problem = entry_problem(entry, slot.spec.rule, slot.layout)
            if problem:
                problem += ". To start its state afresh, delete optimizer.state[parameter]"
        if problem:
            raise ValueError(f"{member.name} cannot be updated: {problem}")
        return slot


def make_ready(member: Member, slot: Slot, state: dict[Any, Any]) -> None:
    """Creates what is missing and converts the rest. The entry stays the same dict, which users may hold."""
    entry = state.get(member.param)
    conformer = Conformer(member.param, slot, reuse=lambda *_: True)
    new = conformer.conform(entry or {}, first_values(member, slot.spec))
    if entry is None:
        state[member.param] = new
    else:
        entry.clear()
        entry.update(new)
