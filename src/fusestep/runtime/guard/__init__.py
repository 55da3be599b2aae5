"""Checks on every step that the tensors of each parameter with a gradient are where its ParamInfo says they are.

`portable.py` defines the check. `native.py` does it many times faster by reading torch's private memory layout, which
nothing outside this folder knows. `dicts.py` uses the same generated code to find edits of the parameter groups.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusestep.runtime.guard import native
from fusestep.runtime.guard.dicts import DictsGuard
from fusestep.runtime.guard.portable import NO_ADDRESS, Addresses, Guard, Record, fingerprints

__all__ = ["NO_ADDRESS", "DictsGuard", "Guard", "Record", "is_native", "make_guard", "read_gradients", "record"]


def is_native() -> bool:
    return native.functions() is not None


def read_gradients(params: list[Tensor], grads: list[Tensor | None]) -> None:
    """Puts each parameter's `.grad` in a list of the same length."""
    functions = native.functions()
    if functions is None or not functions.read_gradients(functions.types_address, params, grads):
        grads[:] = [param.grad for param in params]


def record(weight: Tensor, entry: Mapping[str, Any], keys: Iterable[str], grad_dtype: torch.dtype | None) -> Record:
    """Records what these tensors look like now. `grad_dtype` is None if no gradient can be read in place."""
    tensors = [weight, *map(entry.__getitem__, keys)]
    functions = native.functions()
    if functions and isinstance(entry, dict) and (found := native.record(functions, tensors, grad_dtype)):
        return found
    return Record(fingerprints(tensors), grad_dtype)


def make_guard(
    indices: Sequence[int], keys: Sequence[str], other_format_keys: Sequence[str], addresses: Addresses
) -> Guard:
    """Makes a `Guard`, which is native if that can run here."""
    if functions := native.functions():
        return native.NativeGuard(functions, indices, keys, other_format_keys, addresses)
    return Guard(indices, keys, other_format_keys, addresses)
