"""What a back end is given: one pass over a bucket's tensors, as two straight-line graphs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from fusestep.language.expr import Expr, constant, walk
from fusestep.language.inputs import Buffer, Number, Role, Storage
from fusestep.language.kinds import VECTORS, Field, Kind, Op, Per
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
        """Returns the indices of the inputs that it reads with this op."""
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
        seen_as = {self.domain: Per.ELEMENT}
        if self.domain in (Per.ROW, Per.COLUMN):
            seen_as[Per.MATRIX] = Per.ROW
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
        outputs = dict(
            scalars=self.scalars.outputs, elements=self.elements.outputs, sums=self.sums, vector_sums=self.vector_sums
        )
        return [name for name in outputs if outputs[name]]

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


class _Write(NamedTuple):
    """An `Output` whose value is not a node yet."""

    op: Op
    value: Expr
    target: int
    is_vector: bool = False


class _Builder:
    """Makes a program's graphs, and numbers its buffers, numbers, fields and uniforms in the order of first use."""

    def __init__(self, gradient: Buffer, applies: Expr) -> None:
        self.indices: dict[Op, dict[Any, int]] = {Op.LOAD: {}, Op.NUMBER: {}, Op.FIELD: {}, Op.UNIFORM: {}}
        self.index(Op.LOAD, gradient)
        self.index(Op.UNIFORM, applies)

    def index(self, op: Op, item: object) -> int:
        return self.indices[op].setdefault(item, len(self.indices[op]))

    def stores(self, stores: Mapping[Buffer, Expr]) -> list[_Write]:
        return [_Write(Op.STORE, x, self.index(Op.LOAD, buffer)) for buffer, x in stores.items()]

    def graph(self, writes: Sequence[_Write], is_uniform: Callable[[Expr], bool] = lambda expr: False) -> Graph:
        """Lists the nodes that the writes need. What `is_uniform` is read, and not computed."""
        nodes: list[Node] = []
        node_of: dict[Expr, int] = {}
        for expr in walk([write.value for write in writes], stop_at=is_uniform):
            if not is_uniform(expr):
                value = self.index(expr.op, expr.value) if expr.op in self.indices else expr.value
                nodes.append(Node(expr.op, expr.kind, tuple(node_of[arg] for arg in expr.args), value))
            elif expr.kind is not Kind.BOOL:
                nodes.append(Node(Op.UNIFORM, expr.kind, (), self.index(Op.UNIFORM, expr)))
            else:  # a bool is stored as an integer, so this reads 0 < it
                nodes.append(Node(Op.CONST, Kind.INT, (), 0))
                nodes.append(Node(Op.UNIFORM, Kind.INT, (), self.index(Op.UNIFORM, expr)))
                nodes.append(Node(Op.LT, Kind.BOOL, (len(nodes) - 2, len(nodes) - 1), None))
            node_of[expr] = len(nodes) - 1
        outputs = (Output(write.op, node_of[write.value], write.target, write.is_vector) for write in writes)
        return Graph(tuple(nodes), tuple(outputs))


def build_program(
    work: Storage,
    gradient: Buffer,
    stores: Mapping[Buffer, Expr],
    numbers: Mapping[Number, Expr] = {},
    sums: Mapping[Number | Buffer, tuple[Op, Expr]] = {},
    applies: Expr = ALWAYS,
    domain: Per = Per.ELEMENT,
) -> Program:
    """Splits a pass at the values that are the same for a whole tensor. Each sum is an operation and its argument."""
    builder = _Builder(gradient, applies)
    by_element = builder.stores({buffer: x for buffer, x in stores.items() if buffer.per > Per.TENSOR})
    for target, (op, x) in sums.items():
        is_vector = isinstance(target, Buffer)
        by_element.append(_Write(op, x, builder.index(Op.LOAD if is_vector else Op.NUMBER, target), is_vector))
    elements = builder.graph(by_element, is_uniform=lambda expr: Per.CONSTANT < expr.per <= Per.TENSOR)

    by_tensor = builder.stores({buffer: x for buffer, x in stores.items() if buffer.per <= Per.TENSOR})
    by_tensor += [_Write(Op.NUMBER, x, builder.index(Op.NUMBER, number)) for number, x in numbers.items()]
    uniforms = [_Write(Op.UNIFORM, x, index) for x, index in builder.indices[Op.UNIFORM].items()]
    needs_scalars = by_tensor or len(uniforms) > 1 or applies is not ALWAYS
    scalars = builder.graph(uniforms + by_tensor if needs_scalars else [])
    buffers, used_numbers, fields = (tuple(builder.indices[op]) for op in (Op.LOAD, Op.NUMBER, Op.FIELD))
    return Program(buffers, used_numbers, fields, work, scalars, elements, domain)
