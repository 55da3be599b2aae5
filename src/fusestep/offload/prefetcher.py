"""Decides which blocks are on the device: the one that is running, the two before it, and the next two."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fusestep import torch_compat
from fusestep.offload import host
from fusestep.offload.inputs import with_stand_ins
from fusestep.offload.layers import WatchedLayers
from fusestep.offload.saved import saving_by_reference
from fusestep.offload.weights import HostWeight, host_weight

BLOCKS_AHEAD = 2
# A step may update the start of one block with the end of the next, and its copy back must not hold up a third.
BLOCKS_ON_DEVICE = BLOCKS_AHEAD + 3


def check_one_rank() -> None:
    if dist.is_available() and dist.is_initialized() and (ranks := dist.get_world_size()) > 1:
        raise RuntimeError(
            f"offload_weights is for one process, and there are {ranks} ranks. Shard each block with FSDP2's "
            "fully_shard(block, offload_policy=CPUOffloadPolicy()) instead"
        )


def _check_is_a_leaf(name: str, param: Tensor) -> None:
    if not param.is_leaf:
        raise RuntimeError(
            f"{name!r} in an offloaded block is a CPU tensor that was computed from others, as for functional_call, "
            "and they would get no gradient. Move it to the GPU first"
        )


class _Place(NamedTuple):
    module: Any  # a weak proxy
    name: str
    weight: HostWeight


class Block:
    """An offloaded module, and the weights that it has on the host."""

    def __init__(self, module: nn.Module) -> None:
        self.module = weakref.ref(module)
        self.weights: list[HostWeight] = []
        self.places: list[_Place] = []
        self.layers: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # the modules in it that have the weights
        self.is_listed = False  # in this pass
        # By their indices: the blocks that ran before it and after it, the last time.
        self.before: int | None = None
        self.after: int | None = None

    def missing(self, places: Sequence[_Place]) -> list[_Place]:
        """Returns those that it lacks. A graph may have other weights than its module, as after `functional_call`."""
        known = set(self.weights)
        return [place for place in places if place.weight not in known]

    def add(self, places: Sequence[_Place]) -> None:
        self.places = self.places + self.missing(places)  # a new list, because graphs hold the old one
        self.weights = list(dict.fromkeys(place.weight for place in self.places))

    def install_stand_ins(self) -> None:
        """Makes `module.weight` the stand-in. `parameters()` and `state_dict()` still give the parameter."""
        for module, name, weight in self.places:
            stand_in = weight.stand_in()
            with suppress(ReferenceError):  # a graph may outlive its model
                if torch_compat.own_parameter(module, name) is weight.param:  # a forward may have replaced it
                    vars(module)[name] = stand_in

    def remove_stand_ins(self) -> None:
        for module, name, _ in self.places:
            with suppress(ReferenceError):
                was_assigned = vars(module).pop(name, None) is None
                # A forward that ties two weights has registered a stand-in.
                if was_assigned and (weight := host_weight(torch_compat.own_parameter(module, name))):
                    setattr(module, name, weight.param)


@dataclass(eq=False)
class ForwardCall:
    """One forward of a block, of one of its layers or, with no index, of a module that calls blocks."""

    index: int | None
    layer_forward: Callable[..., Any]  # makes the `forward` of a layer that is watched
    is_a_layer: bool = False
    block: Block | None = None
    is_outermost: bool = False
    has_returned: bool = False


class _BackwardPass(NamedTuple):
    id: int | None = None
    token: object = None  # which the callback at its end holds too


class Prefetcher:
    """Fetches and releases the blocks' weights as the model runs.

    No copy outlasts a forward and its backward, because the user may then write to a parameter unseen.
    """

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
        self._calls: list[ForwardCall] = []  # that have not ended
        self._watched = WatchedLayers()
        self._in_backward: Block | None = None
        self._backward = _BackwardPass()
        self._last: int | None = None  # in this forward
        torch_compat.around_backward_with_inputs(with_stand_ins)

    # The modules refer to it, so they must be its state: as arguments, each would get a copy of its own.
    def __getstate__(self) -> tuple[Any, ...]:
        modules = [nn.Module() if (module := block.module()) is None else module for block in self.blocks]
        return self._link.device, modules, list(self._resident)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        Prefetcher.__init__(self, *state)

    def list_weights(self, block: Block) -> None:
        """Follows the block's parameters, which may have been replaced or added, and pins those that are new."""
        if block.is_listed or (root := block.module()) is None:
            return
        places, layers = [], set()
        for module in root.modules():
            for name, param in torch_compat.own_parameters(module):
                if param.is_cpu and param not in self._resident and param.numel():
                    _check_is_a_leaf(name, param)
                    layers.add(module)
                    weight = host_weight(param) or HostWeight(param, self._link)
                    places.append(_Place(weakref.proxy(module), name, weight))
        if block not in self._on_device:  # otherwise the earlier ones have copies, which go when it does
            block.places, block.weights = [], []
        block.add(places)
        block.layers = weakref.WeakSet(layers - {root})
        block.is_listed = True

    @property
    def _is_in_a_forward(self) -> bool:
        return any(call.is_outermost for call in self._calls)

    @property
    def _running(self) -> list[Block]:
        return [call.block for call in self._calls if call.block is not None]

    @property
    def _in_use(self) -> list[Block]:
        blocks = self._running
        if (in_backward := self._in_backward) is not None:
            blocks.append(in_backward)
        return blocks

    @torch_compat.opaque_to_compile
    def begin(self, call: ForwardCall) -> AbstractContextManager[Any]:
        """Begins a forward, which may be a recomputation in backward, and returns its context. `end` must follow."""
        in_backward = torch_compat.backward_id() is not None
        if not self._calls and not in_backward:
            self._check_it_can_run()
            call.is_outermost = True
            self._release_all()
        if call.index is None:
            self._calls.append(call)
            if call.is_outermost:
                self._last = None
                for index in range(len(self.blocks)):
                    self._watch_layers(call, index)
            return nullcontext()
        call.block = block = self.blocks[call.index]
        self._calls.append(call)
        if in_backward:
            self._expect_the_end_of_backward()
            if block is not self._in_backward:
                block.is_listed = False  # the last forward may have had other parameters
                self._fetch(call.index, "before")
        elif call.is_a_layer:  # which says nothing of the blocks' order
            self._fetch(call.index, None)
        else:
            block.before = self._last
            if self._last is not None:
                self.blocks[self._last].after = call.index
            self._last = call.index
            # The user may write to the next block before calling it, unless a parent's forward does the calling.
            self._fetch(call.index, None if call.is_outermost else "after")
        self._install_stand_ins(block)
        if not torch.is_grad_enabled():
            return nullcontext()
        return saving_by_reference(block.weights, partial(self.backward, call.index, block.places))

    def _watch_layers(self, call: ForwardCall, index: int) -> None:
        self._watched.add(self.blocks[index].layers, partial(call.layer_forward, prefetcher=self, index=index))

    def _check_it_can_run(self) -> None:
        check_one_rank()
        if self._link.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a model with offloaded weights cannot be captured in a CUDA graph")

    @torch_compat.opaque_to_compile
    def end(self, call: ForwardCall) -> None:
        """Ends a forward. If it raises or is interrupted, it must be called again."""
        if call in self._calls:
            self._calls.remove(call)
        if call.is_outermost:
            self._watched.clear()
        if call.block is not None:
            try:
                for weight in call.block.weights:
                    weight.take_edits()
                    if call.has_returned:
                        weight.note_cast()
            finally:
                self._remove_stand_ins(call.block)
        if call.index is not None and call.block not in self._running and self._is_in_a_forward:
            self._watch_layers(call, call.index)
        if call.is_outermost and call.has_returned and torch.is_grad_enabled():
            self._link.ahead.synchronize()  # the last blocks stay for backward
        elif call.is_outermost:
            self._release_all()

    @torch_compat.opaque_to_compile
    def backward(self, index: int, places: Sequence[_Place]) -> None:
        """Notes that autograd is at this block, whose forward had `places`.

        It gets its stand-ins too, for a checkpoint in it that recomputes.
        """
        block, earlier = self.blocks[index], self._in_backward
        if (block is earlier and not block.missing(places)) or torch_compat.backward_id() is None:
            return
        self._expect_the_end_of_backward()
        self._in_backward = block
        if earlier is not None:
            self._remove_stand_ins(earlier)
        self._fetch(index, "before")
        block.add(places)
        self._install_stand_ins(block)

    def _expect_the_end_of_backward(self) -> None:
        if self._is_in_a_forward or self._backward.id == torch_compat.backward_id():  # a forward may differentiate too
            return
        token = object()
        self._backward = _BackwardPass(torch_compat.backward_id(), token)
        end = partial(self._end_backward, token)
        torch_compat.after_backward(end)
        weakref.finalize(end, self._end_backward, token).atexit = False  # after an exception, autograd only drops it

    def _end_backward(self, token: object) -> None:
        with self._lock:
            if token is self._backward.token and not self._calls:
                self._release_all()

    def _fetch(self, index: int, direction: Literal["before", "after"] | None) -> None:
        """Fetches a block and those that are likely to follow it, in the place of those that were wanted first."""
        wanted = [self.blocks[index]]
        while direction and len(wanted) <= BLOCKS_AHEAD and (following := getattr(wanted[-1], direction)) is not None:
            wanted.append(self.blocks[following])
        with self._lock, torch_compat.without_modes():
            for block in wanted:
                self.list_weights(block)
            earlier = [block for block in self._on_device if block not in wanted]
            excess = max(len(earlier) + len(wanted) - BLOCKS_ON_DEVICE, 0)
            leaving = [block for block in earlier[:excess] if block not in self._in_use]
            self._on_device = [block for block in earlier if block not in leaving] + [*dict.fromkeys(wanted)]
            staying = {weight for block in self._on_device for weight in block.weights}
            for block in leaving:
                for weight in block.weights:
                    if weight not in staying:
                        weight.release()
            for block in wanted:
                for weight in block.weights:
                    weight.fetch()

    def _install_stand_ins(self, block: Block) -> None:
        self._watched.remove(block.layers)
        with torch_compat.without_modes():
            block.install_stand_ins()

    def _remove_stand_ins(self, block: Block) -> None:
        """Removes its stand-ins, unless it is still in use. Blocks that are in use may share modules with it."""
        in_use = self._in_use
        if block not in in_use:
            block.remove_stand_ins()
            for other in in_use:
                if not {*other.weights}.isdisjoint(block.weights):
                    self._install_stand_ins(other)

    def _release_all(self) -> None:
        with self._lock:
            self._backward = _BackwardPass()
            if self._in_backward is not None:
                self._in_backward.remove_stand_ins()
                self._in_backward = None
            for block in self._on_device:
                for weight in block.weights:
                    weight.release()
            self._on_device = []
            for block in self.blocks:
                block.is_listed = False
            self._link.ahead.synchronize()
