"""Tells whether parameter groups have been edited. Python takes too long over that when there are hundreds."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np

from fusestep.runtime.guard import native


class DictsGuard:
    def __init__(self, dicts: Sequence[Mapping[str, Any]], watched: Sequence[Container[str]]) -> None:
        """Records each dict's keys, and which objects it has under its `watched` ones."""
        self._held: list[list[tuple[str, Any]]] = []  # so that their addresses cannot be reused
        words = [len(dicts), id(dict)]
        for each, keys in zip(dicts, watched, strict=True):
            self._held.append([(key, value if key in keys else None) for key, value in each.items()])
            words.append(len(each))
            for key, value in each.items():
                words += id(key), id(value) if key in keys else 0
        self._words = np.array(words, dtype=np.int64)
        self._address = self._words.ctypes.data

    def is_unchanged(self, dicts: Sequence[Mapping[str, Any]]) -> bool:
        """Whether they are as recorded. Never without the native check, or for a subclass, which may compute values."""
        functions = native.functions()
        return functions is not None and bool(functions.same_items(list(dicts), self._address))
