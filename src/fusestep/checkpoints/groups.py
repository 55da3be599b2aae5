"""Merges a state dict's groups into copies of an optimizer's."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusestep.checkpoints import foreign
from fusestep.language.rule import Rule
from fusestep.step.groups import normalised

Group = dict[str, Any]


def refusal(cause: str) -> ValueError:
    return ValueError(f"cannot load this state dict: {cause}. The optimizer is unchanged")


def check_outline(state_dict: Mapping[str, Any], groups: Sequence[Group]) -> None:
    """Refuses a state dict that does not have as many groups as we have, each with as many parameters."""
    if not isinstance(state_dict.get("state"), Mapping) or not isinstance(state_dict.get("param_groups"), Sequence):
        keys = list(state_dict)[:4]
        raise refusal(f"an optimizer's has 'state' and 'param_groups', but this one has {keys}")
    saved = state_dict["param_groups"]
    if len(saved) != len(groups):
        raise refusal(
            f"it has a different number of parameter groups: {len(saved)}, where this optimizer has {len(groups)}"
        )
    for index, (theirs, ours) in enumerate(zip(saved, groups, strict=True)):
        if len(theirs.get("params", ())) != len(ours["params"]):
            sizes = f"{len(theirs.get('params', ()))} parameters, not {len(ours['params'])}"
            raise refusal(
                f"it contains a parameter group that doesn't match the size of optimizer's group {index}: {sizes}"
            )


def merged_groups(
    state_dict: dict[str, Any],
    groups: Sequence[Group],
    rule_for: Callable[[Group], Rule],
    options: Collection[str],
    never_loaded: Collection[str],
) -> tuple[dict[str, Any], list[Group]]:
    """Returns the state dict in our form, and our groups with its values. `options` stay ours."""
    check_outline(state_dict, groups)
    state, imported, merged = dict(state_dict["state"]), [], []
    for ours, saved in zip(groups, state_dict["param_groups"], strict=True):
        rule = rule_for(ours)
        ignored = {*options}.difference(rule.keywords)
        kept = {"params", *ignored, *never_loaded, *(key for key, value in ours.items() if isinstance(value, Rule))}
        try:
            values, entries = foreign.imported_group(saved, state_dict["state"], ours, rule, ignored, never_loaded)
            group = ours | {key: copy.deepcopy(value) for key, value in values.items() if key not in kept}
            # A schedule may have taken a number out of its range, and whatever a run can save must load.
            merged.append(normalised(rule_for(group), group, unchecked=group))
        except (TypeError, ValueError) as error:
            raise refusal(str(error)) from None
        imported.append(values)
        state |= entries
    return state_dict | {"state": state, "param_groups": imported}, merged


def keep_our_tensors(
    groups: Sequence[Group], merged: Sequence[Group], rules: Sequence[Rule], in_place: bool
) -> list[tuple[Tensor, float]]:
    """Puts our tensors, which schedulers and CUDA graphs hold, in the merged groups. Returns what to fill in."""
    fills: dict[int, tuple[Tensor, float]] = {}

    def keep_form(old: Any, new: Any) -> Any:
        if isinstance(old, tuple | list) and isinstance(new, tuple | list) and len(old) == len(new):
            return tuple(map(keep_form, old, new))
        if not isinstance(old, Tensor) or new is None:
            return float(new) if isinstance(new, Tensor) else new
        if old.is_floating_point():
            # Groups share the constructor's tensor, but the saved values may differ. The first group keeps it.
            _, first_value = fills.setdefault(id(old), (old, float(new)))
            if first_value == float(new):
                return old
        if in_place:
            raise refusal("its groups differ in a value for which ours share a captured tensor: give each its own")
        return torch.full_like(old, float(new), dtype=torch.promote_types(old.dtype, torch.float32))

    for group, values, rule in zip(groups, merged, rules, strict=True):
        names = list(rule.keywords)
        if in_place:
            names += [state.name for state in rule.shared_states]
        values.update({name: keep_form(group[name], values[name]) for name in names if name in group})
    return list(fills.values())
