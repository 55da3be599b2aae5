"""Packs and loads state dicts. In loading, everything is checked before anything is changed."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.language.formats import Int8
from fusestep.language.pipeline import EMA
from fusestep.language.rule import ENCODED_KEY, Rule
from fusestep.runtime.describe import Describer, Member, first_values, members
from fusestep.runtime.slots import write_problem
from fusestep.runtime.work import STEP, Slot
from fusestep.state.conversion import Conformer, Entry, entry_problem, has_state, known_parts, plain_value
from fusestep.state.store import extras

Group = dict[str, Any]


def refusal(cause: str) -> ValueError:
    return ValueError(f"cannot load this state dict: {cause}. The optimizer is unchanged")


def save_with_hooks(optimizer: torch.optim.Optimizer, save: Callable[[], Group]) -> Group:
    for hook in torch_compat.hooks(optimizer, "state_dict_pre"):
        hook(optimizer)
    return _through_hooks(optimizer, "state_dict_post", save())


def load_with_hooks(optimizer: torch.optim.Optimizer, load: Callable[[Group], None], state_dict: Group) -> None:
    load(_through_hooks(optimizer, "load_state_dict_pre", dict(state_dict)))
    for hook in torch_compat.hooks(optimizer, "load_state_dict_post"):
        hook(optimizer)


def _through_hooks(optimizer: torch.optim.Optimizer, name: str, state_dict: Group) -> Group:
    for hook in torch_compat.hooks(optimizer, name):
        if (replaced := hook(optimizer, state_dict)) is not None:
            state_dict = replaced
    return state_dict


def pack(
    groups: Sequence[Group],
    state: Mapping[Any, Any],
    convert: Callable[[Member, Mapping[str, Any]], Entry],
    unsaved: Sequence[Collection[str]],
) -> Group:
    """torch's form of a state dict. `unsaved` has, for each group, the keys to leave out."""
    indices: dict[int, int] = {}
    entries = {}
    for member in members(groups):
        is_first_listing = indices.setdefault(id(member.param), member.ordinal) == member.ordinal
        if is_first_listing and (entry := state.get(member.param)) and (converted := convert(member, entry)):
            entries[member.ordinal] = converted
    packed = [
        {key: value for key, value in group.items() if key not in left_out and key != "params"}
        | {"params": [indices[id(param)] for param in group["params"]]}
        for group, left_out in zip(groups, unsaved, strict=True)
    ]
    return {"state": entries | extras(state), "param_groups": packed}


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
    skipped = {"params", *not_loaded} - set(rule.keywords)
    return ours | {key: copy.deepcopy(value) for key, value in saved.items() if key not in skipped}


def plan_hyperparameters(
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
    """Checks the saved state when it is made. `commit` then replaces one entry at a time."""

    def __init__(self, state_dict: Mapping[str, Any], groups: Sequence[Group], describer: Describer) -> None:
        """`groups` are the merged ones."""
        saved_state, saved_groups = dict(state_dict["state"]), state_dict["param_groups"]
        self._entries: list[tuple[Member, Slot, Entry]] = []
        for member in members(groups):
            saved_group = saved_groups[member.group_index]
            saved = saved_state.pop(saved_group["params"][member.place], None)
            if saved is not None and not isinstance(saved, Mapping):
                raise refusal(f"the state of {member.name} is a {type(saved).__name__}, not a dict")
            entry = {key: value for key, value in (saved or {}).items() if value is not None}
            if not entry:
                continue
            if STEP in saved_group and STEP not in entry:
                entry[STEP] = member.group.pop(STEP, saved_group[STEP])
            if problem := write_problem(member.param):
                raise refusal(f"{member.name} cannot take state: {problem}")
            slot = describer.slot(member)
            if problem := _saved_problem(entry, slot):
                raise refusal(f"{member.name}: {problem}")
            self._entries.append((member, slot, entry))
        for key, value in saved_state.items():
            if isinstance(value, Mapping) and any(isinstance(item, Tensor) for item in value.values()):
                raise refusal(f"it has state for {key!r}, which none of its groups lists")
        self._extras = copy.deepcopy(saved_state)
        if any(EMA in entry and not slot.spec.ema for _, slot, entry in self._entries):
            warnings.warn(
                "fusestep: the checkpoint has an average of the weights, which is dropped. Pass ema_decay to keep it",
                stacklevel=4,
            )

    def commit(self, state: dict[Any, Any], in_place: bool) -> None:
        """`in_place` keeps the addresses that a CUDA graph has recorded."""
        loaded = {id(member.param) for member, _, _ in self._entries}
        for key in [key for key in state if id(key) not in loaded]:
            del state[key]
        for member, slot, entry in self._entries:
            current = state.get(member.param) or {}
            conformer = Conformer(member.param, slot, lambda key, t, now=current: now.get(key) is t)  # type: ignore[misc]
            # An average that was not saved starts at the next step, when the weights have surely been loaded.
            new = conformer.conform(entry, first_values(member, slot.spec), start_average=in_place)
            for key in new.keys() - known_parts(slot.spec.rule).keys() - {STEP}:
                new[key] = copy.deepcopy(new[key])
            if in_place:
                new |= {key: current[key].copy_(new[key]) for key in new if isinstance(current.get(key), Tensor)}
            state[member.param] = new
        state.update(self._extras)

    def covers(self, state: Mapping[Any, Any]) -> bool:
        loaded = {id(member.param) for member, _, _ in self._entries}
        return all(id(key) in loaded for key, entry in state.items() if isinstance(key, Tensor) and entry)


def _saved_problem(entry: Entry, slot: Slot) -> str | None:
    rule = slot.spec.rule
    for state in rule.states:
        if state.name + Int8(not state.nonnegative).parts[0].suffix in entry:
            return (
                f"its {state.name!r} was saved with nonnegative={not state.nonnegative}. Load it with the rule that "
                "saved it, and carry it over with torch_state_dict()"
            )
    for key in entry.keys() - known_parts(rule).keys() - {STEP}:
        if ENCODED_KEY.search(str(key)) and not str(key).endswith("_v1"):
            return f"its state {key!r} is in a format that this version does not know: upgrade fusestep"
        if isinstance(entry[key], Tensor):
            return f"its state has {key!r}, which {rule.name} does not keep, so another algorithm saved it"
    for state, stored_as in zip(rule.states, slot.spec.states, strict=True):
        # A number, such as momentum, may have left zero since the last step.
        may_come_later = state.when is not None and state.when not in rule.switches
        if stored_as is not None and not may_come_later and not has_state(entry, state):
            return f"its state has {sorted(map(str, entry))}, but {rule.name} needs {state.name!r}"
    if slot.keeps_count and STEP not in entry:
        return f"its state has no 'step', which {rule.name} needs"
    return entry_problem(entry, rule, slot.layout)


def plain_entry(entry: Mapping[str, Any], rule: Rule, counted: bool) -> Entry:
    """The state as torch.optim keeps it."""
    if not counted and entry.get(STEP) == 0:
        return {}  # with no count, having no state is how torch knows that the first step is still to come
    result = {STEP: torch.as_tensor(entry[STEP]).to("cpu", copy=True)} if counted and STEP in entry else {}
    return result | {state.name: plain_value(entry, state) for state in rule.states if has_state(entry, state)}  # type: ignore[return-value]
