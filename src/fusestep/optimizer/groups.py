"""Checks a new parameter group, and adds it."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fusestep.language.inputs import Storage
from fusestep.language.rule import Group, Rule
from fusestep.options import FLAGS, OPTION_STATES, Options
from fusestep.options.arguments import suggest
from fusestep.runtime.description import traced
from fusestep.runtime.hyperparameters import Hyperparameters, is_nonzero

_USUAL_KEYS = ("amsgrad", "betas", "dampening", "eps", "momentum", "nesterov")


class ParamsWithOptions(list[Tensor]):
    """A group's parameters, with the options of its optimizer. Another that is made from the group takes them over.

    The groups' keys stay torch's, so options cannot go there.
    """

    options: Mapping[str, Any]
    optimizer_class: type
    hyperparameters: set[str]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (), None, iter(self)


def listed_with_options(params: Any, optimizer: object, given: Collection[str]) -> tuple[Any, dict[str, Any]]:
    """Returns a constructor's `params` in a form that can be read twice, and the options that come with them.

    They come only with whole groups of the same class, and not with a list of parameters that is used again.
    """
    if isinstance(params, Tensor | set) or not isinstance(params, Iterable):  # torch says what is wrong
        return params, {}
    listed, sources = list(params), []
    for group in listed:
        own = group.get("params") if isinstance(group, dict) else None
        if not isinstance(own, ParamsWithOptions):
            continue
        if isinstance(optimizer, own.optimizer_class) and own.hyperparameters <= group.keys():
            sources.append(own.options)
    options = {name: value for source in sources for name, value in source.items() if name not in given}
    for name, value in options.items():
        if any(source.get(name) is not value and source.get(name) != value for source in sources):
            raise ValueError(f"these groups come from optimizers that differ in {name}: pass the {name} that you want")
    return listed, options


def check_keys(group: Group, hyperparameters: Iterable[str]) -> None:
    """Warns of keys that look like mistakes. Trainers and schedulers keep keys of their own in groups."""
    known = {*hyperparameters, *Options.__annotations__, *FLAGS, "params", "param_names", "rule"}
    for key in group.keys() - known - {"weight_decay"}:  # each step looks for that one
        hint = suggest(key, known, cutoff=0.85)
        if hint or (key in _USUAL_KEYS and is_nonzero(group[key])):
            warnings.warn(f"fusestep: a parameter group has the key {key!r}, which is not used.{hint}", stacklevel=4)


def append_group(
    groups: list[dict[str, Any]], new: dict[str, Any], defaults: Group, checked: Group, listed: set[int]
) -> None:
    """Appends `new`, with the `checked` values, once its parameters have passed torch's checks.

    `listed` has the ids of all the groups' parameters, and is kept up to date.
    """
    # torch compares each new group with all the others, which is quadratic, so it sees only the first one's keys.
    stand_in = SimpleNamespace(defaults=defaults, param_groups=[group | {"params": []} for group in groups[:1]])
    torch.optim.Optimizer.add_param_group(stand_in, new)  # type: ignore[arg-type]
    if not listed.isdisjoint(map(id, new["params"])):
        raise ValueError("some parameters appear in more than one parameter group")
    listed.update(map(id, new["params"]))
    new.update(checked, params=new["params"])
    groups.append(new)


def shared_values(rule: Rule, group: Group, earlier: Sequence[Group], rules: Iterable[Rule]) -> dict[str, Any]:
    """Returns the per="all" states for a new group. `rules` are those of the earlier groups."""
    names = {state.name for state in rule.shared_states}
    if not names:
        return {}
    for other, its_rule in zip(earlier, rules, strict=True):
        if its_rule is rule:
            return {state.name: other[state.name] for state in rule.shared_states}
        if both := names.intersection(state.name for state in its_rule.shared_states):
            raise ValueError(f"rules {its_rule.name} and {rule.name} both have a per='all' state {both}: rename one")
    return {state.name: float(group.get(state.name, rule.first_value(group, state))) for state in rule.shared_states}


def check_users_rule(rule: Rule, group: Group) -> None:
    """Traces a user's rule, so that its mistakes show in the constructor and not at the first step."""
    states = {state.name for state in rule.states}
    if taken := (set(rule.keywords) & {*FLAGS, "rule"}) | (states & OPTION_STATES.keys()):
        raise TypeError(f"rule {rule.name} ({rule.place}): {min(taken)!r} is reserved by the optimizer: rename it")
    settings = Hyperparameters({}).read_group(rule, group, "Fused")
    shapes = [tuple(param.shape) for param in group["params"]]
    for shape in dict.fromkeys(shapes or [(1, 1)]):
        ndim, stacked = len(shape), len(shape) > 2
        traced(settings, settings.states_for(shape), True, Storage.FLOAT32, (ndim, stacked))
