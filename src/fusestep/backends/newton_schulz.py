"""Batched Newton-Schulz iterations, which drive a matrix's singular values towards 1."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.backends.matrices import normalise, symmetric_product

Coefficients = tuple[float, float, float]

# Rounding gives a Gram matrix small negative eigenvalues, and each iteration multiplies them by a². It is formed
# afresh from X before they have grown by more than this. Later Gram matrices are larger, and so is their rounding.
_FIRST_GRAM_GROWTH, _LATER_GRAM_GROWTH = 200.0, 20.0
_ROUNDING_GAIN = 1.001
_GRAM_FROM_ASPECT = 1.5  # nearer to square, iterating on the Gram matrix saves nothing


class Precision(NamedTuple):
    raw: torch.dtype  # of the momentum, which can have any size
    work: torch.dtype  # once normalised


def precision_for(device_type: str) -> Precision:
    if device_type != "cpu":
        return Precision(torch.bfloat16, torch.float16)  # as fast as bf16, with the bits that the Gram form needs
    dtype = torch.bfloat16 if torch_compat.cpu_has_fast_bf16() else torch.float32
    return Precision(dtype, dtype)


class Recipe(NamedTuple):
    """How one shape of matrix is orthogonalised."""

    rows: int
    columns: int
    coefficients: tuple[Coefficients, ...]  # one for each iteration
    eps: float
    gain: float  # the result is multiplied by it
    use_triton: bool

    @property
    def cost(self) -> int:
        return self.rows * self.columns * min(self.rows, self.columns)


def diverges_when_rounded(coefficients: Sequence[Coefficients]) -> bool:
    """Whether singular values run away if each iteration gets them a little too large, as in half precision."""
    x = np.concatenate([np.geomspace(1e-4, 1, 1000), np.linspace(0, 1, 1000)])
    for a, b, c in coefficients:
        x = x * _ROUNDING_GAIN
        x = np.clip(a * x + b * x**3 + c * x**5, -1e6, 1e6)
    return bool(np.abs(x).max() > 4)


def _runs(coefficients: Sequence[Coefficients], on_gram: bool) -> Iterator[Sequence[Coefficients]]:
    """The iterations that share one Gram matrix."""
    run: list[Coefficients] = []
    growth = _FIRST_GRAM_GROWTH
    for triple in coefficients:
        if run and (not on_gram or math.prod(a * a for a, _, _ in run) > growth):
            yield run
            run, growth = [], _LATER_GRAM_GROWTH
        run.append(triple)
    if run:
        yield run


def _polynomial(gram: Tensor, run: Sequence[Coefficients], use_triton: bool) -> tuple[float, Tensor]:
    """Returns (a, Q) such that the run takes X to a·X + Q·X. Everything here is a polynomial in `gram`."""
    product = partial(symmetric_product, use_triton=use_triton)
    total = None
    for index, (a, b, c) in enumerate(run):
        z = product(gram, gram.mT, scale=c, addend=(b, gram))
        if len(run) == 1:
            return a, z
        if index + 1 < len(run):
            half = product(gram, z.mT, addend=(a, gram))
            gram = product(z, half.mT, addend=(a, half))
        if total is None:
            total = z
            total.diagonal(dim1=1, dim2=2).add_(a)
        else:
            total = product(total, z.mT, addend=(a, total))
    assert total is not None
    return 0.0, total


def orthogonalise(batch: Tensor, recipe: Recipe, work: torch.dtype) -> None:
    """Overwrites a contiguous batch of matrices with the results, as `work` numbers of the same size."""
    if not batch.numel():
        return
    short, long = sorted((recipe.rows, recipe.columns))
    runs = list(_runs(recipe.coefficients, work is not torch.bfloat16 and long >= _GRAM_FROM_ASPECT * short))

    # Each run moves X to the other buffer, so it starts in the one that makes it end in `batch`.
    buffers = (batch.view(work), torch.empty_like(batch, dtype=work))
    x, spare = buffers[::-1] if len(runs) % 2 else buffers
    normalise(batch, x, recipe.eps, recipe.use_triton)
    wide = recipe.rows <= recipe.columns
    with torch.autocast(batch.device.type, enabled=False):
        for index, run in enumerate(runs):
            factors = (x, x.mT) if wide else (x.mT, x)
            a, q = _polynomial(symmetric_product(*factors, use_triton=recipe.use_triton), run, recipe.use_triton)
            if a and work is not torch.bfloat16:
                # Adding to the diagonal spares baddbmm a copy of X. bf16 has too few bits to spare for that.
                q.diagonal(dim1=1, dim2=2).add_(a)
                a = 0.0
            gain = recipe.gain if index == len(runs) - 1 else 1.0
            left, right = (q, x) if wide else (x, q)
            if a:
                torch.baddbmm(x, left, right, beta=a * gain, alpha=gain, out=spare)
            else:
                spare.baddbmm_(left, right, beta=0, alpha=gain)
            x, spare = spare, x
    if not runs:
        x.mul_(recipe.gain)
