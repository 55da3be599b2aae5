"""The one registry of gradient hooks. A parameter has at most one hook of ours, which calls all who need it."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from fusestep import torch_compat


class _Hook:
    def __init__(self, param: Tensor) -> None:
        self.owner: weakref.ref[Any] | None = None  # the `Gradients` that moves its gradient
        self.listeners: list[Callable[[Tensor], None]] = []
        self._key = id(param)
        # A frozen parameter gets its hook too, or its first gradient after unfreezing would be missed.
        is_trained = param.requires_grad
        try:
            self._handle = param.requires_grad_().register_post_accumulate_grad_hook(self.run)
        finally:
            param.requires_grad_(is_trained)

    @torch_compat.opaque_to_compile
    def run(self, param: Tensor) -> None:
        if (owner := owner_of(param)) is not None:
            owner.on_gradient(param)
        for listener in self.listeners:
            listener(param)

    def remove_if_unused(self) -> None:
        if self.owner is None and not self.listeners and _hooks.get(self._key) is self:
            del _hooks[self._key]
            self._handle.remove()


_hooks: weakref.WeakValueDictionary[int, _Hook] = weakref.WeakValueDictionary()  # by the id of the parameter


def _hook_of(param: Tensor) -> _Hook:
    if id(param) not in _hooks:
        _hooks[id(param)] = _Hook(param)
    torch_compat.reattach_hooks(param)
    return _hooks[id(param)]


def owner_of(param: Tensor) -> Any:
    hook = _hooks.get(id(param))
    return None if hook is None or hook.owner is None else hook.owner()


def set_owner(param: Tensor, owner: weakref.ref[Any]) -> None:
    if torch.nn.parameter.is_lazy(param):
        return
    if param.is_leaf and (param.is_floating_point() or param.is_complex()) and not param.is_inference():
        _hook_of(param).owner = owner


def remove_owner(params: Iterable[Tensor], owner: weakref.ref[Any]) -> None:
    for param in params:
        if (hook := _hooks.get(id(param))) is not None and hook.owner is owner:
            hook.owner = None
            hook.remove_if_unused()


def add_listener(param: Tensor, listener: Callable[[Tensor], None]) -> None:
    """Has the listener called with the parameter whenever it gets a gradient, after its owner."""
    _hook_of(param).listeners.append(listener)


def has_listener(param: Tensor) -> bool:
    return id(param) in _hooks and bool(_hooks[id(param)].listeners)


def remove_listener(params: Iterable[Tensor], listener: Callable[[Tensor], None]) -> None:
    for param in params:
        if (hook := _hooks.get(id(param))) is not None:
            hook.listeners = [each for each in hook.listeners if each != listener]
            hook.remove_if_unused()
