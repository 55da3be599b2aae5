"""What like parameters share: the checks that they can be updated, and their traced and scheduled update."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.backends.interface import View
from fusestep.backends.tiles import tile_for
from fusestep.backends.torch import dtype_of
from fusestep.formats.base import Format
from fusestep.formats.encoding import encode
from fusestep.language.inputs import STEP, Name, Role, Storage
from fusestep.language.kinds import PER_WORDS, VECTORS, FieldKind, Per
from fusestep.language.matrix_ops import state_problem
from fusestep.language.schedule import Schedule
from fusestep.language.scheduler import schedule
from fusestep.language.update import GRADIENT, Update, trace
from fusestep.options import OPTION_STATES
from fusestep.runtime import aliasing
from fusestep.runtime.hyperparameters import Settings
from fusestep.state.layout import PLAIN_FORMATS, Layout, first_block_dim
from fusestep.state.matrices import MatrixStates
from fusestep.state.schema import Schema, known_buffers, uses_blocks
from fusestep.state.strides import extent, is_dense
from fusestep.state.validation import gradient_problem, is_sparse


@lru_cache(maxsize=1024)
def traced(
    settings: Settings, in_use: tuple[bool, ...], counted: bool, work: Storage, form: tuple[int, bool]
) -> Update:
    keywords = dict(zip((*settings.rule.keywords, STEP), settings.keywords, strict=False))
    update = trace(settings.rule, keywords, in_use, counted, work, *form)
    taken = [*OPTION_STATES, *(state.name for state in settings.rule.states)]
    if problem := state_problem(update.matrix_ops, taken, keywords):
        raise settings.rule.error(problem)
    return update


@lru_cache(maxsize=1024)
def _encoded_update(
    settings: Settings, schema: Schema, form: tuple[int, bool], gradient: Format, inner_dims: int, device_type: str
) -> Update:
    states = settings.rule.states
    in_use = tuple(state.per == "all" or state.name in schema.formats for state in states)
    update = traced(settings, in_use, STEP in schema.formats, schema.plain.storage, form)
    for state in settings.rule.own_states:
        if state.name in update.writes:
            new = schema.formats[state.name].from_gradient(update.writes[state.name], GRADIENT)
            update = update.with_write(state.name, new)
    for transform in settings.transforms:
        update = transform(update)
    noise_order: list[Name] = [Role.WEIGHT, *(state.name for state in states)]
    return encode(update, {**schema.formats, Role.GRADIENT: gradient}, noise_order, inner_dims, device_type)


def _sparse_dims(grad: object) -> int | None:
    return grad.dim() - grad.dense_dim() if isinstance(grad, Tensor) and is_sparse(grad) else None


def _local_start(tensor: Tensor) -> int:
    return aliasing.start_of(torch_compat.local(tensor))


def cannot_update(name: str, problem: str | None) -> ValueError:
    return ValueError(f"{name} cannot be updated: {problem}")


class Footprint(NamedTuple):
    """How the tensors that a step writes lie in memory, apart from their addresses."""

    extents: dict[Name, tuple[int, bool]]  # of those with memory: the bytes from first to last, and whether it is dense
    address_of: Callable[[Tensor], int]
    out_of_order: frozenset[Name]  # those that kernels see through a copy
    grad_dtype: torch.dtype | None  # of a gradient that kernels can read in place, if any can be


class Description:
    """The layout, buffers and schedule that like parameters share. It holds no tensor, so it keeps no memory alive."""

    def __init__(
        self,
        name: str,
        layout: Layout,
        settings: Settings,
        schema: Schema,
        grad: Any,
        owner: Callable[[], int | None] = lambda: None,
    ) -> None:
        """Checks that the parameter with this `name` can be updated, and schedules its update.

        `grad` is the gradient or, if there is none yet, the dtype that it is likely to have. `owner` gives the rank for
        any matrix state, if it is sharded.
        """
        self.layout, self.settings, self.schema = layout, settings, schema
        if not isinstance(grad, torch.dtype) and (problem := gradient_problem(grad, layout)):
            raise cannot_update(name, problem)
        self.grad_dtype: torch.dtype = getattr(grad, "dtype", grad)
        self.sparse_dims = _sparse_dims(grad)
        self.sparse = self.sparse_dims is not None
        if self.sparse and settings.rule.ignores_zeros is None:
            raise RuntimeError(
                f"{settings.owner} does not support sparse gradients, and {name} has one. "
                "Build the embedding with sparse=False, or give it to SGD, Adagrad or SparseAdam"
            )
        # Repeated rows are added up in fp32.
        self.read_dtype = torch.promote_types(self.grad_dtype, torch.float32) if self.sparse else self.grad_dtype
        gradient, sharding = PLAIN_FORMATS[self.read_dtype], layout.sharding
        inner_dims = len(sharding.inner_dims(len(layout.shape))) if sharding and schema.noisy else 0
        device_type = sharding.mesh.device_type if sharding else layout.device.type
        self.update = _encoded_update(settings, schema, layout.form, gradient, inner_dims, device_type)
        if self.update.needs_sparse and isinstance(grad, Tensor) and not self.sparse:
            raise RuntimeError(
                f"{settings.owner} does not support dense gradients, and {name} has one. "
                "It must be an embedding with sparse=True and no other use, such as a tied head: or give it to Adam"
            )
        self.schedule = self.scheduled(writes_early=False)
        if self.schedule.matrix_ops or self.update.has_vectors:
            self._check_matrices(name)
        self.matrix_states = MatrixStates(self.schedule.function_ops, layout, dtype_of(schema.plain.storage), owner)
        self.is_stateless = not (schema.buffers or self.matrix_states)
        self.skips_zeros = self._can_skip_zeros()
        if (
            schema.noisy
            or self.skips_zeros
            or self.schedule.matrix_ops
            or (self.update.has_vectors and layout.interleaved == 1)
        ):
            layout.follow_logical_order()
        # For each kind of tiled pass. They go by the whole shape, so that all ranks make the same buckets.
        self.tiles = tuple((per, tile_for(layout.view(per, local=False))) for per in self.schedule.tiled_domains)
        self.footprint: Footprint | None = None  # from the first of its parameters to be located

    @property
    def own_keys(self) -> set[str]:
        """The keys that its state can have, in any format. Other keys in its entry are a wrapper's or a user's."""
        return known_buffers(self.settings.rule).keys() | self.matrix_states.names

    def _check_matrices(self, name: str) -> None:
        layout, owner, whole = self.layout, self.settings.owner, bool(self.schedule.matrix_ops)
        needs_matrix = not all(op.takes_vectors for op in self.schedule.matrix_ops)
        if layout.dtype.is_complex or layout.is_subclass or (needs_matrix and layout.row_dim < 0):
            kind = "complex parameters" if layout.dtype.is_complex else "vectors or tensor subclasses"
            remedy = (
                "give it to another algorithm" if self.settings.rule.built_in else "branch on p.ndim, or leave it out"
            )
            raise RuntimeError(f"{owner} does not support {kind}, such as {name}: {remedy}")
        if whole and layout.sharding is not None and not layout.sharding.is_boxes():
            raise RuntimeError(f"{owner} cannot reassemble {name} from {layout.sharding}: use plain shards")
        if max(layout.view(Per.ELEMENT)) >= 2**31:
            raise cannot_update(name, "it has 2**31 or more rows, columns or matrices: reshape it")
        for op in self.schedule.matrix_ops:
            if problem := op.problem(*self.matrix_shape):
                raise cannot_update(name, problem)

    def scheduled(self, writes_early: bool) -> Schedule:
        gradient = PLAIN_FORMATS[self.read_dtype].buffers(Role.GRADIENT)[0]
        return schedule(self.update, gradient, self.layout.sharded_axes, writes_early)

    @property
    def sees_shape(self) -> bool:
        """Whether its step would differ if it were cut into pieces or flattened, even with no reduction."""
        rule, kinds = self.settings.rule, {field.kind for program in self.schedule.passes for field in program.fields}
        by_shape = any(callable(state.when) or PER_WORDS[state.per] in VECTORS for state in rule.states)
        return by_shape or self.update.asked_ndim or self.update.has_vectors or FieldKind.SIZE in kinds

    def _can_skip_zeros(self) -> bool:
        """Tells whether the rows that its sparse gradient leaves out need no update."""
        layout, formats = self.layout, self.schema.formats
        visits_all = any(transform.visits_all_rows for transform in self.settings.transforms)
        if not (self.sparse_dims and self.settings.ignores_zeros) or visits_all or layout.dtype.is_complex:
            return False
        if self.listed_view.columns >= 2**31:  # kernels count a row's elements in int32
            return False
        splits_blocks = any(map(uses_blocks, formats.values())) and first_block_dim(layout.shape) != self.sparse_dims
        return not (splits_blocks or layout.opaque or layout.sharding or layout.link)

    @cached_property
    def listed_view(self) -> View:
        """The view with a row for each thing that its sparse gradient may list."""
        shape, dims = self.layout.shape, self.sparse_dims
        return View(1, math.prod(shape[:dims]), math.prod(shape[dims:]))

    @cached_property
    def matrix_shape(self) -> tuple[int, int]:
        return self.layout.size(["rows"]), self.layout.size(["columns"])

    @cached_property
    def batch_key(self) -> tuple[tuple[int, ...], ...]:
        """Matrices can share a batch if this is equal. A function may use their shape before flattening."""
        return self.matrix_shape, self.layout.matrix_dims if self.schedule.function_ops else ()

    def takes(self, grad: Any) -> bool:
        """Tells whether its kernels can use this gradient, if need be through a copy."""
        if gradient_problem(grad, self.layout):
            return False
        return grad.dtype == self.grad_dtype and _sparse_dims(grad) == self.sparse_dims

    def footprint_of(self, stored: Callable[[Name], Tensor]) -> Footprint:
        """Measures the weights and the state of one of its parameters, which `stored` gives by key."""
        layout, extents, out_of_order = self.layout, {}, set()
        for buffer in self.schedule.buffers:
            shard = torch_compat.local(stored(buffer.key))
            if not torch_compat.has_memory(shard):
                continue
            extents[buffer.key] = extent(shard), is_dense(shard)
            # Encoded buffers have shapes of their own, and are always made in order.
            if buffer.per is Per.ELEMENT and not buffer.suffix and not layout.in_order(shard):
                out_of_order.add(buffer.key)
        is_streamed = layout.gradient_on_host or layout.weights_on_host
        in_place = not (self.sparse or layout.opaque or is_streamed or Role.WEIGHT in out_of_order)
        address_of = _local_start if layout.sharding or layout.device.type == "mps" else Tensor.data_ptr
        return Footprint(extents, address_of, frozenset(out_of_order), self.grad_dtype if in_place else None)
