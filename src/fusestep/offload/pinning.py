"""Blocks of host memory, which are pinned as far as the driver allows."""

from __future__ import annotations

import math
import mmap
import os
import sys
from contextlib import suppress
from functools import partial

import torch

from fusestep.backends.interface import Call
from fusestep.offload.available import available_bytes

_HEADROOM = 2**29  # bytes under the driver's cap that are left for a step's tables and the user's DataLoader
_HAS_A_CAP = sys.platform == "win32" or os.path.exists("/dev/dxg")  # WSL's GPU
_FOR_EVERY_GPU = 1  # cudaHostRegisterPortable


class HostBlock(mmap.mmap):
    release: Call | None = None

    def __del__(self) -> None:
        if self.release is not None:
            with suppress(Exception):  # the interpreter may be exiting, or this may be a forked child
                self.release()


class Pinner:
    """Maps and pins blocks. The driver does not tell its cap: once it has refused, blocks past that stay pageable."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pinned: dict[int, int] = {}  # sizes by address, the oldest first
        self._limit = math.inf
        self._proven = 0  # the driver has allowed this much at once

    def new_block(self, size: int) -> HostBlock:
        block, address = self._map(size)
        if self._total() + size > self._limit:
            return block
        is_pinned = self._pin(address, size)
        if not is_pinned or not self._has_headroom():
            self._back_off()
        return block

    def wait(self) -> None:
        """Blocks until no copy is in flight. The user may have started one too, on any stream."""
        torch.cuda.synchronize(self._device)

    def _total(self) -> int:
        return sum(self._pinned.values())

    def _map(self, size: int) -> tuple[HostBlock, int]:
        block = HostBlock(-1, size)
        # Zeroing runs on all threads: pinning would fault the pages in on one.
        address = torch.frombuffer(block, dtype=torch.uint8).zero_().data_ptr()
        block.release = partial(self._unpin, address)
        return block, address

    def _pin(self, address: int, size: int) -> bool:
        with torch.cuda.device(self._device):
            if int(torch.cuda.cudart().cudaHostRegister(address, size, _FOR_EVERY_GPU)):
                with suppress(RuntimeError):  # the driver reports it once more, at the next launch
                    torch.ones(1, device=self._device)
                return False
        self._pinned[address] = size
        return True

    def _unpin(self, address: int) -> None:
        self.wait()
        if self._pinned.pop(address, None):
            with torch.cuda.device(self._device):
                torch.cuda.cudart().cudaHostUnregister(address)

    def _has_headroom(self) -> bool:
        """Tries pinning more for a moment. State that only just fits would leave the refusal to someone else."""
        if not _HAS_A_CAP or self._total() + _HEADROOM <= self._proven:
            return True
        size = 2 * _HEADROOM  # so that the next blocks need no trial
        if available_bytes() < 2 * size:
            return False
        try:
            trial, address = self._map(size)
        except OSError:
            return False
        if not self._pin(address, len(trial)):
            return False
        self._proven = self._total()
        return True

    def _back_off(self) -> None:
        """Lowers the limit to leave headroom, and unpins the newest blocks until they are under it."""
        self._limit = max(self._total() - _HEADROOM, 0)
        for address in reversed(list(self._pinned)):
            if self._total() > self._limit:
                self._unpin(address)
