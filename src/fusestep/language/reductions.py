"""Reductions over a logical tensor, however it is sharded, or over all parameters."""

import math

from fusestep.language import tracing
from fusestep.language.expr import Expr, RuleError, Value, apply, count_along, real, select, walk
from fusestep.language.kinds import PER_WORDS, Kind, Op, Per

REDUCTIONS = {Op.SUM: 0.0, Op.SUM_SQUARES: 0.0, Op.AMAX: -math.inf}
"""The reductions, each with its result for no values. AMAX is never given a NaN."""


def reduce(op: Op, x: Expr, per: Per, name: str | None = None) -> Expr:
    """Reduces `x`. A result for all parameters has a name, under which other parameters' graphs add to it."""
    if per is Per.MATRIX and x.per is Per.ELEMENT:  # kernels reduce along one axis
        return reduce(op.combiner, reduce(op, x, Per.ROW), per)
    return Expr(op, Kind.REAL, per, (x,), name)


def tensor_sum(x: Value, squares: bool = False) -> Expr:
    return reduce(Op.SUM_SQUARES if squares else Op.SUM, real(x), Per.TENSOR)


def total(name: str, x: Value, squares: bool = False) -> Expr:
    """Sums over every parameter that has a gradient."""
    return reduce(Op.SUM_SQUARES if squares else Op.SUM, real(x), Per.ALL, name)


def _result_per(x: Expr, word: str) -> Per | None:
    """Returns what there is one result for, or None if `x` already has just one value for each."""
    if not isinstance(word, str) or word == "element" or word not in PER_WORDS:
        raise RuleError(f"per must be 'row', 'column', 'matrix', 'tensor' or 'all', not {word!r}")
    per = PER_WORDS[word]
    if {x.per, per} == {Per.ROW, Per.COLUMN}:
        per = Per.MATRIX
    if per is Per.MATRIX and not tracing.current().stacked:
        per = Per.TENSOR
    if per is Per.ALL and all(expr.op not in (*REDUCTIONS, Op.NUMBER) for expr in walk([x])):
        return per  # a constant may be another in another parameter's trace, so each parameter has one
    return per if x.per > per else None


def _reduce(op: Op, x: Expr, word: str) -> Expr:
    if (per := _result_per(x, word)) is None:
        return x
    return reduce(op, x, per, tracing.current().name_this_call() if per is Per.ALL else None)


def sum(x: Value, per: str = "tensor") -> Expr:
    """The sum of the values that `x` has: one result for each "row", "column", "matrix" or "tensor", or for "all"."""
    return _reduce(Op.SUM, real(x), per)


def mean(x: Value, per: str = "tensor") -> Expr:
    """Like `sum`, over the number of values. A mean of nothing is 0."""
    x = real(x)
    if (result := _result_per(x, per)) is None:
        return x
    axes = x.per.axes_beyond(result)
    count = count_along(axes) if axes else real(1)
    if result is Per.ALL:
        count = total(tracing.current().name_this_call(), count)
    return sum(x, per) / select(count == 0, 1, count)


def norm(x: Value, per: str = "tensor") -> Expr:
    """Like `sum`, the L2 norm."""
    x = real(x)
    return abs(x) if _result_per(x, per) is None else apply(Op.SQRT, Kind.REAL, _reduce(Op.SUM_SQUARES, x, per))


def amax(x: Value, per: str = "tensor") -> Expr:
    """Like `sum`, the largest value, or NaN if any is NaN. The largest of nothing is -inf."""
    x = real(x)
    is_nan = x != x
    # Not every back end's or collective's maximum keeps a NaN, so they are counted.
    return select(sum(is_nan, per) > 0, math.nan, _reduce(Op.AMAX, select(is_nan, -math.inf, x), per))
