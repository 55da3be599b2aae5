"""Finds what saved a checkpoint, and brings it into our form. A `ValueError` says why that would change the maths."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from fusestep.checkpoints.origin import Origin
from fusestep.checkpoints.origins import ABOUT_DECAY, ORIGINS, RULES, SWITCHES
from fusestep.checkpoints.packages import bitsandbytes
from fusestep.language.inputs import STEP
from fusestep.language.rule import Group, Rule
from fusestep.options import FLAGS
from fusestep.runtime.hyperparameters import is_nonzero
from fusestep.state.schema import Entry, known_buffers

UNKNOWN = Origin("an unknown optimizer", "")
# If a saved group has one of these that ours lacks, unknown tensors in its state are not just a wrapper's.
_HYPERPARAMETERS = {"amsgrad", "beta2", "betas", "dampening", "eps", "lr_decay", "momentum", "momentum_decay"}
# How keys end that are no wrapper's, and cannot be left unread: hidden bits, and quantised state.
_PART_OF_THE_RUN = ("kahan_comp", "error_bits", "::quantized")


def entries_of(group: Group, state: Mapping[Any, Any]) -> dict[Any, Entry]:
    """Returns a shallow copy of the state of each of a saved group's parameters that has any."""
    return {key: dict(state[key]) for key in group["params"] if isinstance(state.get(key), Mapping) and state[key]}


def origin_of(group: Group, state: Mapping[Any, Any], users_keys: Collection[str] = ()) -> Origin:
    """Looks a saved group up in the table. If it has no state, as when it is frozen, the other groups' tells."""
    entries = (entries_of(group, state) or state).values()
    stored = {str(key) for entry in entries if isinstance(entry, Mapping) for key in bitsandbytes.unwrapped(entry)}
    keys = (group.keys() - {*users_keys}) | (stored - {STEP})  # a count is a mark only in a group
    for origin in ORIGINS:
        if not keys.issuperset(origin.marks.split()):
            continue
        if (not stored or any(key.startswith(origin.keeps) for key in stored)) and origin.when(group):
            return origin
    return UNKNOWN


def has_the_maths(rule: Rule, origin: Origin) -> bool:
    return any(rule.name in RULES.get(name, (name.lower(),)) for name in origin.ours)


def same_maths(rule: Rule, other: Rule) -> bool:
    if not (rule.built_in and other.built_in):
        return rule is other
    return rule.name == other.name or any({rule.name, other.name} <= {*names} for names in RULES.values())


def check_algorithm(origin: Origin, rule: Rule | None = None) -> None:
    """Refuses an origin whose maths is not the rule's or, with no rule, that of any of ours."""
    if origin is UNKNOWN:
        return
    cause = f"another algorithm saved it: its keys ({', '.join(origin.marks.split())}) are those of {origin.name}"
    if not origin.ours:
        raise ValueError(f"{cause}, whose state fusestep cannot go on from. Resume with that, or load only the weights")
    if rule is not None and not has_the_maths(rule, origin):
        raise ValueError(f"{cause}. Load it into fusestep.{origin.ours[0]}, or load only the weights")


def lacked_switch(
    origin: Origin, saved: Group, ours: Group, fixed: Collection[str], keywords: Collection[str]
) -> tuple[str, Any] | None:
    """Finds a switch that `ours` would ignore, and the value that it needs: we lack it, or it is `fixed`."""
    has_decay = is_nonzero(saved.get("weight_decay"))
    # Our own group may have such a key to no effect, and then it saves it too.
    needs = {key: value for key, value in SWITCHES.items() if key not in keywords and ours.get(key) != saved.get(key)}
    needs.update(origin.needs)
    needs.update({key: ours[key] for key in fixed if key in ours})
    for key, needed in needs.items():
        if key in saved and saved[key] != needed and (has_decay or key not in ABOUT_DECAY):
            return key, needed
    return None


def check_switches(
    origin: Origin, saved: Group, ours: Group, fixed: Collection[str] = (), keywords: Collection[str] = ()
) -> None:
    """Refuses a saved group whose switches make it another algorithm than `ours`."""
    if lacked := lacked_switch(origin, saved, ours, fixed, keywords):
        key, needed = lacked
        remedy = "Load it into fusestep.Adam" if key in fixed and origin.ours else "Resume with that"
        raise ValueError(
            f"{origin.name} saved it, and its {key}={saved[key]!r} is not supported, being another algorithm. "
            f"{remedy}, or accept the change by setting {key}={needed!r} in the saved groups"
        )
    has_decay = is_nonzero(saved.get("weight_decay"))
    if has_decay and origin.unsaid and origin.unsaid not in saved and not ours.get(origin.unsaid, True):
        raise ValueError(
            f"{origin.name} saved it, which has {origin.unsaid} on by default but does not record it. Load it into "
            f"fusestep.{origin.ours[0]} or, if it was off, set {origin.unsaid}=False in the saved groups"
        )


def clip_problem(saved: Group, limit: float | Tensor | None) -> str | None:
    """Finds a clip that the checkpoint's optimizer did itself, and that ours was not given."""
    theirs = saved.get("max_grad_norm", {})  # our own checkpoints have {} there, or nothing
    if isinstance(theirs, dict) or not (origin := origin_of(saved, {})).clips:
        return None
    if math.isclose(theirs or math.inf, limit or math.inf, rel_tol=1e-6):
        return None
    return (
        f"{origin.name} saved it with max_grad_norm={theirs}, but this optimizer has {limit}. Pass that value to the "
        "constructor, or accept the change by deleting the key from the saved groups"
    )


def translated_group(origin: Origin, saved: Group, state: Mapping[Any, Any]) -> Group:
    """Returns a saved group under torch's keys."""
    return {**origin.group(saved), **origin.values_in_state(saved, entries_of(saved, state).values())}


def translated_entries(origin: Origin, saved: Group, state: Mapping[Any, Any]) -> dict[Any, Entry]:
    """Returns the state of a saved group under torch's keys."""
    entries = entries_of(saved, state)
    if origin.divides_state and 0 < len(entries) < len(saved["params"]):
        raise ValueError(
            f"{origin.name} saved it on one of several ranks, which has the momentum of only {len(entries)} of a "
            f"group's {len(saved['params'])} parameters. Resume with that, and switch with fusestep.from_optimizer"
        )
    entries = {index: origin.entry(entry, saved) for index, entry in entries.items()}
    for index, entry in entries.items():
        for key, value in entry.items():
            if str(key).endswith(_PART_OF_THE_RUN) and isinstance(value, Tensor) and value.any():
                raise ValueError(
                    f"parameter {index} has {key!r}, which fusestep reads only among the keys of the package that is "
                    "known for it. Resume with what saved it, or accept the loss by deleting that key"
                )
    return entries


def imported_group(
    saved: Group, state: Mapping[Any, Any], ours: Group, rule: Rule, ignored: Collection[str], fixed: Collection[str]
) -> tuple[Group, dict[Any, Entry]]:
    """Returns a saved group and its state in the form of `ours`, whose `ignored` and `fixed` keys are not loaded."""
    entries: dict[Any, Entry] = {}
    if rule.built_in:  # a user's rule may be any algorithm, under any keys
        origin = origin_of(saved, state, users_keys=ours.keys() - {*rule.keywords, *FLAGS, "maximize"})
        check_algorithm(origin, rule)
        check_switches(origin, {**origin.group(saved), **saved}, ours, fixed, rule.keywords)
        saved, entries = translated_group(origin, saved, state), translated_entries(origin, saved, state)
    saved = rule.imports_group(saved)
    if name := _missing_keyword(rule, ours, saved, {*ignored, *fixed}):
        raise ValueError(f"its groups have no {name!r}, so another algorithm saved it: load it into the class that did")
    return saved, entries


def _missing_keyword(rule: Rule, ours: Group, saved: Group, ignored: Collection[str]) -> str | None:
    """Finds a keyword that is missing. An old checkpoint may lack a switch, but not have others instead."""
    known = {*ours, *rule.keywords, *ignored, "set_grad_none"}
    switches = {key: value for key, value in saved.items() if type(value) is bool}
    has_other_switches = any(key not in known and SWITCHES.get(key) is not on for key, on in switches.items())
    for name in rule.keywords:
        is_switch = type(ours.get(name)) is bool
        if name not in saved and name not in rule.defaults and (has_other_switches or not is_switch):
            return name
    return None


def imported_entry(entry: Mapping[str, Any], rule: Rule, shape: tuple[int, ...]) -> Entry:
    """Returns the entry under our keys, without those of them that are None."""
    entry = rule.imports_entry(dict(entry), shape)
    return {key: value for key, value in entry.items() if value is not None or key not in known_buffers(rule)}


def with_scalar_tensors(entry: Entry, rule: Rule) -> Entry:
    """Makes tensors of the numbers that stand for a whole parameter."""
    names = (state.name for state in rule.own_states if state.per == "tensor")
    numbers = {name: entry[name] for name in names if type(entry.get(name)) in (int, float)}
    return entry | {name: torch.tensor(value, dtype=torch.float64, device="cpu") for name, value in numbers.items()}


def has_other_hyperparameters(ours: Group, saved: Group) -> bool:
    return not _HYPERPARAMETERS.isdisjoint(saved.keys() - ours.keys())
