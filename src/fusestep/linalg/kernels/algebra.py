"""`Algebra` with fp16 operands and fp32 sums."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.backends.interface import Call, run_calls
from fusestep.linalg.algebra import Algebra, Factor, Scaled
from fusestep.linalg.blocks import ALIGNMENT, Blocks
from fusestep.linalg.kernels import blocks as block_kernels
from fusestep.linalg.kernels.product import product

_NORM = 1024.0  # of `matmul`'s operands
_SMALLEST_SIDE = 64  # below it, rounding the operands takes longer than an fp32 product
_MOST_ELEMENTS = 2**27  # of a matrix, for 32-bit offsets and few partial sums


@lru_cache(maxsize=256)
def _recorded(*key: Hashable) -> list[Call]:
    """Returns the list that keeps the launches for this key."""
    return []


def _suits(*batches: Tensor) -> bool:
    return all(
        rows * columns <= _MOST_ELEMENTS and min(rows, columns) >= _SMALLEST_SIDE and not (rows | columns) % ALIGNMENT
        for _, rows, columns in (batch.shape for batch in batches)
    )


class HalfAlgebra(Algebra):
    """A precise batch has a first dimension of two: its values in fp16, and what their rounding left out."""

    def __init__(self) -> None:
        super().__init__(torch.float32)
        self._backwards = False
        self._recording: list[Call] | None = None

    def workspace(self, shape: Sequence[int], device: torch.device, precise: int, rounded: int) -> list[Tensor]:
        planes = torch.empty(2 * precise + rounded, *shape, dtype=torch.float16, device=device)
        return [planes[2 * index : 2 * index + 2] for index in range(precise)] + list(planes.unbind()[2 * precise :])

    def rounded(self, batch: Tensor) -> Tensor:
        return batch[0]

    def cut(
        self, matrices: Tensor, blocks: Blocks, norm: float, diagonal: float = 0.0, out: Tensor | None = None
    ) -> Scaled:
        if out is None:
            out = matrices.new_empty(matrices.shape[0] * blocks.number, *blocks.padded, dtype=torch.float16)
        self._backwards = False
        return Scaled(out, block_kernels.cut(matrices, blocks, out, norm, diagonal))

    def _launch_product(self, *arguments: Any) -> None:
        # Each starts where the one before it ended, on matrices that are still in the cache.
        self._backwards = not self._backwards
        call = product(*arguments, backwards=self._backwards)  # type: ignore[misc]
        call()
        if self._recording is not None:
            self._recording.append(call)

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
        if out is None:
            out = a.new_empty(b.shape[0], a.shape[-2], b.shape[2])
        self._launch_product(a, b, out, scale, addend, diagonal, sides, symmetric, None)
        return out

    def multiply_into(self, matrices: Tensor, blocks: Blocks, a: Tensor, b: Tensor, scale: Tensor) -> None:
        places = block_kernels.places(blocks, matrices.shape[0], matrices.device)
        self._launch_product(a, b, matrices, scale, None, None, None, False, places)

    def run_in_workspace(self, function: Callable[..., None], settings: Hashable, workspace: list[Tensor]) -> None:
        """Records the function's launches, and repeats them whenever the allocator gives the same address again."""
        first = workspace[0]
        calls = _recorded(function, settings, first.shape, first.data_ptr(), torch_compat.raw_stream_of(first))
        if calls:
            run_calls(calls)
            if len(calls) % 2:  # each launch changes the direction
                self._backwards = not self._backwards
        else:
            self._recording = []
            function(self, settings, *workspace)
            calls += self._recording
            self._recording = None

    def _scaled(self, batch: Tensor) -> Scaled:
        if not batch.is_contiguous() and batch.mT.is_contiguous():
            values, scale = self._scaled(batch.mT)
            return Scaled(values.mT, scale)
        return self.cut(batch.contiguous(), Blocks(batch.shape[1:2], batch.shape[2:]), _NORM)

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        if not _suits(a, b):
            return super().matmul(a, b)
        left, right = self._scaled(a), self._scaled(b)
        out = a.new_empty(*a.shape[:2], b.shape[2])
        return self.multiply(left.values, right.values, scale=left.scale * right.scale, out=out)

    def averaged_gram(self, average: Tensor, a: Tensor, weight: Tensor) -> Tensor:
        if not _suits(a, average):
            return super().averaged_gram(average, a, weight)
        values, scale = self._scaled(a)
        scale, addend, out = weight * scale * scale, (1 - weight, average), torch.empty_like(average)
        return self.multiply(values, values.mT, scale=scale, addend=addend, symmetric=True, out=out)
