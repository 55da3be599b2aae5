"""Gradients that wait in pinned host memory: with offload="all", and those of offloaded weights.

They are added up and measured on the GPU, so no bit differs. One that a step in backward is about to use stays there.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.backends.interface import Call, run_calls
from fusestep.gradients import hooks, transforms
from fusestep.gradients.held import HeldGradient
from fusestep.gradients.measuring import Measurer
from fusestep.gradients.placeholder import can_be_held, held_by, hold
from fusestep.gradients.readers import check_no_later_reader
from fusestep.gradients.source import Gradients
from fusestep.language.inputs import Role
from fusestep.offload import host, staging
from fusestep.offload.weights import HostWeight, device_of, host_weight
from fusestep.options import Config
from fusestep.options.transform import Transform
from fusestep.runtime.params import Tensors
from fusestep.runtime.resources import Resources
from fusestep.state.layout import Layout
from fusestep.state.strides import flat
from fusestep.state.validation import is_trained

MOST_BYTES_LEAVING = 2**29  # of gradients that are still on the GPU; then backward waits
_NORM_PIECE = 2**22  # elements that the host widens at a time


class _Pinned:
    """A parameter's pinned memory. Pinning is slow, so each of its gradients takes it over from the one before."""

    def __init__(self, link: host.HostLink, shape: torch.Size, dtype: torch.dtype) -> None:
        self.link, self.shape, self.dtype = link, shape, dtype
        self.written = link.event()  # after the last copy to it
        self.generation = 0  # counts the gradients that have had it

    @cached_property
    def values(self) -> Tensor:
        with torch.inference_mode(False):
            return self.link.zeros(self.shape, self.dtype, Role.GRADIENT)


class _Mover:
    """Copies gradients to the host, and keeps each on the GPU until its copy has ended."""

    def __init__(self, resources: Resources) -> None:
        self.lock = threading.RLock()  # each GPU has its own thread in backward
        self.resources = resources
        self._leaving: deque[tuple[Tensor, Any, Any]] = deque()  # each with its event and its own stream
        self._bytes_leaving = 0
        self._measurers: dict[object, Measurer] = {}

    def squares(self, grad: Tensor) -> Tensor:
        kind = grad.shape, grad.dtype, grad.device, host.link_to(grad.device).current()  # type: ignore[union-attr]
        if kind not in self._measurers:
            self._measurers[kind] = Measurer(grad, self.resources)
        return self._measurers[kind].squares(grad)

    def calls_to_copy(self, grad: Tensor, pinned: _Pinned) -> list[Call]:
        link = pinned.link
        if not self._leaving and torch_compat.backward_id() is not None:
            torch_compat.after_backward(self.free_all)
        self._leaving.append((grad, pinned.written, link.current()))
        self._bytes_leaving += grad.nbytes
        return [
            partial(link.outward.wait_stream, link.current()),
            *link.copies(link.outward, [(pinned.values, grad)]),
            partial(pinned.written.record, link.outward),
        ]

    def free_some(self) -> None:
        while len(self._leaving) > 1 and self._bytes_leaving > MOST_BYTES_LEAVING:
            self._free_oldest()

    def free_all(self) -> None:
        with self.lock:
            while self._leaving:
                self._free_oldest()
            self._bytes_leaving = 0  # an interruption may have left it wrong

    def _free_oldest(self) -> None:
        """Lets go of a gradient. The kernels that follow wait for its copy, and may then be given its memory."""
        grad, written, stream = self._leaving[0]
        stream.wait_event(written)
        self._leaving.popleft()
        self._bytes_leaving -= grad.nbytes


class HostGradient(HeldGradient):
    whereabouts = "offload='all' or offload_weights keeps the gradient in host memory"
    alternative = "use offload='state' and no offload_weights, or edit it in a hook from Parameter.register_hook"

    def __init__(self, pinned: _Pinned, mover: _Mover) -> None:
        super().__init__(pinned.link.device)
        pinned.generation += 1
        self._pinned, self._mover, self._generation = pinned, mover, pinned.generation
        self._squares: Any = None  # of `stored`, if there is one

    def add(self, grad: Tensor) -> None:
        with self._mover.lock:  # a loss that reads the parameter itself gives it a gradient in the CPU's thread
            super().add(grad.to(self._pinned.link.device))

    def _check_memory_is_its_own(self) -> None:
        if self._generation != self._pinned.generation:
            raise RuntimeError(
                "this placeholder was taken out of .grad, and a later gradient has its host memory. To keep a "
                "gradient past zero_grad(), use offload='state'"
            )

    @torch.inference_mode(False)
    @torch.no_grad()
    def store(self) -> None:
        """Adds what has arrived to what is stored, measures the sum, and starts its copy to the host."""
        self._check_memory_is_its_own()
        with self._mover.lock:
            if self.arrived is None:
                return
            total = self.arrived.resolve_conj().resolve_neg().contiguous()
            if self.stored is not None:
                total = self._plus_stored(total)
            squares = self._mover.squares(total)
            done = self.call_to_set(stored=self._pinned.values, _squares=squares, scale=None, arrived=None)
            run_calls([*self._mover.calls_to_copy(total, self._pinned), done])
            self._mover.free_some()

    def _plus_stored(self, grad: Tensor) -> Tensor:
        """Returns `scale` × `stored` + `grad` on the device. What is stored comes in a slot at a time."""
        total, link = torch.empty_like(grad), self._pinned.link
        ring, size = self._mover.resources.staging.ring(link), min(grad.nbytes, staging.SLOT_BYTES)
        ring.reserve(size)
        calls: list[Call] = [partial(link.inward.wait_event, self._pinned.written)]
        pieces = (flat(each, torch.uint8).split(size) for each in (self._pinned.values, grad, total))
        for stored, new, out in zip(*pieces, strict=True):
            slot = ring.next_slot()
            old = slot.memory[: len(stored)].view(grad.dtype)
            add: Call = partial(torch.add, old, new.view(grad.dtype), out=out.view(grad.dtype))
            transfer = staging.Transfer(stored, offset=0, comes_back=False)
            calls += ring.through(slot, [transfer], [*self.calls_to_scale(old), add])
        run_calls(calls)
        return total

    @torch.inference_mode(False)
    @torch.no_grad()
    def on_device(self) -> Tensor:
        """Returns its whole value, for a step in backward."""
        self._check_memory_is_its_own()
        self.scale_for_a_step()  # only to note the use: `_plus_stored` applies the scale
        pinned, total = self._pinned, self.arrived
        if total is None:
            total = torch.zeros(pinned.shape, dtype=pinned.dtype, device=pinned.link.device)
        with self._mover.lock:
            return total if self.stored is None else self._plus_stored(total.resolve_conj().resolve_neg().contiguous())

    def for_a_step(self) -> tuple[Tensor, Tensor]:
        """Returns the pinned tensor, which the inward stream may then read, and its sum of squares."""
        self.store()
        pinned = self._pinned
        if self.stored is None:
            pinned.link.wait()
            run_calls([pinned.values.zero_, self.call_to_set(stored=pinned.values, _squares=self.zero_norm())])
        pinned.link.inward.wait_event(pinned.written)
        return pinned.values, self._squares

    def _stored_norm(self, order: float) -> Tensor:
        self.store()
        if self.stored is None:
            return self.zero_norm()
        if order == 2:
            return self._squares.sqrt()
        self._pinned.link.wait()
        norms = torch_compat.norm_of_each(list(self.stored.view(-1).split(_NORM_PIECE)), order)
        return torch.linalg.vector_norm(norms, order).to(self.device)


class OnHost(Gradients):
    """Moves gradients to the host. Small and sparse ones stay in `.grad`, unless their weights are offloaded."""

    moves_gradients = True

    def __init__(self, config: Config, resources: Resources) -> None:
        super().__init__()
        self._config, self._mover = config, _Mover(resources)
        self._pinned: dict[int, _Pinned] = {}  # by the parameter's id
        self._in_a_step: list[HostWeight] = []
        self._is_checked = self._has_room = False

    def takes(self, param: Tensor) -> bool:
        return self._config.offload == "all" or host_weight(param) is not None

    def set_params(self, params: Sequence[Tensor]) -> None:
        super().set_params(params)
        for key in self._pinned.keys() - set(map(id, params)):
            del self._pinned[key]
        for weight in filter(None, map(host_weight, params)):
            weight.owner = partial(hooks.owner_of, weight.param)

    def transforms(self, layout: Layout) -> tuple[Transform, ...]:
        return (transforms.ApplyScale(), transforms.UseMeasuredSquares()) if layout.gradient_on_host else ()

    def receive(self, param: Tensor, grad: Tensor) -> None:
        """Takes the gradient of an offloaded weight, which `.grad` could not hold on another device."""
        with self._mover.lock:
            self._hold(param, grad.dtype)
            param.grad.held.add(grad)  # type: ignore[union-attr]

    def on_gradient(self, param: Tensor) -> None:
        with self._mover.lock:
            if (held := self._take_from_grad(param)) is not None and not hooks.has_listener(param):
                self._check_room_once()
                held.store()

    def _take_from_grad(self, param: Tensor) -> HostGradient | None:
        """Returns the parameter's gradient if it is one that moves, and leaves a placeholder in `.grad`."""
        grad = param.grad
        if grad is None or not self.takes(param) or host.link_to(device_of(param)) is None:
            return None
        self._check_once()
        if host_weight(param) or not grad.is_sparse:
            self._hold(param, grad.dtype)
        return held if isinstance(held := held_by(param.grad), HostGradient) else None

    def _hold(self, param: Tensor, dtype: torch.dtype) -> None:
        if isinstance(held_by(param.grad), HostGradient) or not can_be_held(param.grad):
            return
        layout = Layout(param, offload=self._config.offload)
        if layout.link is None or not layout.gradient_on_host:
            return
        pinned = self._pinned.get(id(param))
        if pinned is None or (pinned.link, pinned.shape, pinned.dtype) != (layout.link, param.shape, dtype):
            self._mover.resources.staging.ring(layout.link)  # so that the optimizer waits for this link's copies
            pinned = self._pinned[id(param)] = _Pinned(layout.link, param.shape, dtype)
        hold(param, HostGradient(pinned, self._mover))

    def _trained(self) -> list[Tensor]:
        return [param for param in self._params.values() if is_trained(param)]

    def _check_once(self) -> None:
        if self._is_checked:
            return
        if any(map(torch_compat.is_dtensor, self._trained())):
            raise RuntimeError(
                "offload='all' takes each gradient out of .grad, but FSDP2 or tensor parallelism needs it there: use "
                "offload='state'"
            )
        check_no_later_reader(self._trained(), self._config, "offload='all'", "Use offload='state'")
        self._is_checked = True

    def _check_room_once(self) -> None:
        if not self._has_room:
            offload = self._config.offload
            moving = (param for param in self._trained() if Layout(param, offload=offload).gradient_on_host)
            host.check_room(sum(param.nbytes for param in moving))
            self._has_room = True

    def read(self, tensors: Tensors, members: Sequence[int] | None) -> None:
        scales, squares = {}, {}
        for index in range(len(tensors.keys)) if members is None else members:
            param = tensors.keys[index]
            with self._mover.lock:
                held = self._take_from_grad(param)  # it may have been assigned, or have come before the hook
            tensors.grads[index] = param.grad
            if held is None:
                continue
            if members is not None:  # a step in backward
                tensors.grads[index] = held.on_device()
            else:
                self._check_room_once()
                tensors.grads[index], squares[index] = held.for_a_step()
                scales[index] = held.scale_for_a_step()
            if weight := host_weight(param):
                self._in_a_step.append(weight)
                weight.lend()
        transforms.send(transforms.SCALE, scales, len(tensors.keys), self._mover.resources)
        transforms.send(transforms.SQUARES, squares, len(tensors.keys), self._mover.resources)
        self._mover.free_all()

    def release(self) -> None:
        while self._in_a_step:
            self._in_a_step.pop().take_back()
