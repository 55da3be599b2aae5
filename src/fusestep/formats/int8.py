from __future__ import annotations

import math
from dataclasses import dataclass

from fusestep.formats.base import Format
from fusestep.language.bits import (
    FRACTION_BITS,
    INFINITY,
    SIGN,
    block_max,
    from_bits,
    larger,
    smaller,
    to_bits,
)
from fusestep.language.expr import Expr, constant, select
from fusestep.language.inputs import Buffer, Name, Storage
from fusestep.language.kinds import Kind, Per

_COARSE_SHIFT = FRACTION_BITS - 2
_LOWEST_NORMAL_CODE = 4


@dataclass(frozen=True)
class Int8(Format):
    """One byte for each element and one exponent for each block.

    A code is a tiny float, relative to the block's power of two: its upper half has fine steps over the top four
    octaves, and its lower half has four steps to an octave, down to zero. Because the scale is a power of two, a change
    of scale moves almost no value off the grid. With any other, each step would round every element anew, and a slow
    average would drown in the noise.
    """

    nonnegative: bool

    def buffers(self, name: Name) -> tuple[Buffer, ...]:
        suffix, storage = ("_uint8_v1", Storage.UINT8) if self.nonnegative else ("_int8_v1", Storage.INT8)
        codes = Buffer(name, storage, "uint8", suffix=suffix)
        return codes, Buffer(name, Storage.UINT8, "uint8", Per.BLOCK, "_int8_scale_v1")

    @property
    def noisy(self) -> bool:
        return True

    @property
    def _grid(self) -> tuple[int, int, int, float]:
        """The number of codes, the shift and offset that make a fine code a float32, and the gain to [0, 2)."""
        codes, fine_shift = (256, FRACTION_BITS - 5) if self.nonnegative else (128, FRACTION_BITS - 4)
        offset = (codes // 2 << _COARSE_SHIFT) - (codes // 2 << fine_shift)
        top_exponent = (offset + (codes << fine_shift)) >> FRACTION_BITS
        return codes, fine_shift, offset, 2.0 ** (128 - top_exponent)

    def decode(self, *stored: Expr) -> Expr:
        byte, exponent = stored
        _, fine_shift, offset, gain = self._grid
        code = byte if self.nonnegative else byte & 127
        bits = smaller(code << _COARSE_SHIFT, (code << fine_shift) + offset)
        if not self.nonnegative:
            bits = bits | (byte & SIGN)
        return from_bits(bits) * gain * from_bits(exponent << FRACTION_BITS)

    def encode(self, x: Expr, noise: Expr) -> tuple[Expr, ...]:
        codes, fine_shift, offset, gain = self._grid
        # A NaN, or a signed inf, does not count for its block's scale, and gets the last code. A denominator's inf
        # makes the whole block infinite, because its numerator may be huge.
        sets_scale = abs(x) > 0 if self.nonnegative else abs(x) < math.inf
        size = to_bits(select(sets_scale, abs(x), 0.0))
        largest = block_max(size)
        # Large enough that nothing rounds up past the last code.
        needed = (largest + ((1 << fine_shift) - 1)) >> FRACTION_BITS
        exponent = larger(smaller(needed, 254), 1)
        if self.nonnegative:
            exponent = select(largest < INFINITY, exponent, 255)
        bits = to_bits(abs(x) * from_bits(larger(255 - exponent, 1) << FRACTION_BITS) * (0.5 / gain))
        # The code in fixed point, with _COARSE_SHIFT bits of fraction.
        fine = (bits - offset) * (1 << (_COARSE_SHIFT - fine_shift))
        code = smaller(larger(bits, fine), (codes - 1) << _COARSE_SHIFT) + (noise >> (32 - _COARSE_SHIFT))
        if self.nonnegative:
            # What is too small for the block rounds up, never to zero: this may be a denominator.
            # Nor is zero kept in an infinite block, where it would decode to NaN.
            lift = select(largest < INFINITY, 0, constant(_LOWEST_NORMAL_CODE, Kind.INT))
            return larger(code >> _COARSE_SHIFT, smaller(size + lift, _LOWEST_NORMAL_CODE)), exponent
        return (code << (24 - _COARSE_SHIFT) | (to_bits(x) & SIGN)) >> 24, exponent

    def from_gradient(self, x: Expr, g: Expr) -> Expr:
        return x + (g - g) if self.nonnegative else x  # a NaN, and not an inf, where the gradient is not finite

    def __str__(self) -> str:
        return "int8"
