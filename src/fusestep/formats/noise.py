"""Rounding noise: a hash of the seed, the step, the parameter, the buffer and the element's global position."""

from fusestep.language.bits import quotient, to_int
from fusestep.language.expr import Expr, Kind, Level
from fusestep.language.program import number

_GOLDEN = 0x9E37_79B1


def _mix(x: Expr) -> Expr:
    """MurmurHash3's finaliser."""
    x = (x ^ (x >> 16)) * 0x85EB_CA6B
    x = (x ^ (x >> 13)) * 0xC2B2_AE35
    return x ^ (x >> 16)


def global_position(cuts: int) -> Expr:
    """An element's index in its whole logical tensor, modulo 2³².

    A shard is a box. Its row gives the position of its first element and, for each inner dimension that is cut, the
    length of a run of elements and the gap that follows each run.
    """
    index = Expr("index", Kind.INT, Level.ELEMENT)
    first, *rest = (Expr("position", Kind.INT, Level.ELEMENT, value=field) for field in range(1 + 2 * cuts))
    position = index + first
    for run, gap in zip(rest[::2], rest[1::2], strict=True):
        position = position + quotient(index, run) * gap
    return position


class Noise:
    """One hash for each element, which each buffer then multiplies by its own odd number."""

    def __init__(self, seed: tuple[Expr, Expr], step: Expr, position: Expr) -> None:
        low, high = map(to_int, seed)
        stream = _mix(_mix(_mix(low + _GOLDEN) + high) + to_int(number("ordinal")))
        first_key = _mix(stream + to_int(step))
        second_key = _mix(_mix(first_key + _GOLDEN) + stream)
        x = position * _GOLDEN + first_key
        x = (x ^ (x >> 16) ^ second_key) * 0x85EB_CA6B
        self._hash = x ^ (x >> 15)

    def for_buffer(self, index: int) -> Expr:
        """32 bits, of which the high ones are the best."""
        return self._hash * pow(0xC2B2_AE35, index + 1, 2**32)
