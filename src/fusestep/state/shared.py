"""State that is one for all parameters. It is kept in every parameter group, where trainers look for it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusestep.backends.interface import Call
from fusestep.language.rule import Group, Rule


def first_values(rule: Rule, group: Group, earlier: Sequence[Group]) -> dict[str, Any]:
    """What a new group gets."""
    return {
        state.name: earlier[0][state.name] if earlier else float(group.get(state.name, rule.first_value(group, state)))
        for state in rule.shared_states
    }


def as_numbers(rule: Rule, groups: Sequence[Group]) -> dict[str, Any]:
    """Under the names by which graphs read them."""
    return {f"state {state.name}": groups[0][state.name] for state in rule.shared_states}


def replace_values(groups: Sequence[Any], in_place: bool, places: Mapping[str, int], new: Tensor) -> list[Call]:
    """The calls that take over `new`, once a step has filled it. On a GPU they stay there, so that nothing waits.

    A user may keep the values that they have read, so only for a CUDA graph are those overwritten.
    """
    if in_place:
        return [partial(groups[0][name].copy_, new[place]) for name, place in places.items()]
    copy = torch.empty_like(new)
    values = list(map(copy.unbind().__getitem__, places.values()))
    # Lazy, so that a CPU's numbers are read when the calls run.
    items = (zip(places, values if new.is_cuda else map(Tensor.item, values), strict=True) for _ in groups)
    return [partial(copy.copy_, new), *(partial(group.update, each) for group, each in zip(groups, items, strict=True))]
