"""What the table in `origins.py` says of an optimizer."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from fusestep.language.rule import Group
from fusestep.state.schema import Entry

NARROW = {"weight_format": "stochastic"}
"""Our options for an optimizer that was chosen to save memory."""
QUANTISED = {**NARROW, "state_format": "int8"}


def without(mapping: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if key not in keys}


def renamed(mapping: Mapping[str, Any], **new_names: str) -> dict[str, Any]:
    return {new_names.get(key, key): value for key, value in mapping.items()}


def decoupled(group: Group) -> Group:
    return {"amsgrad": False, "decoupled_weight_decay": True, **group}


@dataclass(frozen=True)
class Origin:
    name: str
    marks: str
    """The keys, with spaces between, that its groups or its state all have."""
    ours: tuple[str, ...] = ()
    """Our classes with the same maths."""
    classes: str = ""
    """Its classes, each as package.Class, with spaces between and with shell wildcards."""
    _: KW_ONLY
    becomes: Mapping[str, str] = field(default_factory=dict)
    """Those of its classes that do not become the first of `ours`, each with the one that it does."""
    keeps: str = ""
    """Where the marks are few: how a key of its state starts, once there is state."""
    when: Callable[[Group], bool] = lambda group: True
    """Where the keys are the same: what tells it by their values."""
    needs: Mapping[str, Any] = field(default_factory=dict)
    """Its switches that we lack, each with the value at which the maths is ours."""
    unsaid: str | None = None
    """A switch of ours that it has on by default, but does not save."""
    clips: bool = False
    """Whether its groups have `max_grad_norm`, which for us is the constructor's."""
    divides_state: bool = False
    """Whether, with several ranks, each has the state of only every n-th parameter of a group."""
    group: Callable[[Group], Group] = lambda group: group
    """Translates a group to our keys."""
    entry: Callable[[Entry, Group], Entry] = lambda entry, group: entry
    """Translates the state of a parameter in that group to our keys. Values may be `Deferred`."""
    values_in_state: Callable[[Group, Collection[Entry]], Group] = lambda group, entries: {}
    """The hyperparameters that it reads from the state of a group's parameters, and not from the group."""
    settings: Callable[[Any, Group], Group] = lambda optimizer, group: {}
    """What a live optimizer does not keep in a group: more of its keys, and our options that match its memory.

    A `ValueError` names a setting that we lack.
    """
