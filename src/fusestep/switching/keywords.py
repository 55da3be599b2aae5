"""Makes the caller's keywords win over a recipe's values, in its groups too."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from fusestep.checkpoints.origin import without
from fusestep.language.rule import Group
from fusestep.options import FLAGS, Options
from fusestep.switching.recipe import Recipe, runs_adamw


def with_keywords(recipe: Recipe, kwargs: dict[str, Any]) -> Recipe:
    """Returns the recipe with the keywords as its arguments and options.

    Groups that have the usual value inherit the new one. The others keep their own, except for an option.
    """
    replaced = kwargs.keys() & {*Options.__annotations__, *FLAGS}
    if kwargs.get("fused") or kwargs.get("foreach"):  # they exclude each other
        replaced |= {"fused", "foreach"}
    groups = [without(group, *replaced) for group in recipe.groups]
    has_adamw_lr = "adamw_lr" in recipe.arguments | kwargs
    for name, value in kwargs.items():
        key, affected = name, groups
        if name == "adamw_lr":
            key, affected = "lr", [group for group in groups if runs_adamw(group)]
        elif name == "lr" and has_adamw_lr:
            affected = [group for group in groups if not runs_adamw(group)]
        usual = _usual_value(key, affected, recipe.arguments.get(name))
        for group in affected:
            if key not in group or _value(group, key) != usual:
                continue
            if key == "lr" and "initial_lr" in group:
                if _comparable(value) == usual and _comparable(group["lr"]) != usual:
                    continue  # the rate is the one that the schedule started from, so the schedule goes on
                group["initial_lr"] = value
            del group[key]
    options = {name: value for name, value in kwargs.items() if name in Options.__annotations__}
    arguments = without(recipe.arguments, *replaced) | without(kwargs, *options)
    return recipe._replace(groups=groups, arguments=arguments, options=recipe.options | options)


def _usual_value(name: str, groups: list[dict[str, Any]], default: Any) -> Any:
    """Returns the default, or else the first group's value. A zero beside other values marks a group that has none."""
    values = [_value(group, name) for group in groups if name in group]
    candidates = [value for value in values if value != 0] or values
    default = _comparable(default)
    return default if default in candidates or not candidates else candidates[0]


def _value(group: Group, name: str) -> Any:
    """Returns a group's value in a form to compare. A rate is taken before any schedule."""
    return _comparable(group.get("initial_lr", group[name]) if name == "lr" else group[name])


def _comparable(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_comparable, value))
    if isinstance(value, Tensor | float):
        return float(f"{float(value):.6g}")  # torchao keeps its rate in float32
    return value
