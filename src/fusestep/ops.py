"""The functions that a rule may call, beside arithmetic and comparisons."""

from typing import NoReturn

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
    orthogonalize,
    rsqrt,
    sign,
    sqrt,
    sum,
    tanh,
    where,
)

__all__ = [
    "abs",
    "amax",
    "atan2",
    "clamp",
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
