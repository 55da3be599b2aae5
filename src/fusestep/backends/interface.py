"""The two ways in which the runtime hands work to a back end: a table of addresses, or tensors."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from fusestep.language.program import Program

UNIFORM_BYTES = 8


class UnavailableError(RuntimeError):
    """A back end cannot run here. The message says why."""


class Field(IntEnum):
    """The int64 words that begin each tensor's row. Its buffers' addresses follow, then its position integers."""

    NUMEL = 0
    SEGMENT = 1  # blocks start afresh after this many elements
    FIRST_ITEM = 2
    ITEMS = 3
    COUNT = 4  # address of the float32 step count
    GROUP = 5  # where its group's numbers start
    OWN = 6  # where its own numbers start
    ORDINAL = 7


def address_field(buffer: int) -> int:
    """The gradient, buffer 0, has none: its addresses move on every step, so they have a list of their own."""
    return len(Field) + buffer - 1


def position_field(program: Program, index: int) -> int:
    return address_field(len(program.buffers)) + index


def row_width(program: Program) -> int:
    return position_field(program, len(program.elements.reads("position")))


class Tables(NamedTuple):
    """A launch's arguments: addresses on the kernel's device, and two sizes."""

    rows: int
    gradients: int  # int64 for each row; 0 leaves the row out
    numbers: int  # float64: shared, then each group's, and further on each tensor's own
    owners: int  # int32 for each work item: its row
    uniforms: int  # scratch: UNIFORM_BYTES for each uniform of each row
    partials: int  # scratch: float64 for each sum of each work item
    row_count: int
    item_count: int


class TableKernel(ABC):
    """Runs the scalar graph, the elements and the sums from tables of addresses."""

    span: int  # blocks in a work item
    path: Path | None  # of the generated source

    @abstractmethod
    def bind(self, tables: Tables, elements: int) -> Callable[[], None]:
        """Returns a function that launches the pass on the current stream."""


class Operands(NamedTuple):
    """One tensor's share of a pass."""

    tensors: Sequence[Tensor]  # one for each buffer, with the storage's dtype; flat, if their memory is plain
    segment: int = 1
    position: Sequence[int] = ()
    row: int = 0  # which value of each uniform is its own


class TensorKernel(ABC):
    """Runs the elements on tensors. The runtime evaluates the scalar graph for it."""

    path: Path | None = None

    @abstractmethod
    def run(self, rows: Sequence[Operands], uniforms: Sequence[Tensor]) -> Tensor | None:
        """Each uniform has a value for each row. Returns the sums, if any, as float64 of shape (rows, sums)."""


Kernel = TableKernel | TensorKernel
