"""Loads a state dict. Everything is checked before anything is changed."""

from __future__ import annotations

import copy
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.backends.interface import Call, run_calls
from fusestep.checkpoints import foreign
from fusestep.checkpoints.deferred import Deferred, with_stand_ins, with_values
from fusestep.checkpoints.groups import Group, keep_our_tensors, refusal
from fusestep.language.inputs import STEP, Role
from fusestep.language.rule import ENCODED_KEY, Rule
from fusestep.options import OPTION_STATES
from fusestep.runtime.hyperparameters import is_nonzero
from fusestep.runtime.params import ParamInfo, Tensors
from fusestep.state.schema import Entry, buffers_by_key, encodings, find_format, known_buffers
from fusestep.state.store import StoredEntry, tensors_in
from fusestep.state.validation import entry_problem, is_shared, write_problem
from fusestep.step.describe import Describer
from fusestep.step.groups import positions
from fusestep.step.stepper import Stepper

_MOST_BYTES_HELD_TWICE = 2**27


class Loader:
    """A saved state that has been checked against our parameters. `commit` or `move` then loads it."""

    def __init__(
        self,
        state_dict: dict[str, Any],
        groups: Sequence[Group],
        merged: Sequence[Group],
        describer: Describer,
        tensors: Tensors,
    ) -> None:
        """`groups` are the optimizer's, and `merged` are copies of them with the saved values."""
        saved_state, saved_groups = dict(state_dict["state"]), state_dict["param_groups"]
        self._state_dict, self._groups, self._merged, self._tensors = state_dict, groups, merged, tensors
        self._entries: list[tuple[ParamInfo, Entry]] = []
        for index, (group, place) in enumerate(positions(merged)):
            saved = saved_state.pop(saved_groups[group]["params"][place], None)
            if saved is not None and not isinstance(saved, Mapping):
                raise refusal(f"the state of {describer.name(index)} is a {type(saved).__name__}, not a dict")
            if not saved:
                continue
            if problem := write_problem(tensors.weights[index]):
                raise refusal(f"{describer.name(index)} cannot take state: {problem}")
            param = describer.param(index)
            if entry := self._checked_entry(saved, param):
                self._entries.append((param, entry))
        for key, value in saved_state.items():
            if type(key) is int and isinstance(value, Mapping) and any(isinstance(v, Tensor) for v in value.values()):
                raise refusal(f"it has state for {key!r}, which none of its groups lists")
        self._extras = copy.deepcopy(saved_state)
        self._check_it_has_the_rules_state()
        self._check_no_state_was_left_out()
        for saved in saved_groups:
            if problem := foreign.clip_problem(saved, describer.config.max_grad_norm):
                raise refusal(problem)
        describer.check_host_memory(param for param, _ in self._entries)
        self._warn_of_dropped_states()

    def _checked_entry(self, saved: Mapping[str, Any], param: ParamInfo) -> Entry:
        """Returns a parameter's saved state under our keys, with nothing decoded yet."""
        rule, saved_group = param.settings.rule, self._state_dict["param_groups"][param.group]
        ours, merged = self._groups[param.group], self._merged[param.group]
        entry = foreign.imported_entry(with_stand_ins(saved), rule, param.layout.shape)
        entry = _without_disabled_states_of_wrong_shape(entry, param)
        if not entry:
            return {}
        # Some packages keep these once for a group.
        scalars = [state.name for state in rule.own_states if state.per == "tensor"]
        if rule.counted:
            scalars.insert(0, STEP)
        for key in scalars:
            if key in saved_group and key not in entry:
                entry[key] = saved_group[key]
                if key not in ours:
                    merged.pop(key, None)
        # torch keeps no count here: its state is made by the first step, even if that leaves only zeros.
        if callable(rule.counted) and rule.counted(merged) and _has_states(entry, rule):
            entry.setdefault(STEP, 1)
        entry = foreign.with_scalar_tensors(entry, rule)
        if problem := _saved_problem(entry, param, foreign.has_other_hyperparameters(ours, saved_group)):
            raise refusal(f"{param.name}: {problem}")
        return entry | {key: value for key, value in saved.items() if key in entry and isinstance(value, Deferred)}

    def _warn_of_dropped_states(self) -> None:
        dropped = {
            state.option: state
            for name, state in OPTION_STATES.items()
            if any(name in entry and name not in param.schema.formats for param, entry in self._entries)
        }
        for option, state in dropped.items():
            warnings.warn(
                f"fusestep: the checkpoint has the {state.meaning} of {state.of}, which is dropped. "
                f"Pass {option} to keep it",
                stacklevel=5,
            )

    def _check_it_has_the_rules_state(self) -> None:
        """Refuses another rule's state. Rules may have the same keywords, so it goes by the names of the states."""
        found = {param.settings.rule for param, entry in self._entries if _has_begun(entry, param)}
        for param, entry in self._entries:
            rule, live = param.settings.rule, self._tensors.entry(param.index)
            unknown = [key for key in _foreign_tensors(entry, param) if key not in live]
            # A built-in rule may have no state yet beside a wrapper's, unless the groups are not like ours either.
            absent = self._groups[param.group].keys() - self._state_dict["param_groups"][param.group].keys()
            may_be_ours = rule.built_in and "maximize" not in absent
            needs_state = any(param.settings.in_use) or param.matrix_states
            if rule not in found and not may_be_ours and needs_state and unknown:
                raise refusal(
                    f"{param.name}: its state has {unknown[0]!r} and none of the states of {rule.name}, so another "
                    "algorithm saved it"
                )

    def _check_no_state_was_left_out(self) -> None:
        """Refuses a state dict in which torch.distributed.checkpoint left out a state that we had no tensor for."""
        found: dict[tuple[int, str, str], bool] = defaultdict(bool)
        for param, entry in self._entries:
            rule = param.settings.rule
            live = self._tensors.entry(param.index)
            was_filled_in = any(isinstance(value, Tensor) and value is live.get(key) for key, value in entry.items())
            if not was_filled_in:
                continue
            for state in rule.own_states:
                if not isinstance(state.when, str) or is_nonzero(self._groups[param.group].get(state.when)):
                    continue
                if state.name in param.schema.formats:  # it was off, and the checkpoint switches it on
                    found[param.group, state.name, state.when] |= bool(find_format(entry, rule, state.name))
        for (group, name, keyword), anywhere in found.items():
            if not anywhere:
                raise refusal(
                    f"group {group} has {keyword} on, but no {name!r} was loaded. torch.distributed.checkpoint reads "
                    f"only what the optimizer already has: use optimizer.load_dcp(model, folder). To switch {keyword} "
                    "on from here, set it in optimizer.param_groups"
                )

    @torch.inference_mode(False)
    @torch.no_grad()
    def commit(self, rule_of: Callable[[Group], Rule], stepper: Stepper) -> None:
        """Replaces the state at once, or in parts if that would hold too much twice. `stepper` then knows of it."""
        state, keys = self._tensors.state, self._tensors.keys
        # A CUDA graph has recorded the addresses, or other processes use the memory.
        in_place = bool(stepper.planner.captured) or self._is_in_shared_memory()
        loaded = {id(keys[param.index]) for param, _ in self._entries}
        if in_place and any(isinstance(key, Tensor) and id(key) not in loaded and state[key] for key in state):
            raise refusal(
                "it lacks state that a captured CUDA graph or another process uses: load it into a new optimizer"
            )
        if in_place:
            self._check_matrix_state_keeps_its_shapes()
        fills = keep_our_tensors(self._groups, self._merged, list(map(rule_of, self._merged)), in_place)
        new_state: dict[Any, Any] = {}
        copies: list[Call] = []
        held_twice = 0
        try:
            for param, entry in sorted(self._entries, key=_by_batch):
                new_state[keys[param.index]], replaced = self._converted(param, with_values(entry), in_place, copies)
                held_twice += replaced
                if held_twice > _MOST_BYTES_HELD_TWICE:
                    stepper.unfinished_load = self._state_dict
                    run_calls([*copies, partial(dict.update, state, new_state)])
                    copies, held_twice = [], 0
            copies += [state.clear, partial(dict.update, state, new_state | self._extras)]
            copies += [partial(tensor.fill_, value) for tensor, value in fills]
            copies += [partial(group.update, values) for group, values in zip(self._groups, self._merged, strict=True)]
            run_calls([*copies, partial(setattr, stepper, "unfinished_load", None)])
        except BaseException as error:
            if stepper.unfinished_load is not None:
                error.add_note("fusestep: the state is partly loaded, and step() will refuse until you load again")
            raise
        self._read_counts(stepper)

    def _is_in_shared_memory(self) -> bool:
        values = (self._tensors.entry(p.index).get(key) for p, _ in self._entries for key in _keys_in_use(p))
        return any(is_shared(tensor) for value in values for tensor in tensors_in(value))

    def _check_matrix_state_keeps_its_shapes(self) -> None:
        for param, _ in self._entries:
            if param.matrix_states.problem(self._tensors.entry(param.index), has_begun=False):
                raise refusal(
                    f"its hyperparameters give the state of {param.name} other shapes, but a captured CUDA graph or "
                    "another process uses that memory: load it into a new optimizer"
                )

    def _read_counts(self, stepper: Stepper) -> None:
        """Tells the host the counts that decide which work is due. The next step would otherwise do it all."""
        with_due_work = (p for p, _ in self._entries if any(op.due_operands for op in p.schedule.function_ops))
        counts = (self._tensors.entry(param.index).get(STEP) for param in with_due_work)
        stepper.resources.counts.read([count for count in counts if isinstance(count, Tensor) and not count.is_meta])

    @torch.inference_mode(False)
    @torch.no_grad()
    def move(self, source: dict[Any, Any], stepper: Stepper) -> None:
        """Takes state out of another optimizer's: its tensors are kept where they will do, and else freed in turn.

        `source` gets each converted entry too, so an exception loses nothing.
        """
        weights, state, keys = self._tensors.weights, self._tensors.state, self._tensors.keys
        self._state_dict["state"].clear()
        kept: set[int] = set()  # a package may give several parameters one tensor, such as a count
        for param, entry in self._entries:
            old = with_values(entry)
            own = {key: value for key, value in old.items() if id(value) not in kept}
            converter = param.converter(weights[param.index], own)
            new = StoredEntry(converter.convert(old, self._merged[param.group], weights_are_loaded=False))
            kept.update(map(id, new.values()))
            run_calls([partial(dict.update, each, {keys[param.index]: new}) for each in (source, state)])
            entry.clear()
        state.update(self._extras)
        self._read_counts(stepper)

    def _converted(self, param: ParamInfo, entry: Entry, in_place: bool, copies: list[Call]) -> tuple[Entry, int]:
        """Returns the entry in our formats and the bytes that it replaces. Adds any writes in place to `copies`."""
        current = self._tensors.entry(param.index)
        new = StoredEntry(entry)
        ours = param.own_keys
        if in_place or not entry.keys().isdisjoint(ours):
            converter = param.converter(self._tensors.weights[param.index], own=current)
            new = StoredEntry(converter.convert(entry, self._merged[param.group], weights_are_loaded=in_place))
            copies += converter.writes
        for key in new.keys() - ours:
            if isinstance(new[key], Tensor):
                new[key] = new[key].detach().to(param.layout.device, copy=True)
            else:
                new[key] = copy.deepcopy(new[key])
        overwritten = [key for key in _keys_in_use(param) if tensors_in(current.get(key))] if in_place else []
        for key in overwritten:
            for target, source in zip(_shards_in(current[key]), _shards_in(new[key]), strict=True):
                copies.append(partial(target.copy_, source.view_as(target)))
        kept = {id(tensor) for value in new.values() for tensor in _shards_in(value)}
        old = (tensor for value in current.values() for tensor in _shards_in(value) if id(tensor) not in kept)
        size = sum(tensor.numel() * tensor.itemsize for tensor in old)
        new.update({key: current[key] for key in overwritten})
        return new, size


def _by_batch(loaded: tuple[ParamInfo, Entry]) -> Any:
    """Sorts together the matrix states that are views of one batch, which is freed only once all are replaced."""
    param, _ = loaded
    return param.batch_key if param.matrix_states else ()


def _without_disabled_states_of_wrong_shape(entry: Entry, param: ParamInfo) -> Entry:
    """Leaves out states that are switched off, which code that resized a parameter had no reason to resize."""
    rule, kept = param.settings.rule, dict(entry)
    optional = {state.name for state in rule.own_states if isinstance(state.when, str)}
    for key, buffer in known_buffers(rule).items():
        is_off = buffer.name in optional and buffer.name not in param.schema.formats
        if is_off and key in entry and getattr(entry[key], "shape", None) != param.layout.shape_of(buffer):
            del kept[key]
    return kept


def _shards_in(value: Any) -> list[Tensor]:
    return list(map(torch_compat.local, tensors_in(value)))


def _has_states(entry: Entry, rule: Rule) -> bool:
    return any(find_format(entry, rule, state.name) for state in rule.own_states)


def _has_begun(entry: Entry, param: ParamInfo) -> bool:
    """Tells whether it has any state of the rule or of its matrix ops."""
    return _has_states(entry, param.settings.rule) or bool(param.matrix_states.tensors_in(entry))


def _foreign_tensors(entry: Entry, param: ParamInfo) -> list[str]:
    ours = param.own_keys
    return [key for key, value in entry.items() if isinstance(value, Tensor) and key not in ours]


def _keys_in_use(param: ParamInfo) -> list[str]:
    return [*param.schema.buffers, *(state.name for state in param.matrix_states.states)]


def _saved_problem(entry: Entry, param: ParamInfo, has_other_hyperparameters: bool) -> str | None:
    """Finds what is wrong. A wrapper may keep what it likes there, and a state with `when` may have been off."""
    rule = param.settings.rule
    unknown = entry.keys() - known_buffers(rule).keys()
    for state in rule.own_states:
        if any(unknown & buffers_by_key(state.name, each).keys() for each in encodings(not state.nonnegative)):
            return (
                f"its {state.name!r} was saved with nonnegative={not state.nonnegative}. Load it with the rule that "
                "saved it, and carry it over with torch_state_dict()"
            )
    ours = tuple(f"{name}_" for name in (Role.WEIGHT.value, *(state.name for state in rule.own_states)))
    for key in map(str, unknown):
        if key.startswith(ours) and ENCODED_KEY.search(key) and not key.endswith("_v1"):
            return f"its state {key!r} is in a format that this version does not know: upgrade fusestep"
    if has_other_hyperparameters and (others := _foreign_tensors(entry, param)):
        return f"its state has {others[0]!r}, which {rule.name} does not keep, so another algorithm saved it"
    if rule.keeps_count and STEP not in entry and _has_states(entry, rule):
        return f"its state has no 'step', which {rule.name} needs"
    needed = rule.always_needed(param.layout.shape)
    if needed and STEP in entry and not _has_states(entry, rule):
        return f"its state has {sorted(map(str, entry))}, but {rule.name} needs {needed[0]!r}"
    has_begun = STEP in entry or _has_states(entry, rule)
    return entry_problem(entry, rule, param.layout) or param.matrix_states.problem(entry, has_begun)
