"""The GPU memory through which offloaded tensors pass, a slot at a time."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusestep.backends.interface import Call
from fusestep.offload.host import HostLink

SLOT_BYTES = 2**27
SLOTS = 10


class Transfer(NamedTuple):
    host: Tensor  # bytes
    offset: int  # in the slot
    comes_back: bool
    on_device: Tensor | None = None  # the same bytes, if they are there already and need no slot


class Slot(NamedTuple):
    memory: Tensor
    # Events: after the copies to it, after the kernels, and after the copies back.
    filled: Any
    used: Any
    free: Any


class Ring:
    """Hands out slots in turn, and events order each one's uses, so the work may come in any order.

    A copy inward waits for nothing but its slot. The host runs ahead of the GPU, so the copies start early.
    """

    def __init__(self, link: HostLink) -> None:
        self.link = link
        self._slots: list[Slot] = []
        self._turn = 0
        self.writes_weights = False

    def reserve(self, size: int) -> None:
        """Makes each slot at least `size` bytes long."""
        link = self.link
        if not self._slots or len(self._slots[0].memory) < size:
            link.join()
            self._slots = []
            memory = [torch.empty(size, dtype=torch.uint8, device=link.device) for _ in range(SLOTS)]
            link.inward.wait_stream(link.current())  # whose kernels may have used this memory
            self._slots = [Slot(each, link.event(), link.event(), link.event()) for each in memory]

    def next_slot(self) -> Slot:
        self._turn = (self._turn + 1) % SLOTS
        return self._slots[self._turn]

    def through(self, slot: Slot, transfers: Sequence[Transfer], work: Sequence[Call]) -> list[Call]:
        """Returns the calls that copy in, do the `work` in the current stream, and copy back."""
        link, current = self.link, self.link.current()
        memory, filled, used, free = slot
        staged = [each for each in transfers if each.on_device is None]
        parts = [memory[each.offset : each.offset + len(each.host)] for each in staged]
        calls: list[Call] = [
            partial(link.inward.wait_event, free),
            *link.copies(link.inward, [(part, each.host) for part, each in zip(parts, staged, strict=True)]),
            partial(filled.record, link.inward),
            partial(current.wait_event, filled),
            *work,
        ]
        if back := [(each.host, part) for part, each in zip(parts, staged, strict=True) if each.comes_back]:
            calls += [partial(used.record, current), partial(link.outward.wait_event, used)]
            calls += [*link.copies(link.outward, back), partial(free.record, link.outward)]
        else:
            calls.append(partial(free.record, current))
        return calls + self.back_from_the_device(transfers)

    def back_from_the_device(self, transfers: Sequence[Transfer]) -> list[Call]:
        """Returns the calls that copy back what was on the device already, after the current stream's work."""
        link = self.link
        back = [(each.host, each.on_device) for each in transfers if each.on_device is not None and each.comes_back]
        return [partial(link.outward.wait_stream, link.current()), *link.copies(link.outward, back)] if back else []


class Staging:
    """What an optimizer keeps on its GPUs for the sake of offloading."""

    def __init__(self) -> None:
        self._rings: dict[HostLink, Ring] = {}

    def ring(self, link: HostLink) -> Ring:
        if link not in self._rings:
            self._rings[link] = Ring(link)
        return self._rings[link]

    def join(self) -> None:
        """Ends a step. The host waits only for weights, because anyone may read a parameter."""
        for link, ring in self._rings.items():
            link.join()
            if ring.writes_weights:
                link.wait()

    def wait(self) -> None:
        for link in self._rings:
            link.wait()
