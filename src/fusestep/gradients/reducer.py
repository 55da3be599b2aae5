"""Averages gradients by reduce-scatter while backward runs, and keeps only this rank's shard of each."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fusestep import torch_compat
from fusestep.backends.interface import Call, run_calls
from fusestep.gradients.held import HeldGradient
from fusestep.gradients.placeholder import can_be_held, held_by, hold
from fusestep.language.kinds import Op
from fusestep.runtime.norms import norms_by_index
from fusestep.sharding.groups import all_reduce, transport
from fusestep.sharding.parameters import ParamShard

_BUCKET_ELEMENTS = 2**23
_FEWEST_BUCKETS = 8
_DIGESTS = 2**30  # how many values a history's digest can have
_NO_VOTE = -_DIGESTS  # less than any vote


class Progress(IntEnum):
    IN_BACKWARD = 0
    AFTER_BACKWARD = 1
    STEPPING = 2


class _History(NamedTuple):
    """What has been done to a gradient. If ranks differ in that, their shards are not of one tensor."""

    zeroed: bool = False
    reductions: int = 0
    scalings: int = 0


class ReducedGradient(HeldGradient):
    """A gradient at stage 2. `stored` is this rank's shard of the average."""

    whereabouts = "Zero at stage 2 averages the gradient and keeps only this rank's shard"
    alternative = "such as DistributedDataParallel, use stage 1"

    def __init__(self, reducer: Reducer, slot: int, device: torch.device) -> None:
        super().__init__(device)
        self.reducer, self.slot = reducer, slot
        self.norms: dict[float, Tensor] = {}  # of all ranks' `stored` together, by order
        self.history = _History()

    def multiply(self, factor: Tensor) -> None:
        self.reducer.receive()
        super().multiply(factor)
        self.history = self.history._replace(scalings=self.history.scalings + 1)

    def zero(self) -> None:
        self.reducer.receive()
        super().zero()
        self.history = _History(zeroed=True)

    def _stored_norm(self, order: float) -> Tensor:
        self.reducer.receive()
        if self.stored is None and self.arrived is None:
            return self.zero_norm()
        if self.arrived is not None or order not in self.norms:
            self.reducer.measure_for(self, order)
        return self.norms[order]


class _Member(NamedTuple):
    param: Tensor
    shard: Callable[[], ParamShard]
    dtype: torch.dtype  # of the reduction


class _InFlight(NamedTuple):
    handle: Any
    table: Tensor  # must live until the collective ends
    received: Tensor
    gradients: list[tuple[ReducedGradient, ParamShard]]


class Reducer:
    """Reduces gradients in rounds. A rank starts one when it has a bucket's worth of gradients.

    The ranks first agree, on the host, which parameters any of them has waiting, then reduce those, with zeros for
    what a rank lacks. So no order of gradients is assumed, and a parameter that a rank never uses holds nothing up.
    All optimizers on a process group share one reducer: two could not tell their rounds apart.
    """

    def __init__(self, group: Any) -> None:
        self._group = group
        # Agreeing through a GPU would wait for it.
        self._host_group = group if transport(group, "cpu") else torch_compat.gloo_group_like(group)
        self._members: dict[int, _Member] = {}  # by slot, which is the same on every rank, and never reused
        self._registered = 0
        self._elements = 0  # of all members
        self._waiting: set[int] = set()
        self._waiting_elements = 0
        self._in_flight: _InFlight | None = None
        self._backward_id: int | None = None  # of the pass at whose end it will finish

    def register(self, param: Tensor, shard: Callable[[], ParamShard], dtype: torch.dtype) -> int:
        slot = self._registered
        self._members[slot] = _Member(param, shard, dtype)
        self._registered += 1
        self._elements += param.numel()
        return slot

    def unregister(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self._elements -= self._members.pop(slot).param.numel()

    def held(self, slot: int) -> ReducedGradient | None:
        """Returns the gradient behind a member's `.grad`, unless there is none or it is another optimizer's."""
        held = held_by(self._members[slot].param.grad) if slot in self._members else None
        return held if isinstance(held, ReducedGradient) and (held.reducer, held.slot) == (self, slot) else None

    def _hold(self, slot: int) -> ReducedGradient:
        param = self._members[slot].param
        if self.held(slot) is None and can_be_held(param.grad):
            hold(param, ReducedGradient(self, slot, param.device))
        if (held := self.held(slot)) is None:
            raise RuntimeError(
                f"the .grad of a parameter of shape {tuple(param.shape)} is a placeholder from before the model was "
                "moved, or another optimizer's: call zero_grad() first"
            )
        return held

    def take(self, slot: int) -> None:
        """Queues what has arrived in a member's `.grad`, and starts a round if that fills a bucket."""
        param = self._members[slot].param
        if param.grad is None or self._hold(slot).arrived is None:
            return
        if torch_compat.backward_id() not in (None, self._backward_id):
            self._backward_id = torch_compat.backward_id()
            torch_compat.after_backward(self._after_backward)
        self._waiting.add(slot)
        self._waiting_elements += param.numel()
        if self._waiting_elements >= min(_BUCKET_ELEMENTS, self._elements // _FEWEST_BUCKETS):
            self._round(Progress.IN_BACKWARD)

    def _after_backward(self) -> None:
        if self._backward_id is not None:  # each nested pass has asked for this
            self._backward_id = None
            self.finish(Progress.AFTER_BACKWARD)

    def finish(self, progress: Progress) -> None:
        """Joins the other ranks' rounds until they have come as far."""
        slowest = Progress.IN_BACKWARD
        while slowest < progress:
            slowest = self._round(progress)
            if slowest is Progress.AFTER_BACKWARD:  # now, so that one rank alone may ask for a norm
                self._measure(2.0)
        self.receive()

    @torch.no_grad()
    def _round(self, progress: Progress) -> Progress:
        """Returns the progress of the slowest rank."""
        wanted, slowest = self._vote(progress)
        kinds = defaultdict(list)
        for slot in wanted:
            if (member := self._members.get(slot)) is None:
                raise RuntimeError("another rank still has a Zero that this rank has deleted: delete it on all ranks")
            is_narrow = member.param.dtype in (torch.float16, torch.bfloat16, torch.float32)
            dtype = member.dtype if is_narrow else member.param.dtype
            kinds[member.param.device, dtype].append((self._hold(slot), member.shard()))
        for (device, dtype), gradients in kinds.items():
            self.receive()
            calls: list[Call] = [partial(setattr, self, "_in_flight", self._start(gradients, device, dtype))]
            for held, _ in gradients:
                history = held.history._replace(reductions=held.history.reductions + 1)
                calls.append(held.call_to_set(arrived=None, history=history))
            run_calls(calls)
        self._waiting, self._waiting_elements = set(), 0
        return slowest

    def _vote(self, progress: Progress) -> tuple[list[int], Progress]:
        """Finds the members that any rank has waiting, and the slowest rank's progress."""
        # One all-reduce of maxima does it all, so whatever needs a minimum is negated. Each member has three votes:
        # whether it waits, and its history's digest with either sign. The last vote is the progress.
        votes = torch.full((3 * self._registered + 1,), _NO_VOTE, dtype=torch.int32, device="cpu")
        waiting, highest, negated_lowest = votes[:-1].view(3, -1)
        waiting[[slot for slot in self._waiting if (held := self.held(slot)) and held.arrived is not None]] = 1
        votes[-1] = -int(progress)
        if progress is not Progress.IN_BACKWARD:
            slots = list(self._members)
            histories = [held.history if (held := self.held(slot)) else _History() for slot in slots]
            digests = torch.tensor([hash(each) % _DIGESTS for each in histories], dtype=torch.int32, device="cpu")
            highest[slots], negated_lowest[slots] = digests, -digests
        self._host_group.allreduce(votes, dist.ReduceOp.MAX).wait()
        if (highest > -negated_lowest).any():
            raise RuntimeError(
                "at Zero's stage 2 each rank holds a shard of every gradient, but only some ranks have cleared, "
                "clipped or scaled theirs. Do that on all ranks or on none, and run backward() on all before a clip. "
                "To go on, call zero_grad() on all"
            )
        return (waiting > 0).nonzero().flatten().tolist(), Progress(-int(votes[-1]))

    def _start(
        self, gradients: list[tuple[ReducedGradient, ParamShard]], device: torch.device, dtype: torch.dtype
    ) -> _InFlight:
        """Starts one reduce-scatter of what has arrived, in a table with a row for each rank."""
        widths, ranks = [shard.width for _, shard in gradients], self._group.size()
        table = torch.zeros(ranks, sum(widths), dtype=dtype, device=device)
        for (held, shard), columns in zip(gradients, table.split(widths, dim=1), strict=True):
            if held.arrived is not None:
                for source, target in shard.pair_up(held.arrived, columns):
                    target.copy_(source)
        table.div_(ranks)  # before the sum, which could overflow a narrow dtype
        received = torch.empty_like(table[0])
        output, source = (torch.view_as_real(t).view(-1) if t.is_complex() else t.view(-1) for t in (received, table))
        handle = torch_compat.reduce_scatter_flat(output, source, self._group) if table.numel() else None
        return _InFlight(handle, table, received, gradients)

    @torch.no_grad()
    def receive(self) -> None:
        """Waits for the last reduce-scatter, and adds its result to the stored shards."""
        if (flight := self._in_flight) is None:
            return
        if flight.handle is not None:
            flight.handle.wait()
        cells = flight.received.split([shard.width for _, shard in flight.gradients])
        calls: list[Call] = [partial(setattr, self, "_in_flight", None)]
        for (held, shard), cell in zip(flight.gradients, cells, strict=True):
            if (stored := held.stored) is None:
                stored = shard.in_row(cell).to(torch.promote_types(cell.dtype, torch.float32))
            else:
                calls += [*held.calls_to_scale(stored), partial(stored.add_, shard.in_row(cell))]
            calls.append(held.call_to_set(stored=stored, scale=None, norms={}))
        run_calls(calls)

    def measure_for(self, gradient: ReducedGradient, order: float) -> None:
        """Finds a norm that the end of backward did not. All ranks must ask."""
        if torch_compat.backward_id() is not None or self.held(gradient.slot) is not gradient:
            raise RuntimeError(
                "at Zero's stage 2 a gradient's norm is known only once backward() has returned, and only for as long "
                "as it is in .grad: take it then"
            )
        if gradient.arrived is not None:
            for slot in filter(self.held, list(self._members)):
                self.take(slot)
            self.finish(Progress.AFTER_BACKWARD)
        if order not in gradient.norms:
            self._measure(order)

    @torch.no_grad()
    def _measure(self, order: float) -> None:
        """Finds the norms of all gradients, in one collective."""
        self.receive()
        gradients = list(filter(None, map(self.held, self._members)))
        shards = {}
        for held in gradients:
            # Every rank has the whole of a scalar, which must count once.
            if held.stored is not None and held.stored.numel() and (held.stored.dim() or self._group.rank() == 0):
                shards[held.slot] = held.stored
        device = gradients[0].device if gradients else torch.device("cpu")
        norms = norms_by_index(shards, self._registered, device, order)
        if order == math.inf:
            all_reduce(self._group, norms.nan_to_num_(math.inf, math.inf), Op.AMAX)  # which may drop a NaN
        else:
            all_reduce(self._group, norms.pow_(order))
            norms.pow_(1 / order)
        for held in gradients:
            held.norms[order] = norms[held.slot].to(held.device)


_reducers: dict[Any, Reducer] = {}


def reducer_for(group: Any) -> Reducer:
    """Returns the group's one reducer. It outlives its optimizers, which the ranks may collect at different moments."""
    for gone in [each for each in _reducers if not torch_compat.is_alive(each)]:
        del _reducers[gone]
    if group not in _reducers:
        _reducers[group] = Reducer(group)
    return _reducers[group]
