"""What we need to know of a trainer's callbacks, and one of our own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

_TOUCH_NO_GRADIENTS = ("fusestep", "transformers", "trl")  # their callbacks only time the step, or save before it


def package_of(function: object) -> str:
    return (getattr(function, "__module__", None) or "").partition(".")[0]


def callbacks_with(trainer: Any, event: str) -> list[Any]:
    """Returns the callbacks that act on this event, and may read or edit the gradients there."""
    callbacks = trainer.callback_handler.callbacks
    return [each for each in callbacks if package_of(getattr(each, event)) not in _TOUCH_NO_GRADIENTS]


class OnTrainEnd:
    """A callback that calls a function when training ends, and ignores the other events."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self._function()

    def __getattr__(self, name: str) -> Callable[..., None]:
        if not name.startswith("on_"):
            raise AttributeError(name)
        return lambda *args, **kwargs: None
