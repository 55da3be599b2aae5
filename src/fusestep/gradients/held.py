"""A gradient that waits outside `.grad`."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from functools import cache, partial

import torch
from torch import Tensor

from fusestep.backends.interface import run_calls
from fusestep.state.layout import scalar_device
from fusestep.state.validation import dense


@cache
def _one(device: torch.device) -> Tensor:
    return torch.ones((), dtype=torch.float64, device=device)


class HeldGradient(ABC):
    """The gradient behind a placeholder. Its value is `scale` × `stored` + `arrived`.

    Only its placeholder keeps it alive, so setting `.grad` to None discards it. It must not refer to the parameter:
    the garbage collector cannot see a cycle that runs through `.grad`.
    """

    whereabouts: str  # for errors: why it is not in `.grad`
    alternative: str  # and what would leave it there

    def __init__(self, device: torch.device) -> None:
        self.device = scalar_device(device)  # of its scale and its norms
        self.stored: Tensor | None = None  # None stands for zeros
        self.scale: Tensor | None = None  # a float64 scalar. Kernels apply it, so a clip touches no gradient
        self.arrived: Tensor | None = None  # whole, and on its way to being stored
        self._was_used = False  # by a step
        self._spans_steps = False  # more was added after that

    def add(self, grad: Tensor) -> None:
        """Keeps `grad` itself, and never writes to it: autograd may have given it to other parameters too."""
        self._spans_steps = self._was_used
        values = dense(grad.detach()).to(grad.dtype)
        self.arrived = values if self.arrived is None else self.arrived + values

    def multiply(self, factor: Tensor) -> None:
        """Scales it by a float64 scalar on its device, which nobody will change."""
        scale = factor if self.scale is None else self.scale * factor
        arrived = None if self.arrived is None else self.arrived * factor
        run_calls([self.call_to_set(scale=scale, arrived=arrived)])

    def zero(self) -> None:
        run_calls([self.call_to_set(stored=None, scale=None, arrived=None, _was_used=False, _spans_steps=False)])

    def norm(self, order: float) -> Tensor:
        """Returns the norm of its value, as a float64 scalar."""
        norm = self._stored_norm(order)
        return norm if self.scale is None else norm * self.scale.abs()

    @abstractmethod
    def _stored_norm(self, order: float) -> Tensor:
        """Stores what has arrived, and measures `stored`."""

    @property
    def is_spent(self) -> bool:
        """Whether it has nothing that a step has yet to use."""
        return self.arrived is None and (self.stored is None or (self._was_used and not self._spans_steps))

    def zero_norm(self) -> Tensor:
        return torch.zeros((), dtype=torch.float64, device=self.device)

    def scale_for_a_step(self) -> Tensor:
        """Notes that a step uses it, and returns its scale."""
        if self._spans_steps:
            warnings.warn(
                "These gradients include those of an earlier step, because zero_grad() was not called in between. "
                "fusestep adds them up, as torch.optim does, which is seldom meant",
                stacklevel=2,
            )
        self._was_used = True
        return _one(self.device) if self.scale is None else self.scale

    def call_to_set(self, **values: object) -> partial[None]:
        """Returns a native call that sets these attributes. An interruption must not come between two of them."""
        return partial(vars(self).update, values)

    def calls_to_scale(self, values: Tensor) -> list[partial[Tensor]]:
        """Returns the calls that apply the scale to stored values, before more are added to them."""
        if self.scale is None:
            return []
        # A scalar tensor would be rounded to the dtype of the values first.
        scale = self.scale.to(values.device, torch.promote_types(values.dtype, torch.float32))
        return [partial(values.mul_, scale.view([1] * values.dim()))]


class DroppedGradient(HeldGradient):
    """Takes the place of a spent gradient when the model is moved or cast, as trainers do once they have finished."""

    whereabouts = "the gradient was dropped when the model was moved or cast"
    alternative = "call zero_grad() first"

    def __init__(self, earlier: HeldGradient) -> None:
        super().__init__(earlier.device)
        self.stored = None if earlier.stored is None else torch.empty(0)
        self._was_used = True

    def _stored_norm(self, order: float) -> Tensor:
        if self.stored is not None or self.arrived is not None:
            raise RuntimeError(f"this .grad has no norm, because {self.whereabouts}: {self.alternative}")
        return self.zero_norm()
