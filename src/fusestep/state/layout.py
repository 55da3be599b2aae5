"""The order in which kernels see a parameter's elements, and the shape of every tensor that goes with it."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.formats.halves import Half
from fusestep.language.formats import FP32, FP64, Format, Part, Rounded
from fusestep.language.program import BLOCK
from fusestep.sharding.placements import Shape, Sharding, contiguous_strides

PLAIN_FORMATS: dict[torch.dtype, Format] = {
    torch.float32: FP32,
    torch.float64: FP64,
    torch.complex64: FP32,
    torch.complex128: FP64,
    torch.bfloat16: Rounded(Half.BF16),
    torch.float16: Rounded(Half.FP16),
}
"""How a tensor of each supported dtype holds plain numbers. A complex number is two real ones."""


def scalar_device(device: torch.device) -> torch.device:
    """Where counts and norms live. Only CPUs and CUDA devices are sure to have float64."""
    return device if device.type == "cuda" else torch.device("cpu")


def first_block_dim(shape: Sequence[int]) -> int | None:
    """Blocks run along the fewest trailing dimensions that fill one, and never along the first, which gets sharded."""
    return next((dim for dim in range(len(shape) - 1, 0, -1) if math.prod(shape[dim:]) >= BLOCK), None)


def part_shape(shape: Shape, part: Part) -> Shape | None:
    """None if a tensor of this shape cannot have blocks."""
    if part.per_block:
        dim = first_block_dim(shape)
        return None if dim is None else (*shape[:dim], -(-math.prod(shape[dim:]) // BLOCK))
    pieces = part.storage.size // getattr(torch, part.dtype).itemsize
    return (*shape, pieces) if pieces > 1 else shape


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill their memory with no gaps and no repeats, in any order of the dimensions."""
    return tensor.is_contiguous() or tensor.permute(_by_stride(tensor)).is_contiguous()


def _by_stride(tensor: Tensor) -> list[int]:
    return sorted(range(tensor.dim()), key=tensor.stride, reverse=True)


def extent(tensor: Tensor) -> int:
    """Bytes from the first element to the end of the last."""
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def is_backed(tensor: Tensor) -> bool:
    """False once the storage has been shrunk under the tensor, as offloading libraries do."""
    needed = extent(tensor)
    return not needed or int(tensor.storage_offset()) * tensor.itemsize + needed <= tensor.untyped_storage().nbytes()


def repeats_elements(tensor: Tensor) -> bool:
    if is_dense(tensor):
        return False
    reach = 1
    for dim in reversed(_by_stride(tensor)):
        if tensor.shape[dim] > 1 and tensor.stride(dim) < reach:
            break
        reach += (tensor.shape[dim] - 1) * tensor.stride(dim)
    else:
        return False
    if extent(tensor) < tensor.nbytes:
        return True
    # Interleaved strides: only the addresses themselves can tell.
    cells = torch.arange(extent(tensor) // tensor.itemsize, device="cpu").as_strided(tensor.shape, tensor.stride())
    return bool(cells.unique().numel() < tensor.numel())


class Layout:
    """Describes a parameter without keeping it alive."""

    def __init__(self, param: Tensor) -> None:
        shard = torch_compat.local(param)
        self.shape: Shape = tuple(param.shape)
        self.local_shape: Shape = tuple(shard.shape)
        self.dtype, self.device = param.dtype, shard.device
        self.sharding = Sharding.of(param)
        self.opaque = not torch_compat.has_memory(shard)
        self.numel = shard.numel() * (2 if self.dtype.is_complex else 1)
        self.position: Shape = (0,)
        dense = not self.opaque and is_dense(shard)
        self.strides: Shape = shard.stride() if dense else contiguous_strides(self.local_shape)

    def follow_logical_order(self) -> None:
        """Blocks and rounding noise go by index, so they need the elements in index order."""
        self.strides = contiguous_strides(self.local_shape)
        if self.sharding is not None:
            self.position = self.sharding.position(self.shape)

    @property
    def has_blocks(self) -> bool:
        """Whether no shard boundary cuts a block, so that the scales can be sharded like the parameter."""
        dim = first_block_dim(self.shape)
        if dim is None or self.opaque or self.dtype.is_complex:
            return False
        if self.sharding is None:
            return True
        pieces = [self.sharding.pieces(inner) for inner in range(dim, len(self.shape))]
        return math.prod(pieces) == 1 or (len(pieces) == 1 and self.shape[-1] % (BLOCK * pieces[0]) == 0)

    @property
    def segment(self) -> int:
        return max(math.prod(self.local_shape[first_block_dim(self.shape) :]), 1)

    def in_order(self, tensor: Tensor) -> bool:
        """Whether a local tensor of the parameter's shape can be read straight through."""
        return torch_compat.is_plain(tensor) and same_strides(tensor, self.strides)

    def blank(self, dtype: torch.dtype) -> Tensor:
        """A temporary in the kernels' order, for a copy to fill."""
        return torch.empty_strided(self.local_shape, self.strides, dtype=dtype, device=self.device)

    def _form(self, part: Part) -> tuple[Shape, Shape, torch.dtype]:
        """The local shape, strides and dtype of one of the parameter's state tensors."""
        dtype = self.dtype if self.dtype.is_complex else getattr(torch, part.dtype)
        if part.per_block:
            shape = (*self.local_shape[: first_block_dim(self.shape)], -(-self.segment // BLOCK))
            return shape, contiguous_strides(shape), dtype
        pieces = part.storage.size // dtype.itemsize
        if pieces > 1:
            return (*self.local_shape, pieces), (*(stride * pieces for stride in self.strides), 1), dtype
        return self.local_shape, self.strides, dtype

    def zeros(self, part: Part, param: Tensor) -> Tensor:
        shape, strides, dtype = self._form(part)
        if self.opaque:
            shard = torch_compat.local(param).new_zeros(shape, dtype=dtype)
        else:
            shard = torch.empty_strided(shape, strides, dtype=dtype, device=self.device).zero_()
        return shard if self.sharding is None else self.sharding.wrap(shard, part_shape(self.shape, part) or ())

    def holds(self, tensor: object, part: Part) -> bool:
        """Whether a kernel may be given this state tensor as it is."""
        if not isinstance(tensor, Tensor) or Sharding.of(tensor) != self.sharding:
            return False
        shard = torch_compat.local(tensor)
        shape, strides, dtype = self._form(part)
        if (shard.shape, shard.dtype, shard.device) != (shape, dtype, self.device):
            return False
        if self.opaque:
            return True
        aligned = (
            shard.storage_offset() * shard.itemsize % part.storage.size == 0 if torch_compat.is_plain(shard) else False
        )
        return aligned and same_strides(shard, strides) and is_backed(shard)


def same_strides(tensor: Tensor, strides: Shape) -> bool:
    if tensor.stride() == strides or not tensor.numel():
        return True
    return all(size == 1 or a == b for size, a, b in zip(tensor.shape, tensor.stride(), strides, strict=True))
