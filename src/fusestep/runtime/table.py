"""The one array that tells a bucket's kernels everything."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.backends.uploads import upload
from fusestep.runtime.hyperparameters import Hyperparameters

_HOST = torch.device("cpu")
# Pinned memory is allocated for several steps at once, up to these limits.
_BLOCK_WORDS, _BLOCK_STEPS = 2**13, 16


def _runs_of(places: Sequence[int]) -> list[tuple[slice, slice]]:
    """Returns each run of consecutive places: where it is in the list, and the places."""
    starts = [at for at in range(len(places)) if at == 0 or places[at] != places[at - 1] + 1]
    return [(slice(a, b), slice(places[a], places[b - 1] + 1)) for a, b in pairwise([*starts, len(places)])]


class Table:
    """Holds, in order: hyperparameters and gradient addresses, sent on every step; each pass's rows, sent when they
    have changed; and numbers that only kernels write.
    """

    def __init__(
        self, device: torch.device, hyperparameters: Sequence[int], rows: int, widths: Sequence[int], results: int
    ) -> None:
        """`hyperparameters` are the places, among those of a step, of the ones that it holds."""
        self.device = device
        self._on_gpu = device.type == "cuda"
        self.places = {place: own for own, place in enumerate(hyperparameters)}
        self._runs = _runs_of(hyperparameters)
        ends = list(accumulate([len(hyperparameters), rows, *(rows * width for width in widths)]))
        self.first_result = ends[-1]
        host = np.zeros(ends[-1] + results, dtype=np.int64)
        words = upload(host, device)
        self.numbers = words.view(torch.float64)

        self._hyperparameters, self.gradients = host[: ends[0]].view(np.float64).data, host[ends[0] : ends[1]]
        self.gradients_address = words.data_ptr() + 8 * ends[0]
        self.rows = [host[start:end].reshape(rows, -1) for start, end in pairwise(ends[1:])]
        self.device_rows = [words[start:end].view(rows, -1) for start, end in pairwise(ends[1:])]
        self.rows_changed = True
        self._host_address = host.ctypes.data
        self._without_rows, self._with_rows = words[: ends[1]], words[: ends[-1]]
        self._allocations = [words]
        self._streams = {torch_compat.raw_stream(device.index)} if self._on_gpu else set()
        self._captured: list[Tensor] = []
        self._spare: dict[int, list[Tensor]] = {}  # pinned, by size

    def present(self) -> list[int]:
        """Lists the rows that have a gradient."""
        return self.gradients.nonzero()[0].tolist()

    def keep(self, tensor: Tensor) -> int:
        """Holds other memory that the kernels use, and returns its address."""
        self._allocations.append(tensor)
        return tensor.data_ptr()

    def send(self, hyperparameters: Hyperparameters, capturing: bool) -> None:
        for in_table, in_step in self._runs:
            self._hyperparameters[in_table] = hyperparameters.values[in_step]
        if self._on_gpu:
            self._note_stream()
            # A graph's replays and ordinary steps each have their own scratch memory, and overwrite the other's rows.
            target = self._with_rows if self.rows_changed or capturing or self._captured else self._without_rows
            source = self._unused_pinned(target, capturing)
            ctypes.memmove(source.data_ptr(), self._host_address, source.nbytes)
            target.copy_(source, non_blocking=True)
        self.rows_changed = False
        if hyperparameters.on_device:
            own = {self.places[at]: value for at, value in hyperparameters.on_device.items() if at in self.places}
            if own:
                torch_compat.copy_each([self.numbers[place] for place in own], list(own.values()))

    def _unused_pinned(self, like: Tensor, capturing: bool) -> Tensor:
        """Returns pinned memory for one copy. torch hands a block out again only once the copies from it have ended."""
        size = like.numel()
        if capturing:
            self._captured.append(torch.empty(size, dtype=like.dtype, device=_HOST, pin_memory=True))
            return self._captured[-1]  # each replay copies from it
        if not self._spare.get(size):  # a block for several steps saves an allocation and an event on each
            steps = min(max(_BLOCK_WORDS // size, 1), _BLOCK_STEPS)
            self._spare[size] = list(torch.empty(steps, size, dtype=like.dtype, device=_HOST, pin_memory=True).unbind())
        return self._spare[size].pop()

    def _note_stream(self) -> None:
        """Keeps the allocator from reusing this memory while another stream's kernels still read it."""
        if (stream := torch_compat.raw_stream(self.device.index)) not in self._streams:
            self._streams.add(stream)
            for tensor in self._allocations:
                tensor.record_stream(torch.cuda.current_stream(self.device))
