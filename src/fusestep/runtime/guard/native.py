"""The check as generated code. It holds the GIL throughout, and leaves unusual tensors to Python."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.backends import llvm
from fusestep.runtime.guard import source
from fusestep.runtime.guard.offsets import DTYPE_BITS, Offsets, find_offsets, find_slot, kind_word
from fusestep.runtime.guard.portable import CHANGED, IRREGULAR, Addresses, Guard, Record, gradient_address
from fusestep.runtime.guard.source import UNCHECKED, Context, Head, Types

_HEAD_BYTES = 8 * len(Head)


class Functions:
    """The generated functions, compiled and loaded."""

    def __init__(self, offsets: Offsets) -> None:
        imports = {name: getattr(ctypes.pythonapi, name) for name in source.PYTHON_FUNCTIONS}
        imports[torch_compat.WRAP_SYMBOL] = getattr(torch_compat.bindings_library(), torch_compat.WRAP_SYMBOL)
        symbols = {name: ctypes.cast(function, ctypes.c_void_p).value or 0 for name, function in imports.items()}
        find = llvm.build(source.generate(offsets), symbols).get_function_address
        word, item = ctypes.c_int64, ctypes.py_object
        self.record = ctypes.PYFUNCTYPE(word, word, item, word)(find("record"))
        self.check = ctypes.PYFUNCTYPE(word, word, item, item, item, item)(find("check"))
        self.bump = ctypes.PYFUNCTYPE(word, word)(find("bump"))
        self.read_gradients = ctypes.PYFUNCTYPE(word, word, item, item)(find("read_gradients"))
        self.same_items = ctypes.PYFUNCTYPE(word, item, word)(find("same_items"))
        self.offsets = offsets
        self.types = np.zeros(len(Types), dtype=np.int64)
        self.types[: Types.DTENSOR] = id(None), id(Tensor), id(torch.nn.Parameter)
        self.types_address = self.types.ctypes.data


@cache
def _dtype_code(offsets: Offsets, dtype: torch.dtype) -> int:
    return kind_word(offsets, torch.zeros(0, dtype=dtype, device="cpu")) & DTYPE_BITS


@dataclass
class NativeRecord(Record):
    """A record whose facts are a C array: a `Head`, then what `record` wrote."""

    grad_spec: object = None  # held, so that its address cannot be reused


@cache
def _blank_record(functions: Functions, tensors: int, grad_dtype: torch.dtype | None) -> Any:
    """Returns a record that has only its `Head`."""
    words = (ctypes.c_int64 * (len(Head) + tensors * source.most_facts(functions.offsets)))()
    if grad_dtype is not None:
        words[Head.GRAD_DTYPE] = _dtype_code(functions.offsets, grad_dtype)
        words[Head.GRAD_ITEM_SIZE] = grad_dtype.itemsize
    return words


def record(functions: Functions, tensors: list[Tensor], grad_dtype: torch.dtype | None) -> NativeRecord | None:
    """Records the tensors, or returns None if only Python can check one of them."""
    if torch_compat.is_dtensor(tensors[0]) and not functions.types[Types.DTENSOR]:
        slots = [find_slot(tensors[0], name) or 0 for name in (torch_compat.LOCAL_TENSOR, torch_compat.SPEC)]
        if all(slots):
            functions.types[Types.DTENSOR :] = id(type(tensors[0])), *slots
    blank = _blank_record(functions, len(tensors), grad_dtype)
    words = type(blank).from_buffer_copy(blank)
    usual = functions.record(functions.types_address, tensors, ctypes.addressof(words) + _HEAD_BYTES)
    return NativeRecord(words, grad_dtype) if usual else None


class NativeGuard(Guard):
    def __init__(
        self,
        functions: Functions,
        indices: Sequence[int],
        keys: Sequence[str],
        other_format_keys: Sequence[str],
        addresses: Addresses,
    ) -> None:
        super().__init__(indices, keys, other_format_keys, addresses)
        self._functions = functions
        self._arrays = {
            Context.INDICES: np.array(indices, dtype=np.int64),
            Context.RECORDS: np.zeros(len(indices), dtype=np.int64),
            Context.ADDRESSES: addresses,
            Context.KEYS: np.array(list(map(id, (*keys, *other_format_keys))), dtype=np.int64),
            Context.QUEUED_ROWS: np.zeros(len(indices), dtype=np.int64),
            Context.QUEUE: np.zeros((len(indices), len(keys) + 2), dtype=np.int64),
            Context.UNUSUAL: np.zeros(len(indices), dtype=np.int64),
            Context.COUNTERS: np.zeros(2 * len(indices) * (len(keys) + 1), dtype=np.int64),
            Context.TYPES: functions.types,
        }
        self._unusual = self._arrays[Context.UNUSUAL].data
        self._context = context = (ctypes.c_int64 * len(Context))()
        for word, array in self._arrays.items():
            context[word] = array.ctypes.data
        context[Context.ROWS], context[Context.KEY_COUNT] = len(indices), len(keys)
        context[Context.ALL_KEY_COUNT] = len(keys) + len(other_format_keys)
        self._address = ctypes.addressof(context)

    def watch(self, row: int, record: Record | None) -> None:
        super().watch(row, record)
        self._arrays[Context.RECORDS][row] = ctypes.addressof(record.facts) if isinstance(record, NativeRecord) else 0

    def check(
        self, weights: list[Any], grads: list[Any], state: Any, keys: list[Any]
    ) -> tuple[int, list[int], list[int]]:
        self._in_python = []
        count = self._functions.check(self._address, weights, grads, state, keys)
        if count == 0:
            return self._context[Context.PRESENT], [], []
        unusual = self._unusual[:count].tolist()
        for row in unusual:
            if self._records[row] is None:  # a reserved row has its first gradient
                self._addresses[row] = CHANGED
            elif (found := self._addresses[row]) == UNCHECKED:
                self._in_python.append(row)
            elif found == IRREGULAR:  # which the loop says of all it cannot judge
                self._find_gradient(row, weights[self._indices[row]], grads[self._indices[row]])
        if self._in_python:
            self._check_rows(weights, grads, state, keys)
        return self._context[Context.PRESENT], *self._changed_and_irregular(unusual)

    def _find_gradient(self, row: int, weight: Tensor, grad: Any) -> None:
        record = self._records[row]
        assert isinstance(record, NativeRecord)
        self._addresses[row] = address = gradient_address(weight, grad, record.grad_dtype)
        if address != IRREGULAR and torch_compat.is_dtensor(grad):
            record.grad_spec = getattr(grad, torch_compat.SPEC)
            record.facts[Head.GRAD_SPEC] = id(record.grad_spec)

    def mark_written(self, weights: list[Any], grads: list[Any], state: Any, keys: list[Any]) -> None:
        self._functions.bump(self._address)  # follows borrowed references, which the check has just found in place
        if self._in_python:
            super().mark_written(weights, grads, state, keys)


def _agrees_with_python(functions: Functions) -> bool:
    base = torch.zeros(3, 4, dtype=torch.float32, device="cpu")
    weights = [base, base.clone(), base.t(), base.double(), base[:0], base.clone(), base[1]]
    grads = [base.clone(), None, base.t().contiguous(), base.double(), base[:0], base.double(), base.clone()[2]]
    state = {weight: {"sum": base.clone()} for weight in weights}
    found = np.zeros(len(weights), dtype=np.int64)
    guard = NativeGuard(functions, range(len(weights)), ["sum"], [], found)
    watched = [state[weight]["sum"] for weight in weights[:2]]

    def watch() -> None:
        for row, weight in enumerate(weights):
            guard.watch(row, record(functions, [weight, state[weight]["sum"]], weight.dtype))

    base.grad, read = grads[0], [base, base]
    if not functions.read_gradients(functions.types_address, weights[:2], read):
        return False
    if read[0] is not grads[0] or read[1] is not None:
        return False
    watch()
    functions.check(guard._address, weights, grads, state, weights)
    wanted = [0 if g is None else gradient_address(w, g, w.dtype) for w, g in zip(weights, grads, strict=True)]
    if found.tolist() != wanted:
        return False
    versions = list(map(torch_compat.version, watched))
    guard.mark_written(weights, grads, state, weights)
    if list(map(torch_compat.version, watched)) != [versions[0] + 1, versions[1]]:
        return False
    for change in (Tensor.t_, torch_compat.lazy_clone, lambda tensor: tensor.untyped_storage().resize_(0)):
        watch()
        change(watched[0])
        if guard.check(weights, grads, state, weights)[1] != [0]:
            return False
    return True


@cache
def functions() -> Functions | None:
    try:
        if (offsets := find_offsets()) is None:
            return None
        loaded = Functions(offsets)
        with torch.inference_mode(False):
            return loaded if _agrees_with_python(loaded) else None
    except (AttributeError, OSError, RuntimeError):  # a missing symbol, or no executable memory
        return None
