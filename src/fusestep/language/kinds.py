"""What a value in a graph can be: its operation, its type, and what it varies over."""

from __future__ import annotations

from enum import Enum, IntEnum, StrEnum, auto
from typing import NamedTuple


class Op(StrEnum):
    """What a node of a graph does."""

    # Inputs and outputs: see `Program`.
    CONST = auto()
    LOAD = auto()
    STORE = auto()
    NUMBER = auto()
    FIELD = auto()
    UNIFORM = auto()
    INDEX = auto()
    # Inputs that formats replace by loads.
    STORED = auto()
    LISTED = auto()
    # Arithmetic and comparisons.
    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()
    ABS = auto()
    SQRT = auto()
    EXP = auto()
    LOG = auto()
    FLOOR = auto()
    LT = auto()
    LE = auto()
    EQ = auto()
    WHERE = auto()
    # On integers, and the first three on bools too.
    AND = auto()
    OR = auto()
    XOR = auto()
    SHL = auto()
    SHR = auto()
    MIN = auto()
    MAX = auto()
    UDIV = auto()
    BLOCK_MAX = auto()
    # Conversions.
    TO_INT = auto()
    TO_REAL = auto()
    TO_BITS = auto()
    FROM_BITS = auto()
    # The scheduler cuts the graph at these.
    SUM = auto()
    SUM_SQUARES = auto()
    AMAX = auto()
    MATRIX_OP = auto()
    # A matrix op's second or later result.
    MATRIX_RESULT = auto()

    @property
    def combiner(self) -> Op:
        """The reduction that combines this one's partial results."""
        return Op.SUM if self is Op.SUM_SQUARES else self


class Kind(Enum):
    REAL = "real"  # float64 if it is the same for a whole tensor, and otherwise the kernel's working precision
    INT = "int"  # 32 bits, wrapping
    BOOL = "bool"


class Per(IntEnum):
    """What there is one of a value for. That decides where it is computed, and the shape of a tensor that stores it."""

    CONSTANT = 0
    ALL = 1  # one for all parameters
    TENSOR = 2
    MATRIX = 3
    ROW = 4
    COLUMN = 5
    BLOCK = 6  # of stored tensors only: in a graph, each element has a copy
    ELEMENT = 7

    @property
    def axes(self) -> tuple[str, ...]:
        """The axes along which it varies, of a tensor seen as a stack of matrices."""
        return _AXES_OF.get(self, ())

    def axes_beyond(self, other: Per) -> list[str]:
        return [axis for axis in self.axes if axis not in other.axes]


AXES = ("matrices", "rows", "columns")
_AXES_OF = {
    Per.MATRIX: ("matrices",),
    Per.ROW: ("matrices", "rows"),
    Per.COLUMN: ("matrices", "columns"),
    Per.BLOCK: AXES,
    Per.ELEMENT: AXES,
}
VECTORS = (Per.MATRIX, Per.ROW, Per.COLUMN)
PER_WORDS = {per.name.lower(): per for per in (Per.ELEMENT, Per.ROW, Per.COLUMN, Per.MATRIX, Per.TENSOR, Per.ALL)}


class FieldKind(Enum):
    INDEX = auto()  # among the optimizer's parameters
    SIZE = auto()  # of the whole parameter, along an axis
    LOCAL_SIZE = auto()  # of this rank's shard along an axis, or 1 if that is empty
    OFFSET = auto()  # of the shard along an axis
    # These give an element's index in the whole parameter: see `Sharding.position`.
    FIRST_POSITION = auto()
    RUN = auto()
    GAP = auto()


class Field(NamedTuple):
    """An integer about the parameter."""

    kind: FieldKind
    axis: str = ""  # one of AXES
    dim: int = 0  # of a RUN or a GAP: which of the sharded inner dimensions
