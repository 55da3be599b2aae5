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
from fusestep.sharding.owners import sole_rank
from fusestep.sharding.placements import Shape, Sharding
from fusestep.state.layout import Layout, fill
from fusestep.state.store import tensors_in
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
        self._link = layout.link if layout.state_on_host else None
        self._device = torch.device("cpu") if layout.state_on_host else layout.device
        dims = max(layout.row_dim, 0)
        self._stack, self._local_stack = layout.shape[:dims], layout.local_shape[:dims]
        self._sharding = layout.sharding if layout.keeps_matrices_whole else None
        self.owner: int | None = None
        if self.states and layout.sharding is not None and not layout.keeps_matrices_whole:
            self.owner = owner()
            # torch's `broadcast_from_rank0` copies the whole tensor into each rank's, which this empty shape allows.
            self._local_stack = self._stack if self.owner == torch.distributed.get_rank() else (0, *self._stack)

    def __bool__(self) -> bool:
        return bool(self.states)

    @property
    def elements(self) -> int:
        """Counts them on all ranks together."""
        return math.prod(self._stack) * sum(math.prod(shape) for state in self.states for shape in state.shapes)

    @property
    def local_bytes(self) -> int:
        each = sum(math.prod(shape) * state.dtype.itemsize for state in self.states for shape in state.shapes)
        return math.prod(self._local_stack) * each

    @property
    def host_bytes(self) -> int:
        return self.local_bytes if self._layout.state_on_host else 0

    def tensors_in(self, entry: Mapping[str, Any]) -> list[Tensor]:
        return [tensor for state in self.states for tensor in tensors_in(entry.get(state.name))]

    def _wrap(self, local: Tensor, shape: Shape) -> Tensor:
        """Makes the state's tensor of this rank's part. `shape` is one matrix's."""
        if (sharding := self._layout.sharding) is None:
            return local
        if self.owner is None:
            return sharding.wrap(local, (*self._stack, *shape))
        from fusestep.sharding.on_one_rank import OnOneRank

        return OnOneRank.of(local, (*self._stack, *shape), self.owner, sharding.mesh)

    def _zeros(self, state: MatrixState, shape: Shape) -> Tensor:
        local_shape = (*self._local_stack, *shape)
        if self._link is not None:
            return self._wrap(self._link.zeros(local_shape, state.dtype, state.name), shape)
        return self._wrap(torch.zeros(local_shape, dtype=state.dtype, device=self._device), shape)

    def to_read_into(self, name: str, stored: Shape, dtype: torch.dtype) -> Tensor:
        """Returns zeros on the host, for this rank's part of a tensor in a checkpoint.

        Its sizes may differ from ours, since the checkpoint's hyperparameters have not been loaded yet.
        """
        stack, shape = stored[: len(self._stack)], stored[len(self._stack) :]
        ours = (each for state in self.states if state.name == name for each in state.shapes)
        if stack != self._stack or len(shape) not in map(len, ours):  # its group counts the matrices otherwise
            return torch.zeros(stored, dtype=dtype, device="cpu")
        return self._wrap(torch.zeros((*self._local_stack, *shape), dtype=dtype, device="cpu"), shape)

    def _holds(self, tensor: Any, state: MatrixState, shape: Shape) -> bool:
        if self._layout.sharding is not None:
            if not torch_compat.is_dtensor(tensor) or getattr(tensor, "owner", None) != self.owner:
                return False
            if self.owner is None and Sharding.of(tensor) != self._sharding:
                return False
            tensor = torch_compat.local(tensor)
        if type(tensor) is not Tensor or tensor.layout is not torch.strided or not tensor.is_contiguous():
            return False
        if (tensor.shape, tensor.dtype, tensor.device) != (self._local_stack + shape, state.dtype, self._device):
            return False
        # Offloading libraries free a storage, and leave its tensors.
        return tensor.untyped_storage().nbytes() >= tensor.nbytes and (not self._link or self._link.is_pinned(tensor))

    def are_in(self, entry: Mapping[str, Any]) -> bool:
        """Tells whether the ops can use the entry as it is. Every step asks."""
        for state in self.states:
            value, shapes = entry.get(state.name), state.shapes
            if not state.is_list:
                is_held = self._holds(value, state, shapes[0])
            else:
                is_as_long = type(value) is list and len(value) == len(shapes)
                is_held = is_as_long and all(map(self._holds, value, [state] * len(shapes), shapes))  # type: ignore[arg-type]
            if not is_held:
                return False
        return True

    def problem(self, entry: Mapping[str, Any], has_begun: bool) -> str | None:
        """Finds what keeps them from being converted. If the parameter `has_begun`, none may be missing."""
        missing = [state.name for state in self.states if entry.get(state.name) is None]
        if len(missing) == len(self.states) and not has_begun:
            return None
        if missing:
            return f"its state needs {missing[0]!r}, which is missing beside the rest"
        for state in self.states:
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
        if torch_compat.is_dtensor(tensor) and not self._is_our_part(tensor, shape):
            return "lies on other ranks than it must: save it with torch.distributed.checkpoint, and use load_dcp"
        local = torch_compat.local(tensor)
        if (local.is_meta and self._device.type != "meta") or (torch_compat.has_memory(local) and not is_backed(local)):
            return "has no storage: restore it first"
        return None

    def _is_our_part(self, dtensor: Tensor, shape: Shape) -> bool:
        if torch_compat.local(dtensor).numel() != math.prod((*self._local_stack, *shape)):
            return False
        if self.owner is not None:
            return sole_rank(dtensor) == self.owner
        theirs, ours = Sharding.of(dtensor), self._sharding
        return theirs is not None and ours is not None and theirs == ours and theirs.place == ours.place

    def converted(
        self, old: Mapping[str, Any], own: Mapping[str, Any], first: Callable[[State], Any]
    ) -> dict[str, Any]:
        """Returns them as the ops need them. Only tensors in `own` are not copied. `first` reads an `init`."""
        ours = set(map(id, self.tensors_in(own)))

        def tensor_for(state: MatrixState, shape: Shape, given: Tensor | None) -> Tensor:
            if given is not None and id(given) in ours and self._holds(given, state, shape):
                return given
            new = self._zeros(state, shape)
            local = torch_compat.local(new)
            if local.numel() and given is None:
                _initialise(local, first(state.declared), shape)
            elif local.numel() and given is not None:
                local.copy_(self._own_part(given))
            return new

        new = {}
        for state in self.states:
            given = [None] * len(state.shapes) if old.get(state.name) is None else state.listed(old[state.name])
            new[state.name] = state.unlisted(
                [tensor_for(state, *pair) for pair in zip(state.shapes, given, strict=True)]
            )
        return new

    def _own_part(self, tensor: Tensor) -> Tensor:
        if torch_compat.is_dtensor(tensor) or self._sharding is None:
            return torch_compat.local(tensor).detach()
        return self._sharding.box(tuple(tensor.shape)).of(tensor.detach())


def _initialise(zeros: Tensor, init: Any, shape: Shape) -> None:
    if callable(init):
        with zeros.device:
            zeros.copy_(init(*shape))
    elif isinstance(init, Tensor) or init != 0:
        fill(zeros, init)
