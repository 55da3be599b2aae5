"""What the host knows of the step counts that live on a GPU, where a step may be skipped without its knowing."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusestep import torch_compat

Bounds = tuple[int, int]  # the least and the most that a count can be


@dataclass
class _Count:
    tensor: weakref.ref[Tensor]  # whose end removes this
    version: int  # of its tensor, after the last step. Any other write changes it
    tried: int = 0  # steps since this was made, other than those that were certainly skipped
    applied: int = 0  # those of them that were certainly not skipped
    seen: tuple[int, int, int] | None = None  # its last known value, with `tried` and `applied` at that time

    @property
    def bounds(self) -> Bounds | None:
        if self.seen is None:
            return None
        value, tried, applied = self.seen
        return value + self.applied - applied, value + self.tried - tried


class KnownCounts:
    """Follows the counts. One that is in doubt is copied to the host after each step, and read once that is done."""

    def __init__(self) -> None:
        self._known: dict[int, _Count] = {}  # by the id of its tensor
        self._copies: deque[tuple[Any, Tensor, list[tuple[_Count, int, int]]]] = deque()

    def of(self, tensors: Sequence[Tensor]) -> list[_Count]:
        """Returns what is known of each count before a step."""
        while self._copies and self._copies[0][0].query():
            _, values, then = self._copies.popleft()
            for value, (count, tried, applied) in zip(values.tolist(), then, strict=True):
                count.seen = int(value), tried, applied
        found = []
        for tensor in tensors:
            key, version = id(tensor), torch_compat.version(tensor)
            if key not in self._known or self._known[key].version != version:
                self._known[key] = _Count(weakref.ref(tensor, partial(self._known.pop, key)), version)
            found.append(self._known[key])
        return found

    def read(self, tensors: Sequence[Tensor]) -> None:
        """Waits for the counts' values."""
        for tensor, count in zip(tensors, self.of(tensors), strict=True):
            count.seen = int(tensor), count.tried, count.applied

    def note_step(self, tensors: Sequence[Tensor], counts: Sequence[_Count], applies: Sequence[bool | None]) -> None:
        """Counts a finished step. `applies` is None for a parameter that the GPU may have skipped."""
        for tensor, count, is_applied in zip(tensors, counts, applies, strict=True):
            if is_applied is not False:
                count.tried += 1
            if is_applied:
                count.applied += 1
            count.version = torch_compat.version(tensor)
        if any(count.bounds is None or count.bounds[0] != count.bounds[1] for count in counts):
            event, values = copy_to_host(torch.cat([tensor.view(1) for tensor in tensors]))
            self._copies.append((event, values, [(count, count.tried, count.applied) for count in counts]))


def copy_to_host(values: Tensor) -> tuple[Any, Tensor]:
    """Starts a copy. Returns the event that follows it, and its target."""
    copy = values.to("cpu", non_blocking=True)
    event = torch.Event(values.device)
    event.record(torch.accelerator.current_stream(values.device))
    return event, copy
