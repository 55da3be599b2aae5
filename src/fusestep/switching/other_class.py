"""Turns a recipe into one for a class with other maths."""

from __future__ import annotations

from typing import Any

from fusestep.optimizer import FusedOptimizer
from fusestep.switching.recipe import Recipe


def for_class(recipe: Recipe, optimizer_class: type[FusedOptimizer], kwargs: dict[str, Any]) -> Recipe:
    """Keeps the groups, with their rates and their decay."""
    shared = {"lr", "weight_decay"}.intersection(optimizer_class._rule.keywords)
    groups = [{key: group[key] for key in group.keys() & {*shared, "params", "param_names"}} for group in recipe.groups]
    return Recipe(
        optimizer_class, groups, {key: recipe.arguments[key] for key in shared & {*recipe.arguments}}, recipe.options
    )
