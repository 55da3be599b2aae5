"""Batched Newton-Schulz iterations, which drive a matrix's singular values towards 1."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.backends.interface import Call
from fusestep.language.expr import Expr, Value, real
from fusestep.linalg.blocks import Split
from fusestep.linalg.in_place import InPlaceOp, aligned
from fusestep.linalg.products import normalise, symmetric_product

Coefficients = tuple[float, float, float]
MUON_COEFFICIENTS = (3.4445, -4.7750, 2.0315)

# Rounding gives a Gram matrix small negative eigenvalues, and each iteration multiplies them by a². It is formed
# afresh from X before they have grown by more than this. Later Gram matrices are larger, and so is their rounding.
_FIRST_GRAM_GROWTH, _LATER_GRAM_GROWTH = 200.0, 20.0
_ROUNDING_GAIN = 1.001
_WHOLE = Split()
_GRAM_FROM_ASPECT = 1.5  # nearer to square, iterating on the Gram matrix saves nothing


@dataclass(frozen=True)
class NewtonSchulz(InPlaceOp):
    coefficients: tuple[Coefficients, ...]  # one triple for each iteration
    eps: float = 1e-7  # the least that a matrix's norm is taken to be
    parts: Split = _WHOLE  # which are matrices of their own

    def dtypes(self, device_type: str, work: str) -> tuple[str, str]:
        """Returns the dtypes of its argument, which can have any magnitude, and of its result, in which it works."""
        if device_type == "cpu":
            return ("bfloat16", "bfloat16") if torch_compat.cpu_has_fast_bf16() else ("float32", "float32")
        # fp16 is as fast as bf16, and has the bits that the Gram form needs.
        return "bfloat16", "bfloat16" if device_type == "cuda" and torch_compat.gpu_flushes_fp16() else "float16"

    def problem(self, rows: int, columns: int) -> str | None:
        return self.parts.problem(rows, columns)

    def workspace_size(self, shape: Sequence[int], dtype: torch.dtype) -> int:
        return max(
            (0 if part.is_contiguous() else aligned(part.numel()))
            + sum(_workspace_sizes(part.flatten(0, 1).shape, dtype))
            for part in _views(torch.empty(shape, device="meta"), self.parts)
        )

    def calls(self, batch: Tensor, workspace: Tensor, use_triton: bool) -> list[Call]:
        calls: list[Call] = []
        for part in _views(batch, self.parts):
            if part.is_contiguous():
                calls += _iterate(part.flatten(0, 1), self, workspace, use_triton)
                continue
            result, rest = workspace[: part.numel()].view(part.shape), workspace[aligned(part.numel()) :]
            copy = result.view(batch.dtype)
            calls += [partial(copy.copy_, part), *_iterate(copy.flatten(0, 1), self, rest, use_triton)]
            calls.append(partial(part.view(result.dtype).copy_, result))
        return calls

    def __str__(self) -> str:
        return f"{len(self.coefficients)} Newton-Schulz iterations"


def orthogonalize(
    x: Value, steps: int = 5, coefficients: Coefficients | Sequence[Coefficients] = MUON_COEFFICIENTS
) -> Expr:
    """Each matrix of `x` with its singular values driven towards 1, by Muon's Newton-Schulz iteration.

    `coefficients` is one triple, or one for each step, of which the last repeats. Both are fixed in the kernel, so they
    are written in the rule, and are not its keywords.
    """
    triples = each_iteration(checked_coefficients("coefficients", coefficients), checked_steps("steps", steps))
    return NewtonSchulz(triples)(real(x))


def checked_coefficients(name: str, given: Any) -> tuple[Coefficients, ...]:
    """Returns one triple, or several, as a tuple of triples."""
    is_nested = isinstance(given, tuple | list) and given and isinstance(given[0], tuple | list)
    triples = given if is_nested else (given,)
    for triple in triples:
        is_triple = isinstance(triple, tuple | list) and len(triple) == 3
        if not is_triple or not all(isinstance(x, numbers.Real) and math.isfinite(x) for x in triple):
            raise ValueError(f"Invalid {name}: {_shown(given)}. Pass (a, b, c), or such a triple for each iteration")
    return tuple(map(tuple, triples))


def checked_steps(name: str, value: Any) -> int:
    if type(value) is not int or not 0 <= value < 100:
        raise ValueError(f"Invalid {name}: {_shown(value)}. It must be an int from 0 to 99")
    return value


def _shown(value: Any) -> str:
    is_input = any(isinstance(leaf, Expr) for leaf in torch_compat.leaves(value))
    return "a keyword of the rule, which may change on every step" if is_input else repr(value)


def each_iteration(triples: Sequence[Coefficients], steps: int) -> tuple[Coefficients, ...]:
    return tuple(triples[min(index, len(triples) - 1)] for index in range(steps))


def diverges_when_rounded(coefficients: Sequence[Coefficients]) -> bool:
    """Tells whether singular values run away if each iteration gets them a little too large, as in half precision."""
    x = np.concatenate([np.geomspace(1e-4, 1, 1000), np.linspace(0, 1, 1000)])
    for a, b, c in coefficients:
        x = x * _ROUNDING_GAIN
        x = np.clip(a * x + b * x**3 + c * x**5, -1e6, 1e6)
    return bool(np.abs(x).max() > 4)


def _runs(coefficients: Sequence[Coefficients], on_gram: bool) -> Iterator[Sequence[Coefficients]]:
    """Yields the iterations that share one Gram matrix."""
    run: list[Coefficients] = []
    growth = _FIRST_GRAM_GROWTH
    for triple in coefficients:
        if run and (not on_gram or math.prod(a * a for a, _, _ in run) > growth):
            yield run
            run, growth = [], _LATER_GRAM_GROWTH
        run.append(triple)
    if run:
        yield run


def _iterates_on_gram(rows: int, columns: int, work: torch.dtype) -> bool:
    return work is not torch.bfloat16 and max(rows, columns) >= _GRAM_FROM_ASPECT * min(rows, columns)


def _workspace_sizes(shape: Sequence[int], work: torch.dtype) -> list[int]:
    """Sizes a second batch, then the Gram matrices, of which the first is `symmetric_product`'s spare."""
    count, rows, columns = shape
    grams = 5 if _iterates_on_gram(rows, columns, work) else 3
    return [aligned(count * rows * columns), *[aligned(count * min(rows, columns) ** 2)] * grams]


def _views(batch: Tensor, parts: Split) -> Iterator[Tensor]:
    """Yields views of shape (matrices, parts, rows, columns), one for each run of equal parts."""
    dim = 2 if parts.transposed else 1
    start = 0
    for size, run in itertools.groupby(parts.sizes(*batch.shape[1:])[dim - 1]):
        count = len(list(run))
        yield batch.narrow(dim, start, size * count).unflatten(dim, (count, size)).movedim(dim, 1)
        start += size * count


def _iterate(batch: Tensor, iteration: NewtonSchulz, workspace: Tensor, use_triton: bool) -> list[Call]:
    """Returns the calls that normalise a contiguous batch and then run all the iterations on it."""
    if not batch.numel():
        return []
    work = workspace.dtype
    count, rows, columns = batch.shape
    short, wide = min(rows, columns), rows <= columns
    sizes = _workspace_sizes(batch.shape, work)
    second, *pieces = workspace[: sum(sizes)].split(sizes)
    spare, *grams = (piece[: count * short**2].view(count, short, short) for piece in pieces)
    product = partial(symmetric_product, spare=spare, use_triton=use_triton)
    runs = list(_runs(iteration.coefficients, _iterates_on_gram(rows, columns, work)))

    # Each run moves X to the other buffer, so it starts in the one that makes it end in `batch`.
    buffers = (batch.view(work), second[: batch.numel()].view(batch.shape))
    x, new_x = buffers[::-1] if len(runs) % 2 else buffers
    calls = normalise(batch, x, iteration.eps, use_triton)
    for run in runs:
        calls += product(*((x, x.mT) if wide else (x.mT, x)), grams[0])
        if work is torch.bfloat16:  # it has too few bits to add `a` to the diagonal
            ((a, b, c),) = run
            q = grams[1]
            calls += product(grams[0], grams[0].mT, q, scale=c, addend=(b, grams[0]))
            calls.append(partial(torch.baddbmm, x, *((q, x) if wide else (x, q)), beta=a, out=new_x))
        else:
            q = _polynomial(run, grams, product, calls)
            calls.append(partial(torch.bmm, *((q, x) if wide else (x, q)), out=new_x))
        x, new_x = new_x, x
    return calls


def _polynomial(
    run: Sequence[Coefficients], buffers: Sequence[Tensor], product: Callable[..., list[Call]], calls: list[Call]
) -> Tensor:
    """Appends the calls that compute Q, such that the run takes X to Q·X, from the Gram matrix in the first buffer."""
    gram, *free = buffers
    q = None
    for index, (a, b, c) in enumerate(run):
        z = free.pop()
        calls += product(gram, gram.mT, z, scale=c, addend=(b, gram))
        if index + 1 < len(run):  # the next Gram matrix is (a + Z)·G·(a + Z)
            calls += product(gram, z.mT, free[-1], addend=(a, gram))
            calls += product(z, free[-1].mT, gram, addend=(a, free[-1]))
        if q is None:
            q = z
            calls.append(partial(q.diagonal(dim1=1, dim2=2).add_, a))
        else:
            calls += product(q, z.mT, free[-1], addend=(a, q))
            q, free = free[-1], [*free[:-1], q, z]
    assert q is not None
    return q
