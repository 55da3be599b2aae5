"""Rounding noise: a hash of the seed, the step, the parameter, the buffer and the element's global position."""

from fusestep.language.bits import quotient, to_int
from fusestep.language.expr import Expr, read_field
from fusestep.language.inputs import option
from fusestep.language.kinds import Field, FieldKind, Kind, Op, Per

NO_NOISE = Expr(Op.CONST, Kind.INT, Per.ELEMENT, value=-(2**31))
"""Half a step. With it, stochastic rounding is rounding to nearest."""

_GOLDEN = 0x9E37_79B1


def _mix(x: Expr) -> Expr:
    """MurmurHash3's finaliser."""
    x = (x ^ (x >> 16)) * 0x85EB_CA6B
    x = (x ^ (x >> 13)) * 0xC2B2_AE35
    return x ^ (x >> 16)


def _global_position(sharded_inner_dims: int) -> Expr:
    """Returns an element's index in its whole logical tensor, modulo 2³². See `Sharding.position` for the fields."""
    index = Expr(Op.INDEX, Kind.INT, Per.ELEMENT)
    position = index + read_field(Field(FieldKind.FIRST_POSITION))
    for dim in range(sharded_inner_dims):
        run, gap = Field(FieldKind.RUN, dim=dim), Field(FieldKind.GAP, dim=dim)
        position = position + quotient(index, read_field(run)) * read_field(gap)
    return position


class Noise:
    """One hash for each element, which each stored value then multiplies by its own odd number."""

    def __init__(self, step: Expr, sharded_inner_dims: int) -> None:
        low, high = to_int(option("seed_low")), to_int(option("seed_high"))
        stream = _mix(_mix(_mix(low + _GOLDEN) + high) + read_field(Field(FieldKind.INDEX)))
        first_key = _mix(stream + to_int(step))
        second_key = _mix(_mix(first_key + _GOLDEN) + stream)
        x = _global_position(sharded_inner_dims) * _GOLDEN + first_key
        x = (x ^ (x >> 16) ^ second_key) * 0x85EB_CA6B
        self._hash = x ^ (x >> 15)

    def for_value(self, index: int) -> Expr:
        """Returns 32 random bits, of which the high ones are the best."""
        return self._hash * pow(0xC2B2_AE35, index + 1, 2**32)
