"""Makes the caller's keywords win over a recipe's values, in its groups too."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from fusestep.checkpoints.origin import without
from fusestep.language.rule import Group
from fusestep.options import FLAGS, Options
from fusestep.switching.recipe import Recipe


def with_keywords(recipe: Recipe, kwargs: dict[str, Any]) -> Recipe:
    """Groups that have the usual value inherit the new one. The others keep their own, except for an option."""
    groups = [without(group, *kwargs.keys() & {*Options.__annotations__, *FLAGS}) for group in recipe.groups]
    for name, value in kwargs.items():
        usual = _usual_value(name, groups, recipe.arguments.get(name))
        for group in groups:
            if name in group and _value(group, name) == usual:
                del group[name]
                if name == "lr" and "initial_lr" in group:
                    group["initial_lr"] = value
    options = {name: value for name, value in kwargs.items() if name in Options.__annotations__}
    arguments = recipe.arguments | without(kwargs, *options)
    return recipe._replace(groups=groups, arguments=arguments, options=recipe.options | options)


def _usual_value(name: str, groups: list[dict[str, Any]], default: Any) -> Any:
    """Returns the default, or else the first group's value. A zero beside other values marks a group that has none."""
    values = [_value(group, name) for group in groups if name in group]
    candidates = [value for value in values if value != 0] or values
    default = _comparable(default)
    return default if default in candidates or not candidates else candidates[0]


def _value(group: Group, name: str) -> Any:
    return _comparable(group.get("initial_lr", group[name]) if name == "lr" else group[name])


def _comparable(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_comparable, value))
    if isinstance(value, Tensor | float):
        return float(f"{float(value):.6g}")  # torchao keeps its rate in float32
    return value
