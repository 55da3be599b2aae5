"""Inverse square roots of covariance matrices, from products alone.

W starts as the damped matrix, scaled so that no eigenvalue is above 1, and Z as I. Each iteration takes a quadratic T
of W, and sets W ← T·W·T and Z ← T·Z. So Z·W₀·Zᵀ stays equal to W, whose eigenvalues go to 1: the square root x of each
becomes x·T(x²), as a singular value does in Muon's iteration.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusestep.linalg.algebra import Algebra, Precision
from fusestep.linalg.blocks import Blocks

LEAST_DAMPING = 1e-6  # rounding to fp32 can give a covariance negative eigenvalues of nearly this size
_TOLERANCE = 2e-3
_MARGIN = 1.01  # for rounding, above the largest root
# A polynomial for a wider range than this would take some large roots to nearly zero, where rounding swamps them.
_WIDEST_RANGE = 0.1
# While its eigenvalues differ by more than this, W could get negative ones from rounding to fp16, and then diverge.
_ROUNDED_FROM = 2e-3
_GAIN = 1024.0  # W is kept this much larger, which lifts its small elements out of the subnormal range of fp16


class Iteration(NamedTuple):
    coefficients: tuple[float, float, float]
    precision: Precision  # of the W that it starts from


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
    while not found or high - low > 2 * _TOLERANCE:
        precision = Precision.PRECISE if (low / high) ** 2 < _ROUNDED_FROM else Precision.ROUNDED
        high *= _MARGIN
        coefficients = _closest_to_one(max(low, _WIDEST_RANGE * high), high)
        x = np.linspace(low, high, 4001)
        y = np.stack([x, x**3, x**5], axis=1) @ coefficients
        middle = (y.min() + y.max()) / 2
        found.append(Iteration(tuple((coefficients / middle).tolist()), precision))
        low, high = y.min() / middle, y.max() / middle
    return tuple(found)


def inverse_root(algebra: Algebra, covariances: Tensor, damping: float, units: Tensor) -> Tensor:
    """Returns (S + damping·‖S‖_F·I)^(−½) for each S = covariance / unit.

    Rounding leaves it not quite symmetric. It is most exact on the left of a matrix, and transposed on the right.
    """
    side, planned, norm = covariances.shape[1:2], iterations(damping), _GAIN / (1 + damping)
    w, scales = algebra.cut(covariances, Blocks(side, side), norm, damping * norm, planned[0].precision)
    z = None
    for ((a, b, c), precision), following in zip(planned, (*planned[1:], None), strict=True):
        x = algebra.rounded(w)
        t = algebra.multiply(x, x.mT, scale=c / _GAIN**2, addend=(b / _GAIN, x), diagonal=a, symmetric=True)
        if following is None:
            break
        z = t if z is None else algebra.multiply(t, z)
        # A rounded T commutes with W only roughly, so a precise W·T is not symmetric.
        is_precise = precision is Precision.PRECISE
        half_way = algebra.multiply(w, t.mT, symmetric=not is_precise, precision=precision)
        w = algebra.multiply(
            half_way.mT if is_precise else half_way, t.mT, symmetric=True, precision=following.precision
        )
    scale = torch.sqrt(units / scales / _GAIN)
    return (t * scale.view(-1, 1, 1)).to(t.dtype) if z is None else algebra.multiply(t, z, scale=scale)
