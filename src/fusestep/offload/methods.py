"""Replacements for the `forward` and `_apply` of some modules, once a model's weights are offloaded."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fusestep import torch_compat
from fusestep.offload.prefetcher import ForwardCall, Prefetcher
from fusestep.offload.weights import StandIn, host_weight


class Method:
    """Replaces a method on one module. It does not keep that alive, and is copied and pickled with it."""

    name: ClassVar[str]

    def __init__(self, module: nn.Module, prefetcher: Prefetcher, index: int | None, earlier: Any = None) -> None:
        """`earlier` is the module's own attribute of that name, if it had one."""
        self._module, self._prefetcher, self._index, self._earlier = weakref.ref(module), prefetcher, index, earlier

    @classmethod
    def install(cls, module: nn.Module, prefetcher: Prefetcher, index: int | None = None) -> None:
        vars(module)[cls.name] = cls(module, prefetcher, index, vars(module).get(cls.name))

    @staticmethod
    def uninstall_all(module: nn.Module) -> None:
        for name, method in list(vars(module).items()):
            if not isinstance(method, Method):
                continue
            if method._earlier is None:
                del vars(module)[name]
            else:
                vars(module)[name] = method._earlier

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        module = self._module()
        return self._earlier or getattr(type(module), self.name).__get__(module)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._module(), self._prefetcher, self._index, self._earlier)


def _call(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Gives torch.compile a frame in which to start again. It would not start in a forward of torch.nn's."""
    return function(*args, **kwargs)


class Forward(Method):
    """The forward of a block or, with no index, of a module that calls blocks. It tells the prefetcher of each call."""

    name = "forward"

    @torch_compat.skipped_by_compile
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = ForwardCall(self._index, layer_forward=LayerForward, is_a_layer=isinstance(self, LayerForward))
        module = self._module()
        try:
            with self._prefetcher.begin(call):
                if self._earlier is None:  # a bound method would be compiled once for each block
                    result = _call(type(module).forward, (module, *args), kwargs)  # type: ignore[union-attr]
                else:
                    result = _call(self._earlier, args, kwargs)
            if self._index is not None:
                result = _without_stand_ins(result)
            call.has_returned = True
            self._prefetcher.end(call)
        except BaseException:  # unlike `finally`, this also completes an `end` that was interrupted
            call.has_returned = False
            self._prefetcher.end(call)
            raise
        if self._index is not None:
            _watch_outputs(result, (args, kwargs), self._prefetcher, self._index)
        return result


class LayerForward(Forward):
    """The forward of a block's layer that is called from outside the block."""


@torch_compat.opaque_to_compile
def _without_stand_ins(result: Any) -> Any:
    """Puts a view in the place of a weight that a block returns. That keeps its values past the block's turn."""
    if type(result) is Tensor or not any(isinstance(each, StandIn) for each in torch_compat.leaves(result)):
        return result
    return torch_compat.mapped(lambda each: each.view_as(each) if isinstance(each, StandIn) else each, result)


@torch_compat.opaque_to_compile
def _watch_outputs(result: Any, inputs: Any, prefetcher: Prefetcher, index: int) -> None:
    """Announces the block's backward even to an autograd function that holds a weight without saving it."""
    if torch.is_grad_enabled():
        given = set(map(id, torch_compat.leaves(inputs)))
        places = prefetcher.blocks[index].places
        for output in torch_compat.leaves(result):
            if isinstance(output, Tensor) and output.grad_fn is not None and id(output) not in given:
                output.grad_fn.register_prehook(lambda _: prefetcher.backward(index, places))


class BlocksApply(Method):
    """A block's `_apply`, which `to()`, `cuda()` and the like go through. They may cast a weight, but not move it."""

    name = "_apply"

    def __call__(self, convert: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        assert self._index is not None
        block = self._prefetcher.blocks[self._index]
        block.is_listed = False
        self._prefetcher.list_weights(block)
        staying = [each for weight in block.weights for each in (weight.param, weight.param.grad)]
        return self.__wrapped__(partial(_without_moving, convert, {*map(id, staying)}), *args, **kwargs)


def _without_moving(convert: Callable[[Tensor], Tensor], staying: set[int], tensor: Tensor) -> Tensor:
    """Converts a tensor, but leaves it on the host if its id is in `staying`. A sample shows what `convert` does."""
    if id(tensor) not in staying:
        return convert(tensor)
    sample = convert(torch.empty((2,) * tensor.dim(), dtype=tensor.dtype, device="cpu"))
    if sample.is_cpu or sample.is_meta:
        return convert(tensor)
    if not sample.is_contiguous() and host_weight(tensor):
        channels_last = torch.channels_last if tensor.dim() == 4 else torch.channels_last_3d
        return tensor.to(sample.dtype, memory_format=channels_last)
    return tensor.to(sample.dtype)
