"""The two ways in which the runtime hands a pass to a back end: a table of addresses, or tensors."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple, TypeAlias

from torch import Tensor

from fusestep.language.program import Program

UNIFORM_BYTES = 8

Call: TypeAlias = Callable[[], object]
"""A native function with its arguments bound. Back ends return their writes in this form, and do not make them."""


def run_calls(calls: Iterable[Call]) -> None:
    """No Python code runs between the calls, so neither a signal handler nor an exception can come between them."""
    deque(map(operator.call, calls), maxlen=0)


class UnavailableError(RuntimeError):
    """A back end cannot run here. The message says why."""


class Row(IntEnum):
    """The int64 words that begin each tensor's row. The functions below place the rest."""

    NUMEL = 0
    SEGMENT = 1  # blocks start afresh after this many elements
    FIRST_ITEM = 2
    ITEMS = 3


def buffer_word(buffer: int) -> int:
    """Its address. The gradient, buffer 0, has none here: gradients move on every step, so they have their own list."""
    return len(Row) + buffer - 1


def number_word(program: Program, number: int) -> int:
    """Its address."""
    return buffer_word(len(program.buffers)) + number


def field_word(program: Program, field: int) -> int:
    return number_word(program, len(program.numbers)) + field


def row_width(program: Program) -> int:
    return field_word(program, len(program.fields))


class Tables(NamedTuple):
    """A launch's arguments: addresses on the kernel's device, and two sizes. A work item is a piece of one tensor."""

    rows: int
    gradients: int  # int64 for each row; 0 leaves the row out
    item_rows: int  # int32 for each work item
    uniforms: int  # working memory: UNIFORM_BYTES for each uniform of each row
    partials: int  # working memory: float64 for each sum of each work item
    row_count: int
    item_count: int


class TableKernel(ABC):
    """Runs both of a program's graphs from tables of addresses."""

    blocks_per_item: int
    path: Path | None  # of the generated source

    @abstractmethod
    def bind(self, tables: Tables, elements: int) -> Callable[[], Sequence[Call]]:
        """Returns a function that gives the calls which launch the pass on the current stream."""


class Operands(NamedTuple):
    """One tensor's share of a pass."""

    tensors: dict[int, Tensor]  # by buffer, with the storage's dtype; flat, if their memory is plain
    segment: int = 1


class TensorKernel(ABC):
    """Runs the element graph on tensors. The runtime evaluates the scalar graph for it."""

    tensors_per_launch: int = 1
    path: Path | None = None

    @abstractmethod
    def prepare(self, rows: Sequence[Operands], uniforms: Sequence[Tensor]) -> tuple[list[Call], Callable[[], Tensor]]:
        """Each uniform has a value for each row.

        Returns the calls, and a function that gives the sums once they have run, as float64 of shape (rows, sums).
        """


Kernel: TypeAlias = TableKernel | TensorKernel
