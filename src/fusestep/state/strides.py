"""How a tensor's elements lie in its memory."""

from __future__ import annotations

import torch
from torch import Tensor


def is_dense(tensor: Tensor) -> bool:
    """Tells whether the elements fill their memory with no gaps and no repeats, in any order of the dimensions."""
    return tensor.is_contiguous() or tensor.permute(_by_stride(tensor)).is_contiguous()


def _by_stride(tensor: Tensor) -> list[int]:
    return sorted(range(tensor.dim()), key=tensor.stride, reverse=True)


def extent(tensor: Tensor) -> int:
    """Counts the bytes from the first element to the end of the last."""
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def is_backed(tensor: Tensor) -> bool:
    """Tells whether the storage holds all elements. Offloading libraries shrink it."""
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


def same_strides(tensor: Tensor, strides: tuple[int, ...]) -> bool:
    if tensor.stride() == strides or not tensor.numel():
        return True
    return all(size == 1 or a == b for size, a, b in zip(tensor.shape, tensor.stride(), strides, strict=True))


def flat(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns a dense tensor's memory, in order."""
    if not tensor.numel():
        return torch.zeros(0, dtype=dtype, device=tensor.device)
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(dtype)
