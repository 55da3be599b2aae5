"""What a graph reads and writes: stored tensors, and numbers in the runtime's tables."""

from __future__ import annotations

from enum import Enum
from typing import Any, NamedTuple, TypeAlias

from fusestep.language.bits import quotient, to_real
from fusestep.language.expr import Expr, read_field
from fusestep.language.kinds import Field, FieldKind, Kind, Op, Per

BLOCK = 16
"""Elements in a block. Checkpoints depend on it."""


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


class Role(Enum):
    """The tensors that are not in the optimizer's state. They are no strings, so a rule's state may have any name."""

    GRADIENT = "gradient"
    WEIGHT = "weight"
    SCRATCH = "scratch"

    __hash__ = object.__hash__  # Enum's runs Python code, and roles are keys for each parameter


Name: TypeAlias = Role | str
STEP = "step"


class Buffer(NamedTuple):
    """One stored tensor. A format keeps a value in one or more."""

    name: Name  # of the value
    storage: Storage
    dtype: str  # of the tensor. If it is narrower than `storage`, the tensor has one more dimension
    per: Per = Per.ELEMENT
    suffix: str = ""  # empty if it holds plain numbers
    keepdim: bool = True  # whether the tensor has a dimension of size 1 for each along which it does not vary

    @property
    def key(self) -> Name:
        """The key of its tensor in the parameter's state, or its role if it is not there."""
        if not self.suffix or self.name is Role.SCRATCH:
            return self.name
        return (self.name.value if isinstance(self.name, Role) else self.name) + self.suffix

    @property
    def bytes_per_element(self) -> float:
        return self.storage.size * {Per.ELEMENT: 1, Per.BLOCK: 1 / BLOCK}.get(self.per, 0)

    def load(self) -> Expr:
        return Expr(Op.LOAD, self.storage.kind, Per.ELEMENT if self.per is Per.BLOCK else self.per, value=self)


LISTED = Expr(Op.LISTED, Kind.BOOL, Per.ELEMENT)
"""Whether a sparse gradient lists the element. Kernels see -0.0 for one that it does not, and never for the others."""


class Scope(Enum):
    """Who writes a number, and how many of it there are."""

    OPTION = "option"  # the host; one for the optimizer
    GROUP = "group"  # the host; one for each parameter group
    KEPT = "kept"  # a pass, of this plan or another; one for each tensor, which the optimizer keeps
    SUM = "sum"  # a pass; one for each tensor
    OPERAND = "operand"  # a pass, for a matrix op; one for each tensor
    REPORT = "report"  # the last pass; one for the bucket
    SHARED = "shared"  # the last pass; one for each tensor, of which the first becomes the optimizer's
    TERM = "term"  # a pass, for a barrier to add up; one for each tensor
    RESULT = "result"  # a barrier; one for each tensor if it is a sum across shards, and otherwise one in all


class Number(NamedTuple):
    """A float64 in one of the runtime's tables."""

    scope: Scope
    name: str | int

    def read(self, per: Per) -> Expr:
        return Expr(Op.NUMBER, Kind.REAL, per, value=self)


class Constant(NamedTuple):
    """A keyword's value that a rule or a matrix op gets as it is, even if it is a number."""

    value: Any


def option(name: str) -> Expr:
    return Number(Scope.OPTION, name).read(Per.ALL)


def shared(name: str) -> Expr:
    """Returns a state that is one for all parameters, as it is before the step. It arrives with the options."""
    return option(f"state {name}")


def position(per: Per) -> Expr:
    """Returns which row or column this is, in its whole matrix."""
    axis = per.axes[-1]
    index = Expr(Op.INDEX, Kind.INT, per)
    local_size = read_field(Field(FieldKind.LOCAL_SIZE, axis))
    in_shard = index - quotient(index, local_size) * local_size
    return to_real(in_shard + read_field(Field(FieldKind.OFFSET, axis)))


def stored(name: Name, per: Per = Per.ELEMENT) -> Expr:
    """Returns a value as it is before the step, whatever its format."""
    return Expr(Op.STORED, Kind.REAL, per, value=name)
