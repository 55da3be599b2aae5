"""`optimizer.state`, in which looking at a parameter's state does not create it.

torch.distributed.checkpoint takes any entry, even an empty one, to mean that all state exists.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor


def extras(state: Mapping[Any, Any]) -> dict[Any, Any]:
    """What users keep in the state under keys that are not parameters."""
    return {key: value for key, value in state.items() if not isinstance(key, Tensor)}


class StateStore(dict[Any, Any]):
    def __missing__(self, key: Any) -> dict[str, Any]:
        return _PendingEntry(self, key)


class _PendingEntry(dict[str, Any]):
    """Joins the store when something is first put in it, as a defaultdict's entry would have."""

    def __init__(self, store: StateStore, key: Any) -> None:
        super().__init__()
        self._home: tuple[StateStore, Any] | None = (store, key)

    def _join(self) -> None:
        if self._home is not None and self:
            (store, key), self._home = self._home, None
            if (existing := store.setdefault(key, self)) is not self:
                existing.update(self)

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, value)
        self._join()

    def update(self, *args: Any, **kwargs: Any) -> None:
        super().update(*args, **kwargs)
        self._join()

    def setdefault(self, name: str, value: Any = None, /) -> Any:
        result = super().setdefault(name, value)
        self._join()
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
