"""The state of a parameter's matrix ops. Only torch operations touch it, so it has no formats and no buffers."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.language.matrix_ops import FunctionOp
from fusestep.language.rule import State
from fusestep.sharding.placements import Shape, Sharding
from fusestep.state.layout import Layout
from fusestep.state.strides import is_backed


class MatrixState(NamedTuple):
    """What each matrix has under one name: a tensor or, if its `shape` gave a list, a list of them."""

    declared: State
    shapes: tuple[Shape, ...]
    is_list: bool
    dtype: torch.dtype

    @property
    def name(self) -> str:
        return self.declared.name

    def listed(self, value: Any) -> Any:
        return value if self.is_list else [value]

    def unlisted(self, tensors: Sequence[Tensor]) -> Any:
        return list(tensors) if self.is_list else tensors[0]


def _is_a_shape(shape: object) -> bool:
    return isinstance(shape, tuple | list) and all(
        isinstance(size, numbers.Integral) and int(size) >= 0 for size in shape
    )


def _described(op: FunctionOp, state: State, layout: Layout, work: torch.dtype) -> MatrixState:
    declared, sides = op.declared, (layout.size(["rows"]), layout.size(["columns"]))
    if declared.built_in:
        found = state.shape(layout.matrix_dims, **op.constants)  # type: ignore[misc]
    else:
        try:
            found = sides if state.shape is None else state.shape(*sides)
        except TypeError as error:
            raise declared.error(f"the shape of state {state.name!r} must take rows and columns: {error}") from error
        if not _is_a_shape(found):
            raise declared.error(f"state {state.name!r} has the shape {found!r} for {sides}: return a tuple of sizes")
        found = tuple(map(int, found))
    dtype = torch.float16 if state.name in declared.in_half and work is torch.float32 else work
    is_list = isinstance(found, list)
    return MatrixState(state, tuple(found) if is_list else (found,), is_list, dtype)


class MatrixStates:
    """Each tensor has the dimensions that count the parameter's matrices, and then its own.

    On shards, it is sharded like those dimensions if they are all that is cut. Otherwise `owner` has all of it.
    """

    def __init__(self, ops: Sequence[FunctionOp], layout: Layout, work: torch.dtype, owner: Callable[[], Any]) -> None:
        self._layout = layout
        self.of_op = {op: [_described(op, state, layout, work) for state in op.states] for op in ops}
        self.states = [state for states in self.of_op.values() for state in states]
        self.names = {state.name for state in self.states}
        dims = max(layout.row_dim, 0)
        self._stack, self._local_stack = layout.shape[:dims], layout.local_shape[:dims]
        self.owner: int | None = None
        self._sharding: Sharding | None = None
        self._is_here = True
        if self.states and layout.sharding is not None and layout.keeps_matrices_whole:
            self._sharding = layout.sharding
        elif self.states and layout.sharding is not None:
            self.owner, self._local_stack = owner(), self._stack
            self._is_here = self.owner == torch.distributed.get_rank()
        self._device = torch.device("cpu") if layout.state_on_host else layout.device

    def __bool__(self) -> bool:
        return bool(self.states)

    @property
    def elements(self) -> int:
        """Counts them on all ranks together."""
        return math.prod(self._stack) * sum(math.prod(shape) for state in self.states for shape in state.shapes)

    @property
    def local_bytes(self) -> int:
        shapes = ((state, shape) for state in self.states for shape in state.shapes)
        return sum(math.prod(self._local_shape(shape)) * state.dtype.itemsize for state, shape in shapes)

    @property
    def host_bytes(self) -> int:
        return self.local_bytes if self._layout.state_on_host else 0

    def _local_shape(self, shape: Shape) -> Shape:
        return (*self._local_stack, *shape) if self._is_here else (0,)

    def wrap(self, local: Tensor, shape: Shape) -> Tensor:
        """Makes the state's tensor of this rank's part. `shape` is one matrix's."""
        if self.owner is not None:
            from fusestep.sharding.on_one_rank import OnOneRank

            return OnOneRank.of(local, (*self._stack, *shape), self.owner, self._layout.sharding.mesh)  # type: ignore[union-attr]
        return local if self._sharding is None else self._sharding.wrap(local, (*self._stack, *shape))

    def zeros(self, state: MatrixState, shape: Shape) -> Tensor:
        if (link := self._layout.link) is not None and self._layout.state_on_host:
            return self.wrap(link.zeros(self._local_shape(shape), state.dtype, state.name), shape)
        return self.wrap(torch.zeros(self._local_shape(shape), dtype=state.dtype, device=self._device), shape)

    def _is_placed_right(self, tensor: Tensor) -> bool:
        if self.owner is None:
            return Sharding.of(tensor) == self._sharding
        return torch_compat.is_dtensor(tensor) and tensor.device_mesh.mesh.tolist() == [self.owner]  # type: ignore[attr-defined]

    def _holds(self, tensor: object, state: MatrixState, shape: Shape) -> bool:
        if not isinstance(tensor, Tensor) or not self._is_placed_right(tensor):
            return False
        if self.owner is not None and not hasattr(tensor, "peers"):  # as after a pickle
            return False
        local, link = torch_compat.local(tensor), self._layout.link
        if (local.shape, local.dtype, local.device) != (self._local_shape(shape), state.dtype, self._device):
            return False
        if link is not None and self._layout.state_on_host and not link.is_pinned(local):
            return False
        return local.is_meta or (torch_compat.is_plain(local) and local.is_contiguous() and is_backed(local))

    def are_in(self, entry: Mapping[str, Any]) -> bool:
        """Tells whether the ops can use the entry as it is."""
        for state in self.states:
            tensors = state.listed(entry.get(state.name))
            if type(tensors) is not list or len(tensors) != len(state.shapes):
                return False
            if not all(self._holds(tensor, state, shape) for tensor, shape in zip(tensors, state.shapes, strict=True)):
                return False
        return True

    def problem(self, entry: Mapping[str, Any], has_begun: bool) -> str | None:
        """Finds what keeps them from being converted. If the parameter `has_begun`, none may be missing."""
        present = {state.name for state in self.states if entry.get(state.name) is not None}
        if (present or has_begun) and present != self.names:
            return f"its state needs {min(self.names - present)!r}, which is missing beside the rest"
        for state in self.states if present else []:
            tensors = state.listed(entry[state.name])
            if not isinstance(tensors, list | tuple) or len(tensors) != len(state.shapes):
                return f"its state {state.name!r} must be a list of {len(state.shapes)}: it is another model's"
            for tensor, shape in zip(tensors, state.shapes, strict=True):
                if problem := self._tensor_problem(tensor, shape):
                    return f"its state {state.name!r} {problem}"
        return None

    def _tensor_problem(self, tensor: object, shape: Shape) -> str | None:
        if not isinstance(tensor, Tensor):
            return f"is a {type(tensor).__name__}, not a tensor"
        if not tensor.is_floating_point():
            return f"is {tensor.dtype}, not floating point"
        if tensor.shape != (wanted := (*self._stack, *shape)):
            return (
                f"has shape {tuple(tensor.shape)}, but the parameter needs {wanted}: it belongs to another model, or "
                "to other settings"
            )
        local = torch_compat.local(tensor)
        if torch_compat.is_dtensor(tensor):
            is_other_ranks = self._sharding is not None and Sharding.of(tensor).place != self._sharding.place  # type: ignore[union-attr]
            if (
                not self._is_placed_right(tensor)
                or is_other_ranks
                or local.numel() != math.prod(self._local_shape(shape))
            ):
                return "lies on other ranks than it must: save it with torch.distributed.checkpoint, and use load_dcp"
        if (local.is_meta and self._device.type != "meta") or (torch_compat.has_memory(local) and not is_backed(local)):
            return "has no storage: restore it first"
        return None

    def converted(
        self, old: Mapping[str, Any], own: Mapping[str, Any], first: Callable[[State], Any]
    ) -> dict[str, Any]:
        """Returns them as the ops need them. Only tensors in `own` are not copied. `first` reads an `init`."""
        new = {}
        for state in self.states:
            given = None if old.get(state.name) is None else state.listed(old[state.name])
            ours = set(map(id, torch_compat.leaves(own.get(state.name))))
            tensors = []
            for index, shape in enumerate(state.shapes):
                if given is not None and id(given[index]) in ours and self._holds(given[index], state, shape):
                    tensors.append(given[index])
                    continue
                tensors.append(self.zeros(state, shape))
                local = torch_compat.local(tensors[-1])
                if local.numel() and given is not None:
                    local.copy_(self._own_part(given[index]))
                elif local.numel():
                    _initialise(local, first(state.declared), shape)
            new[state.name] = state.unlisted(tensors)
        return new

    def _own_part(self, tensor: Tensor) -> Tensor:
        if torch_compat.is_dtensor(tensor) or self._sharding is None:
            return torch_compat.local(tensor).detach()
        if self._sharding.is_boxes():
            return self._sharding.box(tuple(tensor.shape)).of(tensor.detach())
        return torch_compat.local(self._sharding.share_of(tensor.detach()))


def _initialise(zeros: Tensor, init: Any, shape: Shape) -> None:
    if callable(init):
        with zeros.device:
            zeros.copy_(init(*shape))
    elif isinstance(init, Tensor) and init.device == zeros.device:  # reading a GPU's would wait for it
        zeros.fill_(init.detach().reshape(()))
    elif init != 0:
        zeros.fill_(float(init))
