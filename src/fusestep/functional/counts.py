"""The `step` argument of the functional forms: one number, or a count tensor for each parameter."""

from __future__ import annotations

import numbers
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.backends.interface import Call
from fusestep.state.layout import scalar_device


def check_step(step: object) -> None:
    if isinstance(step, Tensor) and not step.is_cpu:
        return
    count = step.item() if isinstance(step, Tensor) and step.numel() == 1 else step
    if not isinstance(count, numbers.Real) or not float(count) >= 1:
        raise ValueError(f"step is {step!r}. Pass t itself, which starts at 1, or a list of count tensors")


def check_counts(counts: Iterable[object]) -> None:
    for index, count in enumerate(counts):
        if not isinstance(count, Tensor) or count.numel() != 1:
            raise TypeError(f"step[{index}] must be a tensor with one number, not {count!r}")
        if count.is_inference() and not torch.is_inference_mode_enabled():
            raise TypeError(f"step[{index}] must be a tensor that can be advanced: clone it out of inference mode")
        if count.dtype not in (torch.float32, torch.float64, torch.int32, torch.int64):
            raise TypeError(f"step[{index}] would stop counting or wrap round in {count.dtype}: use 32 or 64 bits")


def calls_to_advance(counts: Iterable[Tensor], skipped: Tensor | None) -> list[Call]:
    """Returns the calls that add 1 to each count, or 0 if `skipped` is 1."""
    by_kind = defaultdict(list)
    for count in counts:
        by_kind[count.device, count.dtype].append(count)
    calls: list[Call] = []
    for (device, dtype), alike in by_kind.items():
        amounts = 1 if skipped is None else [(1 - skipped).to(device, dtype)] * len(alike)
        calls.append(partial(torch_compat.add_to_each, alike, amounts))
    return calls


class CountCopies:
    """Copies the caller's counts, whatever they are, into float32 scalars on the devices of the kernels."""

    def __init__(self) -> None:
        self._copies: list[Tensor] = []  # views of the flat tensors
        self._devices: list[torch.device] = []
        self._flat: list[tuple[list[int], Tensor]] = []  # for each device, with the indices of its parameters

    @torch.inference_mode(False)
    def _allocate(self, devices: list[torch.device]) -> None:
        by_device = defaultdict(list)
        for index, device in enumerate(devices):
            by_device[scalar_device(device)].append(index)
        self._flat, views = [], {}
        for device, indices in by_device.items():
            flat = torch.zeros(len(indices), dtype=torch.float32, device=device)
            self._flat.append((indices, flat))
            views.update(dict(zip(indices, flat, strict=True)))
        self._copies, self._devices = [views[index] for index in range(len(devices))], devices

    def copies_of(self, counts: Sequence[Tensor], params: Sequence[Tensor]) -> list[Tensor]:
        devices = [param.device for param in params]
        if devices != self._devices:
            self._allocate(devices)
        for indices, flat in self._flat:
            chosen = [counts[index] for index in indices]
            if len({(count.device, count.shape) for count in chosen}) > 1:
                chosen = [count.reshape(()).to(flat.device) for count in chosen]
            values = torch.stack(chosen).view(-1)
            if values.is_cpu and not (values >= 0).all():
                raise ValueError(f"step has the count {values.min().item()}: counts start at 0")
            flat.copy_(values.pin_memory() if flat.is_cuda and values.is_cpu else values, non_blocking=flat.is_cuda)
        return self._copies
