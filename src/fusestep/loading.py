"""Loads a state dict. Everything is checked before anything is changed."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusestep.describe import Describer
from fusestep.groups import positions
from fusestep.language.inputs import EMA, STEP
from fusestep.language.rule import ENCODED_KEY, Rule
from fusestep.runtime.params import Param, Tensors
from fusestep.state.conversion import Converter
from fusestep.state.schema import Entry, buffers_by_key, encodings, find_format, known_buffers
from fusestep.state.validation import entry_problem, write_problem

Group = dict[str, Any]


def refusal(cause: str) -> ValueError:
    return ValueError(f"cannot load this state dict: {cause}. The optimizer is unchanged")


def check_outline(state_dict: Mapping[str, Any], groups: Sequence[Group]) -> None:
    if not isinstance(state_dict.get("state"), Mapping) or not isinstance(state_dict.get("param_groups"), Sequence):
        raise refusal(f"it must have 'state' and 'param_groups', but has {list(state_dict)[:4]}: is it an optimizer's?")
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


def merged_group(ours: Group, saved: Group, rule: Rule, not_loaded: Collection[str]) -> Group:
    """Our group with the saved values, of which `not_loaded` stay ours."""
    missing = [name for name in rule.keywords if name not in saved and name not in rule.defaults]
    # An old checkpoint may lack a switch. One that has other switches instead is another algorithm's.
    foreign = [
        key for key, value in saved.items() if type(value) is bool and key not in {*ours, *rule.keywords, *not_loaded}
    ]
    for name in missing:
        if foreign or type(ours.get(name)) is not bool:
            raise refusal(
                f"its groups have no {name!r}, so another algorithm saved it: load it into the class that did"
            )
    return ours | {key: copy.deepcopy(value) for key, value in saved.items() if key not in {"params", *not_loaded}}


def _keep_our_tensors(
    groups: Sequence[Group], merged: Sequence[Group], rules: Sequence[Rule], in_place: bool
) -> list[tuple[Tensor, float]]:
    """Puts our tensors, which schedulers and CUDA graphs hold, in the merged groups. Returns what to fill in."""
    fills: dict[int, tuple[Tensor, float]] = {}

    def keep_form(old: Any, new: Any) -> Any:
        if isinstance(old, tuple | list) and isinstance(new, tuple | list) and len(old) == len(new):
            return tuple(map(keep_form, old, new))
        if not isinstance(old, Tensor):
            return float(new) if isinstance(new, Tensor) else new
        # Groups share the constructor's tensor, but the saved values may differ.
        if not old.is_floating_point() or fills.setdefault(id(old), (old, float(new)))[1] != float(new):
            if in_place:
                raise refusal("its groups differ in a value for which ours share a captured tensor: give each its own")
            return torch.full_like(old, float(new), dtype=torch.promote_types(old.dtype, torch.float32))
        return old

    for group, values, rule in zip(groups, merged, rules, strict=True):
        values.update({name: keep_form(group[name], values[name]) for name in rule.keywords if name in group})
    return list(fills.values())


class Loader:
    """Checks the saved state when it is made. `commit` then replaces one entry at a time, to spare memory."""

    def __init__(self, state_dict: Group, merged: Sequence[Group], describer: Describer, tensors: Tensors) -> None:
        saved_state, saved_groups = dict(state_dict["state"]), state_dict["param_groups"]
        self._merged, self._tensors = merged, tensors
        self._entries: list[tuple[Param, Entry]] = []
        for index, (group, place) in enumerate(positions(merged)):
            saved = saved_state.pop(saved_groups[group]["params"][place], None)
            if saved is not None and not isinstance(saved, Mapping):
                raise refusal(f"the state of {describer.name(index)} is a {type(saved).__name__}, not a dict")
            entry = {key: value for key, value in (saved or {}).items() if value is not None}
            if not entry:
                continue
            if STEP in saved_groups[group] and STEP not in entry:
                entry[STEP] = merged[group].pop(STEP, saved_groups[group][STEP])
            if problem := write_problem(tensors.weights[index]):
                raise refusal(f"{describer.name(index)} cannot take state: {problem}")
            param = describer.param(index)
            if problem := _saved_problem(entry, param):
                raise refusal(f"{param.name}: {problem}")
            self._entries.append((param, entry))
        for key, value in saved_state.items():
            if isinstance(value, Mapping) and any(isinstance(item, Tensor) for item in value.values()):
                raise refusal(f"it has state for {key!r}, which none of its groups lists")
        self._extras = copy.deepcopy(saved_state)
        if any(EMA in entry and EMA not in param.schema.formats for param, entry in self._entries):
            warnings.warn(
                "fusestep: the checkpoint has an average of the weights, which is dropped. Pass ema_decay to keep it",
                stacklevel=4,
            )

    @torch.inference_mode(False)
    @torch.no_grad()
    def commit(self, groups: Sequence[Group], rules: Sequence[Rule], in_place: bool) -> None:
        """`in_place` keeps the addresses that a CUDA graph has recorded."""
        weights, _, state, keys = self._tensors
        loaded = {id(keys[param.index]) for param, _ in self._entries}
        dropped = [key for key in state if id(key) not in loaded]
        if in_place and any(isinstance(key, Tensor) and state[key] for key in dropped):
            raise refusal("it lacks state that a captured CUDA graph uses: load it into a new optimizer")
        fills = _keep_our_tensors(groups, self._merged, rules, in_place)
        for key in dropped:
            del state[key]
        for param, entry in self._entries:
            current = self._tensors.entry(param.index)
            converter = Converter(weights[param.index], param.layout, param.schema, own=current)
            # An average that was not saved starts at the next step, when the weights have surely been loaded.
            new = converter.convert(entry, self._merged[param.group], starts_average=in_place)
            for key in new.keys() - known_buffers(param.settings.rule).keys():
                new[key] = copy.deepcopy(new[key])
            if in_place:
                new |= {key: current[key].copy_(new[key]) for key in new if isinstance(current.get(key), Tensor)}
            state[keys[param.index]] = new
        state.update(self._extras)
        for tensor, value in fills:
            tensor.fill_(value)
        for group, values in zip(groups, self._merged, strict=True):
            group.update(values)


def _saved_problem(entry: Entry, param: Param) -> str | None:
    rule = param.settings.rule
    unknown = entry.keys() - known_buffers(rule).keys()
    for state in rule.states:
        if any(unknown & buffers_by_key(state.name, each).keys() for each in encodings(not state.nonnegative)):
            return (
                f"its {state.name!r} was saved with nonnegative={not state.nonnegative}. Load it with the rule that "
                "saved it, and carry it over with torch_state_dict()"
            )
    for key in unknown:
        if ENCODED_KEY.search(str(key)) and not str(key).endswith("_v1"):
            return f"its state {key!r} is in a format that this version does not know: upgrade fusestep"
        if isinstance(entry[key], Tensor):
            return f"its state has {key!r}, which {rule.name} does not keep, so another algorithm saved it"
    if problem := entry_problem(entry, rule, param.layout):
        return problem
    for state in rule.states:
        # A number, such as momentum, may have left zero since the last step.
        may_come_later = state.when is not None and state.when not in rule.switches
        if state.name in param.schema.formats and not may_come_later and not find_format(entry, rule, state.name):
            return f"its state has {sorted(map(str, entry))}, but {rule.name} needs {state.name!r}"
    if rule.keeps_count and STEP not in entry:
        return f"its state has no 'step', which {rule.name} needs"
    return None
