"""Tells on the host, without waiting for a GPU, whether a comparison holds for a parameter in this step."""

from __future__ import annotations

from functools import lru_cache

import torch
from torch import Tensor

from fusestep.backends.torch import evaluate
from fusestep.language.inputs import STEP, Scope
from fusestep.language.kinds import Op
from fusestep.language.program import Node, Program
from fusestep.language.update import LAST_WHOLE_COUNT
from fusestep.runtime.hyperparameters import Hyperparameters
from fusestep.runtime.known_counts import Bounds

_COUNTS_AT_ONCE = 128


def holds(condition: Program, group: int, bounds: Bounds | None, hyperparameters: Hyperparameters) -> bool | None:
    """Evaluates the comparison for any count within the bounds. Returns None if only the GPU can tell."""
    if (inputs := _inputs(condition)) is None:
        return None
    numbers, reads_count = inputs
    places = [hyperparameters.place(condition.numbers[index], group) for index in numbers]
    if not hyperparameters.on_device.keys().isdisjoint(places):
        return None
    if not reads_count:
        bounds = 0, 0
    if bounds is None or bounds[1] >= LAST_WHOLE_COUNT:
        return None
    values = tuple(zip(numbers, map(hyperparameters.values.__getitem__, places), strict=True))
    possible = (divmod(count, _COUNTS_AT_ONCE) for count in range(bounds[0], bounds[1] + 1))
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
