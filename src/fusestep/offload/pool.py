"""Hands out host tensors from larger blocks, because a process may have only 65,530 mappings.

torch's own pinned allocator rounds sizes up to a power of two, and keeps what is freed.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from fusestep.backends.interface import Call
from fusestep.offload.pinning import HostBlock

_BLOCK_BYTES = 2**27  # at most, unless one tensor is larger
_ALIGNMENT = 256


def _cell_size(size: int) -> int:
    """Rounds up by at most 1/32, so that tensors of nearly one size share blocks."""
    unit = _ALIGNMENT if size > _BLOCK_BYTES // 2 else max(2 ** size.bit_length() // 64, _ALIGNMENT)
    return -(-size // unit) * unit


class _Cell(NamedTuple):
    block: weakref.ref[HostBlock]
    offset: int
    was_used: bool


class _Cells:
    """Cells of one size. Only their tensors keep a block alive."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._free: list[_Cell] = []
        self._taken = weakref.WeakValueDictionary[int, memoryview]()

    def take(self, size: int, new_block: Callable[[int], HostBlock]) -> tuple[memoryview, bool]:
        """Returns memory that is taken for as long as it lives, and whether it has been used before."""
        block, cell = self._next(new_block)
        memory = memoryview(block)[cell.offset : cell.offset + size]
        self._taken[id(memory)] = memory
        # It takes no lock, because the collector may run it anywhere.
        weakref.finalize(memory, self._free.append, cell._replace(was_used=True)).atexit = False
        return memory, cell.was_used

    def _next(self, new_block: Callable[[int], HostBlock]) -> tuple[HostBlock, _Cell]:
        while self._free:
            cell = self._free.pop()
            if (block := cell.block()) is not None:
                return block, cell
        # Growing by a sixteenth bounds the share that may never be used.
        count = max(min(len(self._taken) // 16, _BLOCK_BYTES // self._size), 1)
        block = new_block(count * self._size)
        first, *others = (_Cell(weakref.ref(block), index * self._size, was_used=False) for index in range(count))
        self._free += others
        return block, first


class Pool:
    """A block holds tensors of one size and one key, so a format that goes out of use takes its blocks with it."""

    def __init__(self, new_block: Callable[[int], HostBlock], wait: Call) -> None:
        """`new_block` gives zeroed memory, and `wait` blocks until no copy is in flight."""
        self._new_block, self._wait = new_block, wait
        self._cells: dict[Hashable, _Cells] = {}
        self._by_address = weakref.WeakValueDictionary[int, memoryview]()
        self._lock = threading.RLock()

    def zeros(self, size: int, dtype: torch.dtype, key: Hashable) -> Tensor:
        """Returns a vector of `size` bytes, whose storage is its own and no larger."""
        cell_size = _cell_size(size)
        with self._lock:
            cells = self._cells.setdefault((key, cell_size), _Cells(cell_size))
            memory, was_used = cells.take(size, self._new_block)
        tensor = torch.frombuffer(memory, dtype=dtype)
        self._by_address[tensor.data_ptr()] = memory
        if was_used:
            self._wait()  # its last tensor may have been freed during a copy
            tensor.zero_()
        return tensor

    def owns(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in self._by_address
