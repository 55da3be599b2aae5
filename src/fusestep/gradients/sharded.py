"""`Zero`'s gradients: a step reads only this rank's shard of each."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.gradients import hooks, transforms
from fusestep.gradients.reducer import Progress, reducer_for
from fusestep.gradients.source import Gradients
from fusestep.language.kinds import Op
from fusestep.options.transform import Transform
from fusestep.runtime.params import Tensors
from fusestep.runtime.resources import Resources
from fusestep.sharding.groups import all_reduce
from fusestep.sharding.parameters import ParamShard
from fusestep.state.layout import Layout, home_device
from fusestep.state.validation import dense

_SAMPLES = 63  # of each gradient, that the ranks compare beside its norm
_TOLERANCE = 1e-3  # of that norm


class _Sharded(Gradients):
    def __init__(self, shard_of: Callable[[Tensor], ParamShard], group: Any) -> None:
        super().__init__()
        self._shard_of, self._group = shard_of, group
        self._lent: list[ParamShard] = []

    def _as_dtensor(self, param: Tensor, local: Tensor) -> Tensor:
        self._lent.append(self._shard_of(param))
        return self._lent[-1].wrap_gradient(local)

    def release(self) -> None:
        while self._lent:
            self._lent.pop().drop_gradient()


class Averaged(_Sharded):
    """Stage 1: whole in `.grad`, where other code has averaged them."""

    _checked: Collection[int] = ()  # the ids of the parameters that were trained at the last check

    def set_params(self, params: Sequence[Tensor]) -> None:
        super().set_params(params)
        # On some ranks, a later parameter may get the id of one that is gone. They would skip the others' all-reduce.
        self._checked = set(map(id, params)).intersection(self._checked)

    def read(self, tensors: Tensors, members: Sequence[int] | None) -> None:
        grads = [None if param.grad is None else dense(param.grad.detach()) for param in tensors.keys]
        trained = {id(param) for param in tensors.keys if param.requires_grad}
        needs_check = self._group.size() > 1 and not trained.issubset(self._checked)  # DDP ignores later parameters
        if needs_check and self._check_equal(grads, home_device(tensors.keys)):
            self._checked = trained
        for index, (param, grad) in enumerate(zip(tensors.keys, grads, strict=True)):
            if grad is not None:
                tensors.grads[index] = self._as_dtensor(param, self._shard_of(param).of(grad))

    def _check_equal(self, grads: list[Tensor | None], device: torch.device) -> bool:
        """Refuses gradients that differ between ranks, and returns whether it could tell. It waits for the GPU."""
        own = torch.zeros(len(grads), 1 + _SAMPLES, dtype=torch.float64, device=device)
        for row, grad in zip(own, grads, strict=True):
            if grad is not None and grad.numel():
                samples = grad.flatten()[:: math.ceil(grad.numel() / _SAMPLES)].real
                row[0], row[1 : 1 + len(samples)] = torch_compat.norm_of_each([grad])[0], samples
        extremes = torch.stack([own, -own]).nan_to_num(torch.inf, torch.inf, torch.inf)
        all_reduce(self._group, extremes, Op.AMAX)
        highest, lowest = extremes[0], -extremes[1]
        if not extremes.isfinite().all():
            return False
        if (highest - lowest > _TOLERANCE * highest[:, :1]).any():
            raise RuntimeError(
                "the ranks' gradients differ, so at Zero's stage 1 each shard would learn from one rank's data. Wrap "
                "the model in DistributedDataParallel, again after unfreezing parameters, and run the last backward() "
                "outside no_sync(); or use stage=2, which averages them itself"
            )
        return bool(highest.any())


class Reduced(_Sharded):
    """Stage 2: reduce-scattered as they arrive."""

    moves_gradients = True
    gives_way = False  # a clip would then see only this rank's gradients

    def __init__(
        self, shard_of: Callable[[Tensor], ParamShard], group: Any, dtype: torch.dtype, resources: Resources
    ) -> None:
        super().__init__(shard_of, group)
        self._dtype, self._resources = dtype, resources
        self._reducer = reducer_for(group)
        self._slots: dict[int, int] = {}  # the reducer's, by the parameter's id
        weakref.finalize(self, self._reducer.unregister, self._slots.values())

    def set_params(self, params: Sequence[Tensor]) -> None:
        super().set_params(params)
        self._reducer.unregister([self._slots.pop(key) for key in self._slots.keys() - set(map(id, params))])
        for param in params:
            if id(param) not in self._slots:
                self._slots[id(param)] = self._reducer.register(param, partial(self._shard_of, param), self._dtype)

    def transforms(self, layout: Layout) -> tuple[Transform, ...]:
        return (transforms.ApplyScale(),)

    def on_gradient(self, param: Tensor) -> None:
        self._reducer.take(self._slots[id(param)])

    def read(self, tensors: Tensors, members: Sequence[int] | None) -> None:
        if any(hooks.owner_of(param) not in (self, None) for param in tensors.keys):
            raise RuntimeError("a newer Zero at stage 2 has taken over this one's parameters: step that one")
        for param in tensors.keys:
            self.on_gradient(param)  # it may have been assigned, or have come before the hook
        self._reducer.finish(Progress.STEPPING)
        scales = {}
        for index, (param, weight) in enumerate(zip(tensors.keys, tensors.weights, strict=True)):
            if (held := self._reducer.held(self._slots[id(param)])) is None:
                continue
            stored = held.stored
            if stored is None:
                dtype = torch.promote_types(param.dtype, torch.float32)
                stored = torch.zeros_like(torch_compat.local(weight), dtype=dtype)
            tensors.grads[index], scales[index] = self._as_dtensor(param, stored), held.scale_for_a_step()
        transforms.send(transforms.SCALE, scales, len(tensors.keys), self._resources)
