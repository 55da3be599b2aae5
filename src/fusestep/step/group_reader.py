"""Reads the parameter groups on every step, at little cost for each if only learning rates have changed."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import chain
from types import NoneType
from typing import Any, NamedTuple

import numpy as np

from fusestep.language.rule import Group, Rule
from fusestep.options import GROUP_OPTIONS, OPTIMIZER_OPTIONS, Config
from fusestep.runtime.guard import DictsGuard
from fusestep.runtime.hyperparameters import Hyperparameters, Settings, is_nonzero
from fusestep.state import shared
from fusestep.step.groups import GroupRules, UnsavedValues

_NUMBERS = {float, int, np.float64}
_ALWAYS_READ = {"rule", "algorithm", "maximize", "weight_decay", *GROUP_OPTIONS, *OPTIMIZER_OPTIONS}


def _is_immutable(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_immutable, value))
    return type(value) in (*_NUMBERS, bool, str, type(None), Rule)


def _plain_rates(groups: Sequence[Group]) -> list[Any] | None:
    """Returns the learning rates, if all are plain numbers."""
    rates: list[Any] = [group.get("lr") for group in groups]
    return rates if _NUMBERS.issuperset(map(type, rates)) and not math.isnan(sum(rates)) else None


class Reading(NamedTuple):
    """What the groups say, apart from their numbers."""

    rules: list[Rule]
    settings: list[Settings]
    shared: dict[str, list[int]]  # the groups that keep each per="all" state
    checks: list[tuple[int, Callable[[Group], None]]]  # each `Rule.check_step`, with its group


class _Cached(NamedTuple):
    """It is valid while the groups have the same keys, and the same objects as values."""

    guard: DictsGuard
    reading: Reading
    numbers: Hyperparameters


class GroupReader:
    def __init__(self, owner: str, config: Config, rules: GroupRules, warn_once: Callable[[str], None]) -> None:
        self._config, self._rules, self._warn_once = config, rules, warn_once
        self._common = owner, config.transforms, config.weight_format, config.state_format, config.offload
        self.unsaved = UnsavedValues()
        self._cached: _Cached | None = None
        self._misses = 0  # in a row

    def _options(self, groups: Sequence[Group], keepers: dict[str, list[int]], *scales: object) -> Hyperparameters:
        self._config.check_tensors()
        options = self._config.numbers
        return Hyperparameters(options | shared.as_numbers(groups, keepers) if keepers else options, *scales)

    def read(self, groups: Sequence[Group], *scales: object) -> tuple[Reading, Hyperparameters]:
        self.unsaved.restore(groups)
        rules = list(map(self._rules.of, groups))
        keepers = shared.keepers(rules)
        numbers = self._options(groups, keepers, *scales)
        settings = [numbers.read_group(rule, group, *self._common) for rule, group in zip(rules, groups, strict=True)]
        checks = [(index, rule.check_step) for index, rule in enumerate(rules) if rule.check_step is not None]
        return Reading(rules, settings, keepers, checks), numbers

    def read_for_a_step(self, groups: Sequence[Group], *scales: object) -> tuple[Reading, Hyperparameters]:
        cached, rates = self._cached, _plain_rates(groups)
        if rates and cached and cached.guard.is_unchanged(groups):
            self._misses, numbers = 0, cached.numbers
            has_scales = {*map(type, scales)} != {NoneType}
            if has_scales or cached.reading.shared or not numbers.has_fixed_options:
                numbers = self._options(groups, cached.reading.shared, *scales)
                numbers.take_groups(cached.numbers)
            numbers.set_rates(rates)
            return cached.reading, numbers
        reading, numbers = self.read(groups, *scales)
        for group, rule in zip(groups, reading.rules, strict=True):
            self._check(group, rule)
        # Filling the cache costs as much as a read, so it is refilled only after 1, 2, 4, 8... misses in a row.
        self._misses += 1
        self._cached = _cache(groups, reading, numbers) if rates and self._misses.bit_count() == 1 else None
        return reading, numbers

    def _check(self, group: Group, rule: Rule) -> None:
        if not OPTIMIZER_OPTIONS.isdisjoint(group):
            self._config.check_copies(group, rule.keywords)
        if "weight_decay" not in rule.keywords and is_nonzero(group.get("weight_decay")):
            self._warn_once(f"a group sets weight_decay, but rule {rule.name} has no such keyword, so it is not used")


def _cache(groups: Sequence[Group], reading: Reading, numbers: Hyperparameters) -> _Cached | None:
    read = {rule: {*rule.keywords, *_ALWAYS_READ} - {"lr"} for rule in set(reading.rules)}
    watched = [read[rule] for rule in reading.rules]
    values = (group[key] for group, keys in zip(groups, watched, strict=True) for key in group if key in keys)
    defaults = (value for rule in read for value in rule.defaults.values())
    rate_shapes_kernel = any(state.when == "lr" for rule in read for state in rule.states)
    if rate_shapes_kernel or not all(map(_is_immutable, chain(values, defaults))):
        return None
    return _Cached(DictsGuard(groups, watched), reading, numbers)
