"""The one array on each device that tells its kernels everything: numbers, gradient addresses and rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fusestep import torch_compat
from fusestep.runtime.guard.portable import Addresses
from fusestep.runtime.hyperparameters import Numbers

# CUDA takes a copy of up to 64 KB of ordinary memory along with the command, and returns without waiting.
_INLINE_COPY_BYTES = 0 if torch.version.hip else 2**15


def upload(values: NDArray[np.generic], device: torch.device) -> Tensor:
    """Copies to the device without waiting for it."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class Rows(NamedTuple):
    """A bucket's share of a board."""

    host: NDArray[np.int64]
    device: Tensor
    gradients: int  # the address of its gradients' addresses


class Board:
    """In order: numbers and gradient addresses, sent on every step; rows, sent when they change; the tensors' sums."""

    def __init__(self, device: torch.device, numbers: int, tables: Sequence[tuple[int, int]], sums: int) -> None:
        """`tables` has the number of rows, and their width, for each bucket."""
        self.device = device
        self._moving = numbers + sum(rows for rows, _ in tables)
        self.first_sum = self._moving + sum(rows * width for rows, width in tables)
        self._host = np.zeros(self.first_sum + sums, dtype=np.int64)
        self._on_gpu = device.type == "cuda"
        self._words = upload(self._host, device)
        self.numbers = self._words.view(torch.float64)
        self._host_words = torch.from_numpy(self._host)
        self._moving_words, self._host_moving_words = self._words[: self._moving], self._host_words[: self._moving]
        self._host_numbers = self._host[:numbers].view(np.float64)
        self._host_gradients = self._host[numbers : self._moving]
        self._indices = np.zeros(len(self._host_gradients), dtype=np.intp)
        self._next_row, self._next_word = 0, self._moving
        self.rows_changed = True
        self._allocations = [self._words]
        self._streams = {torch_compat.raw_stream(device.index)} if self._on_gpu else set()
        self._captured: list[Tensor] = []

    def claim(self, indices: Sequence[int], width: int) -> Rows:
        first, words = self._next_row, slice(self._next_word, self._next_word + len(indices) * width)
        self._next_row, self._next_word = first + len(indices), words.stop
        self._indices[first : self._next_row] = indices
        gradients = self._words.data_ptr() + 8 * (len(self._host_numbers) + first)
        return Rows(self._host[words].reshape(-1, width), self._words[words].view(-1, width), gradients)

    def keep(self, tensor: Tensor) -> int:
        """Holds a bucket's working memory, and returns its address."""
        self._allocations.append(tensor)
        return tensor.data_ptr()

    def send(self, numbers: Numbers, addresses: Addresses, capturing: bool) -> None:
        self._host_numbers[:] = numbers.values
        addresses.take(self._indices, out=self._host_gradients, mode="clip")
        if self._on_gpu:
            self._note_stream()
            target = self._words[: self.first_sum] if self.rows_changed else self._moving_words
            source = self._host_words[: len(target)] if self.rows_changed else self._host_moving_words
            if capturing or source.nbytes > _INLINE_COPY_BYTES:
                # torch's allocator hands a pinned block out again only once the copy from it has finished.
                source = torch.empty_like(source, pin_memory=True).copy_(source)
            target.copy_(source, non_blocking=True)
            if capturing:
                self._captured.append(source)  # each replay copies from it
            else:
                self.rows_changed = False
        if numbers.live:
            targets = [self.numbers[slot] for slot, _ in numbers.live]
            torch_compat.copy_each(targets, [value.reshape(()) for _, value in numbers.live])

    def _note_stream(self) -> None:
        """Keeps the allocator from reusing these tables while another stream's kernels still read them."""
        if (stream := torch_compat.raw_stream(self.device.index)) not in self._streams:
            self._streams.add(stream)
            for tensor in self._allocations:
                tensor.record_stream(torch.cuda.current_stream(self.device))
