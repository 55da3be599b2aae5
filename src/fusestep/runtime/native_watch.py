"""`Watch` as one native loop over the Python objects, through CPython's and torch's stable C functions.

Two private facts are needed: where a tensor object keeps its handle, and where the implementation keeps its dispatch
keys. Both are searched for at start-up, and the loop is then tried against the Python one. It holds the GIL, and gives
torch's functions plain dense tensors only.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from torch import Tensor

from fusestep.backends import compat, llvm
from fusestep.backends.llvm import Function, Word
from fusestep.runtime.watch import ABSENT, AWKWARD, EMPTY, Addresses, Watch, fingerprint
from fusestep.runtime.work import Work

_QUERIES = ("data_ptr", "storage_size", "storage_offset", "numel", "dim", "sizes", "strides", "dtype", "device_index")
_PYTHON = (
    "PyDict_Next",
    "PyDict_Size",
    "PyErr_Clear",
    "PyList_Append",
    "PyList_GetItem",
    "PyList_Size",
    "PyObject_GetAttr",
    "PyObject_RichCompareBool",
    "PyType_GetFlags",
    "PyType_IsSubtype",
    "Py_DecRef",
)
_LIST_FLAG, _DICT_FLAG, _EQUAL = 1 << 25, 1 << 29, 2
_TYPE_WORD = 1  # of any object
_IMPLEMENTATION_WORDS = 22  # a TensorImpl is at least this long
_NAMES = tuple(map(sys.intern, (compat.LOCAL_TENSOR, compat.SPEC, "placements", "mesh")))


class _At(IntEnum):
    """The words of the context that the native functions share."""

    RECORD, CAPACITY, LENGTH, DIFFERENCE = range(4)
    EXPECTED, ADDRESSES, OTHERS = range(4, 7)
    NONE, TENSOR, PARAMETER, DTENSOR = range(7, 11)
    LOCAL_NAME, SPEC_NAME, PLACEMENTS_NAME, MESH_NAME = range(11, 15)


class _Offsets(NamedTuple):
    handle: int  # bytes into the Python object
    keys: int  # words into the implementation


def _find_offsets() -> _Offsets | None:
    probes = [torch.zeros(2, device="cpu"), torch.nn.Parameter(torch.zeros(1, device="meta"))]

    def find(length: int, where: Callable[[Tensor], int], what: Callable[[Tensor], int]) -> int | None:
        memory = [((ctypes.c_uint64 * length).from_address(where(probe)), what(probe)) for probe in probes]
        return next((at for at in range(length) if all(words[at] == value for words, value in memory)), None)

    kind = find(2, id, lambda probe: id(type(probe)))
    handle = find(Tensor.__basicsize__ // 8, id, compat.implementation_address)
    keys = find(_IMPLEMENTATION_WORDS, compat.implementation_address, compat.dispatch_keys)
    return None if kind != _TYPE_WORD or handle is None or keys is None else _Offsets(8 * handle, keys)


class _Generator:
    def __init__(self, offsets: _Offsets) -> None:
        self.module = ir.Module("watch")
        self._offsets = offsets
        self._put = self._define_put()
        self._attribute = self._define_attribute()
        self._record = self._define_record()
        self._define_scan(self._define_walk(self._define_walk(None)), self._define_gradient())
        self._define_bump()

    def _keys(self, tensor: Word) -> Word:
        return (tensor + self._offsets.handle)[0][self._offsets.keys]

    def _ask(self, code: Function, tensor: Word, *queries: str) -> tuple[Word, list[Word]]:
        """Returns whether any call failed, and the answers."""
        answers, failed = code.stack(len(queries)), Word(code, code.raw(0))
        for index, query in enumerate(queries):
            answers[index] = 0
            failed = failed | code.call(f"aoti_torch_get_{query}", tensor + self._offsets.handle, answers + 8 * index)
        return failed.int32(), [answers[index] for index in range(len(queries))]

    @staticmethod
    def _give_unless_tensor(code: Function, context: Word, item: Word, result: int) -> None:
        kind = item[_TYPE_WORD]
        with code.when((kind != context[_At.TENSOR]) & (kind != context[_At.PARAMETER])):
            code.give_if(code.call("PyType_IsSubtype", kind, context[_At.TENSOR]).int32() == 0, result)

    def _define_put(self) -> Function:
        """Writes the next word of the record, and notes whether it differs from what was there."""
        code = Function(self.module, "put", 2, "alwaysinline")
        context, word = code.args
        length = context[_At.LENGTH]
        cell = context[_At.RECORD] + code.minimum(length, context[_At.CAPACITY]) * 8  # the spare last cell
        context[_At.DIFFERENCE] = context[_At.DIFFERENCE] | (cell[0] ^ word)
        context[_At.LENGTH], cell[0] = length + 1, word
        code.give()
        return code

    def _define_attribute(self) -> Function:
        """An attribute that its owner keeps alive, or None."""
        code = Function(self.module, "attribute", 3, "noinline")
        context, owner, name = code.args
        value = code.call("PyObject_GetAttr", owner, context[name])
        with code.when(value == 0):
            code.call("PyErr_Clear")
            code.give(context[_At.NONE])
        code.call("Py_DecRef", value)
        code.give(value)
        return code

    def _local(self, code: Function, context: Word, tensor: Word) -> Word:
        cell = code.stack(1)
        cell[0] = tensor
        with code.when(tensor[_TYPE_WORD] == context[_At.DTENSOR]):
            cell[0] = code.call(self._attribute, context, tensor, _At.LOCAL_NAME)
        return cell[0]

    def _define_record(self) -> Function:
        code = Function(self.module, "record", 2, "noinline")
        context, item = code.args
        tensor = self._local(code, context, item)
        code.call(self._put, context, item)
        code.call(self._put, context, tensor)
        self._give_unless_tensor(code, context, tensor, 0)
        keys = self._keys(tensor)
        with code.when(keys & ~compat.PLAIN_KEYS):
            code.call("PyList_Append", context[_At.OTHERS], item)
            code.give()
        queries = ("dim", "sizes", "strides", "data_ptr", "storage_size", "dtype", "device_index")
        failed, (dim, sizes, strides, *facts) = self._ask(code, tensor, *queries)
        with code.when(failed):
            context[_At.DIFFERENCE] = 1
            code.give()
        for word in (keys, dim, *facts):
            code.call(self._put, context, word)
        with code.loop(0, dim) as axis:
            code.call(self._put, context, sizes[axis])
            code.call(self._put, context, strides[axis])
        code.give()
        return code

    def _define_walk(self, inner: Function | None) -> Function:
        code = Function(self.module, "walk" if inner else "walk_inner", 2, "noinline")
        context, item = code.args
        visit, flags = inner or self._record, code.call("PyType_GetFlags", item[_TYPE_WORD])
        with code.when(flags & _DICT_FLAG):
            size, cursor = code.call("PyDict_Size", item), code.stack(3)
            code.call(self._put, context, size)
            cursor[0] = 0
            with code.forever():
                code.give_if(code.call("PyDict_Next", item, cursor, cursor + 8, cursor + 16).int32() == 0)
                code.call(self._put, context, cursor[1])
                code.call(visit, context, cursor[2])
        with code.when(flags & _LIST_FLAG):
            size = code.call("PyList_Size", item)
            code.call(self._put, context, size)
            with code.loop(0, size) as index:
                code.call(visit, context, code.call("PyList_GetItem", item, index))
            code.give()
        code.give(code.call(self._record, context, item))
        return code

    def _define_gradient(self) -> Function:
        """`gradient_address`. An expectation is a dtype's code and its size in bytes; a size of 0 means none."""
        code = Function(self.module, "gradient", 4, "noinline")
        context, param, grad, expectation = code.args
        code.give_if(grad == context[_At.NONE], ABSENT)
        sharded = param[_TYPE_WORD] == context[_At.DTENSOR]
        code.give_if((expectation[1] == 0) | (sharded != (grad[_TYPE_WORD] == context[_At.DTENSOR])), AWKWARD)
        with code.when(sharded):
            specs = [code.call(self._attribute, context, tensor, _At.SPEC_NAME) for tensor in (param, grad)]
            with code.when(specs[0] != specs[1]):
                for name in (_At.PLACEMENTS_NAME, _At.MESH_NAME):
                    values = [code.call(self._attribute, context, spec, name) for spec in specs]
                    with code.when(code.call("PyObject_RichCompareBool", *values, _EQUAL).int32() != 1):
                        code.call("PyErr_Clear")
                        code.give(AWKWARD)
        p, g = self._local(code, context, param), self._local(code, context, grad)
        self._give_unless_tensor(code, context, g, AWKWARD)
        keys = self._keys(g)
        code.give_if((keys & ~compat.PLAIN_KEYS) | ((keys ^ self._keys(p)) & compat.DEVICE_KEYS), AWKWARD)
        common = ("device_index", "dim", "sizes", "strides")
        p_failed, (p_device, p_dim, p_sizes, p_strides) = self._ask(code, p, *common)
        failed, answers = self._ask(code, g, *common, "dtype", "numel", "storage_offset", "storage_size")
        device, dim, sizes, strides, dtype, numel, offset, storage = answers
        code.give_if(p_failed | failed | (device != p_device) | (dim != p_dim) | (dtype != expectation[0]), AWKWARD)
        with code.loop(0, dim) as axis:
            reordered = (numel != 0) & (sizes[axis] != 1) & (strides[axis] != p_strides[axis])
            code.give_if((sizes[axis] != p_sizes[axis]) | reordered, AWKWARD)
        code.give_if(numel == 0, EMPTY)
        code.give_if((offset + numel) * expectation[1] > storage, AWKWARD)
        failed, (address,) = self._ask(code, g, "data_ptr")
        code.give(code.select(failed | (address == 0), AWKWARD, address))
        return code

    def _define_scan(self, walk: Function, gradient: Function) -> None:
        """Returns whether anything differs. Only if nothing does are the gradients looked at."""
        code = Function(self.module, "scan", 5, exported=True)
        context, params, grads, held, known_length = code.args
        context[_At.LENGTH] = context[_At.DIFFERENCE] = 0
        code.call(walk, context, params)
        code.call(walk, context, held)
        code.give_if(context[_At.DIFFERENCE] | (context[_At.LENGTH] != known_length), 1)
        with code.loop(0, code.call("PyList_Size", params)) as index:
            pair = [code.call("PyList_GetItem", items, index) for items in (params, grads)]
            context[_At.ADDRESSES][index] = code.call(gradient, context, *pair, context[_At.EXPECTED] + index * 16)
        code.give(0)

    def _define_bump(self) -> None:
        code = Function(self.module, "bump", 3, exported=True)
        written, count, addresses = code.args
        with code.loop(0, count) as index, code.when(addresses[written[index * 2]]):
            tensor = written[index * 2 + 1]
            with code.when(self._keys(tensor) & compat.VERSIONED_KEY):  # it would throw for an inference tensor
                code.call(compat.BUMP_VERSION_SYMBOL, tensor + self._offsets.handle)
        code.give()


class _Native(NamedTuple):
    scan: Any
    bump: Any
    dtype_code: Callable[[torch.dtype], int]


def _load() -> _Native | None:
    library, offsets = compat.torch_library(), _find_offsets()
    if library is None or offsets is None or sys.implementation.name != "cpython":
        return None
    functions = {name: getattr(ctypes.pythonapi, name) for name in _PYTHON}
    for name in (compat.BUMP_VERSION_SYMBOL, *(f"aoti_torch_get_{query}" for query in _QUERIES)):
        functions[name] = getattr(library, name)
    symbols = {name: ctypes.cast(function, ctypes.c_void_p).value or 0 for name, function in functions.items()}
    engine = llvm.build(str(_Generator(offsets).module), symbols)
    word, item = ctypes.c_int64, ctypes.py_object

    @cache
    def dtype_code(dtype: torch.dtype) -> int:
        sample, code = torch.zeros(0, dtype=dtype, device="cpu"), ctypes.c_int32()
        failed = library.aoti_torch_get_dtype(ctypes.c_void_p(id(sample) + offsets.handle), ctypes.byref(code))
        return -1 if failed else code.value

    scan = ctypes.PYFUNCTYPE(word, word, item, item, item, word)(engine.get_function_address("scan"))
    return _Native(scan, ctypes.PYFUNCTYPE(word, word, word, word)(engine.get_function_address("bump")), dtype_code)


class NativeWatch(Watch):
    def __init__(
        self, native: _Native, work: Work, expected: Sequence[torch.dtype | None], written: Sequence[tuple[int, Tensor]]
    ) -> None:
        self._native = native
        codes = [(0, 0) if dtype is None else (native.dtype_code(dtype), dtype.itemsize) for dtype in expected]
        self._expectations = np.array(codes, dtype=np.int64)
        # Borrowed references: they are followed only after a scan has just found the same objects in place.
        self._targets = np.array([(index, id(tensor)) for index, tensor in written], dtype=np.int64)
        self._addresses = np.zeros(len(expected), dtype=np.int64)
        self._others: list[Tensor] = []  # tensors that the loop leaves to Python
        self._context = (ctypes.c_int64 * len(_At))()
        self._context[_At.EXPECTED : _At.NONE] = [  # type: ignore[call-overload]
            self._expectations.ctypes.data,
            self._addresses.ctypes.data,
            id(self._others),
        ]
        constants = (None, Tensor, torch.nn.Parameter, compat.dtensor_type(), *_NAMES)
        self._context[_At.NONE :] = list(map(id, constants))  # type: ignore[call-overload]
        self._context_address = ctypes.addressof(self._context)
        self._bump_arguments = (self._targets.ctypes.data, len(written), self._addresses.ctypes.data)

        self._length = 0
        for _ in ("measure", "record"):
            self._record = np.zeros(self._length + 1, dtype=np.int64)
            self._context[_At.RECORD], self._context[_At.CAPACITY] = self._record.ctypes.data, self._length
            self._known = self._pass(work, -1)[1]
            self._length = self._context[_At.LENGTH]

    def _pass(self, work: Work, known_length: int) -> tuple[bool, list[Any]]:
        try:
            changed = self._native.scan(self._context_address, work.params, work.grads, work.held, known_length)
            return changed, list(map(fingerprint, self._others))
        finally:
            self._others.clear()

    def scan(self, work: Work) -> Addresses | None:
        assert len(work.grads) == len(work.params)
        changed, others = self._pass(work, self._length)
        if changed or others != self._known:
            self._length = -1  # the record now holds the new facts, which no plan has seen
            return None
        return self._addresses

    def mark_written(self, work: Work, addresses: Addresses) -> None:
        self._native.bump(*self._bump_arguments)


def _agrees_with_python(native: _Native) -> bool:
    base = torch.zeros(3, 4, dtype=torch.float32, device="cpu")
    params = [base, base.clone(), base.t(), base.double(), base[:0], base.clone()]
    grads = [base.clone(), None, base.t().contiguous(), base.double(), base[:0], base.double()]
    state = {"sum": base.clone()}
    work = Work(params, grads, {0: state}, *[None] * 5)  # type: ignore[arg-type]
    arguments = (work, [param.dtype for param in params], [(0, state["sum"]), (1, params[1])])
    watch = NativeWatch(native, *arguments)
    found, wanted = watch.scan(work), Watch(*arguments).scan(work)
    if found is None or wanted is None or not np.array_equal(found, wanted):
        return False
    versions = [compat.version(tensor) for _, tensor in arguments[2]]
    watch.mark_written(work, found)
    if [compat.version(tensor) for _, tensor in arguments[2]] != [versions[0] + 1, versions[1]]:
        return False
    state["sum"].t_()
    return watch.scan(work) is None


@cache
def native_functions() -> _Native | None:
    try:
        native = _load()
        return native if native is not None and _agrees_with_python(native) else None
    except (AttributeError, OSError, RuntimeError):  # a missing symbol, or no executable memory
        return None


def make_watch(work: Work, expected: Sequence[torch.dtype | None], written: Sequence[tuple[int, Tensor]]) -> Watch:
    native = native_functions()
    return Watch(work, expected, written) if native is None else NativeWatch(native, work, expected, written)
