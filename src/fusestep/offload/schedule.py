"""Decides which blocks are on the device: the one that is running, the one before it, and the next two."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fusestep import torch_compat
from fusestep.offload import host
from fusestep.offload.saved import saving_by_reference
from fusestep.offload.weights import HostWeight, host_weight

BLOCKS_AHEAD = 2
BLOCKS_ON_DEVICE = BLOCKS_AHEAD + 2


def check_one_rank() -> None:
    if dist.is_available() and dist.is_initialized() and (ranks := dist.get_world_size()) > 1:
        raise RuntimeError(
            f"offload_weights is for one process, and there are {ranks} ranks. Shard each block with FSDP2's "
            "fully_shard(block, offload_policy=CPUOffloadPolicy()) instead"
        )


class Block:
    def __init__(self, module: nn.Module) -> None:
        self.module = weakref.ref(module)
        self.weights: list[HostWeight] = []
        self.places: list[tuple[Any, str, HostWeight]] = []  # each with a weak proxy of a module, and a name in it
        self.is_listed = False  # in this pass
        # By their indices: the blocks that ran before it and after it, the last time.
        self.before: int | None = None
        self.after: int | None = None

    def show(self) -> None:
        """Makes `module.weight` the stand-in. `parameters()` and `state_dict()` still give the parameter."""
        for module, name, weight in self.places:
            stand_in = weight.stand_in()
            with suppress(ReferenceError):  # a graph may outlive its model
                vars(module)[name] = stand_in

    def hide(self) -> None:
        for module, name, _ in self.places:
            with suppress(ReferenceError):
                vars(module).pop(name, None)


class Schedule:
    """No copy outlasts a forward and its backward, because the user may then write to a parameter unseen."""

    def __init__(self, device: torch.device, modules: Sequence[nn.Module], resident: Sequence[Tensor]) -> None:
        """The `resident` parameters stay on the device, though blocks may use them."""
        link = host.link_to(device)
        assert link is not None
        self._link, self._resident = link, set(resident)
        self.blocks = list(map(Block, modules))
        for first, second in pairwise(range(len(modules))):
            self.blocks[first].after, self.blocks[second].before = second, first
        self._lock = threading.RLock()
        self._on_device: list[Block] = []  # the one that was wanted longest ago is first
        self._running: list[Block] = []  # whose forwards have not returned
        self._in_backward: Block | None = None
        self._backward: tuple[int | None, object] = None, None  # its id, and a token that its end holds
        self._last: int | None = None  # in this forward
        self._depth = 0  # of the calls of the blocks' parents

    def __reduce__(self) -> tuple[Any, ...]:
        return Schedule, (self._link.device, [block.module() for block in self.blocks], list(self._resident))

    def list_weights(self, block: Block) -> None:
        """Follows the block's parameters, which may have been replaced or added, and pins those that are new."""
        if block.is_listed or (root := block.module()) is None:
            return
        places = []
        for module in root.modules():
            for name, param in torch_compat.own_parameters(module):
                if param.is_cpu and param not in self._resident and param.numel():
                    places.append((weakref.proxy(module), name, host_weight(param) or HostWeight(param, self._link)))
        block.places, block.weights = places, list(dict.fromkeys(weight for *_, weight in places))
        block.is_listed = True

    @torch_compat.opaque_context
    def around_blocks(self) -> Iterator[None]:
        """Is the context of a forward that calls the blocks. Only inside one are they fetched ahead."""
        is_outermost = self._is_idle
        if is_outermost:
            self._release_all()
            self._last = None
        try:
            self._depth += 1
            yield
        except BaseException:
            if is_outermost:
                self._release_all()
            raise
        finally:
            self._depth -= 1
        if is_outermost:
            self._end_forward()

    @property
    def _is_idle(self) -> bool:
        return not self._depth and not self._running and torch_compat.backward_id() is None

    def _end_forward(self) -> None:
        if torch.is_grad_enabled():
            self._link.ahead.synchronize()  # the last blocks stay for backward
        else:
            self._release_all()

    @torch_compat.opaque_context
    def forward(self, index: int) -> Iterator[None]:
        """Is the context of a block's forward, which may be a recomputation in backward."""
        block, is_alone = self.blocks[index], self._is_idle
        check_one_rank()
        if self._link.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a block with offloaded weights cannot be captured in a CUDA graph")
        if is_alone:
            self._release_all()
        try:
            self._running.append(block)
            self._start_forward(index)
            stand_ins = {weight: vars(module)[name] for module, name, weight in block.places}
            versions = list(map(torch_compat.version, stand_ins.values()))
            saves = torch.is_grad_enabled()
            with saving_by_reference(block.weights, partial(self.backward, index)) if saves else nullcontext():
                yield
            for (weight, stand_in), version in zip(stand_ins.items(), versions, strict=True):
                weight.casts.note(stand_in)
                if torch_compat.version(stand_in) != version:
                    weight.keep_edits()
        finally:
            self._running.pop()
            self._hide(block)
            if is_alone:
                self._end_forward()

    def _start_forward(self, index: int) -> None:
        block = self.blocks[index]
        if torch_compat.backward_id() is not None:
            self._expect_the_end_of_backward()
            if block is not self._in_backward:
                self._bring(index, "before")
            self._show(block)
            return
        block.before = self._last
        if self._last is not None:
            self.blocks[self._last].after = index
        self._last = index
        self._bring(index, "after" if self._depth else None)
        self._show(block)

    @torch_compat.opaque_to_compile
    def backward(self, index: int) -> None:
        """Says that autograd is at this block. It is shown too, for a checkpoint inside it that recomputes."""
        block, earlier = self.blocks[index], self._in_backward
        if block is earlier or torch_compat.backward_id() is None:
            return
        self._expect_the_end_of_backward()
        self._in_backward = block
        if earlier is not None:
            self._hide(earlier)
        self._bring(index, "before")
        self._show(block)

    def _expect_the_end_of_backward(self) -> None:
        if self._backward[0] == torch_compat.backward_id() or self._depth:  # a forward may differentiate too
            return
        self._backward = torch_compat.backward_id(), (token := object())
        end = partial(self._end_backward, token)
        torch_compat.after_backward(end)
        weakref.finalize(end, self._end_backward, token).atexit = False  # after an exception, autograd only drops it

    def _end_backward(self, token: object) -> None:
        with self._lock:
            if token is self._backward[1] and not self._running:
                self._release_all()

    def _bring(self, index: int, direction: str | None) -> None:
        """Fetches a block and those that are likely to follow it, in the place of those that were wanted first."""
        wanted = [self.blocks[index]]
        while direction and len(wanted) <= BLOCKS_AHEAD and (following := getattr(wanted[-1], direction)) is not None:
            wanted.append(self.blocks[following])
        with self._lock, torch_compat.without_modes():
            for block in wanted:
                self.list_weights(block)
            earlier = [block for block in self._on_device if block not in wanted]
            leaving = earlier[: max(len(earlier) + len(wanted) - BLOCKS_ON_DEVICE, 0)]
            leaving = [block for block in leaving if block not in self._running and block is not self._in_backward]
            self._on_device = [block for block in earlier if block not in leaving] + [*dict.fromkeys(wanted)]
            staying = {weight for block in self._on_device for weight in block.weights}
            for block in leaving:
                for weight in block.weights:
                    if weight not in staying:
                        weight.release()
            for block in wanted:
                for weight in block.weights:
                    weight.fetch()

    def _show(self, block: Block) -> None:
        with torch_compat.without_modes():
            block.show()

    def _hide(self, block: Block) -> None:
        """Hides it, unless it is still in use. Those that are may share modules with it."""
        in_use = [*self._running, *filter(None, [self._in_backward])]
        if block not in in_use:
            block.hide()
            for other in in_use:
                if not {*other.weights}.isdisjoint(block.weights):
                    self._show(other)

    def _release_all(self) -> None:
        with self._lock:
            self._backward = None, None
            if self._in_backward is not None:
                self._in_backward.hide()
                self._in_backward = None
            for block in self._on_device:
                for weight in block.weights:
                    weight.release()
            self._on_device = []
            for block in self.blocks:
                block.is_listed = False
            self._link.ahead.synchronize()
