"""Packs state dicts in torch's form, and runs the hooks around saving and loading."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from fusestep import torch_compat
from fusestep.language.inputs import STEP
from fusestep.language.rule import Rule
from fusestep.state.decoding import plain_value
from fusestep.state.schema import Entry, known_buffers, without_outdated
from fusestep.state.store import extras, tensors_in

StateDict = dict[str, Any]


def save_with_hooks(optimizer: torch.optim.Optimizer, save: Callable[[], StateDict]) -> StateDict:
    for hook in torch_compat.hooks(optimizer, "state_dict_pre"):
        hook(optimizer)
    state_dict = _through_hooks(optimizer, "state_dict_post", save())
    if torch_compat.dcp_asks_with("flatten_optimizer_state_dict"):
        return _with_dicts_for_lists(state_dict)
    return state_dict


def load_with_hooks(optimizer: torch.optim.Optimizer, load: Callable[[StateDict], None], state_dict: StateDict) -> None:
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict must be a dict, such as torch.load(path) returns, but it is {state_dict!r:.80}")
    load(_through_hooks(optimizer, "load_state_dict_pre", _with_lists_again(dict(state_dict))))
    for hook in torch_compat.hooks(optimizer, "load_state_dict_post"):
        hook(optimizer)


def _through_hooks(optimizer: torch.optim.Optimizer, name: str, state_dict: StateDict) -> StateDict:
    for hook in torch_compat.hooks(optimizer, name):
        if (replaced := hook(optimizer, state_dict)) is not None:
            state_dict = replaced
    return state_dict


def _without_numpy(value: Any) -> Any:
    """Makes plain numbers of numpy's, which schedules compute with, and `weights_only=True` refuses."""
    if type(value) in (tuple, list):
        return type(value)(map(_without_numpy, value))
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


def pack(
    groups: Sequence[Mapping[str, Any]],
    rule_of: Callable[[Mapping[str, Any]], Rule],
    state: Mapping[Any, Any],
    convert: Callable[[Entry, Rule], Entry],
    unsaved: Collection[str],
) -> StateDict:
    """Makes a state dict. It leaves out the groups' rules, and the values of `unsaved` keys that are no keywords.

    torch.distributed.checkpoint needs every key of a live group, and fails on a value that its files lack. An empty
    dict is a key with no value.
    """
    indices: dict[int, int] = {}
    entries, packed, count = {}, [], 0
    for group in groups:
        rule = rule_of(group)
        for index, param in enumerate(group["params"], start=count):
            is_first_listing = indices.setdefault(id(param), index) == index
            entry = state.get(param) if is_first_listing else None
            if entry and (converted := convert(without_outdated(entry, rule, tuple(param.shape)), rule)):
                entries[index] = converted
        count += len(group["params"])
        left_out = set(unsaved).difference(rule.keywords)
        left_out |= {key for key, value in group.items() if isinstance(value, Rule)}
        kept: StateDict = {
            key: {} if key in left_out else _without_numpy(value) for key, value in group.items() if key != "params"
        }
        # As numbers, they have one form before and after a step, which torch.distributed.checkpoint needs.
        kept |= {state.name: float(group[state.name]) for state in rule.shared_states}
        packed.append(kept | {"params": [indices[id(param)] for param in group["params"]]})
    return {"state": entries | extras(state), "param_groups": packed}


def stored_entry(entry: Entry, rule: Rule) -> Entry:
    """Returns the state as we store it."""
    return entry


def plain_entry(entry: Entry, rule: Rule) -> Entry:
    """Returns the state as torch.optim keeps it."""
    if not rule.keeps_count and entry.get(STEP) == 0:
        return {}  # with no count, having no state is how torch knows that the first step is still to come
    plain = {}
    if rule.keeps_count and STEP in entry:
        plain[STEP] = torch.as_tensor(entry[STEP]).to("cpu", copy=True)
    for state in rule.own_states:
        if (value := plain_value(entry, rule, state.name)) is not None:
            plain[state.name] = value
    others = {key: value for key, value in entry.items() if key not in known_buffers(rule)}  # such as a matrix op's
    return plain | others


def _place_keys(count: int) -> list[str]:
    return [f"[{place}]" for place in range(count)]


def _with_dicts_for_lists(state_dict: StateDict) -> StateDict:
    """Replaces each list of tensors in the state. torch's `flatten_optimizer_state_dict` takes dicts, but no lists."""

    def replaced(value: Any) -> Any:
        is_list = type(value) is list and tensors_in(value)
        return dict(zip(_place_keys(len(value)), value, strict=True)) if is_list else value

    return _with_each_value(replaced, state_dict)


def _with_lists_again(state_dict: StateDict) -> StateDict:
    """Undoes `_with_dicts_for_lists`."""

    def restored(value: Any) -> Any:
        was_list = type(value) is dict and value and value.keys() == {*_place_keys(len(value))}
        return [value[key] for key in _place_keys(len(value))] if was_list else value

    return _with_each_value(restored, state_dict)


def _with_each_value(function: Callable[[Any], Any], state_dict: StateDict) -> StateDict:
    """Applies the function to the values of each parameter's state. What does not change stays the same object."""
    if not isinstance(state := state_dict.get("state"), Mapping):
        return state_dict
    changed = {}
    for index, entry in state.items():
        if isinstance(entry, Mapping) and any(function(value) is not value for value in entry.values()):
            changed[index] = {key: function(value) for key, value in entry.items()}
    return state_dict | {"state": {**state, **changed}} if changed else state_dict
