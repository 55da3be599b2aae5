from __future__ import annotations

from dataclasses import dataclass

from fusestep.formats.base import Format
from fusestep.formats.halves import Half
from fusestep.language.expr import Expr
from fusestep.language.inputs import Buffer, Name, Storage


@dataclass(frozen=True)
class Rounded(Format):
    """bf16 or fp16, rounded to nearest with ties to even, or stochastically."""

    half: Half
    stochastic: bool = False

    def buffers(self, name: Name) -> tuple[Buffer, ...]:
        return (Buffer(name, Storage.INT16, self.half.value),)

    @property
    def noisy(self) -> bool:
        return self.stochastic

    def decode(self, *stored: Expr) -> Expr:
        return self.half.decode(stored[0] << 16)

    def encode(self, x: Expr, noise: Expr) -> tuple[Expr, ...]:
        extended = self.half.extend(x)
        increment = noise >> 16 if self.stochastic else ((extended >> 16) & 1) + 0x7FFF
        return ((extended + increment) >> 16,)

    def __str__(self) -> str:
        return f"{self.half.value} rounded {'stochastically' if self.stochastic else 'to nearest'}"
