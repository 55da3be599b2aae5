"""Checks parameter groups, and finds a parameter among them."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fusestep.language.rule import Group, Rule
from fusestep.options import FLAGS, GROUP_OPTIONS, Options, check_flags
from fusestep.options.arguments import as_flag, check_choice, check_range, plain
from fusestep.runtime.planner import find_repeats
from fusestep.state.validation import is_trained

RATE_KEYS = ("lr", "initial_lr", "max_lr", "min_lr", "swa_lr")  # all but the first are schedulers'


class GroupRules(NamedTuple):
    """Finds a group's rule. A group may have a `rule`, or name one of its class's `algorithms`."""

    default: Rule
    algorithms: Mapping[str, Rule]

    def named_by(self, group: Group) -> Rule:
        rule = group.get("rule")
        if isinstance(rule, Rule):
            return rule
        if callable(rule):
            raise TypeError(f"a group's rule is {rule!r}: decorate the function with @fusestep.rule(state=[...])")
        if self.algorithms and "algorithm" in group:
            return self.algorithms[check_choice("algorithm", group["algorithm"], self.algorithms)]
        return self.default

    def of(self, group: Group) -> Rule:
        """Returns the rule that the group names, in the variant that its values choose."""
        rule = self.named_by(group)
        return rule.variant(group) or rule


def is_left_out(value: object) -> bool:
    """Tells whether it is what a saved group has in the place of an option or a rule."""
    return type(value) is dict and not value


class UnsavedValues:
    """The options and rules that groups have. Code may copy a saved group, which lacks them, over a live one."""

    _KEYS = frozenset({*Options.__annotations__, "rule"})

    def __init__(self) -> None:
        self._known: dict[int, tuple[Group, dict[str, Any]]] = {}  # by place: the group, and its values

    def restore(self, groups: Sequence[Any], first: int = 0) -> None:
        """Puts back the values that a saved group has overwritten, and records the groups from index `first` on.

        It knows a group by its identity, as groups may be reordered, and a new dict by its place.
        """
        earlier = {}
        if first == 0:  # otherwise a group is being added
            earlier, self._known = self._known, {}
        by_identity = {id(group): values for group, values in earlier.values()}
        for index, group in enumerate(groups, first):
            _, at_its_place = earlier.get(index, (None, {}))
            values = by_identity.get(id(group), at_its_place)
            for key in self._KEYS.intersection(group):
                if is_left_out(group[key]) and key in values:
                    group[key] = values[key]
                elif is_left_out(group[key]):
                    del group[key]
            self._known[index] = group, {key: group[key] for key in self._KEYS.intersection(group)}


def params_of(groups: Sequence[Group]) -> list[Tensor]:
    params: list[Tensor] = []
    for group in groups:
        params += group["params"]
    return params


def trained_indices(params: Sequence[Tensor]) -> list[int]:
    """Returns the indices of the parameters that may get a gradient, or have one. A repeat is left out."""
    repeats = find_repeats(params)
    return [i for i, param in enumerate(params) if i not in repeats and (is_trained(param) or param.grad is not None)]


def positions(groups: Sequence[Group]) -> Iterator[tuple[int, int]]:
    """Gives, for each parameter, its group and its place in that group."""
    return ((index, place) for index, group in enumerate(groups) for place in range(len(group["params"])))


def names_of(group: Group) -> Sequence[str]:
    """Returns its parameters' names, or none if the list of parameters has been edited without them."""
    names = group.get("param_names", ())
    return names if len(names) == len(group["params"]) else ()


def param_name(group: Group, group_index: int, place: int) -> str:
    shape = getattr(group["params"][place], "shape", ())
    return name_in_group(names_of(group), group_index, 0, place, shape)


def name_in_group(names: Sequence[str], group_index: int, first: int, index: int, shape: Sequence[int]) -> str:
    """Names the parameter with this index, in a group whose own start at `first`."""
    place = index - first
    label = repr(names[place]) if place < len(names) else f"{place} of group {group_index}"
    return f"parameter {label} {tuple(shape)}"


def normalised(rule: Rule, group: Group, unchecked: Collection[str] = ()) -> dict[str, Any]:
    """Returns a checked copy, with plain Python values. The `unchecked` keywords need only be numbers."""
    group = dict(group)
    for name in group.keys() & {*rule.keywords, "maximize"}:
        is_switch = name in rule.switches or name not in rule.keywords
        group[name] = as_flag(name, group[name]) if is_switch else plain(group[name])
        if isinstance(group[name], Tensor) and group[name].dim() == 1 and isinstance(rule.ranges.get(name), tuple):
            group[name] = group[name].unbind()
    for name in (group.keys() & GROUP_OPTIONS) - {*rule.keywords}:
        check_choice(name, group[name], GROUP_OPTIONS[name])
    for name, harmless in rule.lacks.items():
        if group.get(name, harmless) != harmless:
            raise ValueError(f"{name}={group[name]!r} is not supported: fusestep's {rule.name} has no such option")
    check_flags({name: group.get(name) for name in FLAGS if name not in rule.keywords})
    for name in rule.keywords:
        if name not in group:
            continue
        if name in rule.ranges:
            check_range(name, group[name], rule.ranges[name], strict=name not in unchecked)
        elif name in rule.constants:
            rule.constants[name](group[name])
    return group


def check_forms(rule: Rule, group: Group, index: int) -> None:
    """Refuses None or a tuple that an edit has put where the rule needs something else."""
    for name, valid in rule.ranges.items():
        if name not in group:
            continue
        value = group[name]
        size = len(value) if isinstance(value, tuple | list) else None
        if isinstance(valid, tuple) and size != len(valid):
            raise ValueError(f"group {index} has {name}={value!r}: set it to a tuple of {len(valid)} numbers")
        if not isinstance(valid, tuple) and (size is not None or (value is None and not valid.optional)):
            raise ValueError(f"group {index} has {name}={value!r}: set it to a number")
