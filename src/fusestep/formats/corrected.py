"""Other packages' hidden bits, as they are loaded. Ours depend on the weights, which may be loaded afterwards."""

from __future__ import annotations

from dataclasses import dataclass

from fusestep.formats.base import Format
from fusestep.formats.halves import Half
from fusestep.formats.rounded import Rounded
from fusestep.language.bits import larger, smaller, to_int, to_real
from fusestep.language.expr import Expr, select
from fusestep.language.inputs import Buffer, Name, Storage


class Correction(Format):
    """What to add to a weight."""

    def unit(self, half: Half, visible: Expr) -> Expr | float:
        """Returns what a correction of 1 adds to the weight that has these bits."""
        return 1.0


@dataclass(frozen=True)
class KahanTerm(Correction):
    def buffers(self, name: Name) -> tuple[Buffer, ...]:
        return (Buffer(name, Storage.INT16, "bfloat16", suffix="_kahan_v1"),)

    def decode(self, *stored: Expr) -> Expr:
        return Rounded(Half.BF16).decode(*stored)

    def encode(self, x: Expr, noise: Expr) -> tuple[Expr, ...]:
        return Rounded(Half.BF16).encode(x, noise)


@dataclass(frozen=True)
class ErrorBits(Correction):
    """A fraction of the weight's last place. The largest code is a half."""

    bits: int

    def buffers(self, name: Name) -> tuple[Buffer, ...]:
        if self.bits == 8:
            return (Buffer(name, Storage.INT8, "int8", suffix="_error8_v1"),)
        return (Buffer(name, Storage.INT16, "uint8", suffix="_error16_v1"),)

    def decode(self, *stored: Expr) -> Expr:
        signed = to_real(stored[0] << (32 - self.bits)) * 2.0 ** (self.bits - 32)
        return signed / (2**self.bits - 2)

    def encode(self, x: Expr, noise: Expr) -> tuple[Expr, ...]:
        code = larger(smaller(select(x == x, x, 0), 0.5), -0.5) * (2**self.bits - 2)
        return (to_int(code + select(code < 0, -0.5, 0.5)),)

    def unit(self, half: Half, visible: Expr) -> Expr:
        power_of_two = (visible << 16) & half.infinity
        return half.decode(power_of_two + 0x10000) - half.decode(power_of_two)


@dataclass(frozen=True)
class Corrected(Format):
    """A half and its correction. No kernel steps on it: the first step turns the correction into our hidden bits."""

    half: Half
    correction: Correction

    @property
    def hidden(self) -> Format:
        return self.correction

    def buffers(self, name: Name) -> tuple[Buffer, ...]:
        return Rounded(self.half).buffers(name) + self.correction.buffers(name)

    def decode(self, *stored: Expr) -> Expr:
        visible, hidden = stored
        weight = Rounded(self.half).decode(visible)
        whole = weight + self.correction.decode(hidden) * self.correction.unit(self.half, visible)
        return select(whole == whole, whole, weight)

    def encode(self, x: Expr, noise: Expr) -> tuple[Expr, ...]:
        (visible,) = Rounded(self.half).encode(x, noise)
        rest = (x - Rounded(self.half).decode(visible)) / self.correction.unit(self.half, visible)
        return visible, *self.correction.encode(rest, noise)
