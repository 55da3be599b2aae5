"""What a back end is given: one pass over a bucket's tensors, as two straight-line graphs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from fusestep.language.expr import VECTORS, Expr, Field, Kind, Op, Per, constant, walk
from fusestep.language.inputs import Buffer, Number, Role, Storage
from fusestep.language.reductions import REDUCTIONS

ALWAYS = constant(True, Kind.BOOL)


class Node(NamedTuple):
    op: Op
    kind: Kind
    args: tuple[int, ...]
    value: Any  # of a constant; or an input's index in the program's buffers, numbers, fields or uniforms


class Output(NamedTuple):
    op: Op
    node: int
    target: int  # an index in the program's uniforms, buffers or numbers
    is_vector: bool = False  # of a reduction: its target is a buffer, not a number


class Graph(NamedTuple):
    nodes: tuple[Node, ...]
    outputs: tuple[Output, ...]

    def reads(self, op: Op) -> list[int]:
        return sorted({node.value for node in self.nodes if node.op is op})

    def writes(self, op: Op) -> list[Output]:
        return [output for output in self.outputs if output.op is op]


@dataclass(frozen=True, eq=False)
class Program:
    """One pass over a bucket. Either graph may be empty. Both leave out a tensor that has no gradient.

    `scalars` runs first, once for each tensor, in float64. It reads with LOAD, NUMBER and FIELD, and writes with
    STORE, NUMBER and UNIFORM. If there are uniforms, the first says whether the pass applies to the tensor. If
    not, neither graph stores anything, and the sums are 0.

    `elements` runs for each element, in `work` precision. It reads with LOAD, UNIFORM and INDEX, and writes with
    STORE. Its reductions go into numbers, in float64, or into buffers with a value for each row or column.

    A pass over rows, columns or matrices is the same thing on a smaller tensor: see `pers`.
    """

    buffers: tuple[Buffer, ...]  # the gradient comes first, even if it is not read
    numbers: tuple[Number, ...]
    fields: tuple[Field, ...]
    work: Storage
    scalars: Graph
    elements: Graph
    domain: Per = Per.ELEMENT  # what `elements` runs once for
    gathered: bool = False  # the gradient has only some rows, and a list says which: see `Merged`

    @cached_property
    def pers(self) -> list[Per]:
        """Each buffer's `per` as the kernel sees it. To a pass over rows, they are elements, and a matrix is a row."""
        seen_as = {} if self.domain is Per.ELEMENT else {Per.MATRIX: Per.ROW} | {self.domain: Per.ELEMENT}
        return [seen_as.get(buffer.per, buffer.per) for buffer in self.buffers]

    @cached_property
    def tiled(self) -> bool:
        """Whether the kernel must know the rows and columns."""
        return self.gathered or any(per in VECTORS for per in self.pers)

    @cached_property
    def uniforms(self) -> list[Storage]:
        kinds = (self.scalars.nodes[output.node].kind for output in self.scalars.writes(Op.UNIFORM))
        return [self.work if kind is Kind.REAL else Storage.INT32 for kind in kinds]

    @cached_property
    def sums(self) -> list[Output]:
        return [output for output in self.elements.outputs if output.op in REDUCTIONS and not output.is_vector]

    @cached_property
    def vector_sums(self) -> list[Output]:
        return [output for output in self.elements.outputs if output.is_vector]

    @cached_property
    def stored(self) -> set[int]:
        return {output.target for graph in (self.scalars, self.elements) for output in graph.writes(Op.STORE)}

    @cached_property
    def streamed(self) -> list[int]:
        """The buffers that `elements` is given. Only a pass over elements gets the gradient."""
        indices = [index for index, buffer in enumerate(self.buffers) if buffer.per > Per.TENSOR]
        return indices if self.domain is Per.ELEMENT else indices[1:]

    @property
    def used(self) -> list[int]:
        """The streamed buffers that it loads or stores."""
        return [which for which in self.streamed if which in self.stored or which in self.elements.reads(Op.LOAD)]

    @property
    def kernels(self) -> list[str]:
        """What a back end with tables launches, in order. The last two add up partial sums."""
        needed = {"scalars": self.scalars.outputs, "elements": self.elements.outputs, "sums": self.sums}
        return [name for name, outputs in (needed | {"vector_sums": self.vector_sums}).items() if outputs]

    @property
    def changes_state(self) -> bool:
        return any(self.buffers[index].name is not Role.SCRATCH for index in self.stored)

    @property
    def blocked(self) -> bool:
        return any(buffer.per is Per.BLOCK for buffer in self.buffers)

    @property
    def bytes_moved(self) -> float:
        """The bytes that it loads and stores for each element."""
        return sum(self.buffers[index].bytes_per_element for index in (*self.elements.reads(Op.LOAD), *self.stored))

    # Equal programs share a kernel. Comparing their nodes would take 0.0 for -0.0.
    @cached_property
    def _text(self) -> str:
        return repr(self)

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._text == other._text


def build_program(
    work: Storage,
    first: Buffer,
    stores: Mapping[Buffer, Expr],
    numbers: Mapping[Number, Expr] | None = None,
    sums: Mapping[Number | Buffer, tuple[Op, Expr]] | None = None,
    applies: Expr = ALWAYS,
    domain: Per = Per.ELEMENT,
) -> Program:
    """Splits a pass at the values that are the same for a whole tensor. Each sum is an operation and its argument."""
    indices: dict[Op, dict[Any, int]] = {Op.LOAD: {first: 0}, Op.NUMBER: {}, Op.FIELD: {}, Op.UNIFORM: {applies: 0}}

    def index(op: Op, item: object) -> int:
        return indices[op].setdefault(item, len(indices[op]))

    def graph(outputs: Sequence[tuple[Any, ...]], hoists: bool) -> Graph:
        def is_uniform(expr: Expr) -> bool:
            return hoists and Per.CONSTANT < expr.per <= Per.TENSOR

        nodes: list[Node] = []
        place: dict[Expr, int] = {}
        for expr in walk([expr for _, expr, *_ in outputs], is_uniform):
            if not is_uniform(expr):
                value = index(expr.op, expr.value) if expr.op in indices else expr.value
                nodes.append(Node(expr.op, expr.kind, tuple(place[arg] for arg in expr.args), value))
            elif expr.kind is not Kind.BOOL:
                nodes.append(Node(Op.UNIFORM, expr.kind, (), index(Op.UNIFORM, expr)))
            else:  # a bool is stored as an integer
                nodes += [Node(Op.CONST, Kind.INT, (), 0), Node(Op.UNIFORM, Kind.INT, (), index(Op.UNIFORM, expr))]
                nodes.append(Node(Op.LT, Kind.BOOL, (len(nodes) - 2, len(nodes) - 1), None))
            place[expr] = len(nodes) - 1
        return Graph(tuple(nodes), tuple(Output(op, place[expr], *target) for op, expr, *target in outputs))

    by_element: list[tuple[Any, ...]] = [
        (Op.STORE, x, index(Op.LOAD, buffer)) for buffer, x in stores.items() if buffer.per > Per.TENSOR
    ]
    for target, (op, x) in (sums or {}).items():
        is_vector = isinstance(target, Buffer)
        by_element.append((op, x, index(Op.LOAD if is_vector else Op.NUMBER, target), is_vector))
    elements = graph(by_element, hoists=True)
    by_tensor = [(Op.STORE, x, index(Op.LOAD, buffer)) for buffer, x in stores.items() if buffer.per <= Per.TENSOR]
    by_tensor += [(Op.NUMBER, x, index(Op.NUMBER, number)) for number, x in (numbers or {}).items()]
    if by_tensor or len(indices[Op.UNIFORM]) > 1 or applies is not ALWAYS:
        by_tensor[:0] = [(Op.UNIFORM, x, slot) for x, slot in indices[Op.UNIFORM].items()]
    scalars = graph(by_tensor, hoists=False)
    buffers, used_numbers, fields = (tuple(indices[op]) for op in (Op.LOAD, Op.NUMBER, Op.FIELD))
    return Program(buffers, used_numbers, fields, work, scalars, elements, domain)
