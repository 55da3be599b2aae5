"""How a class's arguments differ from AdamW's. Trainers and `from_optimizer` go by this to change the class."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from fusestep.language.rule import Group


class InPlaceOfAdamW(NamedTuple):
    ignores: tuple[str, ...] = ()
    """AdamW's arguments whose names mean something else to the class."""
    sets: Callable[[Mapping[str, Any]], dict[str, Any]] = lambda given: {}
    """From the user's keywords: the arguments with which an inherited rate or decay keeps its meaning."""
    lowest_lr: float = 0.0
    """A lower rate was meant for AdamW. The class's default takes its place, and groups keep their ratios."""
    lr_unit: Callable[[Group], Any] = lambda group: 1.0
    """The rate of AdamW's that a rate of 1 stands for in this group, or None if there is no such number."""
    decays_without_lr: bool = False
    """Whether `weight_decay` is what AdamW's is once it has been multiplied by the rate."""
    groups: Callable[..., list[dict[str, Any]]] | None = None
    """Sorts a model's parameters, if one list will not do."""
    logs: tuple[str, ...] = ()
    """The keys of the first group that a trainer logs."""
