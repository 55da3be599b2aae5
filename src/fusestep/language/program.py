"""What a back end is given: two straight-line graphs, and the buffers that they read and write."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from fusestep.language.expr import Expr, Kind, Level

BLOCK = 16
"""Elements that `block_max` spans. Checkpoints depend on it."""


class Storage(Enum):
    """How memory is loaded and stored. Half-precision floats are INT16: formats decode them in the graph."""

    FLOAT32 = "float32", 4, Kind.REAL
    FLOAT64 = "float64", 8, Kind.REAL
    INT32 = "int32", 4, Kind.INT
    INT16 = "int16", 2, Kind.INT
    INT8 = "int8", 1, Kind.INT
    UINT8 = "uint8", 1, Kind.INT

    def __init__(self, dtype: str, size: int, kind: Kind) -> None:
        self.dtype, self.size, self.kind = dtype, size, kind


class Source(Enum):
    """Buffers that are not entries of the optimizer's state."""

    GRADIENT = "gradient"
    WEIGHT = "weight"
    SCRATCH = "scratch"


class Buffer(NamedTuple):
    key: Source | str  # tells the runtime which tensor it is; a back end never looks at it
    storage: Storage
    per_block: bool = False


class Node(NamedTuple):
    op: str
    kind: Kind
    args: tuple[int, ...]
    value: float  # of a constant, or which input


class Graph(NamedTuple):
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]

    def reads(self, op: str) -> list[int]:
        """Which inputs of this sort the graph uses."""
        return sorted(int(node.value) for node in self.nodes if node.op == op)


@dataclass(frozen=True, eq=False)
class Program:
    """One pass over a bucket of tensors.

    `scalars` runs once for each tensor, in float64. Its inputs are `shared`, `group` and `own` numbers, the tensor's
    `ordinal`, and its `step`. Its outputs are the uniforms. If there are any, the first says whether the tensor takes
    part in this pass.

    `elements` runs for each element, in `work` precision. Its inputs are `load`, `uniform`, `index`, and the row's
    `position` integers. Its outputs are stored in `stores`; those left over are squared and summed over the tensor,
    in float64, into the `own` numbers that `sums` names.
    """

    buffers: tuple[Buffer, ...]  # the gradient comes first
    work: Storage
    scalars: Graph
    elements: Graph
    stores: tuple[int, ...]
    sums: tuple[int, ...] = ()
    advances: bool = False  # whether the pass adds one to the count of each tensor that takes part

    @property
    def uniforms(self) -> list[Storage]:
        kinds = (self.scalars.nodes[output].kind for output in self.scalars.outputs)
        return [self.work if kind is Kind.REAL else Storage.INT32 for kind in kinds]

    @property
    def counted(self) -> bool:
        return self.advances or bool(self.scalars.reads("step"))

    @property
    def blocked(self) -> bool:
        return any(buffer.per_block for buffer in self.buffers)

    @property
    def bytes_moved(self) -> float:
        """For each element."""
        touched = (self.buffers[index] for index in (*self.elements.reads("load"), *self.stores))
        return sum(buffer.storage.size / (BLOCK if buffer.per_block else 1) for buffer in touched)


def number(table: str, index: int = 0) -> Expr:
    """An input of the scalar graph."""
    return Expr(table, Kind.REAL, Level.TENSOR, value=index)


def linearise(outputs: Sequence[Expr], replace: Callable[[Expr], Expr] = lambda expr: expr) -> Graph:
    """Orders the operations that `outputs` need, each once."""
    nodes: list[Node] = []
    known: dict[object, int] = {}
    visited: dict[int, int] = {}

    def visit(original: Expr) -> int:
        if id(original) not in visited:
            expr = replace(original)
            node = Node(expr.op, expr.kind, tuple(map(visit, expr.args)), expr.value)
            # repr keeps 0.0 and -0.0 apart, and NaN equal to itself.
            visited[id(original)] = known.setdefault((*node[:3], repr(node.value)), len(nodes))
            if visited[id(original)] == len(nodes):
                nodes.append(node)
        return visited[id(original)]

    results = tuple(map(visit, outputs))
    return Graph(tuple(nodes), results)


class Builder:
    """Collects a pass's loads and stores, then splits its graph at the values that are the same for a whole tensor."""

    def __init__(self, work: Storage) -> None:
        self._work = work
        self._buffers: list[Buffer] = []
        self._stores: dict[int, Expr] = {}
        self._sums: dict[int, Expr] = {}

    def _index(self, buffer: Buffer) -> int:
        if buffer not in self._buffers:
            self._buffers.append(buffer)
        return self._buffers.index(buffer)

    def load(self, buffer: Buffer) -> Expr:
        return Expr("load", buffer.storage.kind, Level.ELEMENT, value=self._index(buffer))

    def store(self, buffer: Buffer, value: Expr) -> None:
        self._stores[self._index(buffer)] = value

    def sum_squares(self, slot: int, value: Expr) -> None:
        self._sums[slot] = value

    def finish(self, keep: Expr | None = None, advances: bool = False) -> Program:
        hoisted = [keep if keep is not None else Expr("const", Kind.BOOL, Level.CONSTANT, value=True)]

        def hoist(expr: Expr) -> Expr:
            if expr.level is not Level.TENSOR:
                return expr
            hoisted.append(expr)
            # A bool travels as an integer.
            kind = Kind.REAL if expr.kind is Kind.REAL else Kind.INT
            uniform = Expr("uniform", kind, Level.ELEMENT, value=len(hoisted) - 1)
            alive.append(uniform > 0 if expr.kind is Kind.BOOL else uniform)
            return alive[-1]

        alive: list[Expr] = []  # `linearise` goes by id(), so what it has seen must not be freed
        elements = linearise([*self._stores.values(), *self._sums.values()], hoist)
        scalars = linearise(hoisted if keep is not None or len(hoisted) > 1 else [])
        return Program(
            tuple(self._buffers), self._work, scalars, elements, tuple(self._stores), tuple(self._sums), advances
        )
