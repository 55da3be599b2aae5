"""Sums over a logical tensor, however it is sharded, or over all parameters. They are added in float64."""

from fusestep.language.expr import Expr, Kind, Per, Value, real

REDUCTIONS = ("sum", "sum_squares")


def tensor_sum(x: Value, squares: bool = False) -> Expr:
    """The sum of an element value over its tensor. With `squares`, they are taken in float64 too."""
    return Expr(REDUCTIONS[squares], Kind.REAL, Per.TENSOR, (real(x),))


def total(name: str, x: Value, squares: bool = False) -> Expr:
    """The sum over every parameter that has a gradient. Other groups' graphs add to it under the same name."""
    return Expr(REDUCTIONS[squares], Kind.REAL, Per.ALL, (real(x),), name)
