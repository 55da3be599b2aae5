"""How a value is stored: each format's buffers, its decoding and its encoding, written once in the graph.

The bit layouts are described in docs/formats.md. Checkpoints hold them, so a change needs a new key suffix.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from fusestep.language.bits import (
    FRACTION_BITS,
    INFINITY,
    MAGNITUDE,
    QUIET_NAN,
    SIGN,
    block_max,
    from_bits,
    larger,
    smaller,
    to_bits,
)
from fusestep.language.expr import Expr, Kind, constant, select
from fusestep.language.halves import Half
from fusestep.language.program import Storage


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

    A code counts steps down from the power of two above the block's largest value: fine steps for four octaves, then
    four steps to an octave. The scale is a power of two, so a change of scale moves no value off the grid; with any
    other, each step would round every element anew, and a slow average would drown in the noise.
    """

    nonnegative: bool

    FINE_RANGE: ClassVar[int] = 4 << FRACTION_BITS
    COARSE_STEP_BITS: ClassVar[int] = FRACTION_BITS - 2

    @property
    def parts(self) -> tuple[Part, ...]:
        return Part("_int8_v1", Storage.UINT8, "uint8"), Part("_int8_scale_v1", Storage.UINT8, "uint8", per_block=True)

    @property
    def noisy(self) -> bool:
        return True

    @property
    def _top_code(self) -> int:
        return 255 if self.nonnegative else 127

    @property
    def _step_bits(self) -> int:
        return FRACTION_BITS - (5 if self.nonnegative else 4)

    def decode(self, *stored: Expr) -> Expr:
        byte, exponent = stored
        code = byte if self.nonnegative else byte & 127
        stretch = self.COARSE_STEP_BITS - self._step_bits
        fine = (self._top_code - code) << self._step_bits
        depth = larger(fine, (fine << stretch) - self.FINE_RANGE * (2**stretch - 1))
        size = smaller(larger(_ceiling(exponent) - depth, 0), INFINITY - 1)
        size = select(code == 0, 0, size) | select(exponent == 255, constant(QUIET_NAN, Kind.INT), 0)
        return from_bits(size if self.nonnegative else size | ((byte << 24) & SIGN))

    def encode(self, x: Expr, noise: Expr) -> tuple[Expr, ...]:
        bits = to_bits(x)
        size = bits & MAGNITUDE
        exponent = block_max(size) >> FRACTION_BITS
        stretch = self.COARSE_STEP_BITS - self._step_bits
        depth = _ceiling(exponent) - size
        fine = smaller(depth, (depth >> stretch) + (self.FINE_RANGE - (self.FINE_RANGE >> stretch)))
        code = self._top_code - ((fine + (noise >> (32 - self._step_bits))) >> self._step_bits)
        if self.nonnegative:
            # What is too small for the block rounds up: this may be a denominator.
            return select(size == 0, 0, larger(code, 1)), exponent
        return select(size == 0, 0, larger(code, 0)) | ((bits >> 24) & 128), exponent


def _ceiling(exponent: Expr) -> Expr:
    return (exponent + 1) << FRACTION_BITS


FP32 = Plain(Storage.FLOAT32)
FP64 = Plain(Storage.FLOAT64)
