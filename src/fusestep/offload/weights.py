"""A parameter that lives in pinned host memory, and its copy on the device while a block needs it."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from fusestep import torch_compat
from fusestep.backends.interface import run_calls
from fusestep.language.inputs import Role
from fusestep.offload.casts import CachedCasts
from fusestep.offload.host import HostLink

_by_id: weakref.WeakValueDictionary[int, HostWeight] = weakref.WeakValueDictionary()  # of a parameter or its stand-in


def host_weight(param: object) -> HostWeight | None:
    """Returns what `offload_weights` keeps for a parameter or its stand-in, unless that has been moved since."""
    weight = _by_id.get(id(param)) if _by_id else None  # a miss raises inside `get`, which is slow
    return weight if weight is not None and weight.param.is_cpu else None


def stand_in_of(param: object) -> Parameter | None:
    """Returns the leaf that has an offloaded parameter's place in autograd's graphs, if it takes a gradient."""
    weight = host_weight(param)
    stand_in = weight.leaf if weight is not None and weight.param is param else None
    return stand_in if stand_in is not None and stand_in.requires_grad else None


def any_on_host() -> bool:
    return bool(_by_id)


def device_of(param: Tensor) -> torch.device:
    """Returns where a parameter is computed with and updated."""
    weight = host_weight(param)
    return torch_compat.local(param).device if weight is None else weight.link.device


class StandIn(Parameter):
    """What a block has as its weight. Its `.data` shares its version counter, so a write through that is noticed."""

    data: Any = property(Tensor.detach, Tensor.data.__set__)  # type: ignore[attr-defined]


class HostWeight:
    """The parameter itself never moves. A block computes with its stand-in, a leaf whose data is the copy."""

    def __init__(self, param: Parameter, link: HostLink) -> None:
        self.param, self.link = param, link
        self.copy: Tensor | None = None  # on the device
        self.lent: Tensor | None = None  # the copy, while a step may update it in the place of one that it streams
        self.owner: Callable[[], Any] = lambda: None  # gives the `Gradients` that takes its gradient
        self.casts = CachedCasts()
        self.leaf: StandIn | None = None  # its stand-in
        self._leaf_version = 0  # the stand-in's version when the parameter last had its values
        self._copied_at: object = None  # the version and the address of the parameter when it was copied
        self._stream: Any = None  # whose allocation the copy is
        self._arrived, self._written = link.event(), link.event()
        self._pinned_as: object = None
        self._strides: tuple[int, ...] = ()
        self.pin()
        _by_id[id(param)] = self

    def pin(self) -> None:
        """Moves its values to contiguous pinned memory, unless they are there. Its copies keep its strides."""
        param = self.param
        if self._pinned_as == (param.data_ptr(), param.shape, param.stride()):
            return
        self._strides = torch.empty_like(param, device="meta").stride()
        if not (param.is_cpu and param.is_contiguous() and self.link.is_pinned(param)):
            with torch.inference_mode(False):
                param.data = self.link.zeros(param.shape, param.dtype, Role.WEIGHT).copy_(param.detach())
        self._pinned_as = param.data_ptr(), param.shape, param.stride()

    @property
    def _is_up_to_date(self) -> bool:
        return self.copy is not None and self._copied_at == (torch_compat.version(self.param), self.param.data_ptr())

    def fetch(self) -> None:
        """Starts to copy it to the device, unless it is there or on its way."""
        if self._is_up_to_date:
            return
        self.release()
        self.pin()
        param, link = self.param, self.link
        with torch.inference_mode(False):
            copy = torch.empty_strided(param.shape, self._strides, dtype=param.dtype, device=link.device)
        self._stream = link.current()
        link.ahead.wait_stream(self._stream)  # whose kernels may have used this memory
        link.ahead.wait_event(self._written)
        note = partial(vars(self).update, copy=copy, _copied_at=(torch_compat.version(param), param.data_ptr()))
        run_calls([*link.copies(link.ahead, [(copy, param.detach())]), partial(self._arrived.record, link.ahead), note])

    def on_device(self) -> Tensor:
        """Returns the copy, which the current stream may use from now on."""
        self.fetch()
        assert self.copy is not None
        current = self.link.current()
        current.wait_event(self._arrived)
        if current != self._stream:
            self.copy.record_stream(current)
        return self.copy

    def stand_in(self) -> Parameter:
        """Returns the leaf, whose data is the copy. It is always the same, so that autograd adds up its gradients."""
        param, copy, stand_in = self.param, self.on_device(), self.leaf
        with torch.inference_mode(False):
            if stand_in is None or (stand_in.dtype, stand_in.shape) != (param.dtype, param.shape):
                stand_in = self._new_stand_in(copy)
            stand_in.data = copy
            stand_in.requires_grad_(param.requires_grad)
        torch_compat.follow_grad_dtype(stand_in, param)
        self.casts.restore(copy)
        return stand_in

    def _new_stand_in(self, copy: Tensor) -> StandIn:
        can_be_trained = copy.is_floating_point() or copy.is_complex()
        stand_in = StandIn(copy, requires_grad=can_be_trained)
        if can_be_trained:
            stand_in.register_post_accumulate_grad_hook(partial(_pass_gradient_on, self.param))
        # Code that has kept the stand-in past its block's turn gets NaNs.
        self._nans = copy.new_full((), math.nan if can_be_trained else 0).expand(copy.shape)
        self._leaf_version = torch_compat.version(stand_in)
        _by_id.pop(id(self.leaf), None)
        self.leaf, _by_id[id(stand_in)] = stand_in, self
        return stand_in

    def note_cast(self) -> None:
        if self.leaf is not None and self.copy is not None:
            self.casts.note(self.leaf)

    def take_edits(self) -> None:
        """Gives the parameter what a forward has written to the stand-in, as an embedding's `max_norm` does."""
        leaf, copy = self.leaf, self.copy
        if leaf is None or copy is None or leaf.data_ptr() == self._nans.data_ptr():
            return
        was_assigned = leaf.data_ptr() != copy.data_ptr()  # to its `.data`
        if not was_assigned and torch_compat.version(leaf) == self._leaf_version:
            return
        if (leaf.shape, leaf.dtype) != (copy.shape, copy.dtype):
            self.leaf = None
            raise RuntimeError(
                f"a block's forward gave its offloaded {copy.dtype} weight of shape {tuple(copy.shape)} another shape "
                "or dtype. Do that outside the forward, or leave the block out of blocks="
            )
        with torch_compat.without_modes():
            self.link.wait()
            self.param.data.copy_(leaf.detach())
            if was_assigned:
                copy.data.copy_(leaf.detach())
        self._leaf_version = torch_compat.version(leaf)

    def release(self) -> None:
        """Lets go of the copy. Its memory may be used again once the copies to it and from it have ended."""
        if self.copy is None:
            return
        self._stream.wait_event(self._arrived)
        self._stream.wait_event(self._written)
        if self.leaf is not None:
            self.leaf.data = self._nans
        self.casts.release()
        self.copy = None

    def lend(self) -> None:
        """Begins a step, which then need not copy it in. Outside backward, the user may have written to it unseen."""
        self.pin()
        is_in_backward = torch_compat.backward_id() is not None
        is_usable = is_in_backward and self._is_up_to_date and self.copy is not None and self.copy.is_contiguous()
        self.lent = self.on_device() if is_usable else None

    def take_back(self) -> None:
        """Ends a step, whose copies back to the host have been started."""
        self._written.record(self.link.outward)
        self.lent = None


@torch_compat.opaque_to_compile
def _pass_gradient_on(param: Parameter, stand_in: Tensor) -> None:
    """Gives the parameter its stand-in's gradient, and runs its hooks as autograd would."""
    grad, stand_in.grad = stand_in.grad, None
    if grad is None:
        return
    weight = _by_id.get(id(param))  # it is gone if the block has run with other parameters since
    grad = torch_compat.through_gradient_hooks(param, grad)
    if weight is not None and (owner := weight.owner()) is not None:
        owner.receive(param, grad)
    elif param.grad is None:  # no fusestep optimizer has it, so it gets an ordinary gradient
        order = torch.preserve_format if grad.is_sparse else torch.contiguous_format
        param.grad = grad.to(param.device, memory_format=order, copy=True)
    else:
        param.grad.add_(grad.to(param.device))
    torch_compat.run_post_accumulate_hooks(param)
