"""A bucket's working memory: the arguments of matrix ops, values for each row or column, and partial sums."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fusestep.language.inputs import BLOCK, Buffer, Role
from fusestep.language.kinds import Per
from fusestep.language.schedule import Schedule
from fusestep.linalg.in_place import aligned
from fusestep.runtime.barriers import BarrierSums
from fusestep.runtime.params import ParamInfo

Integers = NDArray[np.int64]


class Area(NamedTuple):
    """Each row of the bucket has a part of one tensor."""

    tensor: Tensor
    offsets: Integers

    def addresses(self) -> Integers:
        return self.tensor.data_ptr() + self.tensor.itemsize * self.offsets


class Scratch:
    """Holds tensors that have memory only while the bucket runs, so buckets reuse one another's.

    Resizing a storage leaves its views valid. The calls that use them are therefore made once.
    """

    def __init__(self, params: Sequence[ParamInfo], schedule: Schedule, sums: BarrierSums) -> None:
        self._params, self._device = params, params[0].layout.device
        self._storages: list[tuple[torch.UntypedStorage, int]] = []  # with their sizes in bytes
        self._held = False
        self._addresses: list[int] = []
        self.moves = 0  # how often its memory has come back at other addresses
        self.areas: dict[Buffer, Area] = {}
        self._at_barriers: dict[Buffer, list[Tensor]] = {}  # these belong to the plan
        buffers = (buffer for program in schedule.passes for buffer in program.buffers if buffer.name is Role.SCRATCH)
        for buffer in dict.fromkeys(buffers):
            if any(term.key == buffer for barrier in schedule.barriers for term in barrier.terms):
                self._at_barriers[buffer] = [sums.vectors[param.index, buffer] for param in params]
            elif buffer.per is Per.ELEMENT:
                self.areas[buffer] = self._matrices(buffer)
            else:
                self.areas[buffer] = self.area(np.array([p.layout.count(buffer.per) for p in params]), buffer.dtype)

    def _matrices(self, buffer: Buffer) -> Area:
        """Allocates the matrices. Those of one shape have no gaps between them, so that they are a batch."""
        offsets = [0]
        for row, param in enumerate(self._params):
            if row and param.batch_key != self._params[row - 1].batch_key:
                offsets[row] = aligned(offsets[row])
            offsets.append(offsets[row] + param.layout.numel)
        return Area(self.allocate(offsets.pop(), buffer.dtype), np.array(offsets))

    def area(self, sizes: Integers, dtype: str) -> Area:
        padded = -(-sizes // BLOCK) * BLOCK
        return Area(self.allocate(int(padded.sum()), dtype), np.cumsum(padded) - padded)

    def allocate(self, numel: int, dtype: str) -> Tensor:
        """Returns a tensor that has memory only between `acquire` and `release`."""
        tensor = torch.empty(numel, dtype=getattr(torch, dtype), device=self._device)
        self._storages.append((tensor.untyped_storage(), tensor.nbytes))
        tensor.untyped_storage().resize_(0)
        return tensor

    def acquire(self, zeroed: bool) -> None:
        """Allocates the memory. With `zeroed`, it fills the matrices with zeros."""
        if self._held:
            return
        self._held = True
        for storage, size in self._storages:
            storage.resize_(size)
        if (addresses := [storage.data_ptr() for storage, _ in self._storages]) != self._addresses:
            self.moves += 1
            self._addresses = addresses
        if zeroed:
            for buffer, area in self.areas.items():
                if buffer.per is Per.ELEMENT:
                    area.tensor.zero_()

    def release(self) -> None:
        self._held = False
        for storage, _ in self._storages:
            storage.resize_(0)

    def addresses_of(self, buffer: Buffer) -> Callable[[], Integers]:
        """Returns a function that gives each row's address at the time."""
        if buffer in self.areas:
            return self.areas[buffer].addresses
        fixed = np.array([tensor.data_ptr() for tensor in self._at_barriers[buffer]])
        return lambda: fixed

    def of(self, buffer: Buffer, row: int) -> Tensor:
        if buffer not in self.areas:
            return self._at_barriers[buffer][row]
        tensor, offsets = self.areas[buffer]
        return tensor[offsets[row] :][: self._params[row].layout.count(buffer.per)]
