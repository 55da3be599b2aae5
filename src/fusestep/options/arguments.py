"""Checks single values that users pass in, and makes plain Python values of them."""

from __future__ import annotations

import difflib
import math
import numbers
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from fusestep.language.rule import NONNEGATIVE, Range

# torch's wording, which its users search for.
_NOUNS = {"lr": "learning rate", "eps": "epsilon value"}
_NOUNS |= {f"betas[{index}]": f"beta parameter at index {index}" for index in range(3)}


def suggest(name: object, valid: Iterable[str], cutoff: float = 0.6) -> str:
    """Returns a sentence to append to a message, or "" if no valid name is close."""
    close = difflib.get_close_matches(str(name), list(valid), n=1, cutoff=cutoff)
    return f" Did you mean {close[0]!r}?" if close else ""


def check_choice(name: str, value: object, choices: Collection[object]) -> Any:
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"Invalid {name}: {value!r}. Use one of {', '.join(map(repr, choices))}")
    return value


def plain(value: Any) -> Any:
    """Returns a value from a config file or numpy as the Python value that checkpoints can hold."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return tuple(map(plain, value))
    return value


def as_flag(name: str, value: object) -> bool:
    if not isinstance(value, numbers.Real | np.bool_ | None):
        raise TypeError(f"{name} must be True or False, but it is the {type(value).__name__} {value!r}")
    return bool(value)


def flags_that_are_on(**flags: object) -> dict[str, bool]:
    """Checks the flags and leaves out those that are off, so that by default a group's keys are exactly torch's."""
    return {name: True for name, value in flags.items() if as_flag(name, value)}


def not_a_number(name: str, value: object) -> Exception:
    if isinstance(value, Tensor):
        return ValueError(f"Tensor {name} must be 1-element and real, but it is {value.dtype} {tuple(value.shape)}")
    found = "None" if value is None else f"the {type(value).__name__} {value!r}"
    message = f"{name} must be a number, but it is {found}"
    if isinstance(value, str):
        message += ". Convert it with float(). YAML reads 1e-4, 1e6 and inf as strings: write 1.0e-4, 1.0e+6 and .inf"
    return TypeError(message)


def checked_count(name: str, value: Any) -> int:
    """Returns a whole number of at least 1. A config file may give it as a float."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and float(value) >= 1 and float(value).is_integer()):
        raise ValueError(f"Invalid {name}: {value!r}. It must be a whole number, at least 1")
    return int(float(value))


def checked_number(name: str, value: Any) -> float:
    """Returns a number of at least 0 that is fixed in a kernel."""
    check_range(name, value)
    return float(value)


def check_range(name: str, value: Any, valid: Range | tuple[Range, ...] = NONNEGATIVE, strict: bool = True) -> None:
    """Refuses a number, or a tuple of them, that is out of range. Unless it is `strict`, only NaN is."""
    if isinstance(valid, tuple):
        if not isinstance(value, tuple) or len(value) != len(valid):
            raise ValueError(f"Invalid {name}: {value!r}. Pass a tuple of {len(valid)} numbers")
        for index, (item, each) in enumerate(zip(value, valid, strict=True)):
            check_range(f"{name}[{index}]", item, each, strict)
        return
    if value is None and valid.optional:
        return
    number = value
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
        number = valid.low if value.is_meta else value.item()
    if not isinstance(number, numbers.Real):
        raise not_a_number(name, value)
    if float(number) not in valid and (strict or math.isnan(number)):
        raise ValueError(f"Invalid {_NOUNS.get(name, name + ' value')}: {value}. {name} must be {valid}")
