"""The functions of `fusestep.ops`, each built from the few operations that back ends implement."""

from typing import NamedTuple

from fusestep.language.expr import Expr, Kind, Per, RuleError, Value, apply, real, select

Coefficients = tuple[float, float, float]


class Iteration(NamedTuple):
    """The settings of `orthogonalize`."""

    coefficients: tuple[Coefficients, ...]  # one triple for each iteration
    eps: float  # the least that a matrix's norm is taken to be


def where(condition: Expr | bool, a: Value, b: Value) -> Expr:
    """`a` where the comparison holds, `b` elsewhere."""
    if isinstance(condition, bool):
        return real(a if condition else b)
    if not isinstance(condition, Expr) or condition.kind is not Kind.BOOL:
        raise RuleError("the first argument of ops.where must be a comparison, such as x != 0")
    return select(condition, a, b)


def abs(x: Value) -> Expr:
    """The magnitude of `x`."""
    return real(x).__abs__()


def sign(x: Value) -> Expr:
    """-1, 0 or 1. A NaN stays a NaN."""
    x = real(x)
    return select(x > 0, 1, select(x < 0, -1, x))


def sqrt(x: Value) -> Expr:
    """The correctly rounded square root."""
    return apply("sqrt", Kind.REAL, real(x))


def rsqrt(x: Value) -> Expr:
    """1 / sqrt(x)."""
    return 1 / sqrt(x)


def minimum(a: Value, b: Value) -> Expr:
    """The smaller value, or NaN if either is NaN."""
    a = real(a)
    return select((a < b) | (a != a), a, b)


def maximum(a: Value, b: Value) -> Expr:
    """The larger value, or NaN if either is NaN."""
    a = real(a)
    return select((a > b) | (a != a), a, b)


def clamp(x: Value, min: Value | None = None, max: Value | None = None) -> Expr:
    """`x` limited to [min, max]. A NaN stays a NaN."""
    x = real(x)
    if min is not None:
        x = select(x < min, min, x)
    if max is not None:
        x = select(x > max, max, x)
    return x


def lerp(start: Value, end: Value, weight: Value) -> Expr:
    """start + weight·(end − start), exact at weights 0 and 1."""
    weight = real(weight)
    near_start = abs(weight) < 0.5
    return select(near_start, start, end) + select(near_start, weight, weight - 1) * (real(end) - start)


def add_decay(g: Expr, p: Expr, weight_decay: Expr) -> Expr:
    """g + weight_decay·p, and exactly g at no decay, even where p is infinite. For the built-in rules."""
    return where(weight_decay == 0, g, g + weight_decay * p)


def orthogonalize(x: Value, iteration: Iteration) -> Expr:
    """Each matrix of `x` with its singular values driven towards 1, by Newton-Schulz iterations."""
    return Expr("orthogonalize", Kind.REAL, Per.ELEMENT, (real(x),), iteration)
