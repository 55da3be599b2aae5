"""What `.grad` holds while the gradient waits elsewhere. It has no memory, and any use that needs some raises."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.gradients.held import DroppedGradient, HeldGradient
from fusestep.state.layout import gradient_dtype
from fusestep.state.strides import is_dense
from fusestep.state.validation import dense

aten = torch.ops.aten


class Placeholder(Tensor):
    held: HeldGradient
    __torch_function__ = torch_compat.NO_TORCH_FUNCTION

    def __new__(cls, held: HeldGradient, like: Tensor, dtype: torch.dtype, device: torch.device) -> Placeholder:
        strides = like.stride() if is_dense(like) else None  # as autograd lays a gradient out
        placeholder = torch_compat.tensor_without_memory(cls, like.shape, strides, dtype, device)
        placeholder.held = held
        return placeholder

    @classmethod
    @torch_compat.opaque_to_compile
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name = operation.overloadpacket
        if name in _FOR_LISTS:
            return _FOR_LISTS[name](*args, **(kwargs or {}))
        first, *others = [each for each in torch_compat.leaves((args, kwargs)) if isinstance(each, Placeholder)]
        if name not in _FOR_ONE or first is not args[0] or others:
            first.refuse(name.__name__)
        return _FOR_ONE[name](*args, **(kwargs or {}))

    def refuse(self, use: str) -> NoReturn:
        raise RuntimeError(
            f"fusestep: {use} cannot work on this .grad, which is a placeholder, because {self.held.whereabouts}. It "
            "takes only add_, zero_, norm, and mul_ or div_ by a scalar. To clamp or skip gradients, pass "
            "max_grad_value or skip_nonfinite. To use another optimizer, delete this one and its schedulers, and call "
            f"zero_grad(). For anything else, {self.held.alternative}"
        )

    # These reach the memory with no operator.

    def data_ptr(self) -> NoReturn:
        self.refuse("data_ptr")

    def numpy(self, *, force: bool = False) -> NoReturn:
        self.refuse("numpy")

    def tolist(self) -> NoReturn:
        self.refuse("tolist")

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        self.refuse("saving")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data" and value is not self:  # Module.to() assigns what `to()` has returned
            if not (self.held.is_spent and isinstance(held_by(value), DroppedGradient)):
                self.refuse("assigning to .data")
            self.held = value.held
        super().__setattr__(name, value)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<placeholder for a {self.dtype} gradient of shape {tuple(self.shape)}: {self.held.whereabouts}>"


def held_by(grad: object) -> HeldGradient | None:
    return grad.held if isinstance(grad, Placeholder) else None


def can_be_held(grad: Tensor | None) -> bool:
    """Tells whether `hold` would lose nothing. Another optimizer's placeholder must have been zeroed."""
    return not isinstance(grad, Placeholder) or grad.held.stored is None


def hold(param: Tensor, held: HeldGradient) -> None:
    """Moves what is in `.grad`, if anything, into `held`, and leaves a placeholder."""
    grad = param.grad
    values = grad.held.arrived if isinstance(grad, Placeholder) else grad
    if values is not None:
        held.add(values)
    with torch.inference_mode(False):
        placeholder = Placeholder(held, param, gradient_dtype(param) if grad is None else grad.dtype, param.device)
        # After backward(create_graph=True), differentiating its norm must raise, and not give zeros.
        param.grad = placeholder.requires_grad_(grad is not None and grad.requires_grad)


def _add(grad: Placeholder, other: Any, *, alpha: Any = 1) -> Tensor:
    is_like = isinstance(other, Tensor) and (other.shape, other.dtype) == (grad.shape, grad.dtype)
    is_autograds = torch_compat.backward_id() is not None
    if not (is_like and alpha == 1 and is_autograds):  # a user may change their tensor later
        zeros = torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device)
        other = zeros.add_(dense(other) if is_like else other, alpha=alpha)
    grad.held.add(other)
    return grad


def _scalar(grad: Placeholder, value: object) -> Tensor:
    if isinstance(value, numbers.Real):
        return torch.full((), float(value), dtype=torch.float64, device=grad.held.device)
    if not isinstance(value, Tensor) or value.numel() != 1 or value.is_complex():
        grad.refuse("scaling by anything but one real number")
    return value.detach().reshape(()).to(grad.held.device, torch.float64, copy=True)


def _multiply(grad: Placeholder, factor: object) -> Tensor:
    grad.held.multiply(_scalar(grad, factor))
    return grad


def _divide(grad: Placeholder, divisor: object, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is not None:
        grad.refuse("division with rounding")
    grad.held.multiply(1 / _scalar(grad, divisor))
    return grad


def _zero(grad: Placeholder) -> Tensor:
    grad.held.zero()
    return grad


def _norm(grad: Placeholder, order: float = 2, dims: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    if order <= 0 or keepdim or (dims and len(dims) < grad.dim()):
        grad.refuse("any norm but one of the whole tensor, of a positive order,")
    return grad.held.norm(float(order)).to(grad.device, (dtype or grad.dtype).to_real(), copy=True)


def _move(grad: Placeholder, *, dtype: Any = None, device: Any = None, **_: object) -> Tensor:
    if not grad.held.is_spent:
        grad.refuse("a copy to another device or dtype, before step() or zero_grad(),")
    return Placeholder(DroppedGradient(grad.held), grad, dtype or grad.dtype, device or grad.device)


def _detach(grad: Placeholder) -> Tensor:
    return Placeholder(grad.held, grad, grad.dtype, grad.device)


def _for_each(method: Callable[..., Tensor]) -> Callable[..., None]:
    def in_place(grads: Sequence[Tensor], *args: Any) -> None:
        for index, grad in enumerate(grads):
            method(grad, *(each[index] if isinstance(each, list) else each for each in args))

    return in_place


def _norms(grads: Sequence[Tensor], order: float = 2, dtype: Any = None) -> list[Tensor]:
    return [torch.linalg.vector_norm(grad, order, dtype=dtype) for grad in grads]


def _check_and_unscale(grads: Sequence[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    """Sets `found_inf` if a gradient is not finite, and unscales them all, for GradScaler."""
    for grad in grads:
        held = held_by(grad)
        is_finite = (grad if held is None else held.norm(2.0)).isfinite().all()
        found_inf.masked_fill_(~is_finite.to(found_inf.device), 1.0)
        grad.mul_(inverse_scale.reshape(()))


_FOR_ONE: dict[Any, Callable[..., Tensor]] = {
    aten.add_: _add,
    aten.mul_: _multiply,
    aten.div_: _divide,
    aten.zero_: _zero,
    aten.linalg_vector_norm: _norm,
    aten.detach: _detach,
    aten._to_copy: _move,
}
_FOR_LISTS: dict[Any, Callable[..., Any]] = {
    aten._foreach_mul_: _for_each(Tensor.mul_),
    aten._foreach_div_: _for_each(Tensor.div_),
    aten._foreach_zero_: _for_each(Tensor.zero_),
    aten._foreach_norm: _norms,
    aten._amp_foreach_non_finite_check_and_unscale_: _check_and_unscale,
}
