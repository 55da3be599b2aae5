"""Where a step gets its gradients from."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

from torch import Tensor

from fusestep.gradients import hooks
from fusestep.options.transform import Transform
from fusestep.runtime import guard
from fusestep.runtime.params import Tensors
from fusestep.state.layout import Layout


class Gradients:
    """Leaves gradients in `.grad`. A subclass may move them from there as they arrive, and leave placeholders."""

    moves_gradients = False
    gives_way = True  # to any optimizer that is made or used after its own, which a scheduler may be keeping alive

    def __init__(self) -> None:
        self._params: dict[int, Tensor] = {}
        self._reference = weakref.ref(self)
        weakref.finalize(self, hooks.remove_owner, self._params.values(), self._reference)

    def set_params(self, params: Sequence[Tensor]) -> None:
        """Takes over the parameters' gradients, and gives up those of parameters that are gone."""
        gone = self._params.keys() - set(map(id, params))
        hooks.remove_owner([self._params.pop(key) for key in gone], self._reference)
        for param in params:
            owner = hooks.owner_of(param)
            if not self.takes(param):
                if owner is not None and owner.gives_way:
                    hooks.remove_owner([param], owner._reference)
            elif owner in (None, self) or owner.gives_way or id(param) not in self._params:
                hooks.set_owner(param, self._reference)
                self._params[id(param)] = param

    def takes(self, param: Tensor) -> bool:
        """Tells whether it must hear of this parameter's gradient."""
        return self.moves_gradients

    def on_gradient(self, param: Tensor) -> None:
        """Moves a gradient that backward has just put in `.grad`, or added to it."""

    def transforms(self, layout: Layout) -> tuple[Transform, ...]:
        """Returns what a parameter's update needs in order to use the gradient that `read` gives."""
        return ()

    def read(self, tensors: Tensors, members: Sequence[int] | None) -> None:
        """Fills in `tensors.grads`, for these indices or all."""
        if members is None:
            guard.read_gradients(tensors.keys, tensors.grads)
            return
        for index in members:
            tensors.grads[index] = tensors.keys[index].grad

    def release(self) -> None:
        """Lets go of what `read` gave, once the kernels have been launched."""
