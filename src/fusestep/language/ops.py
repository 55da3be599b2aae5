"""The functions of `fusestep.ops`, each built from the few operations that back ends implement."""

import math
from collections.abc import Sequence

from fusestep.language import tracing
from fusestep.language.expr import Expr, RuleError, Value, apply, real, select
from fusestep.language.kinds import Kind, Op
from fusestep.language.reductions import amax, mean, norm, sum  # noqa: F401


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
    return apply(Op.SQRT, Kind.REAL, real(x))


def rsqrt(x: Value) -> Expr:
    """1 / sqrt(x)."""
    return 1 / sqrt(x)


def exp(x: Value) -> Expr:
    """e to the power of `x`."""
    return apply(Op.EXP, Kind.REAL, real(x))


def log(x: Value) -> Expr:
    """The natural logarithm."""
    return apply(Op.LOG, Kind.REAL, real(x))


def floor(x: Value) -> Expr:
    """The largest whole number that is not above `x`."""
    return apply(Op.FLOOR, Kind.REAL, real(x))


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Evaluates the polynomial whose constant term comes first."""
    result = real(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def tanh(x: Value) -> Expr:
    """The hyperbolic tangent."""
    x = real(x)
    # Near 0 the form with exp cancels, so sinh and cosh come from their series.
    sinh = [1 / math.factorial(n) for n in range(1, 16, 2)]
    cosh = [1 / math.factorial(n) for n in range(0, 16, 2)]
    near_zero = x * _polynomial(x * x, sinh) / _polynomial(x * x, cosh)
    return select(abs(x) < 0.5, near_zero, sign(x) * (1 - 2 / (exp(2 * abs(x)) + 1)))


def atan2(y: Value, x: Value) -> Expr:
    """The angle of the point (x, y), from -π to π."""
    y, x = real(y), real(x)
    low, high = minimum(abs(x), abs(y)), maximum(abs(x), abs(y))
    ratio = select(low == high, select(high != 0, 1, 0), low / high)  # 0 / 0 and inf / inf would be NaN
    # Within π/8 of 0, twenty terms of the series reach float64's precision.
    is_far = ratio > math.tan(math.pi / 8)
    t = select(is_far, (ratio - 1) / (ratio + 1), ratio)
    angle = t * _polynomial(t * t, [(-1) ** n / (2 * n + 1) for n in range(20)]) + is_far * (math.pi / 4)
    angle = select(abs(y) > abs(x), math.pi / 2 - angle, angle)
    angle = select(x + 1 / x < 0, math.pi - angle, angle)  # which holds for -0.0 too
    return select(y + 1 / y < 0, -angle, angle)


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


def epsilon() -> float:
    """The machine epsilon of the precision that element values are computed in."""
    return tracing.current().epsilon


def rms(x: Value) -> Expr:
    """The root of the mean square over the tensor. For the built-in rules."""
    return sqrt(mean(real(x) * x))


def add_decay(g: Expr, p: Expr, weight_decay: Expr) -> Expr:
    """g + weight_decay·p, and exactly g at no decay, even where p is infinite. For the built-in rules."""
    return where(weight_decay == 0, g, g + weight_decay * p)


def decay(p: Expr, g: Expr, lr: Expr, weight_decay: Expr, decoupled: bool) -> tuple[Expr, Expr]:
    """p and g, with the decay applied to p if it is decoupled, and otherwise to g. For the built-in rules."""
    return (p * (1 - lr * weight_decay), g) if decoupled else (p, add_decay(g, p, weight_decay))
