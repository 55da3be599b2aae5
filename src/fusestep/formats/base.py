"""What every format is, and the one that stores numbers as they are."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

from fusestep.language.expr import Expr
from fusestep.language.inputs import Buffer, Name, Storage
from fusestep.language.kinds import Per


class Format(ABC):
    """How a value is stored, written once in the graph. `str()` gives its name for `explain()`.

    The bit layouts are in docs/formats.md. Checkpoints hold them, so a change needs a new key suffix.
    """

    @abstractmethod
    def buffers(self, name: Name) -> tuple[Buffer, ...]: ...

    @abstractmethod
    def decode(self, *stored: Expr) -> Expr:
        """Returns the value, from what each buffer holds."""

    @abstractmethod
    def encode(self, x: Expr, noise: Expr) -> tuple[Expr, ...]:
        """Returns what each buffer is to hold. `noise` is 32 random bits."""

    @property
    def noisy(self) -> bool:
        """Whether `encode` uses the noise."""
        return False

    @property
    def hidden(self) -> Format | None:
        """The format of the part of a weight that is kept in the state, beside the parameter."""
        return None

    @property
    def hidden_at_zero(self) -> float:
        """For weights: the most that can be hidden behind a visible zero."""
        return 0.0

    def from_gradient(self, x: Expr, g: Expr) -> Expr:
        """Returns what to encode for a state's new value, given the gradient that the rule has seen."""
        return x

    def read(self, name: Name) -> Expr:
        return self.decode(*(buffer.load() for buffer in self.buffers(name)))

    def write(self, name: Name, x: Expr, noise: Expr) -> dict[Buffer, Expr]:
        return dict(zip(self.buffers(name), self.encode(x, noise), strict=True))


@dataclass(frozen=True)
class Plain(Format):
    storage: Storage
    per: Per = Per.ELEMENT
    keepdim: bool = True

    def buffers(self, name: Name) -> tuple[Buffer, ...]:
        return (Buffer(name, self.storage, self.storage.dtype, self.per, keepdim=self.keepdim),)

    def decode(self, *stored: Expr) -> Expr:
        return stored[0]

    def encode(self, x: Expr, noise: Expr) -> tuple[Expr, ...]:
        return (x,)

    def __str__(self) -> str:
        return self.storage.dtype


FP32, FP64 = Plain(Storage.FLOAT32), Plain(Storage.FLOAT64)
COUNT = Plain(Storage.FLOAT32, Per.TENSOR)
