"""The two ways in which the runtime hands a pass to a back end: a table of addresses, or tensors."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple, TypeAlias

from torch import Tensor

from fusestep.language.program import Program

UNIFORM_BYTES = 8
VECTOR_ITEM = 128  # results that one `VectorItem` adds up

Call: TypeAlias = Callable[[], object]
"""A native function with its arguments bound. Back ends return their writes in this form, and do not make them."""


def run_calls(calls: Iterable[Call]) -> None:
    """Makes the calls with no Python code between them, so that no signal handler or exception can come between."""
    deque(map(operator.call, calls), maxlen=0)


class UnavailableError(RuntimeError):
    """A back end cannot run here. The message says why."""


class Row(IntEnum):
    """The int64 words that begin each tensor's row. The functions below place the rest."""

    NUMEL = 0
    SEGMENT = 1  # blocks start afresh after this many elements
    FIRST_ITEM = 2
    ITEMS = 3


class View(NamedTuple):
    """A tensor as a stack of matrices."""

    matrices: int
    rows: int
    columns: int
    interleaved: int = 1  # memory is (matrices / interleaved, rows, columns, interleaved)


class Tiled(IntEnum):
    """The words of a tiled pass's row: its `View`, then the shape of a work item.

    Items count along the columns first. Each has a partial sum for each of its rows and columns, in arrays of shape
    (items along the columns, matrices, rows) and (items along the rows, matrices, columns).

    In a gathered pass the view is the gradient's, and the last two words are those of its `Merged`.
    """

    MATRICES, ROWS, COLUMNS, INTERLEAVED, ITEM_MATRICES, ITEM_ROWS, ITEM_COLUMNS = range(7)
    TARGETS, SOURCES = 7, 8


class VectorItem(IntEnum):
    """The int64 words of a work item that adds up such partial sums."""

    SOURCE = 0  # the address of the row's word that has their address
    TARGET = 1  # likewise, of the results
    LENGTH = 2
    PARTIALS = 3  # for each result
    START = 4
    IS_MAX = 5


def buffer_word(buffer: int) -> int:
    """Returns the word for a buffer's address. Buffer 0 has none: gradients move on every step, so they have a list."""
    return len(Row) + buffer - 1


def number_word(program: Program, number: int) -> int:
    """Returns the word for a number's address."""
    return buffer_word(len(program.buffers)) + number


def field_word(program: Program, field: int) -> int:
    return number_word(program, len(program.numbers)) + field


def partials_word(program: Program, vector_sum: int) -> int:
    """Returns the word for the address of a vector's partial sums."""
    return field_word(program, len(program.fields)) + vector_sum


def tile_word(program: Program, word: int) -> int:
    return partials_word(program, len(program.vector_sums)) + word


def row_width(program: Program) -> int:
    return tile_word(program, len(Tiled) if program.tiled else 0)


class Tables(NamedTuple):
    """A launch's arguments: addresses on the kernel's device, and three sizes. A work item is a piece of one tensor."""

    rows: int
    gradients: int  # int64 for each row; 0 leaves the row out
    item_rows: int  # int32 for each work item
    uniforms: int  # working memory: UNIFORM_BYTES for each uniform of each row
    partials: int  # working memory: float64 for each sum of each work item
    vector_items: int
    row_count: int
    item_count: int
    vector_item_count: int


class Merged(NamedTuple):
    """A sparse gradient whose repeated rows have been added up. Each address has an int64 for each row of `values`."""

    values: Tensor
    targets: int  # which row of the parameter to update, or -1 for none
    sources: int  # where the gradient for that row starts, in elements from the start of `values`
    memory: object  # keeps all this alive


class TableKernel(ABC):
    """Runs both of a program's graphs from tables of addresses."""

    blocks_per_item: int
    path: Path | None  # of the generated source

    @abstractmethod
    def item_shape(self, view: View) -> tuple[int, int, int]:
        """Returns the matrices, rows and columns in a work item of a tiled pass."""

    @abstractmethod
    def bind(self, tables: Tables, elements: int, names: Collection[str]) -> Callable[[], Sequence[Call]]:
        """Returns a function that gives the calls which launch those of its kernels, on the current stream."""

    @abstractmethod
    def merge_rows(self, indices: Tensor, values: Tensor, all_rows: int) -> Merged:
        """Adds up a sparse gradient's repeated rows, and leaves out those whose index is not in `range(all_rows)`.

        `values` is (count, columns), in fp32 or fp64, and `indices` has `count` elements. Both are contiguous.
        """


class Operands(NamedTuple):
    """One tensor's share of a pass."""

    tensors: dict[int, Tensor]  # by buffer, with the storage's dtype; flat, if their memory is plain
    segment: int = 1
    view: View | None = None  # unless every tensor has a value for each element or block of the gradient


class TensorKernel(ABC):
    """Runs the element graph on tensors. The runtime evaluates the scalar graph for it."""

    tensors_per_launch: int = 1
    path: Path | None = None

    @abstractmethod
    def prepare(self, rows: Sequence[Operands], uniforms: Sequence[Tensor]) -> tuple[list[Call], Callable[[], Tensor]]:
        """Returns the calls, and a function that gives the sums once they have run, as float64 of shape (rows, sums).

        Each uniform has a value for each row.
        """


Kernel: TypeAlias = TableKernel | TensorKernel
