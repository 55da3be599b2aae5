"""What a front end hands down: the tensors of a step and, when those have changed, a Param for each."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.backends.newton_schulz import dtypes_for
from fusestep.formats.base import Format
from fusestep.formats.encoding import encode
from fusestep.language.expr import Per
from fusestep.language.inputs import EMA, STEP, Name, Role
from fusestep.language.schedule import Schedule, schedule
from fusestep.language.update import Update, trace
from fusestep.runtime import aliasing, guard
from fusestep.runtime.hyperparameters import Settings
from fusestep.state.layout import PLAIN_FORMATS, Layout
from fusestep.state.schema import Schema
from fusestep.state.validation import gradient_problem, is_sparse


class Tensors(NamedTuple):
    """The lists have an item for each parameter. The runtime keeps nothing of this after the step."""

    weights: list[Tensor]
    grads: list[Tensor | None]  # the runtime may put copies in the place of some
    state: dict[Any, Any]
    keys: list[Any]  # of each parameter's entry in `state`

    def entry(self, index: int) -> Mapping[str, Any]:
        return self.state.get(self.keys[index]) or {}

    def stored(self, index: int, key: Name) -> Tensor:
        """The weights, or one tensor of their state."""
        return self.entry(index)[key] if isinstance(key, str) else self.weights[index]


@lru_cache(maxsize=1024)
def _encoded_update(settings: Settings, schema: Schema, gradient: Format, inner_dims: int, device_type: str) -> Update:
    rule = settings.rule
    keywords = dict(zip((*rule.keywords, STEP), settings.keywords, strict=False))
    update = trace(rule, keywords, settings.in_use, STEP in schema.formats, schema.plain.storage)
    for transform in settings.transforms:
        update = transform(update)
    noise_order: list[Name] = [Role.WEIGHT, *(state.name for state in rule.states)]
    return encode(update, {**schema.formats, Role.GRADIENT: gradient}, noise_order, inner_dims, dtypes_for(device_type))


class Param:
    """One parameter's layout, buffers and schedule. It holds no tensor, so it keeps no memory alive."""

    def __init__(
        self, index: int, group: int, name: str, layout: Layout, settings: Settings, schema: Schema, grad: Any
    ) -> None:
        """`grad` is the gradient or, if there is none yet, the dtype that it is likely to have."""
        self.index, self.group, self.name = index, group, name
        self.layout, self.settings, self.schema = layout, settings, schema
        if not isinstance(grad, torch.dtype) and (problem := gradient_problem(grad, layout)):
            raise self.error(problem)
        self.grad_dtype: torch.dtype = getattr(grad, "dtype", grad)
        self.sparse = isinstance(grad, Tensor) and is_sparse(grad)
        if self.sparse and settings.rule.ignores_zeros is None:
            raise RuntimeError(
                f"{settings.owner} does not support sparse gradients, and {name} has one. "
                "Build the embedding with sparse=False, or give it to SGD or Adagrad"
            )
        self.schedule = self.scheduled(writes_early=False)
        if schema.noisy or self.schedule.matrix_ops:
            layout.follow_logical_order()
        # `locate` fills these in, once the state exists.
        self.record: guard.Record | None = None
        self.addresses: dict[Name, int] = {}
        self.out_of_order: set[Name] = set()  # tensors that kernels see through a copy
        self.spans: list[aliasing.Span] = []  # the memory that a step writes

    def error(self, problem: str) -> ValueError:
        return ValueError(f"{self.name} cannot be updated: {problem}")

    def scheduled(self, writes_early: bool) -> Schedule:
        layout, sharding, gradient = self.layout, self.layout.sharding, PLAIN_FORMATS[self.grad_dtype]
        inner_dims = len(sharding.inner_dims(len(layout.shape))) if sharding and self.schema.noisy else 0
        device_type = sharding.mesh.device_type if sharding else layout.device.type
        update = _encoded_update(self.settings, self.schema, gradient, inner_dims, device_type)
        return schedule(update, gradient.buffers(Role.GRADIENT)[0], sharding is not None, writes_early)

    @property
    def skips_zeros(self) -> bool:
        """Whether the rows that its sparse gradient leaves out need no update."""
        if not (self.sparse and self.settings.ignores_zeros):
            return False
        return not (self.schema.noisy or EMA in self.schema.formats or self.layout.opaque or self.layout.sharding)

    @property
    def stack_dims(self) -> int:
        """The leading dimensions that count its matrices."""
        return 0 if self.settings.flattens else max(len(self.layout.shape) - 2, 0)

    @cached_property
    def matrix_shape(self) -> tuple[int, int]:
        rows, *rest = self.layout.shape[self.stack_dims :] or (1,)
        return rows, math.prod(rest)

    @cached_property
    def fields(self) -> dict[str, int]:
        """The integers that its graph may read."""
        sharding, (rows, columns) = self.layout.sharding, self.matrix_shape
        position = sharding.position(self.layout.shape) if sharding and self.schema.noisy else {"first_position": 0}
        return {"index": self.index, "rows": rows, "columns": columns, **position}

    def takes(self, grad: Any) -> bool:
        """Whether its kernels can use this gradient, if need be through a copy."""
        return not gradient_problem(grad, self.layout) and (grad.dtype, is_sparse(grad)) == (
            self.grad_dtype,
            self.sparse,
        )

    def locate(self, tensors: Tensors) -> None:
        """Notes where its tensors are now. They must have been checked against the layout."""
        layout, weight, entry = self.layout, tensors.weights[self.index], tensors.entry(self.index)
        for buffer in self.schedule.buffers:
            key = buffer.key
            tensor = torch_compat.local(entry[key] if isinstance(key, str) else weight)
            if not torch_compat.has_memory(tensor):
                continue
            # Encoded buffers have shapes of their own, and are always made in order.
            if buffer.per is Per.ELEMENT and not buffer.suffix and not layout.in_order(tensor):
                self.out_of_order.add(key)
            self.addresses[key] = tensor.data_ptr()
            self.spans += aliasing.spans_of(tensor, self.index)
        if aliasing.overlaps_itself(self.spans):
            raise self.error("its weights and state tensors share memory. Clone them apart")
        in_place = not self.sparse and not layout.opaque and Role.WEIGHT not in self.out_of_order
        self.record = guard.record(weight, entry, self.schema.buffers, self.grad_dtype if in_place else None)

    def readable(self, grad: Tensor, gathered: bool) -> Tensor:
        """The local gradient in the order of the parameter's elements. The original is never written."""
        layout, grad = self.layout, grad.detach()
        if layout.sharding is not None and tuple(grad.placements) != layout.sharding.placements:  # type: ignore[attr-defined]
            grad = grad.redistribute(*layout.sharding)  # type: ignore[attr-defined]  # reduces a Partial one
        grad = torch_compat.local(grad)
        if gathered:
            return grad.to_sparse_coo().coalesce()
        if is_sparse(grad):
            grad = grad.to_dense()
        return grad if layout.opaque or layout.in_order(grad) else layout.empty(grad.dtype).copy_(grad)
