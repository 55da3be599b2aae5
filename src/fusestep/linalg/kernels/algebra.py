"""`Algebra` with fp16 operands and fp32 sums."""

from __future__ import annotations

import torch
from torch import Tensor

from fusestep.linalg.algebra import Algebra, Factor, Precision, Scaled
from fusestep.linalg.blocks import ALIGNMENT, Blocks
from fusestep.linalg.kernels import blocks as block_kernels
from fusestep.linalg.kernels.product import product

_NORM = 1024.0  # of `matmul`'s operands
_SMALLEST_SIDE = 64  # below it, rounding the operands takes longer than an fp32 product
_MOST_ELEMENTS = 2**27  # of a matrix, for 32-bit offsets and few partial sums


def _suits(*batches: Tensor) -> bool:
    return all(
        rows * columns <= _MOST_ELEMENTS and min(rows, columns) >= _SMALLEST_SIDE and not (rows | columns) % ALIGNMENT
        for _, rows, columns in (batch.shape for batch in batches)
    )


class HalfAlgebra(Algebra):
    """A precise batch has a first dimension of two: its values in fp16, and what their rounding left out."""

    def __init__(self) -> None:
        super().__init__(torch.float32)

    @staticmethod
    def _empty(like: Tensor, shape: tuple[int, ...], precision: Precision) -> Tensor:
        dtype = torch.float32 if precision is Precision.STORED else torch.float16
        return like.new_empty((2, *shape) if precision is Precision.PRECISE else shape, dtype=dtype)

    def cut(
        self,
        matrices: Tensor,
        blocks: Blocks,
        norm: float,
        diagonal: float = 0.0,
        precision: Precision = Precision.ROUNDED,
    ) -> Scaled:
        out = self._empty(matrices, (len(matrices) * blocks.number, *blocks.padded), precision)
        return Scaled(out, block_kernels.cut(matrices, blocks, out, norm, diagonal))

    def rounded(self, batch: Tensor) -> Tensor:
        return block_kernels.parts_of(batch)[0]

    def multiply(
        self,
        a: Tensor,
        b: Tensor,
        *,
        scale: Factor = 1.0,
        addend: tuple[Factor, Tensor] | None = None,
        diagonal: Factor | None = None,
        symmetric: bool = False,
        precision: Precision = Precision.ROUNDED,
    ) -> Tensor:
        out = self._empty(a, (*a.shape[-3:-1], b.shape[2]), precision)
        product(a, b, out, scale, addend, diagonal, symmetric)
        return out

    def multiply_into(self, matrices: Tensor, blocks: Blocks, a: Tensor, b: Tensor, scale: Tensor) -> None:
        product(a, b, matrices, scale, places=block_kernels.places(blocks, len(matrices), matrices.device))

    def _scaled(self, batch: Tensor) -> Scaled:
        if not batch.is_contiguous() and batch.mT.is_contiguous():
            values, scale = self._scaled(batch.mT)
            return Scaled(values.mT, scale)
        return self.cut(batch.contiguous(), Blocks(batch.shape[1:2], batch.shape[2:]), _NORM)

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        if not _suits(a, b):
            return super().matmul(a, b)
        left, right = self._scaled(a), self._scaled(b)
        return self.multiply(left.values, right.values, scale=left.scale * right.scale, precision=Precision.STORED)

    def averaged_gram(self, average: Tensor, a: Tensor, weight: Tensor) -> Tensor:
        if not _suits(a, average):
            return super().averaged_gram(average, a, weight)
        values, scale = self._scaled(a)
        factors = dict(scale=weight * scale * scale, addend=(1 - weight, average))
        return self.multiply(values, values.mT, **factors, symmetric=True, precision=Precision.STORED)  # type: ignore[arg-type]
