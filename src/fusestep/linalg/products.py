"""What Newton-Schulz needs on batches of matrices: normalising, and products whose result is known to be symmetric."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor
from torch.linalg import vector_norm

from fusestep import torch_compat
from fusestep.backends.interface import Call
from fusestep.linalg import kernels

_SMALLEST_TILED = 512  # below this, half the tiles are too few to fill a GPU
_MOST_MATRICES = 2**16 - 1  # in a launch's grid
_WIDENED_ELEMENTS = 2**22  # torch copies what it sums in float64


def normalise(batch: Tensor, out: Tensor, eps: float, use_triton: bool) -> list[Call]:
    """Divides each matrix by its Frobenius norm, or by `eps` if that is larger. `out` may be the same memory.

    The sum is in float64 where the device has it. In one float32 sum it comes out low for large matrices, and a
    singular value over 1 can diverge.
    """
    count = len(batch)
    floor = max(eps, torch.finfo(torch.float32).tiny)
    if use_triton and count <= _MOST_MATRICES and kernels.available(batch.device):
        from fusestep.linalg.kernels import newton_schulz

        return newton_schulz.normalise(batch, out, floor)
    wide = torch.float64 if torch_compat.has_float64(batch.device) else torch.float32
    pieces = batch.view(count, -1).split(max(_WIDENED_ELEMENTS // count, 1), dim=1)
    norms = batch.new_empty(len(pieces) + 1, count, dtype=wide)
    divisor = batch.new_empty(count, 1, 1, dtype=torch.float32)
    return [
        *(partial(vector_norm, piece, dim=1, dtype=wide, out=norms[1 + index]) for index, piece in enumerate(pieces)),
        partial(vector_norm, norms[1:], dim=0, out=norms[0]),
        partial(torch.clamp_min_, norms[0], floor),
        partial(divisor.copy_, norms[0].view(-1, 1, 1)),
        partial(torch.div, batch, divisor, out=out),
    ]


def symmetric_product(
    a: Tensor,
    b: Tensor,
    out: Tensor,
    *,
    scale: float = 1.0,
    addend: tuple[float, Tensor] | None = None,
    spare: Tensor,
    use_triton: bool,
) -> list[Call]:
    """Returns the calls that put a·b in `out`, or weight·matrix + scale·a·b for `addend` = (weight, matrix).

    `spare` is working memory like `out`. In fp16 the result is exactly symmetric: iterating on products that are only
    nearly so diverges.
    """
    count, size, inner = a.shape
    suits = size >= _SMALLEST_TILED and size * max(size, inner) < 2**31 and count <= _MOST_MATRICES  # 32-bit offsets
    if use_triton and suits and kernels.available(a.device):
        from fusestep.linalg.kernels import newton_schulz

        return [newton_schulz.symmetric_product(a, b, out, scale, addend)]
    product = spare if a.dtype is torch.float16 else out
    if addend is None:
        multiply = partial(torch.bmm, a, b, out=product)
    else:
        multiply = partial(torch.baddbmm, addend[1], a, b, beta=addend[0], alpha=scale, out=product)
    if product is out:
        return [multiply]
    return [
        multiply,
        partial(torch.tril, spare, out=out),
        partial(spare.tril_, -1),
        partial(out.add_, spare.mT),
    ]
