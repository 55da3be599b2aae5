"""Stage 2: averages gradients by reduce-scatter while backward runs, and keeps only this rank's shard."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from fusestep import torch_compat
from fusestep.backends.interface import Call, run_calls
from fusestep.sharding.groups import transport
from fusestep.zero.shards import ParamShard

_BUCKET_ELEMENTS = 2**23
_FEWEST_BUCKETS = 8


class _Progress(IntEnum):
    IN_BACKWARD = 0
    AFTER_BACKWARD = 1
    STEPPING = 2


@dataclass(eq=False)
class Gradient:
    """One parameter's gradient on its way from backward to the step."""

    number: int  # the same on every rank, and never reused
    param: Tensor
    shard: Callable[[], ParamShard]
    dtype: torch.dtype  # of the reduction
    hook: RemovableHandle | None = None
    reduced: Tensor | None = None  # this rank's shard, so far


class _InFlight(NamedTuple):
    handle: Any
    table: Tensor  # must live until the collective ends
    received: Tensor
    members: list[tuple[Gradient, ParamShard]]


class Reducer:
    """Works in rounds. A rank starts one when it has a bucket's worth of gradients.

    The ranks first agree, on the host, which parameters any of them has waiting, then reduce those, with zeros for
    what a rank lacks. So no order of gradients is assumed, and a parameter that a rank never uses holds nothing up.
    All optimizers on a process group share one reducer: two could not tell their rounds apart.
    """

    def __init__(self, group: Any) -> None:
        self._group = group
        # Agreeing through a GPU would wait for it.
        self._host_group = group if transport(group, "cpu") else torch_compat.gloo_group_like(group)
        self._registered = 0
        self._gradients: dict[int, Gradient] = {}
        self._owners: dict[int, Gradient] = {}  # by the parameter's id
        self._elements = 0  # of the parameters with hooks
        self._waiting: dict[int, Tensor] = {}
        self._waiting_elements = 0
        self._in_flight: _InFlight | None = None
        self._will_drain = False

    def register(self, param: Tensor, shard: Callable[[], ParamShard], dtype: torch.dtype) -> Gradient:
        if (older := self._owners.get(id(param))) is not None:
            self.unregister([older])  # a scheduler may be keeping a replaced optimizer alive
        gradient = Gradient(self._registered, param, shard, dtype)
        self._gradients[gradient.number] = self._owners[id(param)] = gradient
        self._registered += 1
        return gradient

    def is_registered(self, gradient: Gradient) -> bool:
        return gradient.number in self._gradients

    def add_hook(self, gradient: Gradient) -> None:
        if gradient.hook is None and gradient.param.requires_grad:
            gradient.hook = gradient.param.register_post_accumulate_grad_hook(lambda _: self._on_gradient(gradient))
            self._elements += gradient.param.numel()

    def unregister(self, gradients: Iterable[Gradient]) -> None:
        for gradient in filter(self.is_registered, list(gradients)):
            del self._gradients[gradient.number], self._owners[id(gradient.param)]
            self._waiting.pop(gradient.number, None)
            if gradient.hook is not None:
                gradient.hook.remove()
                self._elements -= gradient.param.numel()

    def finish(self, gradients: Iterable[Gradient]) -> None:
        """Also reduces gradients that no hook has seen, such as those assigned by hand."""
        for gradient in gradients:
            self._take(gradient)
        self._drain(_Progress.STEPPING)

    def clear(self, gradients: Iterable[Gradient]) -> None:
        self._collect()
        self._will_drain = False  # a backward pass that raised never reached its end
        calls: list[Call] = []
        for gradient in gradients:
            calls += [partial(setattr, gradient, "reduced", None), partial(self._waiting.pop, gradient.number, None)]
        run_calls(calls)

    def _on_gradient(self, gradient: Gradient) -> None:
        if not self._will_drain:
            self._will_drain = True
            torch_compat.after_backward(lambda: self._drain(_Progress.AFTER_BACKWARD))
        self._take(gradient)

    def _take(self, gradient: Gradient) -> None:
        param, number = gradient.param, gradient.number
        if param.grad is None:
            return
        waiting = param.grad.detach().to_dense() if number not in self._waiting else self._waiting[number] + param.grad
        # Each move of a gradient is one run of calls, so that an interruption neither drops it nor counts it twice.
        run_calls([partial(self._waiting.__setitem__, number, waiting), partial(setattr, param, "grad", None)])
        self._waiting_elements += param.numel()
        if self._waiting_elements >= min(_BUCKET_ELEMENTS, self._elements // _FEWEST_BUCKETS):
            self._round(_Progress.IN_BACKWARD)

    def _drain(self, progress: _Progress) -> None:
        """Joins the other ranks' rounds until they have come as far."""
        while self._round(progress) < progress:
            pass
        self._collect()
        self._will_drain = False

    @torch.no_grad()
    def _round(self, progress: _Progress) -> int:
        """Returns the progress of the slowest rank."""
        votes = torch.zeros(self._registered + 1, dtype=torch.int32, device="cpu")
        votes[list(self._waiting)], votes[-1] = 1, -int(progress)
        self._host_group.allreduce(votes, dist.ReduceOp.MAX).wait()
        kinds = defaultdict(list)
        for number in votes[:-1].nonzero().flatten().tolist():
            if (gradient := self._gradients.get(number)) is None:
                raise RuntimeError("another rank still has a Zero that this rank has deleted: delete it on all ranks")
            narrow = gradient.param.dtype in (torch.float16, torch.bfloat16, torch.float32)
            kinds[gradient.param.device, gradient.dtype if narrow else gradient.param.dtype].append(
                (gradient, gradient.shard())
            )
        for (device, dtype), members in kinds.items():
            self._collect()
            start = partial(setattr, self, "_in_flight", self._start(members, device, dtype))
            run_calls([start, *(partial(self._waiting.pop, gradient.number, None) for gradient, _ in members)])
        self._waiting_elements = 0
        return -int(votes[-1])

    def _start(self, members: list[tuple[Gradient, ParamShard]], device: torch.device, dtype: torch.dtype) -> _InFlight:
        widths, ranks = [shard.width for _, shard in members], members[0][1].ranks
        table = torch.zeros(ranks, sum(widths), dtype=dtype, device=device)
        for (gradient, shard), columns in zip(members, table.split(widths, dim=1), strict=True):
            if gradient.number in self._waiting:
                for source, target in shard.pair_up(self._waiting[gradient.number], columns):
                    target.copy_(source)
        table.div_(ranks)  # before the sum, which could overflow a narrow dtype
        received = torch.empty_like(table[0])
        flat = [torch.view_as_real(t).view(-1) if t.is_complex() else t.view(-1) for t in (received, table)]
        handle = torch_compat.reduce_scatter_flat(flat[0], flat[1], self._group) if table.numel() else None
        return _InFlight(handle, table, received, members)

    @torch.no_grad()
    def _collect(self) -> None:
        if (flight := self._in_flight) is None:
            return
        if flight.handle is not None:
            flight.handle.wait()
        cells = flight.received.split([shard.width for _, shard in flight.members])
        calls: list[Call] = [partial(setattr, self, "_in_flight", None)]
        for (gradient, shard), cell in zip(flight.members, cells, strict=True):
            if gradient.reduced is None:
                wide = shard.in_row(cell).to(torch.promote_types(cell.dtype, torch.float32))
                calls.append(partial(setattr, gradient, "reduced", wide))
            else:
                calls.append(partial(gradient.reduced.add_, shard.in_row(cell)))
        run_calls(calls)


_reducers: dict[Any, Reducer] = {}


def reducer_for(group: Any) -> Reducer:
    """It outlives its optimizers, which the ranks may collect at different moments."""
    for gone in [each for each in _reducers if not torch_compat.is_alive(each)]:
        del _reducers[gone]
    if group not in _reducers:
        _reducers[group] = Reducer(group)
    return _reducers[group]
