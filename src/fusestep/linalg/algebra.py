"""The products that built-in matrix ops are written in: in plain torch, or in half precision with fp32 sums."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.linalg import kernels
from fusestep.linalg.blocks import Blocks

Factor = float | Tensor
"""A number, or one for each matrix of a batch, of shape (batch,)."""

SMALLEST_NORM = 1e-33  # a matrix with less is not scaled up all the way, as its scale would leave the range of fp32


class Scaled(NamedTuple):
    """Matrices of any size as `scale · values`, such that the values fit half precision."""

    values: Tensor
    scale: Tensor  # (batch,)


def _each(factor: Factor) -> Factor:
    return factor.view(-1, 1, 1) if isinstance(factor, Tensor) else factor


class Algebra:
    """Works on batches of shape (batch, rows, columns). This one calls torch, in the precision of the step."""

    def __init__(self, work: torch.dtype) -> None:
        self._work = work

    def workspace(self, shape: Sequence[int], device: torch.device, precise: int, rounded: int) -> list[Tensor]:
        """Returns so many empty batches. A precise one keeps nearly all the bits of fp32."""
        return list(torch.empty(precise + rounded, *shape, dtype=self._work, device=device))

    def rounded(self, batch: Tensor) -> Tensor:
        """Returns a view of a precise batch as an ordinary one."""
        return batch

    def run_in_workspace(self, function: Callable[..., None], settings: Hashable, workspace: list[Tensor]) -> None:
        """Calls `function(algebra, settings, *workspace)`, which only multiplies those batches into one another."""
        function(self, settings, *workspace)

    def cut(
        self, matrices: Tensor, blocks: Blocks, norm: float, diagonal: float = 0.0, out: Tensor | None = None
    ) -> Scaled:
        """Returns each matrix's blocks in turn, padded, scaled to a Frobenius norm of `norm`, and plus diagonal·I."""
        padded = matrices.new_zeros(len(matrices), blocks.number, *blocks.padded)
        for index, (top, left, rows, columns) in enumerate(blocks.each()):
            padded[:, index, :rows, :columns] = matrices[:, top : top + rows, left : left + columns]
        padded = padded.flatten(0, 1)
        # Squares would overflow or vanish, unless the largest element is made 1 first.
        largest = torch.linalg.vector_norm(padded, torch.inf, (1, 2)).clamp_min(SMALLEST_NORM)
        padded /= _each(largest)
        size = torch.linalg.vector_norm(torch.linalg.vector_norm(padded, dim=2), dim=1) / norm
        padded /= _each(size.clamp_min(1 / norm))
        padded.diagonal(dim1=1, dim2=2).add_(diagonal)
        return Scaled(padded if out is None else out.copy_(padded), largest * size.clamp_min(1 / norm) * (size != 0))

    def multiply(
        self,
        a: Tensor,
        b: Tensor,
        *,
        scale: Factor = 1.0,
        addend: tuple[Factor, Tensor] | None = None,
        diagonal: Factor | None = None,
        sides: Tensor | None = None,
        symmetric: bool = False,
        out: Tensor | None = None,
    ) -> Tensor:
        """Returns scale·a·b + weight·matrix + diagonal·I, for `addend` = (weight, matrix).

        The operands are this algebra's own results, or fp16, and only `a` may be precise. `out` is from `workspace`, or
        has the precision of the step. With `symmetric` the caller promises that the result is.
        The factors are all numbers or all tensors. With `sides`, each matrix's I has only so many ones.
        """
        with torch_compat.full_precision_products():
            result = torch.bmm(a.to(self._work), b.to(self._work), out=out)
        if isinstance(scale, Tensor) or scale != 1:
            result *= _each(scale)
        if addend is not None:
            result += _each(addend[0]) * addend[1]
        if diagonal is not None:
            ones = 1 if sides is None else torch.arange(result.shape[1], device=a.device) < sides[:, None]
            factor = diagonal[:, None] if isinstance(diagonal, Tensor) else diagonal
            result.diagonal(dim1=1, dim2=2).add_(ones * factor)
        return result

    def multiply_into(self, matrices: Tensor, blocks: Blocks, a: Tensor, b: Tensor, scale: Tensor) -> None:
        """Overwrites the blocks of the matrices with scale·a·b, less the padding."""
        padded = self.multiply(a, b, scale=scale).unflatten(0, (len(matrices), blocks.number))
        for index, (top, left, rows, columns) in enumerate(blocks.each()):
            matrices[:, top : top + rows, left : left + columns] = padded[:, index, :rows, :columns]

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        """Returns a·b for operands of any size, and in the precision of the step. They may be rounded."""
        return torch.bmm(a, b)

    def averaged_gram(self, average: Tensor, a: Tensor, weight: Tensor) -> Tensor:
        """Returns (1 − weight)·average + weight·a·aᵀ, in the way of `matmul`."""
        return torch.lerp(average, torch.bmm(a, a.mT), _each(weight))


def algebra_for(device: torch.device, work: torch.dtype, use_triton: bool) -> Algebra:
    if use_triton and work is torch.float32 and kernels.available(device):
        from fusestep.linalg.kernels.algebra import HalfAlgebra

        return HalfAlgebra()
    return Algebra(work)
