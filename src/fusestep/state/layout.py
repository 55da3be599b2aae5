"""The order in which kernels see a parameter's elements, and the shape of every buffer that goes with it."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from itertools import repeat
from typing import NamedTuple

import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.backends.interface import View
from fusestep.formats import DTYPE_FORMATS
from fusestep.language.inputs import BLOCK, Buffer, Role
from fusestep.language.kinds import AXES, VECTORS, Per
from fusestep.offload import host
from fusestep.offload.weights import device_of, host_weight
from fusestep.sharding.placements import Shape, Sharding, contiguous_strides
from fusestep.state.strides import is_backed, is_dense, same_strides

PLAIN_FORMATS = {getattr(torch, dtype): plain for dtype, plain in DTYPE_FORMATS.items()}
_CPU = torch.device("cpu")


def scalar_device(device: torch.device) -> torch.device:
    """Returns where counts and norms live. Only CPUs and CUDA devices are sure to have float64."""
    return device if device.type == "cuda" else _CPU


def gradient_dtype(weight: Tensor) -> torch.dtype:
    """Returns the dtype that its gradient is likely to have."""
    dtype = getattr(weight, "grad_dtype", None) if weight.is_leaf else None
    return dtype if dtype and dtype in PLAIN_FORMATS else weight.dtype


def home_device(weights: Sequence[Tensor]) -> torch.device:
    """Returns where the global norm and the count of skipped steps live."""
    others = (device for device in map(device_of, weights) if device != _CPU)  # quicker than reading `type`
    return next((device for device in others if device.type == "cuda"), _CPU)


def first_block_dim(shape: Sequence[int]) -> int | None:
    """Finds the fewest trailing dimensions that fill a block. The first, which gets sharded, is never among them."""
    return next((dim for dim in range(len(shape) - 1, 0, -1) if math.prod(shape[dim:]) >= BLOCK), None)


def stored_shape(buffer: Buffer, shape: Shape) -> Shape:
    """Returns the shape of a buffer for each element. A dtype narrower than its values adds a dimension."""
    pieces = buffer.storage.size // getattr(torch, buffer.dtype).itemsize
    return (*shape, pieces) if pieces > 1 else shape


def fill(tensor: Tensor, value: float | Tensor) -> None:
    """Sets every element to a number, or to a tensor's one element. It does not wait for the GPU that has both."""
    if isinstance(value, Tensor) and value.device == tensor.device:
        tensor.fill_(value.detach().reshape(()))
    else:
        tensor.fill_(float(value))


def signature(tensor: object) -> Hashable | None:
    """Returns all that a `Layout` and the checks of weights and gradients read from a tensor. It holds no tensor.

    It is None for one that is not plain, which may differ from others in ways that only its class knows.
    """
    if not isinstance(tensor, Tensor) or not torch_compat.is_plain(shard := torch_compat.local(tensor)):
        return None
    sharding = None if shard is tensor else Sharding.of(tensor)
    # Meshes that compare equal may still have other process groups.
    whole = None if sharding is None else (tensor.shape, sharding, id(sharding.mesh))
    on_host = host_weight(tensor)
    link = None if on_host is None else on_host.link
    return shard.shape, shard.stride(), tensor.dtype, shard.device, is_backed(shard), whole, link


class _Stored(NamedTuple):
    """What a buffer's local tensor is like, and how it is sharded."""

    shape: Shape
    strides: Shape
    dtype: torch.dtype
    device: torch.device
    is_offloaded: bool
    is_opaque: bool
    sharding: Sharding | None


class Layout:
    """Describes a parameter without keeping it alive. Whatever it reads of the parameter must be in `signature`."""

    def __init__(
        self, param: Tensor, flattens: bool = False, offload: str | None = None, gradient_stays: bool = False
    ) -> None:
        """It is a matrix in each last two dimensions or, with `flattens`, one of its first dimension by the rest.

        With `gradient_stays`, its gradient is on the device, whatever is offloaded.
        """
        shard = torch_compat.local(param)
        self.shape: Shape = tuple(param.shape)
        self.local_shape: Shape = tuple(shard.shape)
        self.row_dim = min(len(self.shape) - 2, 0) if flattens else len(self.shape) - 2  # a vector is one row
        self.dtype, self.device = param.dtype, device_of(param)
        self.scalar_device = scalar_device(self.device)
        self.sharding = Sharding.of(param)
        self.opaque = not torch_compat.has_memory(shard)  # only torch operations can reach it
        self.numel = shard.numel() * (2 if self.dtype.is_complex else 1)
        can_offload = offload and not self.opaque and host.link_to(self.device) is not None
        self.choose_what_is_on_host(host_weight(param) is not None, offload if can_offload else None, gradient_stays)
        self.link = host.link_to(self.device) if self.weights_on_host or self.state_on_host else None
        dense = not self.opaque and self.link is None and is_dense(shard)
        self.strides: Shape = shard.stride() if dense else contiguous_strides(self.local_shape)
        self._stored: dict[Buffer, _Stored] = {}

    def follow_logical_order(self) -> None:
        """Puts the elements in index order, which blocks, rounding noise and matrices need."""
        self.strides = contiguous_strides(self.local_shape)
        self._stored.clear()

    def choose_what_is_on_host(self, weights_on_host: bool, offload: str | None, gradient_stays: bool) -> None:
        """Decides as for a parameter on a GPU. `fit.py` calls it too, for one on the meta device."""
        self.weights_on_host = weights_on_host
        self.state_on_host = bool(offload) and math.prod(self.shape) >= host.FEWEST_ELEMENTS
        gradient_moves = weights_on_host or (self.state_on_host and offload == "all")
        self.gradient_on_host = gradient_moves and not gradient_stays

    @property
    def is_subclass(self) -> bool:
        """Whether it will stay opaque. A tensor on the meta device is yet to be given memory."""
        return self.opaque and self.device.type != "meta"

    @property
    def form(self) -> tuple[int, bool]:
        """All that a trace knows of it: its number of dimensions, and whether it may have several matrices."""
        return len(self.shape), self.row_dim > 0

    def dims(self, axes: Iterable[str]) -> list[int]:
        """Returns the dimensions that make up some of the `AXES`."""
        return [dim for dim in range(len(self.shape)) if self._axis_of(dim) in axes]

    def _axis_of(self, dim: int) -> str:
        if dim == self.row_dim:
            return "rows"
        return "matrices" if dim < self.row_dim else "columns"

    def size(self, axes: Iterable[str], local: bool = False) -> int:
        return math.prod((self.local_shape if local else self.shape)[dim] for dim in self.dims(axes))

    @property
    def sharded_axes(self) -> frozenset[str] | None:
        sharding = self.sharding
        return sharding and frozenset(axis for axis in AXES if sharding.sharding_mesh_dims(self.dims([axis])))

    @property
    def keeps_matrices_whole(self) -> bool:
        """Whether it is a stack that is sharded between its matrices, and through none."""
        return self.sharded_axes == frozenset(AXES[:1])

    @property
    def matrix_dims(self) -> Shape:
        """The shape of one matrix, before it is flattened to rows and columns."""
        return self.shape[max(self.row_dim, 0) :]

    @property
    def interleaved(self) -> int:
        """How many matrices lie element by element among each other: the channels, in channels_last, or else 1."""
        if len(self.shape) != 4 or self.row_dim != 2:
            return 1
        _, channels, rows, columns = self.local_shape
        wanted = (rows * columns * channels, 1, columns * channels, channels)
        is_channels_last = all(
            size == 1 or a == b for size, a, b in zip(self.local_shape, self.strides, wanted, strict=True)
        )
        return channels if is_channels_last and rows * columns * channels > channels else 1

    def view(self, domain: Per, local: bool = True) -> View:
        """Returns the sizes that a tiled pass over these values sees."""
        matrices, rows, columns = [1, 1, *(self.size([axis], local) for axis in domain.axes)][-3:]
        return View(matrices, rows, columns, self.interleaved if domain is Per.ELEMENT else 1)

    def count(self, domain: Per) -> int:
        """Counts the local values."""
        return self.numel if domain is Per.ELEMENT else self.size(domain.axes, local=True)

    @property
    def has_blocks(self) -> bool:
        """Whether no shard boundary cuts a block, so that the scales can be sharded like the parameter."""
        dim = first_block_dim(self.shape)
        if dim is None or self.is_subclass or self.dtype.is_complex:
            return False
        if self.sharding is None:
            return True
        pieces = [self.sharding.pieces([inner]) for inner in range(dim, len(self.shape))]
        return math.prod(pieces) == 1 or (len(pieces) == 1 and self.shape[-1] % (BLOCK * pieces[0]) == 0)

    @property
    def has_blocks_in_rows(self) -> bool:
        """Whether its blocks start afresh in each row and nowhere else, as tiled passes need."""
        return first_block_dim(self.shape) == self.row_dim + 1

    @property
    def segment(self) -> int:
        """Blocks start afresh after this many elements."""
        return max(math.prod(self.local_shape[first_block_dim(self.shape) :]), 1)

    def in_order(self, tensor: Tensor) -> bool:
        """Tells whether a local tensor of the parameter's shape can be read straight through."""
        return torch_compat.is_plain(tensor) and same_strides(tensor, self.strides)

    def empty(self, dtype: torch.dtype) -> Tensor:
        """Returns a temporary in the kernels' order, for a copy to fill."""
        return torch.empty_strided(self.local_shape, self.strides, dtype=dtype, device=self.device)

    def _dims_of(self, buffer: Buffer) -> list[int | None]:
        """Maps each dimension of a buffer per row, column or matrix to the parameter's, or to None for size 1."""
        kept = self.dims(buffer.per.axes)
        return [dim if dim in kept else None for dim in range(len(self.shape)) if buffer.keepdim or dim in kept]

    def shape_of(self, buffer: Buffer, local: bool = False) -> Shape | None:
        """Returns the buffer's shape, or None if a parameter of this shape cannot have it."""
        shape = self.local_shape if local else self.shape
        if buffer.per is Per.TENSOR:
            return ()
        if buffer.per in VECTORS:
            return (
                None if self.row_dim < 0 else tuple(1 if dim is None else shape[dim] for dim in self._dims_of(buffer))
            )
        if buffer.per is Per.BLOCK:
            dim = first_block_dim(self.shape)
            return None if dim is None else (*shape[:dim], -(-math.prod(shape[dim:]) // BLOCK))
        return stored_shape(buffer, shape)

    def sharding_of(self, buffer: Buffer) -> Sharding | None:
        if buffer.per in VECTORS and self.sharding is not None:
            return self.sharding.keeping(self._dims_of(buffer))
        return None if buffer.per is Per.TENSOR else self.sharding

    def is_on_host(self, buffer: Buffer) -> bool:
        """Tells whether kernels reach it through staging memory."""
        if buffer.name is Role.GRADIENT:
            return self.gradient_on_host
        if buffer.key is Role.WEIGHT:
            return self.weights_on_host
        return self.state_on_host and buffer.per >= Per.BLOCK and isinstance(buffer.key, str)

    def host_bytes(self, buffers: Iterable[Buffer]) -> int:
        return int(self.numel * sum(buffer.bytes_per_element for buffer in buffers if self.is_on_host(buffer)))

    def device_of(self, buffer: Buffer) -> torch.device:
        if self.is_on_host(buffer):
            return _CPU
        return self.scalar_device if buffer.per is Per.TENSOR else self.device

    def _stored_as(self, buffer: Buffer) -> _Stored:
        if known := self._stored.get(buffer):
            return known
        shape, dtype = self.shape_of(buffer, local=True), getattr(torch, buffer.dtype)
        assert shape is not None
        if buffer.per is not Per.ELEMENT:
            strides = contiguous_strides(shape)
        elif shape != self.local_shape:  # a last dimension has the pieces of each value
            strides = (*(stride * shape[-1] for stride in self.strides), 1)
        else:
            strides, dtype = self.strides, self.dtype if self.dtype.is_complex else dtype
        is_opaque = self.opaque and buffer.per is not Per.TENSOR
        self._stored[buffer] = _Stored(
            shape, strides, dtype, self.device_of(buffer), self.is_on_host(buffer), is_opaque, self.sharding_of(buffer)
        )
        return self._stored[buffer]

    def bytes_of(self, buffer: Buffer) -> int:
        stored = self._stored_as(buffer)
        return math.prod(stored.shape) * stored.dtype.itemsize

    def zeros(self, buffer: Buffer, param: Tensor) -> Tensor:
        shape, strides, dtype, device, is_offloaded, is_opaque, sharding = self._stored_as(buffer)
        if is_opaque:
            shard = torch_compat.local(param).new_zeros(shape, dtype=dtype)
        elif self.link is not None and is_offloaded:
            shard = self.link.zeros(shape, dtype, buffer.key)
        else:
            shard = torch.empty_strided(shape, strides, dtype=dtype, device=device).zero_()
        return shard if sharding is None else sharding.wrap(shard, self.shape_of(buffer) or ())

    def zeros_for_each(self, buffer: Buffer, params: Sequence[Tensor]) -> list[Tensor]:
        """Returns `zeros` for each of some parameters with this layout. Each has a storage of its own."""
        stored = self._stored_as(buffer)
        if stored.is_opaque or stored.is_offloaded or stored.sharding:
            return [self.zeros(buffer, param) for param in params]
        first = self.zeros(buffer, params[0])
        return [first, *map(torch.zeros_like, repeat(first, len(params) - 1))]  # which has few arguments to parse

    def holds(self, tensor: object, buffer: Buffer) -> bool:
        """Tells whether a kernel may be given this tensor as the buffer."""
        if not isinstance(tensor, Tensor):
            return False
        shape, strides, dtype, device, is_offloaded, is_opaque, sharding = self._stored_as(buffer)
        if Sharding.of(tensor) != sharding:
            return False
        shard = torch_compat.local(tensor)
        if buffer.per is Per.TENSOR and shard.shape == (1,):  # as code that shares its counts between processes has
            shape, strides = (1,), (1,)
        if (shard.shape, shard.dtype, shard.device) != (shape, dtype, device):
            return False
        if is_opaque:
            return True
        if not torch_compat.is_plain(shard):
            return False
        if self.link is not None and is_offloaded and not self.link.is_pinned(shard):
            return False
        aligned = shard.storage_offset() * shard.itemsize % buffer.storage.size == 0
        return bool(aligned) and same_strides(shard, strides) and is_backed(shard)
