"""`optimizer.state`, in which looking at a parameter's state does not create it.

torch.distributed.checkpoint takes any entry, even an empty one, to mean that all state exists.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self
from weakref import WeakValueDictionary

from torch import Tensor

from fusestep.backends.interface import Call, run_calls
from fusestep.language.rule import ENCODED_KEY


def extras(state: Mapping[Any, Any]) -> dict[Any, Any]:
    """Returns what users keep in the state under keys that are not parameters."""
    return {key: value for key, value in state.items() if not isinstance(key, Tensor)}


def tensors_in(value: Any) -> list[Tensor]:
    """Lists the tensors in one value of an entry. A matrix op's state may be a list of them."""
    return [each for each in (value if type(value) is list else [value]) if isinstance(each, Tensor)]


def each_tensor(function: Callable[[Any], Any], value: Any) -> Any:
    """Returns a value of an entry, with the function applied to each of `tensors_in` it."""
    if type(value) is list:
        return [function(each) if isinstance(each, Tensor) else each for each in value]
    return function(value) if isinstance(value, Tensor) else value


class StoredEntry(dict[str, Any]):
    """One parameter's state. One that was only looked at joins its store when something is first put in it."""

    _home: tuple[StateStore, Any] | None = None

    def _join(self) -> None:
        if self._home is not None and self:
            store, key = self._home
            dict.setdefault(store, key, self)
            self._home = None

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, value)
        self._join()

    def update(self, *args: Any, **kwargs: Any) -> None:
        super().update(*args, **kwargs)
        self._join()

    def __ior__(self, other: Any) -> Self:  # type: ignore[override,misc]
        self.update(other)
        return self

    def setdefault(self, name: str, value: Any = None, /) -> Any:
        result = super().setdefault(name, value)
        self._join()
        return result

    def __missing__(self, name: str) -> Any:
        if encoded := [key for key in self if str(key).startswith(f"{name}_") and ENCODED_KEY.search(str(key))]:
            raise KeyError(
                f"{name!r} is stored encoded, as {encoded[0]!r}. Read it from optimizer.torch_state_dict(). To replace "
                f"it, assign a plain tensor to optimizer.state[parameter][{name!r}]: the next step encodes it"
            )
        raise KeyError(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _after_waiting(read: Any) -> Any:
    def method(self: StateStore, *args: Any) -> Any:
        self.wait()
        return read(self, *args)

    return method


class StateStore(dict[Any, Any]):
    """A step reads it with `dict.get`, which does not wait."""

    wait: Callable[[], None] = staticmethod(lambda: None)  # until offloaded state is up to date

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._looked_at: WeakValueDictionary[int, StoredEntry] = WeakValueDictionary()

    __getitem__, __iter__, get, items, values, copy = map(
        _after_waiting, (dict.__getitem__, dict.__iter__, dict.get, dict.items, dict.values, dict.copy)
    )

    def __missing__(self, key: Any) -> StoredEntry:
        """Returns an entry that is not stored yet. Whoever holds it has the one that the state will be put in."""
        if (entry := self.held_entry(key)) is None:
            entry = StoredEntry()
            entry._home = (self, key)
            self._looked_at[id(key)] = entry
        return entry

    def held_entry(self, key: Any) -> StoredEntry | None:
        """Returns the entry that someone has looked at and still holds, if it is not stored yet."""
        entry = self._looked_at.get(id(key)) if self._looked_at else None
        return None if entry is None or entry._home is None else entry

    def setdefault(self, key: Any, default: Any = None, /) -> Any:
        if key not in self and isinstance(default, dict) and (held := self._looked_at.get(id(key))) is not None:
            dict.update(held, default)
            default = held
        return super().setdefault(key, default)

    def __delitem__(self, key: Any) -> None:
        self.pop(key)

    def pop(self, key: Any, /, *default: Any) -> Any:
        """Removes an entry. As in torch, a parameter whose state has only been looked at has one."""
        self.wait()
        if isinstance(key, Tensor) and not default:
            default = ({},)
        return super().pop(key, *default)

    def __reduce__(self) -> tuple[Any, ...]:
        return StateStore, (), None, None, iter(self.items())


def replace_entry(state: dict[Any, Any], key: Any, new: Mapping[str, Any], also: Sequence[Call] = ()) -> None:
    """Replaces an entry's contents at once. It stays the same dict, which users may hold.

    `also` are writes to make along with that.
    """
    entry = dict.get(state, key)
    if entry is None and isinstance(state, StateStore):
        entry = state.held_entry(key)
    if entry is None:
        assert not also  # they come from converting an entry
        state[key] = StoredEntry(new)
        return
    # StoredEntry's own method is Python code, which a signal could interrupt.
    update = dict.update if isinstance(entry, StoredEntry) else type(entry).update
    run_calls([*also, entry.clear, partial(update, entry, new)])
    state[key] = entry
    if isinstance(entry, StoredEntry):
        entry._home = None
