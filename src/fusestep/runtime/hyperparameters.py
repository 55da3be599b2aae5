"""Reads a step's hyperparameters, without waiting for a device."""

from __future__ import annotations

import math
import numbers
from array import array
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fusestep import torch_compat
from fusestep.language.inputs import Constant, Number, Scope
from fusestep.language.rule import Group, Rule, shape_has_state
from fusestep.language.update import NUMBER
from fusestep.options.arguments import as_flag, not_a_number
from fusestep.options.transform import Maximize, Transform


def is_nonzero(value: object) -> bool:
    # Reading a device's tensor would wait for it, so it counts as not zero.
    return value is not False and ((isinstance(value, Tensor) and not value.is_cpu) or bool(value))


def _is_on(rule: Rule, group: Group, keyword: str) -> bool:
    """Tells whether a keyword switches a state on. Where None is its way of saying off, zero is not."""
    value = rule.keyword(group, keyword)
    return is_nonzero(value) or (value is not None and getattr(rule.ranges.get(keyword), "optional", False))


class Settings(NamedTuple):
    """Everything about a parameter group that changes its kernels."""

    rule: Rule
    keywords: tuple[Any, ...]  # as `trace` takes them: the rule's, in order, then perhaps `step`
    in_use: tuple[bool, ...]  # for each state, as far as the keywords say
    wide: tuple[str, ...]  # the states that no format narrows
    counted: bool
    ignores_zeros: bool
    flattens: bool
    transforms: tuple[Transform, ...]
    weight_format: str
    state_format: str
    offload: str | None
    owner: str  # the class or function, for errors

    def states_for(self, shape: tuple[int, ...]) -> tuple[bool, ...]:
        """Tells whether a parameter of this shape has each state."""
        pairs = zip(self.rule.states, self.in_use, strict=True)
        return tuple([used and (state.per == "all" or shape_has_state(state, shape)) for state, used in pairs])


class Hyperparameters:
    """The numbers of one step: the options, then each group's. A number on a device is copied into place there."""

    def __init__(
        self,
        options: Mapping[str, Any],
        grad_scale: object = None,
        amp_scale: object = None,
        found_inf: object = None,
    ) -> None:
        self.option_names = ["grad_scale", "amp_scale", "found_inf", *options]
        self.values = array("d", (1.0, 1.0, 0.0))
        self.on_device: dict[int, Tensor] = {}  # by their place in `values`
        self.group_starts: list[int] = []
        self._rate_places: list[int] = []  # of each group's lr
        for name, value in options.items():
            self.add(name, value)
        self.may_overflow = found_inf is not None or isinstance(grad_scale, Tensor)
        has_scales = grad_scale is not None or amp_scale is not None or found_inf is not None
        # Whether a later step with no scales has the same options. A tensor may have been filled by then.
        self.has_fixed_options = not has_scales and not any(isinstance(each, Tensor) for each in options.values())
        if not has_scales:
            return
        for place, value in enumerate((grad_scale, amp_scale, found_inf)):
            if value is not None:
                self._set(place, self.option_names[place], value)
        if not isinstance(grad_scale, Tensor) and not 0 < self.values[0] < math.inf:
            raise ValueError(f"grad_scale is {grad_scale}, but gradients are divided by it: pass a positive number")

    def place(self, number: Number, group: int) -> int:
        """Returns the place in `values` of an option, or of one of this group's numbers."""
        if number.scope is Scope.OPTION:
            return self.option_names.index(str(number.name))
        return self.group_starts[group] + int(number.name)

    def group_places(self, group: int) -> range:
        is_last = group + 1 == len(self.group_starts)
        return range(self.group_starts[group], len(self.values) if is_last else self.group_starts[group + 1])

    def read_group(
        self,
        rule: Rule,
        group: Group,
        owner: str,
        transforms: tuple[Transform, ...] = (),
        weight_format: str = "",
        state_format: str = "",
        offload: str | None = None,
    ) -> Settings:
        """Appends the group's numbers. The formats are those for a group that names none."""
        self.group_starts.append(len(self.values))
        keywords: list[Any] = []
        values, constants, own, switches = self.values, rule.constants, rule.keywords, rule.switches
        for name in own:
            value = group[name] if name in group else rule.keyword(group, name)
            if name == "lr":
                self._rate_places.append(len(values))
            if name in constants:
                keywords.append(Constant(constants[name](value)))
            elif type(value) is float and value == value and name not in switches:
                values.append(value)
                keywords.append(NUMBER)
            elif type(value) is bool:
                keywords.append(value)
            elif isinstance(value, str) and name not in rule.ranges and name not in switches:
                keywords.append(Constant(value))
            else:
                keywords.append(as_flag(name, value) if name in switches else self.add(name, value))
        return Settings(
            rule,
            tuple(keywords),
            tuple([type(state.when) is not str or _is_on(rule, group, state.when) for state in rule.states]),
            rule.keeps_wide(group),
            rule.counted(group) if callable(rule.counted) else rule.counted,
            rule.ignores_zeros is not None and rule.ignores_zeros(group),
            rule.flattens(group),
            (Maximize(), *transforms) if group.get("maximize") and "maximize" not in own else transforms,
            weight_format if "weight_format" in own else group.get("weight_format", weight_format),
            state_format if "state_format" in own else group.get("state_format", state_format),
            offload,
            owner,
        )

    def take_groups(self, earlier: Hyperparameters) -> None:
        """Takes the groups' numbers of an earlier step, in the place of `read_group`."""
        self.group_starts, self._rate_places = earlier.group_starts, earlier._rate_places
        self.values += earlier.values[len(self.values) :]

    def set_rates(self, rates: Sequence[float]) -> None:
        values = self.values
        for place, rate in zip(self._rate_places, rates, strict=True):
            values[place] = rate

    def add(self, name: str, value: object) -> Any:
        """Appends the numbers in a keyword's value, and returns it with NUMBER in their place."""
        if type(value) is float or type(value) is int:
            self.values.append(value)
        elif value is None or type(value) is bool:
            return value
        elif isinstance(value, tuple | list):
            return tuple([self.add(name, item) for item in value])
        elif isinstance(value, np.bool_ | np.ndarray):
            return self.add(name, value.tolist())
        else:
            self.values.append(0.0)
            self._set(len(self.values) - 1, name, value)
        if self.values[-1] != self.values[-1]:
            raise ValueError(f"{name} is NaN, which would destroy the weights: check the schedule or the config")
        return NUMBER

    def _set(self, place: int, name: str, value: object) -> None:
        if isinstance(value, Tensor):
            if value.numel() != 1 or value.is_complex():
                raise not_a_number(name, value)
            tensor = torch_compat.whole(value)
            if tensor.is_cuda:
                self.on_device[place] = tensor.detach().reshape(())
                return
            value = tensor.item()  # the tables of other devices are on the host
        if not isinstance(value, numbers.Real | np.bool_):
            raise not_a_number(name, value)
        self.values[place] = float(value)
