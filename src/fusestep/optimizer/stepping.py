"""An optimizer's step, and what a step reports."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar, overload

import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.offload import host
from fusestep.offload.weights import host_weight
from fusestep.optimizer.base import BaseOptimizer
from fusestep.runtime.explain import explain
from fusestep.state.layout import home_device
from fusestep.state.store import tensors_in
from fusestep.step.groups import trained_indices

_Loss = TypeVar("_Loss")


class Stepping(BaseOptimizer):
    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        return torch_compat.unless_unobserved(torch.optim.Optimizer.profile_hook_step(func), func, Stepping._is_done)

    def _is_done(self, closure: object = None, **_: object) -> bool:
        """Tells whether `step_in_backward()` has left a call of `step()` nothing to do."""
        return closure is None and self._in_backward.has_stepped and all(p.grad is None for p in self._params())

    @overload
    def step(self, closure: None = None, *, grad_scale: float | Tensor | None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], _Loss], *, grad_scale: float | Tensor | None = None) -> _Loss: ...

    def step(self, closure: Callable[[], Any] | None = None, *, grad_scale: float | Tensor | None = None) -> Any:
        """Updates every parameter that has a gradient, and returns what `closure` returned.

        Gradients count as divided by `grad_scale`, a number or a device scalar. They are never written to.
        """
        loss = None if closure is None else self._run_closure(closure)
        take_step = self._take_opaque_step if torch_compat.is_inside_compile() else self._take_step
        take_step(grad_scale, getattr(self, "grad_scale", None), getattr(self, "found_inf", None))
        return loss

    @torch.enable_grad()
    def _run_closure(self, closure: Callable[[], _Loss]) -> _Loss:
        try:
            self._in_backward.is_in_a_closure = True
            return closure()
        finally:
            self._in_backward.is_in_a_closure = False

    def _take_step(self, *scales: object) -> None:
        self._in_backward.check_outside()
        if not self._is_done():
            self._step_strategy.run_update(partial(self._stepper.step, self.param_groups, self._tensors(), *scales))
        self._in_backward.has_stepped = False

    _take_opaque_step = torch_compat.opaque_to_compile(_take_step)  # which adds a tenth to a small step

    @torch_compat.opaque_context
    def step_in_backward(self, *, grad_scale: float | Tensor | None = None) -> Iterator[None]:
        """A whole step. During a backward pass inside it, parameters are updated and their gradients freed.

        Whatever still has a gradient is updated on the way out. A backward pass outside it only accumulates.
        """
        self._in_backward.check_outside()
        runs_hooks = not self._in_backward.is_in_a_closure
        self._in_backward.prepare(self._stepper.begin(self.param_groups, self._tensors(), grad_scale))
        if runs_hooks:
            torch_compat.run_step_hooks(self, "pre")
        step = self._stepper.begin(self.param_groups, self._tensors(), grad_scale)  # a hook may have edited the groups
        yield from self._in_backward.run(step, knows_scale=grad_scale is not None)
        if runs_hooks:
            torch_compat.run_step_hooks(self, "post")

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        if self._step_strategy.gradients.moves_gradients:  # a backward pass comes next, and must find the hooks
            self._follow_params()

    def init_state(self) -> None:
        """Creates all state now, at step 0. Otherwise a parameter's state appears with its first gradient."""
        self._stepper.init_state(self.param_groups, self._tensors())

    def share_memory(self) -> None:
        """Creates all state and moves it to shared memory, for training in several processes."""
        if any(host_weight(p) or (self._config.offload and host.link_to(p.device)) for p in self._params()):
            raise RuntimeError("pinned memory cannot be shared between processes: do not offload state or weights")
        self._stepper.init_state(self.param_groups, self._tensors(), sharing=True)
        for param in self._params():
            for value in self.state[param].values():
                for tensor in tensors_in(value):
                    tensor.share_memory_()

    @property
    def grad_norm(self) -> Tensor | None:
        """The last global norm, unscaled and before any clip: a float64 scalar on the device.

        It includes the gradients that were skipped. None unless `max_grad_norm` or `skip_nonfinite` is set.
        """
        if not self._config.reports_norm:
            return None
        if not self._stepper.reports:
            return torch.zeros((), dtype=torch.float64, device=home_device(self._params()))
        return self._stepper.reports["grad_norm"].clone()

    @property
    def skipped_steps(self) -> Tensor:
        """On how many steps anything was skipped, since construction: an int64 scalar on the device."""
        if (skipped := self._stepper.skipped) is None:
            return torch.zeros((), dtype=torch.int64, device=home_device(self._params()))
        return skipped.to(torch.int64, copy=True)

    @property
    def tensor_norms(self) -> dict[str, Tensor] | None:
        """The last step's L2 norms, as float64 vectors on the device in the order of the parameters.

        "grad" is unscaled and from before any clip. "update" and "weight" are of the master weights, the latter after
        the step and before it is rounded to the weight format. None unless `track_norms` is set.
        """
        return self._stepper.norms.read(self._params()) if self._stepper.norms else None

    def explain(self) -> str:
        """Describes the buckets, their stages and back ends, the bytes held and moved, and the generated kernels."""
        tensors = self._tensors()
        for index, (param, weight) in enumerate(zip(tensors.keys, tensors.weights, strict=True)):
            if param is weight and param.grad is not None and param.grad.is_sparse:  # which has kernels of its own
                tensors.grads[index] = param.grad
        params = map(self._stepper.describer(self.param_groups, tensors).param, trained_indices(tensors.keys))
        return explain(self._algorithm_name, list(params), self._stepper.resources.selector, self._stepper.plan)
