"""Turns one optimizer's recipe into that of another class, in which each argument has the meaning that it had.

Values are translated into AdamW's terms, and from there into the new class's.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fusestep.checkpoints.origin import without
from fusestep.language.rule import Group, Rule
from fusestep.optimizer import FusedOptimizer
from fusestep.optimizer.trainers import InPlaceOfAdamW
from fusestep.options import FLAGS, GROUP_OPTIONS
from fusestep.options.arguments import check_range, plain
from fusestep.step.groups import RATE_KEYS
from fusestep.switching.keywords import with_keywords
from fusestep.switching.recipe import Recipe, runs_adamw

# Names that mean the same in any two classes that both have the whole set.
_ALIKE = (
    {"weight_decay"},
    {"decoupled_weight_decay"},
    {"cautious_weight_decay"},
    {"amsgrad"},
    {"momentum", "dampening", "nesterov"},
)
_NOT_THE_USERS = {"step", "train_mode", "algorithm", "rule", "use_muon", "maximize", *FLAGS, *RATE_KEYS}


def for_class(
    recipe: Recipe,
    optimizer_class: type[FusedOptimizer],
    kwargs: dict[str, Any],
    kinds: Sequence[Group],
    adamw_defaults: Group,
) -> Recipe:
    """Returns the recipe for `optimizer_class`. Each group keeps its own rate and decay, and the user's keys.

    Args:
        kwargs: the user's, in the new class's terms. They replace the defaults, and the groups' copies of those.
        kinds: the model's parameters as the class sorts them, as from `muon_groups`. Without them it sorts by itself.
        adamw_defaults: AdamW's betas and eps, for a recipe that has none.
    """
    hints = optimizer_class._in_trainers
    old_class = recipe.optimizer_class
    if hints.groups and old_class and old_class._in_trainers is hints:
        return with_keywords(_for_a_relative(recipe, old_class, optimizer_class), kwargs)
    if hints.groups and old_class and old_class._in_trainers.groups is hints.groups and _is_sorted(recipe):
        return _sorted_as_it_is(recipe, optimizer_class, kwargs)
    result = _translated(recipe, optimizer_class, kwargs, adamw_defaults)
    if hints.groups is None:
        return result
    sources = (dict(adamw_defaults) | _in_adamw_terms(group, recipe) for group in recipe.groups)
    for_adamw = [{"eps": source["eps"]} if "eps" in source else {} for source in sources]
    if kinds:
        return result._replace(groups=_split_by_kind(kinds, result, for_adamw, optimizer_class._rule))
    if "eps" not in kwargs:
        result = result._replace(groups=[group | each for group, each in zip(result.groups, for_adamw, strict=True)])
    return result._replace(arguments={"assign": "auto"} | result.arguments)


def _translated(
    recipe: Recipe, optimizer_class: type[FusedOptimizer], kwargs: dict[str, Any], adamw_defaults: Group
) -> Recipe:
    """Returns the recipe in the new class's terms. Its groups have only the values that differ from its arguments."""
    recipe, hints = _with_the_usual_rate(recipe), optimizer_class._in_trainers
    given = hints.sets(kwargs) | kwargs
    own = _hyperparameters(optimizer_class, given.get("rule"))
    lr = _default_rate(recipe, given, own["lr"], hints.lowest_lr)

    def values_of(group: Group) -> dict[str, Any]:
        values = _alike(dict(adamw_defaults) | _in_adamw_terms(group, recipe), own, hints.ignores)
        values |= _rates(group, recipe, lr, hints.lowest_lr)
        if hints.decays_without_lr and values.get("weight_decay"):
            values["weight_decay"] = values["weight_decay"] * float(values.get("initial_lr", values["lr"]))
        return values

    arguments = values_of({})
    replaced = {key: value for key, value in given.items() if key in arguments and key != "lr"}
    arguments |= replaced
    groups = []
    for group, its_own in zip(recipe.groups, with_keywords(recipe, replaced).groups, strict=True):
        inherited = replaced.keys() - its_own.keys()
        values = without(values_of(group), *inherited)
        differing = {key: value for key, value in values.items() if not _equal(value, arguments.get(key))}
        groups.append(_users_keys(group, recipe) | differing)
    others = without(given, *arguments)
    if not arguments["maximize"]:  # not every class takes it
        del arguments["maximize"]
    return with_keywords(Recipe(optimizer_class, groups, arguments, recipe.options), others)


def _hyperparameters(optimizer_class: type, rule: Any = None) -> dict[str, Any]:
    """Returns the constructor's hyperparameters, with their defaults. A subclass may pass its **kwargs on."""
    found = dict.fromkeys(getattr(rule, "keywords", ())) | getattr(rule, "defaults", {})
    for each in optimizer_class.__mro__:
        if "__init__" not in vars(each):
            continue
        parameters = list(inspect.signature(each).parameters.values())
        found = {p.name: p.default for p in parameters[1:] if p.kind is not p.VAR_KEYWORD} | found
        if each.__module__.startswith("fusestep.") or all(p.kind is not p.VAR_KEYWORD for p in parameters):
            break
    return {"lr": None} | found


def _equal(first: object, second: object) -> bool:
    return first is second if isinstance(first, Tensor) or isinstance(second, Tensor) else first == second


def _hints_for(group: Group, recipe: Recipe) -> InPlaceOfAdamW:
    if recipe.optimizer_class is None or runs_adamw(group):
        return InPlaceOfAdamW()
    return recipe.optimizer_class._in_trainers


def _in_adamw_terms(group: Group, recipe: Recipe) -> dict[str, Any]:
    """Returns a group's values with the decay in AdamW's terms, and with no betas or eps that AdamW would misread."""
    hints = _hints_for(group, recipe)
    usual = _hyperparameters(recipe.optimizer_class) if recipe.optimizer_class else {}
    values = {"maximize": False} | usual | recipe.arguments | dict(group)
    betas, eps = plain(values.pop("betas", None)), plain(values.pop("eps", None))
    if betas is not None and "betas" not in hints.ignores:
        values["betas"] = betas[:2]
    if not isinstance(eps, tuple | None) and "eps" not in hints.ignores:
        values["eps"] = eps
    if hints.decays_without_lr and (lr := float(values.get("initial_lr", values["lr"]))):
        values["weight_decay"] = values["weight_decay"] / lr
    return values


def _alike(values: Group, own: Group, ignored: Sequence[str]) -> dict[str, Any]:
    """Returns those of AdamW's `values` that a class with the hyperparameters `own` reads in the same way."""
    shared = (values.keys() & own.keys()).difference(ignored)
    found = {name: values[name] for names in _ALIKE if names <= shared for name in names}
    if "betas" in shared:  # a class may have more than two
        found["betas"] = values["betas"] + (own["betas"][2:] if isinstance(own["betas"], tuple) else ())
    if "eps" in shared and not isinstance(own["eps"], tuple):  # a pair is not Adam's epsilon
        found["eps"] = values["eps"]
    return found | {"maximize": values["maximize"]}


def _base_rate(group: Group, recipe: Recipe) -> Any:
    """Returns a group's rate before any schedule."""
    return group.get("initial_lr", group.get("lr", recipe.arguments.get("lr")))


def _is_default_rate(group: Group, recipe: Recipe) -> bool:
    own, default = _base_rate(group, recipe), recipe.arguments.get("lr")
    if own is None or default is None:
        return False
    return math.isclose(own, default, rel_tol=1e-6)  # torchao keeps its rates in float32


def _with_the_usual_rate(recipe: Recipe) -> Recipe:
    """Makes the first group's rate the default, if no group has the default."""
    if any(_is_default_rate(group, recipe) for group in recipe.groups):
        return recipe
    return recipe._replace(arguments=recipe.arguments | {"lr": _base_rate(recipe.groups[0], recipe)})


def _lr_unit(group: Group, recipe: Recipe) -> Any:
    """Returns the rate of AdamW's that a rate of 1 stands for in this group, or None if there is no such number."""
    return _hints_for(group, recipe).lr_unit(recipe.arguments | dict(group))


def _default_rate(recipe: Recipe, given: Group, usual: Any, lowest: float) -> Any:
    """Returns the new class's `lr`. Its own default, `usual`, takes the place of a rate below `lowest`."""
    if "lr" in given:
        if given["lr"] is not None:
            check_range("lr", plain(given["lr"]))
        return given["lr"]
    lr, units = recipe.arguments.get("lr"), [_lr_unit(group, recipe) for group in recipe.groups]
    if lr is not None and None not in units:
        lr = lr if units[0] == 1 else lr * units[0]
        return usual if lr < lowest else lr
    if lowest:
        return usual
    raise ValueError(
        f"this optimizer's lr={lr} is on a scale of its own, so another class cannot take it over: pass lr=..."
    )


def _rates(group: Group, recipe: Recipe, new_default: Any, lowest: float) -> dict[str, Any]:
    """Returns a group's new rate, and what a scheduler keeps in it on the same scale."""
    default, old, unit = recipe.arguments.get("lr"), _base_rate(group, recipe), _lr_unit(group, recipe)
    if old is None or new_default is None:
        return {"lr": new_default}
    if _is_default_rate(group, recipe):
        new = new_default
    elif default and (unit is None or default * unit < lowest):
        new = new_default * (old / default)
    else:
        new = old if unit in (1, None) else old * unit
    if "initial_lr" not in group:
        return {"lr": new}
    factor = float(new / old) if old else 1.0
    return {key: group[key] * factor for key in RATE_KEYS if key in group}


def _users_keys(group: Group, recipe: Recipe) -> dict[str, Any]:
    """Returns the parameters, their names and formats, and whatever else the old class did not read."""
    read = {*_NOT_THE_USERS, *recipe.arguments, "weight_decay", "betas", "eps"}
    if (old_class := recipe.optimizer_class) is not None:
        read |= {*_hyperparameters(old_class), *old_class._other_keys}
        if rule := group.get("rule", getattr(old_class, "_rule", None)):
            read |= {*rule.keywords, *(state.name for state in rule.shared_states)}
    return {key: value for key, value in group.items() if key not in read or key in GROUP_OPTIONS}


def _split_by_kind(
    kinds: Sequence[Group], recipe: Recipe, for_adamw: Sequence[Group], rule: Rule
) -> list[dict[str, Any]]:
    """Divides each group among the kinds. AdamW takes the parameters that no kind has, such as a loss's own."""
    lr, adamw_lr = recipe.arguments["lr"], recipe.arguments.get("adamw_lr")
    kinds = [kind for kind in kinds if not runs_adamw(kind)]
    places = {id(param): place for place, kind in enumerate(kinds) for param in kind["params"]}
    parts = []
    for place, kind in enumerate([*kinds, {"algorithm": "adamw"}]):
        for group, adamw_eps in zip(recipe.groups, for_adamw, strict=True):
            members = [i for i, param in enumerate(group["params"]) if places.get(id(param), len(kinds)) == place]
            if not members:
                continue
            part = {**kind, **group}
            part |= {key: [group[key][i] for i in members] for key in ("params", "param_names") if key in group}
            if not runs_adamw(kind):
                part = _without_unused_betas(part, rule)
            else:
                part |= adamw_eps
                if adamw_lr is not None and lr:
                    part |= {key: group[key] * (adamw_lr / lr) for key in RATE_KEYS if key in group}
            parts.append(part)
    return parts


def _for_a_relative(recipe: Recipe, old_class: type[FusedOptimizer], new_class: type[FusedOptimizer]) -> Recipe:
    """Keeps the groups as they are sorted, and every key that both classes have, as Muon and NorMuon do."""
    lost = _hyperparameters(old_class).keys() - _hyperparameters(new_class).keys()
    groups = [without(group, *lost) for group in recipe.groups]
    for group in groups:
        if not runs_adamw(group):
            group["algorithm"] = _own_algorithm(new_class)
    return Recipe(new_class, groups, without(recipe.arguments, *lost), dict(recipe.options))


def _is_sorted(recipe: Recipe) -> bool:
    """Tells whether its own rule has matrices and nothing else. SOAP's may have a whole model."""
    dims = [param.dim() for group in recipe.groups if not runs_adamw(group) for param in group["params"]]
    return min(dims, default=0) >= 2


def _sorted_as_it_is(recipe: Recipe, new_class: type[FusedOptimizer], kwargs: dict[str, Any]) -> Recipe:
    """Keeps the AdamW groups, and translates the others, as between Muon, KLShampoo and SOAP."""
    matrices = recipe._replace(groups=[group for group in recipe.groups if not runs_adamw(group)])
    result = _translated(matrices, new_class, kwargs, {})
    alike = {"matrices", "split", "transposed", "momentum"}.intersection(new_class._rule.keywords)
    translated, groups = iter(result.groups), []
    for group in with_keywords(recipe, kwargs).groups:
        if not runs_adamw(group):
            kept = {key: group[key] for key in alike & group.keys()} | {"algorithm": _own_algorithm(new_class)}
            group = _without_unused_betas(next(translated), new_class._rule) | kept
        groups.append(group)
    arguments = {key: recipe.arguments[key] for key in {*alike, "adamw_lr", "assign"} & recipe.arguments.keys()}
    return result._replace(groups=groups, arguments=arguments | result.arguments)


def _own_algorithm(optimizer_class: type[FusedOptimizer]) -> str:
    return next(name for name, rule in optimizer_class._algorithms.items() if rule is optimizer_class._rule)


def _without_unused_betas(group: dict[str, Any], rule: Rule) -> dict[str, Any]:
    return group if "betas" in rule.keywords else without(group, "betas")
