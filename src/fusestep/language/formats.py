"""How a value is stored: each format's buffers, its decoding and its encoding, written once in the graph.

The bit layouts are described in docs/formats.md. Checkpoints hold them, so a change needs a new key suffix.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from fusestep.formats.halves import Half
from fusestep.language.bits import (
    FRACTION_BITS,
    INFINITY,
    MAGNITUDE,
    SIGN,
    block_max,
    from_bits,
    larger,
    smaller,
    to_bits,
)
from fusestep.language.expr import Expr, select
from fusestep.language.program import Storage

_COARSE_SHIFT = FRACTION_BITS - 2
_LOWEST_NORMAL_CODE = 4


class Part(NamedTuple):
    """One of the tensors that hold a value."""

    suffix: str  # of its key in the state; empty for the tensor that holds plain numbers
    storage: Storage
    dtype: str  # of the tensor, which may be narrower than `storage`: it then has one more dimension
    per_block: bool = False


class Format:
    @property
    def parts(self) -> tuple[Part, ...]:
        raise NotImplementedError

    @property
    def noisy(self) -> bool:
        return False

    def decode(self, *stored: Expr) -> Expr:
        raise NotImplementedError

    def encode(self, x: Expr, noise: Expr) -> tuple[Expr, ...]:
        raise NotImplementedError


@dataclass(frozen=True)
class Plain(Format):
    storage: Storage

    @property
    def parts(self) -> tuple[Part, ...]:
        return (Part("", self.storage, self.storage.dtype),)

    def decode(self, *stored: Expr) -> Expr:
        return stored[0]

    def encode(self, x: Expr, noise: Expr) -> tuple[Expr, ...]:
        return (x,)


@dataclass(frozen=True)
class Rounded(Format):
    """A half, rounded to nearest with ties to even, or stochastically."""

    half: Half
    stochastic: bool = False

    @property
    def parts(self) -> tuple[Part, ...]:
        return (Part("", Storage.INT16, self.half.value),)

    @property
    def noisy(self) -> bool:
        return self.stochastic

    def decode(self, *stored: Expr) -> Expr:
        return self.half.decode(stored[0] << 16)

    def encode(self, x: Expr, noise: Expr) -> tuple[Expr, ...]:
        extended = self.half.extend(x)
        increment = noise >> 16 if self.stochastic else ((extended >> 16) & 1) + 0x7FFF
        return ((extended + increment) >> 16,)


@dataclass(frozen=True)
class Split(Format):
    """A half rounded to nearest, and the signed remainder in 16 hidden bits, or stochastically rounded to 8."""

    half: Half
    hidden_bits: int

    @property
    def parts(self) -> tuple[Part, ...]:
        visible = Rounded(self.half).parts[0]
        if self.hidden_bits == 8:
            return visible, Part("_master24_v1", Storage.INT8, "int8")
        return visible, Part("_master_v1", Storage.INT16, "uint8")  # gloo cannot send int16

    @property
    def noisy(self) -> bool:
        return self.hidden_bits < 16

    def decode(self, *stored: Expr) -> Expr:
        visible = stored[0] << 16
        hidden = stored[1] << (16 - self.hidden_bits)
        size = visible & MAGNITUDE
        # The weight may have been overwritten since: an old remainder must not turn a 0 or an inf into a NaN.
        return self.half.decode(visible + select(size < self.half.infinity, larger(hidden, -size), 0))

    def encode(self, x: Expr, noise: Expr) -> tuple[Expr, ...]:
        extended = self.half.extend(x)
        dropped = 16 - self.hidden_bits
        if dropped:
            extended = extended + (noise >> (32 - dropped))
        # Ties go away from zero: the remainder's 65,536 values cannot reach the tie on both sides.
        return (extended + 0x8000) >> 16, extended >> dropped


@dataclass(frozen=True)
class Int8(Format):
    """One byte for each element and one exponent for each block.

    A code is a tiny float, relative to the block's power of two: its upper half has fine steps over the top four
    octaves, and its lower half has four steps to an octave, down to zero. Because the scale is a power of two, a change
    of scale moves almost no value off the grid. With any other, each step would round every element anew, and a slow
    average would drown in the noise.
    """

    nonnegative: bool

    @property
    def parts(self) -> tuple[Part, ...]:
        suffix, storage = ("_uint8_v1", Storage.UINT8) if self.nonnegative else ("_int8_v1", Storage.INT8)
        codes = Part(suffix, storage, "uint8")
        return codes, Part("_int8_scale_v1", Storage.UINT8, "uint8", per_block=True)

    @property
    def noisy(self) -> bool:
        return True

    @property
    def _grid(self) -> tuple[int, int, int, float]:
        """The number of codes, the shift and offset that make a fine code a float32, and the gain to [0, 2)."""
        codes, fine_shift = (256, FRACTION_BITS - 5) if self.nonnegative else (128, FRACTION_BITS - 4)
        offset = (codes // 2 << _COARSE_SHIFT) - (codes // 2 << fine_shift)
        return codes, fine_shift, offset, 2.0 ** (128 - (offset + (codes << fine_shift) >> FRACTION_BITS))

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
        size = to_bits(x) & MAGNITUDE
        largest = block_max(size)
        # Large enough that nothing rounds up past the last code. An inf or a NaN makes the whole block non-finite.
        roomy = (largest + ((1 << fine_shift) - 1)) >> FRACTION_BITS
        exponent = select(largest < INFINITY, larger(smaller(roomy, 254), 1), 255)
        bits = to_bits(abs(x) * from_bits(larger(255 - exponent, 1) << FRACTION_BITS) * (0.5 / gain))
        steps = smaller(larger(bits >> (_COARSE_SHIFT - fine_shift), bits - offset), (codes - 1) << fine_shift)
        code = (steps + (noise >> (32 - fine_shift))) >> fine_shift
        if self.nonnegative:
            # What is too small for the block rounds up, never to zero: this may be a denominator.
            return larger(code, smaller(size, _LOWEST_NORMAL_CODE)), exponent
        return code | ((to_bits(x) >> 24) & 128), exponent


FP32 = Plain(Storage.FLOAT32)
FP64 = Plain(Storage.FLOAT64)
