"""`Watch` as native code, many times faster. It holds the GIL throughout."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.backends import llvm
from fusestep.runtime.guard.offsets import DTYPE_BITS, Anatomy, find_anatomy, find_slot, kind_word
from fusestep.runtime.guard.portable import AWKWARD, Addresses, Watch, fingerprint, gradient_address
from fusestep.runtime.guard.source import PYTHON_FUNCTIONS, At, Expect, Generator
from fusestep.runtime.work import Work

Written = Sequence[tuple[int, Tensor]]


class _Native(NamedTuple):
    scan: Any
    bump: Any
    anatomy: Anatomy


def _load() -> _Native | None:
    if (anatomy := find_anatomy()) is None:
        return None
    functions = {name: getattr(ctypes.pythonapi, name) for name in PYTHON_FUNCTIONS}
    functions[torch_compat.BUMP_VERSION_SYMBOL] = getattr(
        torch_compat.torch_library(), torch_compat.BUMP_VERSION_SYMBOL
    )
    symbols = {name: ctypes.cast(function, ctypes.c_void_p).value or 0 for name, function in functions.items()}
    engine = llvm.build(str(Generator(anatomy).module), symbols)
    word, item = ctypes.c_int64, ctypes.py_object
    scan = ctypes.PYFUNCTYPE(word, word, item, item, item, word)(engine.get_function_address("scan"))
    return _Native(scan, ctypes.PYFUNCTYPE(word, word, word, word)(engine.get_function_address("bump")), anatomy)


@cache
def _dtype_code(anatomy: Anatomy, dtype: torch.dtype) -> int:
    return kind_word(anatomy, torch.zeros(0, dtype=dtype, device="cpu")) & DTYPE_BITS


def _dtensor_words(params: Sequence[Tensor]) -> list[int]:
    """DTensor's type and slots. With zeros, the loop leaves DTensors to Python, as it does any other subclass."""
    sample = next(filter(torch_compat.is_dtensor, params), None)
    slots = (
        []
        if sample is None
        else [find_slot(sample, name) or 0 for name in (torch_compat.LOCAL_TENSOR, torch_compat.SPEC)]
    )
    return [id(type(sample)), *slots] if slots and all(slots) else [0, 0, 0]


class NativeWatch(Watch):
    def __init__(self, native: _Native, work: Work, expected: Sequence[torch.dtype | None], written: Written) -> None:
        self._native, self._expected = native, list(expected)
        dtensor = _dtensor_words(work.params)
        self._expectations = np.zeros((len(expected), len(Expect)), dtype=np.int64)
        for index, dtype in enumerate(expected):
            if dtype is not None and (dtensor[0] or not torch_compat.is_dtensor(work.params[index])):
                self._expectations[index] = (_dtype_code(native.anatomy, dtype), dtype.itemsize, 0)
        self._spec_words = self._expectations[:, Expect.SPEC]
        self._specs: dict[int, object] = {}  # held, so that their addresses cannot be reused
        # Borrowed references: they are followed only after a scan has just found the same objects in place.
        self._targets = np.array([(index, id(tensor)) for index, tensor in written], dtype=np.int64)
        self._addresses = np.zeros(len(expected), dtype=np.int64)
        self._others: list[Tensor] = []  # tensors that the loop leaves to Python
        self._context = context = np.zeros(len(At), dtype=np.int64)
        context[At.EXPECTED : At.NONE] = (self._expectations.ctypes.data, self._addresses.ctypes.data, id(self._others))
        context[At.NONE :] = (id(None), id(Tensor), id(torch.nn.Parameter), *dtensor)
        self._context_address = context.ctypes.data
        self._bump_arguments = (self._targets.ctypes.data, len(written), self._addresses.ctypes.data)

        self._length, capacity = 0, -1
        while capacity < self._length:  # each pass learns how much room the next needs
            capacity = self._length
            self._memory = np.zeros((2, capacity + 1), dtype=np.int64)
            context[[At.RECORD, At.QUEUE, At.CAPACITY]] = (*(row.ctypes.data for row in self._memory), capacity)
            self._known = self._pass(work, -1)[1]
            self._length = int(context[At.LENGTH])

    def _pass(self, work: Work, known_length: int) -> tuple[int, list[Any]]:
        try:
            outcome = self._native.scan(self._context_address, work.params, work.grads, work.held, known_length)
            return outcome, list(map(fingerprint, self._others))
        finally:
            self._others.clear()

    def scan(self, work: Work) -> tuple[Addresses, list[int]] | None:
        assert len(work.grads) == len(work.params)
        doubtful, others = self._pass(work, self._length)
        if doubtful < 0 or others != self._known:
            self._length = -1  # the record now holds the new facts, which no plan has seen
            return None
        addresses = self._addresses
        if not doubtful:
            return addresses, []
        # The loop says AWKWARD of whatever it cannot judge.
        for index in np.flatnonzero(addresses == AWKWARD).tolist():
            grad = work.grads[index]
            addresses[index] = gradient_address(work.params[index], grad, self._expected[index])
            if addresses[index] != AWKWARD and torch_compat.is_dtensor(grad):
                self._specs[index] = getattr(grad, torch_compat.SPEC)
                self._spec_words[index] = id(self._specs[index])
        return addresses, np.flatnonzero(addresses == AWKWARD).tolist()

    def mark_written(self, work: Work, addresses: Addresses) -> None:
        self._native.bump(*self._bump_arguments)


def _agrees_with_python(native: _Native) -> bool:
    base = torch.zeros(3, 4, dtype=torch.float32, device="cpu")
    params = [base, base.clone(), base.t(), base.double(), base[:0], base.clone(), base[1]]
    grads = [base.clone(), None, base.t().contiguous(), base.double(), base[:0], base.double(), base.clone()[2]]
    state = {"sum": base.clone()}
    work = Work(params, grads, {0: state}, *[None] * 5)  # type: ignore[arg-type]
    expected, written = [param.dtype for param in params], [(0, state["sum"]), (1, params[1])]
    watch = NativeWatch(native, work, expected, written)
    watch._pass(work, watch._length)
    if watch._addresses.tolist() != list(map(gradient_address, params, grads, expected)):
        return False
    versions = [torch_compat.version(tensor) for _, tensor in written]
    watch.mark_written(work, watch._addresses)
    if [torch_compat.version(tensor) for _, tensor in written] != [versions[0] + 1, versions[1]]:
        return False
    for change in (Tensor.t_, torch_compat.lazy_clone, lambda tensor: tensor.untyped_storage().resize_(0)):
        watch = NativeWatch(native, work, expected, written)
        change(state["sum"])
        if watch.scan(work) is not None:
            return False
    return True


@cache
def native_functions() -> _Native | None:
    try:
        native = _load()
        return native if native is not None and _agrees_with_python(native) else None
    except (AttributeError, OSError, RuntimeError):  # a missing symbol, or no executable memory
        return None


def make_watch(work: Work, expected: Sequence[torch.dtype | None], written: Written) -> Watch:
    native = native_functions()
    return Watch(work, expected, written) if native is None else NativeWatch(native, work, expected, written)
