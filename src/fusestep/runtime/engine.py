"""Runs steps: checks the plan against the tensors, makes a new one if it no longer fits, and launches."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusestep.backends import Selector
from fusestep.language.rule import Rule
from fusestep.runtime.plan import Plan
from fusestep.runtime.work import Work

_IMPORTING_PROCESS = os.getpid()


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def check_capturable(groups: Sequence[Mapping[str, Any]], rules: Sequence[Rule], grad_scale: object) -> None:
    """A replay runs no Python, so it sees only the numbers that are on the device."""
    for index, (group, rule) in enumerate(zip(groups, rules, strict=True)):
        scheduled = {"lr"}
        if "max_momentum" in group:  # OneCycleLR and CyclicLR
            scheduled.add("betas" if "betas" in group else "momentum")
        for name in rule.keywords:
            value = group.get(name)
            items = value if isinstance(value, tuple | list) else [value]
            on_host = any(isinstance(item, Tensor) and item.is_cpu for item in items)
            if name != "lr" and name in scheduled:
                raise RuntimeError(
                    f"a CUDA graph would freeze {name}, which the scheduler cycles: pass cycle_momentum=False"
                )
            if on_host or (name == "lr" and not isinstance(value, Tensor)):
                raise RuntimeError(
                    f"a CUDA graph would freeze {name} of group {index} at {value}. Pass a tensor on the GPU, as in "
                    f"{name}=torch.tensor(..., device='cuda'): schedulers and fill_() then reach every replay"
                )
    if isinstance(grad_scale, Tensor) and grad_scale.is_cpu:
        raise RuntimeError("a CUDA graph would freeze grad_scale, a CPU tensor: keep it on the GPU")


@contextmanager
def _one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class Engine:
    def __init__(self, backend: str) -> None:
        self.selector = Selector(backend)
        self.plan: Plan | None = None
        self.skipped: Tensor | None = None
        self.captured: list[Plan] = []  # a graph's replays read their tables for as long as the optimizer lives

    def step(self, work: Work, capturing: bool = False) -> bool:
        """Returns whether any parameter had a gradient. Call with gradients disabled."""
        if os.getpid() != _IMPORTING_PROCESS and torch.get_num_threads() > 1:
            with _one_thread():  # after a fork, OpenMP waits for threads that are gone
                return self.step(work, capturing)
        plan = self.plan
        found = plan.inspect(work) if plan else None
        if plan is None or found is None:
            plan = self._replan(work, capturing)
            found = plan.inspect(work)
            if found is None:
                raise RuntimeError(
                    "the optimizer's tensors changed during step(): do not change them from another thread"
                )
        if capturing:
            self._note_capture(plan)
        plan.run(work, *found, capturing)
        if plan.description.clipping.skips or work.numbers.may_overflow:
            assert self.skipped is not None
            self.skipped.add_(plan.skipped())
        return bool(np.count_nonzero(found[0]))

    def _replan(self, work: Work, capturing: bool) -> Plan:
        if capturing:
            raise RuntimeError(
                "this step would create state or tables inside a CUDA graph, and every replay would reset them. "
                "Run one ordinary step first, with the same parameters and options, and then capture"
            )
        # State made under inference mode could not be changed outside it.
        with torch.inference_mode(False), torch.no_grad():
            self.plan = plan = Plan(work, self.selector)
            home = plan.boards[0].device
            if self.skipped is None:
                self.skipped = torch.zeros((), dtype=torch.int64, device=home)
            self.skipped = self.skipped.to(home)
        return plan

    def _note_capture(self, plan: Plan) -> None:
        if any(board.device.type != "cuda" for board in plan.boards):
            raise RuntimeError(
                "some parameters are not on a GPU, so a CUDA graph's replays would leave them out. "
                "Give them to a second optimizer and step it outside the graph"
            )
        if plan not in self.captured:
            self.captured.append(plan)
