"""Reads a step's run-time numbers from `param_groups`, without waiting for a device."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from fusestep import torch_compat
from fusestep.language.clipping import SHARED_COUNT, Shared
from fusestep.language.pipeline import NUMBER
from fusestep.language.rule import Rule

_MISSING = object()


def not_a_number(name: str, value: object) -> Exception:
    if isinstance(value, Tensor):
        return ValueError(f"Tensor {name} must be 1-element and real, but it is {value.dtype} {tuple(value.shape)}")
    message = f"{name} must be a number, but it is the {type(value).__name__} {value!r}"
    if isinstance(value, str):
        message += ". YAML reads 1e-4 as a string: write 1.0e-4 there, or convert it with float()"
    return TypeError(message)


def shared_numbers(values: Mapping[Shared, float]) -> list[float]:
    defaults = {Shared.GRAD_SCALE: 1.0, Shared.AMP_SCALE: 1.0, **values}
    return [defaults.get(slot, 0.0) for slot in range(SHARED_COUNT)]  # type: ignore[call-overload]


class Numbers:
    """The shared numbers, then each group's. Those that live on a device are copied in there."""

    __slots__ = ("live", "may_overflow", "values")

    def __init__(self, shared: list[float]) -> None:
        self.values = shared.copy()
        self.live: list[tuple[int, Tensor]] = []
        self.may_overflow = False

    def set(self, slot: int, name: str, value: object) -> None:
        if isinstance(value, Tensor):
            if value.numel() != 1 or value.is_complex():
                raise not_a_number(name, value)
            value = torch_compat.whole(value)
            assert isinstance(value, Tensor)
            if not value.is_cpu:
                self.live.append((slot, value))
                return
            value = value.item()
        if not isinstance(value, numbers.Real | np.bool_):
            raise not_a_number(name, value)
        self.values[slot] = float(value)

    def set_scales(self, grad_scale: object, amp_scale: object, found_inf: object) -> None:
        if grad_scale is not None:
            self.set(Shared.GRAD_SCALE, "grad_scale", grad_scale)
            if isinstance(grad_scale, Tensor):
                self.may_overflow = True
            elif not 0 < self.values[Shared.GRAD_SCALE] < math.inf:
                raise ValueError(f"grad_scale is {grad_scale}, but gradients are divided by it: pass a positive number")
        if amp_scale is not None:
            self.set(Shared.AMP_SCALE, "GradScaler's scale", amp_scale)
        if found_inf is not None:
            self.set(Shared.FOUND_INF, "found_inf", found_inf)
            self.may_overflow = True

    def read(self, rule: Rule, group: Mapping[str, Any]) -> tuple[Any, ...]:
        """Appends the rule's numbers, and returns what specialises it: one item for each keyword."""
        shapes: list[Any] = []
        for name in rule.keywords:
            value = group.get(name, _MISSING)
            if type(value) is float and value == value:
                self.values.append(value)
                shapes.append(NUMBER)
            elif value is False:
                shapes.append(value)
            else:
                shapes.append(self.add(name, keyword(rule, group, name)))
        return tuple(shapes)

    def add(self, name: str, value: object) -> Any:
        if type(value) is float or type(value) is int:
            self.values.append(value)
        elif value is None or type(value) is bool:
            return value
        elif isinstance(value, tuple | list):
            return tuple([self.add(name, item) for item in value])
        elif isinstance(value, np.bool_):
            return bool(value)
        elif isinstance(value, np.ndarray):
            return self.add(name, value.tolist())
        else:
            self.values.append(0.0)
            self.set(len(self.values) - 1, name, value)
        if self.values[-1] != self.values[-1]:
            raise ValueError(f"{name} is NaN, which would destroy the weights: check the schedule or the config")
        return NUMBER


def keyword(rule: Rule, group: Mapping[str, Any], name: str) -> Any:
    if name in group:
        return group[name]
    if name in rule.defaults:
        return rule.defaults[name]
    raise TypeError(f"rule {rule.name} ({rule.place}) needs the hyperparameter {name!r}: pass {name}=...")


def states_in_use(rule: Rule, group: Mapping[str, Any]) -> tuple[bool, ...]:
    return tuple([state.when is None or is_on(keyword(rule, group, state.when)) for state in rule.states])


def is_on(value: object) -> bool:
    # Reading a device's tensor would wait for it, so it counts as not zero.
    return (isinstance(value, Tensor) and not value.is_cpu) or bool(value)
