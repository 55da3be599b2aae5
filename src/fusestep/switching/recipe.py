"""Reads a live optimizer into what makes ours with the same maths: a class, groups and arguments."""

from __future__ import annotations

import inspect
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch

from fusestep import torch_compat
from fusestep.checkpoints import foreign
from fusestep.checkpoints.origin import Origin, without
from fusestep.checkpoints.origins import ORIGINS, SWITCHES
from fusestep.language.inputs import STEP
from fusestep.language.rule import Group, Rule
from fusestep.optimizer import FusedOptimizer
from fusestep.options import FLAGS, GROUP_OPTIONS, Options
from fusestep.step.groups import normalised


class Recipe(NamedTuple):
    optimizer_class: type[FusedOptimizer] | None
    """None if we have no class with its maths."""
    groups: list[dict[str, Any]]
    arguments: dict[str, Any]
    """The constructor's hyperparameters."""
    options: dict[str, Any]
    lacking: str = ""
    """Where there is no class: why."""


def _algorithms(base: type[FusedOptimizer] = FusedOptimizer) -> dict[str, type[FusedOptimizer]]:
    """Returns our optimizer classes by name."""
    found: dict[str, type[FusedOptimizer]] = {}
    for cls in base.__subclasses__():
        if cls.__module__.startswith(("fusestep.algorithms.", "fusestep.optimizer.")):
            found |= {cls.__name__: cls} | _algorithms(cls)
    return found


def runs_adamw(group: Group) -> bool:
    """Tells whether it is an AdamW group of a class such as Muon."""
    return group.get("algorithm") == "adamw"


def full_name(cls: type) -> str:
    return f"{cls.__module__.partition('.')[0]}.{cls.__name__}"


def known_class(optimizer: torch.optim.Optimizer) -> tuple[type | None, list[Origin]]:
    """Returns the nearest of its classes that the table has, and the rows that have it."""
    for cls in type(optimizer).__mro__:
        if rows := [row for row in ORIGINS if any(fnmatchcase(full_name(cls), each) for each in row.classes.split())]:
            return cls, rows
    return None, []


def origin_by_class(optimizer: torch.optim.Optimizer, group: Group) -> Origin:
    """Returns the row for one of its groups. A class whose groups run different algorithms has several."""
    rows = known_class(optimizer)[1] or [foreign.UNKNOWN]
    return next((row for row in rows if group.keys() >= {*row.marks.split()}), rows[0])


def read_recipe(optimizer: torch.optim.Optimizer) -> Recipe:
    """Returns the recipe with the optimizer's maths, and changes nothing. The groups are new dicts."""
    if isinstance(optimizer, FusedOptimizer):
        options = {name: optimizer.defaults[name] for name in optimizer.defaults.keys() & Options.__annotations__}
        recipe = Recipe(type(optimizer), _copied_groups(optimizer), without(optimizer.defaults, *options), options)
        try:
            inspect.signature(type(optimizer)).bind(recipe.groups, **optimizer.defaults)
        except TypeError as error:
            return recipe._replace(optimizer_class=None, lacking=f"its constructor is not its base class's ({error})")
        return recipe
    known, _ = known_class(optimizer)
    lacking = "fusestep has no class with its maths"
    if known is not None:
        try:
            _check_same_step(optimizer, known)
            return _translated(optimizer, known)
        except ValueError as error:
            lacking = str(error)
    return Recipe(None, _copied_groups(optimizer), dict(optimizer.defaults), {}, lacking)


def _copied_groups(optimizer: torch.optim.Optimizer) -> list[dict[str, Any]]:
    return [group | {"params": list(group["params"])} for group in optimizer.param_groups]


def _check_same_step(optimizer: torch.optim.Optimizer, known: type) -> None:
    """Refuses a subclass that overrides `step`, or a method that the known class adds to torch's and may step with."""
    if "step" in vars(optimizer) and not torch_compat.is_schedulers_wrapper(optimizer.step):
        raise ValueError("its step() has been replaced, and may have other maths")
    added = set(dir(known)) - set(dir(torch.optim.Optimizer))
    for name in sorted({"step", *added}):
        theirs, usual = getattr(type(optimizer), name), getattr(known, name)
        if inspect.isfunction(usual) and inspect.unwrap(theirs) is not inspect.unwrap(usual):
            raise ValueError(f"it overrides the {name}() of {full_name(known)}, and may have other maths")


def _translated(optimizer: torch.optim.Optimizer, known: type) -> Recipe:
    origins = [origin_by_class(optimizer, group) for group in optimizer.param_groups]
    given = _copied_groups(optimizer)
    for origin, group in zip(origins, given, strict=True):
        group.update(origin.settings(optimizer, group))
    cls = _our_class(known, origins, given)
    rules = [cls._algorithms.get(group.get("algorithm", ""), cls._rule) for group in given]
    groups = list(map(_our_group, origins, rules, given))
    options = _common_options(groups)
    if origins[0].clips:
        options["max_grad_norm"] = optimizer.defaults["max_grad_norm"]
        groups = [without(group, "max_grad_norm") for group in groups]
    # A class with groups of two kinds may have no defaults, and may have been given no group of the main kind.
    main = next((index for index, rule in enumerate(rules) if rule is cls._rule), None)
    defaults = {} if main is None else origins[main].group(given[main] | optimizer.defaults)
    keywords = {*inspect.signature(cls).parameters, *FLAGS} - {"params", *options}
    return Recipe(cls, groups, {name: defaults[name] for name in keywords & defaults.keys()}, options)


def _our_class(known: type, origins: list[Origin], groups: list[dict[str, Any]]) -> type[FusedOptimizer]:
    special = (ours for pattern, ours in origins[0].becomes.items() if fnmatchcase(full_name(known), pattern))
    name = next(special, origins[0].ours[0])
    if name == "AdamW" and not all(origins[0].group(group)["decoupled_weight_decay"] for group in groups):
        name = "Adam"
    return _algorithms()[name]


def _our_group(origin: Origin, rule: Rule, given: Group) -> dict[str, Any]:
    """Returns a group in our keys. What it has for each of its parameters, such as a count, belongs to the state."""
    if lacked := foreign.lacked_switch(origin, given, {}, (), rule.keywords):
        key, _ = lacked
        raise ValueError(f"its {key}={given[key]!r} is not supported, being another algorithm")
    group = normalised(rule, rule.imports_group(origin.group(given)), unchecked=["lr"])
    unused = {*SWITCHES, *origin.needs} - {*rule.keywords}
    return without(group, *unused, STEP, *(state.name for state in rule.own_states))


def _common_options(groups: list[dict[str, Any]]) -> dict[str, Any]:
    """Takes those options out of the groups in which they all agree."""
    first = groups[0]
    names = [name for name in (*GROUP_OPTIONS, "offload") if name in first]
    options = {name: first[name] for name in names if all(group.get(name) == first[name] for group in groups)}
    for group in groups:
        for name in options:
            del group[name]
    return options
