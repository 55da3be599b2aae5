"""Integer operations, for formats and rounding noise. Rules do not get these."""

from fusestep.language.expr import Expr, Value, apply, arithmetic
from fusestep.language.kinds import Kind, Op, Per

SIGN = 0x8000_0000
MAGNITUDE = 0x7FFF_FFFF
INFINITY = 0x7F80_0000
QUIET_NAN = 0x7FC0_0000
FRACTION_BITS = 23


def to_bits(x: Expr) -> Expr:
    """The bit pattern of `x` as a float32."""
    return apply(Op.TO_BITS, Kind.INT, x)


def from_bits(bits: Expr) -> Expr:
    return apply(Op.FROM_BITS, Kind.REAL, bits)


def to_int(x: Expr) -> Expr:
    """Truncates towards zero. `x` must be in range: back ends differ outside it."""
    return apply(Op.TO_INT, Kind.INT, x)


def to_real(x: Expr) -> Expr:
    return apply(Op.TO_REAL, Kind.REAL, x)


def smaller(a: Value, b: Value) -> Expr:
    return arithmetic(Op.MIN, a, b)


def larger(a: Value, b: Value) -> Expr:
    return arithmetic(Op.MAX, a, b)


def quotient(a: Value, b: Value) -> Expr:
    """Unsigned division."""
    return arithmetic(Op.UDIV, a, b)


def block_max(x: Expr) -> Expr:
    """The largest of a block's non-negative integers, in each of its elements."""
    return Expr(Op.BLOCK_MAX, Kind.INT, Per.ELEMENT, (x,))
