"""Tells on the host, without waiting for a GPU, whether a comparison holds for a parameter in this step."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.backends.torch import evaluate
from fusestep.language.expr import Op
from fusestep.language.inputs import STEP, Scope
from fusestep.language.program import Node, Program
from fusestep.language.update import LAST_WHOLE_COUNT
from fusestep.runtime.hyperparameters import Hyperparameters

_COUNTS_AT_ONCE = 128
Counts = tuple[int, int]  # the least and the most that a count can be


@dataclass
class _Count:
    tensor: weakref.ref[Tensor]  # whose end removes this
    version: int  # of its tensor, after the last step. Any other write changes it
    tried: int = 0  # steps since this was made
    applied: int = 0  # those of them that were certainly not skipped
    seen: tuple[int, int, int] | None = None  # its last known value, with `tried` and `applied` at that time

    @property
    def counts(self) -> Counts | None:
        if self.seen is None:
            return None
        value, tried, applied = self.seen
        return value + self.applied - applied, value + self.tried - tried


class KnownCounts:
    """Follows the counts that live on a GPU, where a step may be skipped without the host's knowing.

    While a count is in doubt, it is copied to the host after each step, and read once that copy has finished.
    """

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
        for tensor, count, is_applied in zip(tensors, counts, applies, strict=True):
            count.tried += is_applied is not False
            count.applied += is_applied is True
            count.version = torch_compat.version(tensor)
        if any(count.counts is None or count.counts[0] != count.counts[1] for count in counts):
            event, values = copy_to_host(torch.cat([tensor.view(1) for tensor in tensors]))
            self._copies.append((event, values, [(count, count.tried, count.applied) for count in counts]))


def copy_to_host(values: Tensor) -> tuple[Any, Tensor]:
    """Starts a copy. Returns the event that follows it, and its target."""
    copy = values.to("cpu", non_blocking=True)
    event = torch.Event(values.device)
    event.record(torch.accelerator.current_stream(values.device))
    return event, copy


def holds(condition: Program, group: int, counts: Counts | None, hyperparameters: Hyperparameters) -> bool | None:
    """Returns the one number that the program writes, as a bool, or None if that depends on what only the GPU knows."""
    if (inputs := _inputs(condition)) is None:
        return None
    numbers, reads_count = inputs
    places = [hyperparameters.place(condition.numbers[index], group) for index in numbers]
    if not hyperparameters.on_device.keys().isdisjoint(places):
        return None
    if not reads_count:
        counts = 0, 0
    if counts is None or counts[1] >= LAST_WHOLE_COUNT:
        return None
    values = tuple(zip(numbers, map(hyperparameters.values.__getitem__, places), strict=True))
    possible = (divmod(count, _COUNTS_AT_ONCE) for count in range(counts[0], counts[1] + 1))
    outcomes = {_evaluated(condition, values, run)[place] for run, place in possible}
    return outcomes.pop() if len(outcomes) == 1 else None


@lru_cache(maxsize=256)
def _inputs(condition: Program) -> tuple[list[int], bool] | None:
    """Returns the numbers that it reads, and whether it reads the count, or None if the host lacks what it reads."""
    graph = condition.scalars
    numbers, loaded = graph.reads(Op.NUMBER), {condition.buffers[index].name for index in graph.reads(Op.LOAD)}
    is_on_the_host = all(condition.numbers[index].scope in (Scope.OPTION, Scope.GROUP) for index in numbers)
    return (numbers, bool(loaded)) if is_on_the_host and loaded <= {STEP} and not graph.reads(Op.FIELD) else None


@lru_cache(maxsize=256)
def _evaluated(condition: Program, values: tuple[tuple[int, float], ...], run: int) -> list[bool]:
    """Evaluates it for a run of counts, as that takes no longer than for one."""
    cpu, numbers = torch.device("cpu"), dict(values)

    def read(node: Node) -> Tensor:
        if node.op is Op.LOAD:
            return run * _COUNTS_AT_ONCE + torch.arange(_COUNTS_AT_ONCE, device=cpu)
        return torch.tensor(numbers[node.value], dtype=torch.float64, device=cpu)

    return evaluate(condition.scalars, read, cpu)[-1].bool().expand(_COUNTS_AT_ONCE).tolist()
