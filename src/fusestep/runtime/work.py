"""What a caller of the engine hands over: a step's inputs and, when those have changed, a slot for each tensor."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusestep.language.clipping import Clipping
from fusestep.language.pipeline import Spec
from fusestep.runtime.hyperparameters import Numbers
from fusestep.state.layout import Layout

STEP = "step"


@dataclass(slots=True)
class Slot:
    """One pass over one parameter."""

    index: int  # in the step's lists, and in the state dict
    numbers: int  # where its group's numbers start
    spec: Spec
    layout: Layout
    grad_dtype: torch.dtype
    keeps_count: bool = False  # see `Setting`
    sparse: bool = False  # its gradient is
    gathers: bool = False  # rows that a sparse gradient leaves out need no update
    phase: int = 0  # phases run in order
    scratch: int = 0  # its offset in the scratch memory, in elements


class Interlude(NamedTuple):
    """Work on the scratch memory that follows a phase."""

    device: torch.device
    dtype: torch.dtype
    numel: int
    run: Callable[[Tensor], None]


@dataclass
class Description:
    slots: list[Slot]
    clipping: Clipping = field(default_factory=Clipping)
    norm_group: Any = None
    interludes: dict[int, Interlude] = field(default_factory=dict)
    repeats: set[int] = field(default_factory=set)  # later listings of a parameter that already has a slot


class Work(NamedTuple):
    params: list[Tensor]
    grads: list[Tensor | None]  # the engine's own list: it swaps in copies of awkward gradients
    held: dict[Any, Any] | list[Any]  # containers, two deep, of all other tensors that kernels are given
    key: object  # with the tensors, decides the description
    numbers: Numbers
    entry: Callable[[int], Mapping[str, Tensor]]  # a parameter's state
    name: Callable[[int], str]
    describe: Callable[[Sequence[Tensor | None]], Description]
