"""What Newton-Schulz needs on batches of matrices: normalising, and products whose result is known to be symmetric."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor

_SMALLEST_TILED = 512  # below this, half the tiles are too few to fill a GPU
_MOST_MATRICES = 2**16 - 1  # in a launch's grid
_WIDENED_ELEMENTS = 2**22  # torch copies what it sums in float64


@cache
def _kernels(device: torch.device) -> Any:
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return None
    try:
        from fusestep.backends.triton import matrices as triton_matrices

        trial = torch.zeros(1, _SMALLEST_TILED, _SMALLEST_TILED, dtype=torch.float16, device=device)
        triton_matrices.symmetric_product(trial, trial.mT, 1.0, None)
    except Exception:  # the elementwise kernels will have said what is wrong with Triton
        return None
    return triton_matrices


def normalise(batch: Tensor, out: Tensor, eps: float, use_triton: bool) -> None:
    """Divides each matrix by its Frobenius norm, or by `eps` if that is larger. `out` may be the same memory.

    The sum is in float64. In float32 it comes out low for large matrices, and a singular value over 1 can diverge.
    """
    count, elements = len(batch), batch.numel() // len(batch)
    floor = max(eps, torch.finfo(torch.float32).tiny)
    if use_triton and count <= _MOST_MATRICES and (kernels := _kernels(batch.device)):
        kernels.normalise(batch, out, floor)
        return
    squares = torch.zeros(count, dtype=torch.float64, device=batch.device)
    for columns in batch.view(count, elements).split(max(_WIDENED_ELEMENTS // count, 1), dim=1):
        squares += torch.linalg.vector_norm(columns, dim=1, dtype=torch.float64).square_()
    torch.div(batch, squares.sqrt_().clamp_(min=floor).float().view(-1, 1, 1), out=out)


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
    _, size, inner = a.shape
    suits = size >= _SMALLEST_TILED and size * max(size, inner) < 2**31  # its offsets have 32 bits
    if use_triton and suits and (kernels := _kernels(a.device)):
        return kernels.symmetric_product(a, b, scale, addend)
    product = torch.bmm(a, b) if addend is None else torch.baddbmm(addend[1], a, b, beta=addend[0], alpha=scale)
    if a.dtype is not torch.float16:
        return product
    lower = torch.ones(product.shape[1:], dtype=torch.bool, device=a.device).tril_()
    return torch.where(lower, product, product.mT).contiguous()
