"""Host memory, and the streams that copy between it and a GPU."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from fusestep.backends.interface import Call
from fusestep.offload.available import available_bytes
from fusestep.offload.pinning import HostBlock, Pinner
from fusestep.offload.pool import Pool

FEWEST_ELEMENTS = 2**16  # a smaller tensor costs more time to copy than it takes memory
_SPARE_BYTES = 2**28  # for the rest of the process, and for other ranks that allocate at the same time


def _too_little(needed: int, cause: str) -> MemoryError:
    return MemoryError(
        f"offloading needs {needed:,} more bytes of host memory, but {cause}. Choose narrower formats, such as "
        "state_format='int8', or offload less"
    )


def check_room(needed: int) -> None:
    if needed and needed > (available := available_bytes()):
        raise _too_little(needed, f"only {available:,.0f} are available")


class HostLink:
    """A GPU's pinned memory and copy streams. Each direction has its own, so both run at once, beside the kernels."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.inward: Any = torch.Stream(device)
        self.outward: Any = torch.Stream(device)
        self.ahead: Any = torch.Stream(device)  # inward too, for blocks' weights, which must not hold the state up
        self._pinner = Pinner(device)
        self._pool = Pool(self._new_block, self._pinner.wait)

    def current(self) -> Any:
        return torch.accelerator.current_stream(self.device)

    def event(self) -> Any:
        return torch.Event(self.device)

    def copies(self, stream: Any, pairs: Iterable[tuple[Tensor, Tensor]]) -> list[Call]:
        """Returns the calls that copy on a stream. Each pair is a target and its source.

        The driver takes pageable memory through pinned buffers of its own, and may read it as soon as it is asked to,
        ahead of the stream's events. So a copy to such memory blocks: then no write to it is ever pending.
        """
        copies = (
            partial(target.copy_, source, non_blocking=not target.is_cpu or target.is_pinned())
            for target, source in pairs
        )
        return [stream.__enter__, *copies, partial(stream.__exit__, None, None, None)]

    def zeros(self, shape: Sequence[int], dtype: torch.dtype, key: Hashable = None) -> Tensor:
        """Returns pinned zeros. Tensors with one `key` are likely to be freed together."""
        if not (size := math.prod(shape) * dtype.itemsize):
            return torch.zeros(shape, dtype=dtype, device="cpu")
        return self._pool.zeros(size, dtype, key).view(shape)

    def _new_block(self, size: int) -> HostBlock:
        check_room(size + _SPARE_BYTES)
        try:
            return self._pinner.new_block(size)
        except OSError as error:  # Windows, and `ulimit -v`, refuse at once
            raise _too_little(size, f"the system refused ({error})") from None

    def is_pinned(self, tensor: Tensor) -> bool:
        """Tells whether it is pinned, or as near to that as the driver allowed, so that moving it would not help."""
        return not tensor.numel() or self._pool.owns(tensor) or tensor.is_pinned()

    def join(self) -> None:
        """Makes whatever is started after this see all that has been copied."""
        for stream in (self.inward, self.outward):
            self.current().wait_stream(stream)
        self.inward.wait_stream(self.outward)

    def wait(self) -> None:
        """Blocks until the host may read and write its memory."""
        self.inward.synchronize()
        self.outward.synchronize()
        self.ahead.synchronize()


@cache
def link_to(device: torch.device) -> HostLink | None:
    """Returns the device's link, or None if it has no memory of its own to save."""
    return HostLink(device) if device.type == "cuda" else None
