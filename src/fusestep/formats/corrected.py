"""Other packages' hidden bits, as they are loaded. Ours depend on the weights, which may be loaded afterwards."""

from __future__ import annotations

from dataclasses import dataclass

from fusestep.formats.base import Format
from fusestep.formats.halves import Half
from fusestep.formats.rounded import Rounded
from fusestep.formats.split import Split
from fusestep.language.bits import larger, smaller
from fusestep.language.expr import Expr
from fusestep.language.inputs import Buffer, Name, Storage


@dataclass(frozen=True)
class Correction(Format):
    """What to add to a weight: a number, as a Kahan term is, or a fraction of the weight's last place."""

    in_last_places: bool

    def buffers(self, name: Name) -> tuple[Buffer, ...]:
        suffix = "_correction_ulps_v1" if self.in_last_places else "_correction_v1"
        return (Buffer(name, Storage.FLOAT32, "float32", suffix=suffix),)

    def decode(self, *stored: Expr) -> Expr:
        return stored[0]

    def encode(self, x: Expr, noise: Expr) -> tuple[Expr, ...]:
        return (x,)


@dataclass(frozen=True)
class Corrected(Format):
    """A half and its correction. No kernel steps on it: the first step turns the correction into our hidden bits."""

    half: Half
    hidden: Correction = Correction(in_last_places=False)

    def buffers(self, name: Name) -> tuple[Buffer, ...]:
        return Rounded(self.half).buffers(name) + self.hidden.buffers(name)

    def _unit(self, visible: Expr) -> Expr | float:
        if not self.hidden.in_last_places:
            return 1.0
        power_of_two = (visible << 16) & self.half.infinity
        return self.half.decode(power_of_two + 0x10000) - self.half.decode(power_of_two)

    def decode(self, *stored: Expr) -> Expr:
        visible, correction = stored
        whole = Rounded(self.half).decode(visible) + correction * self._unit(visible)
        # A tie may have gone the other way than ours would. The visible weight must stay as it is.
        remainder = smaller(larger(self.half.extend(whole) - (visible << 16), -0x8000), 0x7FFF)
        return Split(self.half, 16).decode(visible, remainder)

    def encode(self, x: Expr, noise: Expr) -> tuple[Expr, ...]:
        (visible,) = Rounded(self.half).encode(x, noise)
        return visible, (x - Rounded(self.half).decode(visible)) / self._unit(visible)
