"""What a front end hands down: the tensors of a step and, when those have changed, a ParamInfo for each."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Mapping
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.backends.interface import View
from fusestep.backends.tiles import Tile
from fusestep.language.inputs import Name
from fusestep.language.kinds import Field, FieldKind, Per
from fusestep.language.schedule import Schedule
from fusestep.language.update import Update
from fusestep.runtime import aliasing, guard
from fusestep.runtime.description import Description, cannot_update
from fusestep.runtime.hyperparameters import Settings
from fusestep.state.conversion import Converter
from fusestep.state.layout import Layout
from fusestep.state.matrices import MatrixStates
from fusestep.state.schema import Schema
from fusestep.state.validation import check_indices, dense, is_sparse

Namer = Callable[[int, tuple[int, ...]], str]
"""Names a parameter for a message, given its index and its shape. It must hold no tensor."""


class Tensors(NamedTuple):
    """The lists have an item for each parameter. The runtime keeps nothing of this after the step."""

    weights: list[Tensor]
    grads: list[Tensor | None]  # the runtime may put copies in the place of some
    state: dict[Any, Any]
    keys: list[Any]  # of each parameter's entry in `state`

    def entry(self, index: int) -> Mapping[str, Any]:
        return dict.get(self.state, self.keys[index]) or {}

    def stored(self, index: int, key: Name) -> Tensor:
        """Returns the weights, or one tensor of their state."""
        return self.entry(index)[key] if isinstance(key, str) else self.weights[index]


def _shared(name: str) -> Any:
    return property(attrgetter(f"description.{name}"))


class ParamInfo:
    """One parameter: its description, its place among the others and, once it is located, its addresses."""

    layout: Layout = _shared("layout")
    settings: Settings = _shared("settings")
    schema: Schema = _shared("schema")
    update: Update = _shared("update")
    schedule: Schedule = _shared("schedule")
    scheduled: Callable[..., Schedule] = _shared("scheduled")
    tiles: tuple[tuple[Per, Tile], ...] = _shared("tiles")
    own_keys: set[str] = _shared("own_keys")
    matrix_states: MatrixStates = _shared("matrix_states")
    matrix_shape: tuple[int, int] = _shared("matrix_shape")
    batch_key: tuple[tuple[int, ...], ...] = _shared("batch_key")
    takes: Callable[[Any], bool] = _shared("takes")
    read_dtype: torch.dtype = _shared("read_dtype")
    sparse_dims: int | None = _shared("sparse_dims")
    skips_zeros: bool = _shared("skips_zeros")
    listed_view: View = _shared("listed_view")

    # `locate` sets these, once the state exists.
    record: guard.Record | None = None
    addresses: Mapping[Name, int] = {}
    out_of_order: Collection[Name] = ()
    spans: Collection[aliasing.Span] = ()  # the memory that a step writes

    def __init__(self, description: Description, index: int, group: int, namer: Namer) -> None:
        self.description, self.index, self.group, self._namer = description, index, group, namer

    @property
    def name(self) -> str:
        return self._namer(self.index, self.layout.shape)

    @property
    def is_exchanged(self) -> bool:
        """Whether its matrices may go to other ranks, which then wait for this one."""
        return bool(self.schedule.matrix_ops and self.layout.sharding)

    def error(self, problem: str) -> ValueError:
        return cannot_update(self.name, problem)

    def field(self, field: Field) -> int:
        """Returns one of the integers that its graph may read."""
        layout, sharding, axis = self.layout, self.layout.sharding, field.axis
        if field.kind is FieldKind.INDEX:
            return self.index
        if field.kind is FieldKind.SIZE:
            return layout.size([axis]) * (2 if axis == "columns" and layout.dtype.is_complex else 1)
        if field.kind is FieldKind.LOCAL_SIZE:
            return max(layout.size([axis], local=True), 1)
        if sharding is None:  # the rest say where a shard lies
            return 0
        if field.kind is FieldKind.OFFSET:
            return sharding.box(layout.shape).offsets[layout.dims([axis])[0]]
        return sharding.position(layout.shape)[field]

    def locate(self, tensors: Tensors, is_fresh: bool = False) -> None:
        """Notes where its tensors are now. State that `is_fresh` has just been allocated, and so overlaps nothing.

        They must have been checked against the layout. If the description is shared, it must hold all of the state.
        """
        description, weight, entry = self.description, tensors.weights[self.index], tensors.entry(self.index)
        if (footprint := description.footprint) is None:
            footprint = description.footprint = description.footprint_of(partial(tensors.stored, self.index))
        addresses, spans = {}, []
        for key, (size, is_dense) in footprint.extents.items():
            tensor = entry[key] if isinstance(key, str) else weight
            addresses[key] = start = footprint.address_of(tensor)
            if size:
                spans.append((start, start + size, self.index, is_dense))
        self.addresses, self.spans, self.out_of_order = addresses, tuple(spans), footprint.out_of_order
        if not is_fresh and aliasing.overlaps_itself(self.spans):
            raise self.error("its weights and state tensors share memory. Clone them apart")
        self.record = guard.record(weight, entry, description.schema.buffers, footprint.grad_dtype)

    def has_moved(self, tensors: Tensors) -> bool:
        """Tells whether one of its tensors has been replaced or deleted since it was located."""
        weight, entry = tensors.weights[self.index], tensors.entry(self.index)
        spans = []
        for key in self.addresses:
            tensor = entry.get(key) if isinstance(key, str) else weight
            if isinstance(tensor, Tensor) and torch_compat.has_memory(shard := torch_compat.local(tensor)):
                spans += aliasing.spans_of(shard, self.index)
        return tuple(spans) != self.spans

    def outdated(self) -> ParamInfo:
        """Returns a copy that keeps its place in a bucket, claims no memory, and fits no tensors."""
        outdated = copy.copy(self)
        outdated.spans, outdated.record = (), guard.Record(facts=None, grad_dtype=None)
        return outdated

    def converter(self, weight: Tensor, own: Mapping[str, Any]) -> Converter:
        return Converter(weight, self.layout, self.schema, self.matrix_states, own)

    def readable(self, grad: Tensor) -> Tensor:
        """Returns the local gradient in the order of the parameter's elements. The original is never written."""
        layout, grad = self.layout, grad.detach()
        if layout.sharding is not None and tuple(grad.placements) != layout.sharding.placements:  # type: ignore[attr-defined]
            grad = grad.redistribute(*layout.sharding)  # type: ignore[attr-defined]  # reduces a Partial one
        grad = torch_compat.local(grad)
        if self.update.needs_sparse:
            check_indices(grad, self.name)
            listed = grad.to_sparse_coo().to(self.read_dtype).coalesce()
            marked = layout.empty(self.read_dtype).fill_(-0.0)
            first = listed.indices().new_zeros(listed.values().shape[0])  # a scalar has no index of its own
            marked[None].index_put_((first, *listed.indices()), listed.values() + 0.0)
            return marked
        if is_sparse(grad):
            grad = dense(grad, self.name)
        return grad if layout.opaque or layout.in_order(grad) else layout.empty(grad.dtype).copy_(grad)
