"""What is known about the parameter while a rule is being traced."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from typing import TypeVar

_Result = TypeVar("_Result")


@dataclass
class Trace:
    ndim: int
    stacked: bool  # whether it may have more than one matrix
    epsilon: float  # of the precision of element values
    asked_ndim: bool = False
    _calls: Counter[str] = field(default_factory=Counter)

    def run(self, function: Callable[[], _Result]) -> _Result:
        context = copy_context()
        context.run(_current.set, self)
        return context.run(function)

    def name_this_call(self) -> str:
        """Names a call by its place in the rule, so that traces agree whichever branches they took before it."""
        frame = inspect.currentframe()
        places = []
        while frame is not None and frame.f_code is not Trace.run.__code__:
            if frame.f_globals.get("__package__") != __package__:
                places.append(f"{frame.f_code.co_name}:{frame.f_code.co_firstlineno}:{frame.f_lasti}")
            frame = frame.f_back
        site = " ".join(places)
        self._calls[site] += 1
        return f"{site} #{self._calls[site]}"


_current: ContextVar[Trace] = ContextVar("trace")


def is_active() -> bool:
    return _current.get(None) is not None


def current() -> Trace:
    if (trace := _current.get(None)) is None:
        raise TypeError("fusestep.ops works only inside a function that is decorated with @fusestep.rule")
    return trace
