"""The functions that a rule may call, beside arithmetic and comparisons."""

from typing import NoReturn

from fusestep.language.matrix_ops import due
from fusestep.language.ops import (
    abs,
    amax,
    atan2,
    clamp,
    exp,
    floor,
    lerp,
    log,
    maximum,
    mean,
    minimum,
    norm,
    rsqrt,
    sign,
    sqrt,
    sum,
    tanh,
    where,
)
from fusestep.linalg.newton_schulz import orthogonalize

__all__ = [
    "abs",
    "amax",
    "atan2",
    "clamp",
    "due",
    "exp",
    "floor",
    "lerp",
    "log",
    "maximum",
    "mean",
    "minimum",
    "norm",
    "orthogonalize",
    "rsqrt",
    "sign",
    "sqrt",
    "sum",
    "tanh",
    "where",
]


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(f"fusestep.ops has no {name}. It has {', '.join(__all__)}")
