"""Stage 2: averages gradients by reduce-scatter while backward runs, and keeps only this rank's part."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fusestep.backends import compat
from fusestep.distributed.parts import Part

_BUCKET_ELEMENTS = 2**23
_FEWEST_BUCKETS = 8


class _Progress(IntEnum):
    IN_BACKWARD = 0
    AFTER_BACKWARD = 1
    STEPPING = 2


class _InFlight(NamedTuple):
    handle: Any
    table: Tensor  # must live until the collective ends
    received: Tensor
    members: list[tuple[int, Part]]


class Reducer:
    """Works in rounds. A rank starts one when it has a bucket's worth of gradients.

    The ranks first agree, on the host, which parameters any of them has waiting, then reduce those, with zeros for
    what a rank lacks. So no order of gradients is assumed, and a parameter that a rank never uses holds nothing up.
    """

    def __init__(self, group: Any, dtype: torch.dtype) -> None:
        self._group, self._dtype = group, dtype
        self._host_group = group
        if "gloo" not in str(dist.get_backend(group)):  # agreeing through a GPU would wait for it
            ranks = dist.get_process_group_ranks(group)
            self._host_group = dist.new_group(ranks, backend="gloo", use_local_synchronization=True)
        self._params: list[Tensor] = []
        self._bucket_elements = 0
        self._waiting: dict[int, Tensor] = {}
        self._waiting_elements = 0
        self._in_flight: _InFlight | None = None
        self._will_drain = False
        self.gradients: dict[int, Tensor] = {}  # this rank's parts, by the parameter's index

    def track(self, params: list[Tensor]) -> None:
        places = {id(param): index for index, param in enumerate(params)}
        moved = ((places.get(id(self._params[index])), grad) for index, grad in self.gradients.items())
        self.gradients = {index: grad for index, grad in moved if index is not None}
        self._params = params
        self._bucket_elements = min(
            _BUCKET_ELEMENTS, sum(p.numel() for p in params if p.requires_grad) // _FEWEST_BUCKETS
        )

    def on_gradient(self, index: int, part_at: Callable[[int], Part]) -> None:
        if not self._will_drain:
            self._will_drain = True
            compat.after_backward(lambda: self._drain(_Progress.AFTER_BACKWARD, part_at))
        self._take(index)
        if self._waiting_elements >= self._bucket_elements:
            self._round(_Progress.IN_BACKWARD, part_at)

    def finish(self, part_at: Callable[[int], Part]) -> None:
        """Also reduces gradients that no hook has seen, such as those assigned by hand."""
        for index, param in enumerate(self._params):
            if param.grad is not None:
                self._take(index)
                if self._waiting_elements >= self._bucket_elements:
                    self._round(_Progress.IN_BACKWARD, part_at)
        self._drain(_Progress.STEPPING, part_at)

    def clear(self) -> None:
        self._collect()
        self.gradients.clear()
        self._waiting.clear()
        self._waiting_elements, self._will_drain = 0, False

    def _take(self, index: int) -> None:
        param = self._params[index]
        if param.grad is not None:
            grad, param.grad = param.grad.detach().to_dense(), None
            self._waiting[index] = self._waiting[index] + grad if index in self._waiting else grad
            self._waiting_elements += grad.numel()

    def _drain(self, progress: _Progress, part_at: Callable[[int], Part]) -> None:
        """Joins the other ranks' rounds until they have come as far."""
        while self._round(progress, part_at) < progress:
            pass
        self._collect()
        self._will_drain = False

    @torch.no_grad()
    def _round(self, progress: _Progress, part_at: Callable[[int], Part]) -> int:
        """Returns the progress of the slowest rank."""
        votes = torch.zeros(len(self._params) + 1, dtype=torch.int32, device="cpu")
        votes[list(self._waiting)], votes[-1] = 1, -int(progress)
        dist.all_reduce(votes, dist.ReduceOp.MAX, group=self._host_group)
        kinds = defaultdict(list)
        for index in votes[:-1].nonzero().flatten().tolist():
            part = part_at(index)
            narrow = part.param.dtype in (torch.float16, torch.bfloat16, torch.float32)
            kinds[part.param.device, self._dtype if narrow else part.param.dtype].append((index, part))
        for (device, dtype), members in kinds.items():
            self._collect()
            self._in_flight = self._start(members, device, dtype)
        self._waiting_elements = 0
        return -int(votes[-1])

    def _start(self, members: list[tuple[int, Part]], device: torch.device, dtype: torch.dtype) -> _InFlight:
        widths, ranks = [part.width for _, part in members], members[0][1].ranks
        table = torch.zeros(ranks, sum(widths), dtype=dtype, device=device)
        for (index, part), columns in zip(members, table.split(widths, dim=1), strict=True):
            if index in self._waiting:
                for source, target in part.pair_up(self._waiting.pop(index), columns):
                    target.copy_(source)
        table.div_(ranks)  # before the sum, which could overflow a narrow dtype
        received = torch.empty_like(table[0])
        flat = [torch.view_as_real(t).view(-1) if t.is_complex() else t.view(-1) for t in (received, table)]
        handle = compat.reduce_scatter_flat(flat[0], flat[1], self._group) if table.numel() else None
        return _InFlight(handle, table, received, members)

    @torch.no_grad()
    def _collect(self) -> None:
        flight, self._in_flight = self._in_flight, None
        if flight is None:
            return
        if flight.handle is not None:
            flight.handle.wait()
        cells = flight.received.split([part.width for _, part in flight.members])
        for (index, part), cell in zip(flight.members, cells, strict=True):
            if index in self.gradients:
                self.gradients[index] += part.on_wire(cell)
            else:
                self.gradients[index] = part.on_wire(cell).to(torch.promote_types(cell.dtype, torch.float32))
