"""Batched matrix products whose result is known to be symmetric."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor

_SMALLEST_TILED = 512  # below this, half the tiles are too few to fill a GPU


@cache
def _tiled_product(device: torch.device) -> Any:
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return None
    try:
        from fusestep.backends.triton_symmetric import tiled_product

        with torch.cuda.device(device):
            trial = torch.zeros(1, _SMALLEST_TILED, _SMALLEST_TILED, dtype=torch.float16, device=device)
            tiled_product(trial, trial.mT, 1.0, None)
    except Exception:  # the elementwise kernels will have said what is wrong with Triton
        return None
    return tiled_product


def symmetric_product(
    a: Tensor,
    b: Tensor,
    *,
    scale: float = 1.0,
    addend: tuple[float, Tensor] | None = None,
    use_triton: bool = False,
) -> Tensor:
    """a·b, or weight·matrix + scale·a·b for `addend` = (weight, matrix). A GPU computes only the lower triangle.

    In fp16 the result is exactly symmetric. Iterating on products that are only nearly so diverges.
    """
    suits = a.shape[1] >= _SMALLEST_TILED and a.shape[1] * max(a.shape[1:]) < 2**31  # its offsets have 32 bits
    if use_triton and a.is_cuda and suits and (tiled := _tiled_product(a.device)):
        if torch.cuda.current_device() == a.device.index:
            return tiled(a, b, scale, addend)
        with torch.cuda.device(a.device):
            return tiled(a, b, scale, addend)
    product = torch.bmm(a, b) if addend is None else torch.baddbmm(addend[1], a, b, beta=addend[0], alpha=scale)
    if a.dtype is not torch.float16:
        return product
    lower = torch.ones(product.shape[1:], dtype=torch.bool, device=a.device).tril_()
    return torch.where(lower, product, product.mT).contiguous()
