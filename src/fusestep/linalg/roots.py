"""Inverse square roots of covariance matrices, from products alone.

W starts as the damped matrix, scaled so that no eigenvalue is above 1, and Z as I. Each iteration takes a quadratic T
of W, and sets W ← T·W·T and Z ← T·Z. So Z·W₀·Zᵀ stays equal to W, whose eigenvalues go to 1: the square root x of each
becomes x·T(x²), as a singular value does in Muon's iteration.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusestep.linalg.algebra import Algebra
from fusestep.linalg.blocks import Blocks

LEAST_DAMPING = 1e-6  # rounding to fp32 can give a covariance negative eigenvalues of nearly this size
_TOLERANCE = 2e-3
_MARGIN = 1.01  # for rounding, above the largest root
# A polynomial for a wider range than this would take some large roots to nearly zero, where rounding swamps them.
_WIDEST_RANGE = 0.1
# While its eigenvalues differ by more than this, W could get negative ones from rounding to fp16, and then diverge.
_ROUNDED_FROM = 4e-3
_MOST_ELEMENTS = 80 * 10**6  # that iterate together, unless one batch has more. Each takes 14 bytes on a GPU
_GAIN = 1024.0  # W is kept this much larger, which lifts its small elements out of the subnormal range of fp16


class Iteration(NamedTuple):
    coefficients: tuple[float, float, float]
    is_precise: bool  # the W that it starts from


def _closest_to_one(low: float, high: float) -> np.ndarray:
    """Returns the (a, b, c) for which a·x + b·x³ + c·x⁵ strays least from 1 in this range, by Remez's method."""
    extremes = np.linspace(low, high, 4)
    for _ in range(20):
        equations = np.stack([extremes, extremes**3, extremes**5, np.array([1.0, -1, 1, -1])], axis=1)
        a, b, c, _ = np.linalg.solve(equations, np.ones(4))
        extremes[1:3] = np.sqrt(np.sort(np.roots([5 * c, 3 * b, a]).real))
    return np.array([a, b, c])


@lru_cache(maxsize=64)
def iterations(damping: float) -> tuple[Iteration, ...]:
    """Plans the fewest that take all of W's roots to within the tolerance of 1."""
    low, high = math.sqrt(damping / (1 + damping)), 1.0
    found: list[Iteration] = []
    while len(found) < 2 or high - low > 2 * _TOLERANCE:
        is_precise = (low / high) ** 2 < _ROUNDED_FROM
        high *= _MARGIN
        coefficients = _closest_to_one(max(low, _WIDEST_RANGE * high), high)
        x = np.linspace(low, high, 4001)
        y = np.stack([x, x**3, x**5], axis=1) @ coefficients
        middle = (y.min() + y.max()) / 2
        found.append(Iteration(tuple((coefficients / middle).tolist()), is_precise))
        low, high = y.min() / middle, y.max() / middle
    return tuple(found)


def _iterate(
    algebra: Algebra, damping: float, w: Tensor, half_way: Tensor, t: Tensor, z: Tensor, spare: Tensor
) -> None:
    """Runs the iterations on `w`. It leaves the last T in `t`, and the product of the others in `z`."""
    planned, rounded = iterations(damping), algebra.rounded(w)
    if len(planned) % 2:  # Z moves between two batches
        z, spare = spare, z
    for index, ((a, b, c), is_precise) in enumerate(planned):
        out = z if index == 0 else t  # the first T is the first Z
        factor = algebra.multiply(
            rounded, rounded.mT, scale=c / _GAIN**2, addend=(b / _GAIN, rounded), diagonal=a, symmetric=True, out=out
        )
        if index + 1 == len(planned):
            return
        if index > 0:
            z, spare = algebra.multiply(factor, z, out=spare), z
        x, new_w = (half_way, w) if planned[index + 1].is_precise else (algebra.rounded(half_way), rounded)
        # A rounded T commutes with W only roughly, so a precise W·T is not symmetric.
        algebra.multiply(w if is_precise else rounded, factor.mT, symmetric=not is_precise, out=x)
        algebra.multiply(x.mT, factor.mT, symmetric=True, out=new_w)


def inverse_roots(algebra: Algebra, batches: Sequence[Tensor], damping: float, units: Sequence[Tensor]) -> list[Tensor]:
    """Returns (S + damping·‖S‖_F·I)^(−½) for each S = covariance / unit of each batch, or I where the unit is 0.

    Rounding leaves it not quite symmetric. It is most exact on the left of a matrix, and transposed on the right.
    """
    roots: dict[int, Tensor] = {}
    for together in _grouped_by_side(batches):
        covariances, their_units = [batches[index] for index in together], torch.cat([units[i] for i in together])
        roots |= dict(zip(together, _roots_of_one_side(algebra, covariances, damping, their_units), strict=True))
    return [roots[index] for index in range(len(batches))]


def _grouped_by_side(batches: Sequence[Tensor]) -> list[list[int]]:
    """Returns the indices of the batches that iterate together."""
    found: list[list[int]] = []
    side, room = None, 0
    for index, batch in sorted(enumerate(batches), key=lambda pair: pair[1].shape[1]):
        if batch.shape[1] != side or batch.numel() > room:
            found.append([])
            side, room = batch.shape[1], _MOST_ELEMENTS
        found[-1].append(index)
        room -= batch.numel()
    return found


def _roots_of_one_side(algebra: Algebra, batches: list[Tensor], damping: float, units: Tensor) -> Sequence[Tensor]:
    counts, side = [batch.shape[0] for batch in batches], batches[0].shape[1]
    norm = _GAIN / (1 + damping)
    w, _, t, z, _ = workspace = algebra.workspace((sum(counts), side, side), units.device, precise=2, rounded=3)
    whole, parts = Blocks((side,), (side,)), zip(batches, w.split_with_sizes(counts, -3), strict=True)
    scales = torch.cat([algebra.cut(batch, whole, norm, damping * norm, out=part).scale for batch, part in parts])
    algebra.run_in_workspace(_iterate, damping, workspace)
    squared = torch.where(units == 0, damping / (1 + damping), units / (scales * _GAIN))
    return algebra.multiply(t, z, scale=squared.sqrt()).split_with_sizes(counts)
