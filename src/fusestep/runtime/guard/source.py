"""Generates the native loops of `native_watch`: what `watch` does, on the Python objects' own memory."""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum

from llvmlite import ir

from fusestep import torch_compat
from fusestep.backends.llvm import Function, Word
from fusestep.runtime.guard.offsets import DEVICE_BITS, DTYPE_BITS, INLINE_DIMS, TYPE_WORD, Anatomy
from fusestep.runtime.guard.portable import ABSENT, AWKWARD, EMPTY

PYTHON_FUNCTIONS = (
    "PyDict_Next",
    "PyDict_Size",
    "PyList_Append",
    "PyList_GetItem",
    "PyList_Size",
    "PyType_GetFlags",
    "PyType_IsSubtype",
)
_LIST_FLAG, _DICT_FLAG = 1 << 25, 1 << 29


class At(IntEnum):
    """The words of the context that the functions share."""

    RECORD, CAPACITY, LENGTH, DIFFERENCE, QUEUE, QUEUED = range(6)
    EXPECTED, ADDRESSES, OTHERS = range(6, 9)
    NONE, TENSOR, PARAMETER, DTENSOR, LOCAL_SLOT, SPEC_SLOT = range(9, 15)


class Expect(IntEnum):
    """What a gradient that can be read in place is like."""

    DTYPE = 0
    ITEM_SIZE = 1  # 0 if none can
    SPEC = 2  # of a DTensor: one that Python has found to be its parameter's


class Generator:
    def __init__(self, anatomy: Anatomy) -> None:
        self.module = ir.Module("watch")
        self._at = anatomy
        self._put = self._define_put()
        self._enqueue = self._define_enqueue()
        self._define_scan(self._define_walk(self._define_walk(None)), self._define_record(), self._define_gradient())
        self._define_bump()

    @staticmethod
    def _give_unless_tensor(code: Function, context: Word, item: Word, result: int) -> None:
        kind = item[TYPE_WORD]
        with code.when((kind != context[At.TENSOR]) & (kind != context[At.PARAMETER])):
            code.give_if(code.call("PyType_IsSubtype", kind, context[At.TENSOR]).int32() == 0, result)

    def _define_put(self) -> Function:
        """Writes the next word of the record, and notes whether it differs from what was there."""
        code = Function(self.module, "put", 2, "alwaysinline")
        context, word = code.args
        length = context[At.LENGTH]
        cell = context[At.RECORD] + code.minimum(length, context[At.CAPACITY]) * 8  # the spare last cell
        context[At.DIFFERENCE] = context[At.DIFFERENCE] | (cell[0] ^ word)
        context[At.LENGTH], cell[0] = length + 1, word
        code.give()
        return code

    @staticmethod
    def _local(code: Function, context: Word, tensor: Word) -> Word:
        cell = code.stack(1)
        cell[0] = tensor
        with code.when(tensor[TYPE_WORD] == context[At.DTENSOR]):
            shard = tensor[context[At.LOCAL_SLOT]]
            cell[0] = code.select(shard, shard, context[At.NONE])
        return cell[0]

    def _define_enqueue(self) -> Function:
        """Objects are listed first and looked at afterwards, so that their memory can be fetched ahead."""
        code = Function(self.module, "enqueue", 2, "alwaysinline")
        context, item = code.args
        code.call(self._put, context, item)
        context[At.QUEUE][code.minimum(context[At.QUEUED], context[At.CAPACITY])] = item
        context[At.QUEUED] = context[At.QUEUED] + 1
        code.give()
        return code

    def _fetch_ahead(
        self, code: Function, context: Word, item_at: Callable[[Word], Word], index: Word, count: Word
    ) -> None:
        """A tensor is three dependent cache misses: the object, its implementation and its storage."""
        far, middle, near = (item_at(code.minimum(index + ahead, count - 1)) for ahead in (12, 6, 3))
        code.prefetch(far + 8 * self._at.handle)
        for item in (middle, near):
            tensor = self._local(code, context, item)
            with code.when((tensor[TYPE_WORD] == context[At.TENSOR]) | (tensor[TYPE_WORD] == context[At.PARAMETER])):
                inside = tensor[self._at.handle]
                if item is near:
                    code.prefetch(*(inside[self._at.storage] + 8 * word for word in (self._at.data, self._at.nbytes)))
                else:
                    code.prefetch(*(inside + offset for offset in (0, 64, 128, 8 * self._at.keys)))

    def _is_unusual(self, inside: Word) -> Word:
        at = self._at
        return (inside[at.keys] & ~torch_compat.PLAIN_KEYS) | (inside[at.dim] > INLINE_DIMS) | (inside[at.storage] == 0)

    def _define_record(self) -> Function:
        code, at = Function(self.module, "record", 2, "noinline"), self._at
        context, item = code.args
        tensor = self._local(code, context, item)
        self._give_unless_tensor(code, context, tensor, 0)
        inside = tensor[at.handle]
        with code.when(self._is_unusual(inside)):
            code.call("PyList_Append", context[At.OTHERS], item)
            code.give()
        storage, dim = inside[at.storage], inside[at.dim]
        facts = [tensor, dim, inside[at.keys], inside[at.offset], inside[at.kind] & (DTYPE_BITS | DEVICE_BITS)]
        facts += [storage[word] for word in range(at.data, at.nbytes + 1)]
        first = context[At.LENGTH]
        context[At.LENGTH] = first + len(facts) + dim * 2
        code.give_if(context[At.LENGTH] > context[At.CAPACITY])
        cells, difference = context[At.RECORD] + first * 8, code.stack(1)
        difference[0] = context[At.DIFFERENCE]

        def note(index: Word | int, fact: Word) -> None:
            difference[0], cells[index] = difference[0] | (cells[index] ^ fact), fact

        for index, fact in enumerate(facts):
            note(index, fact)
        with code.loop(0, dim) as axis:
            note(axis * 2 + len(facts), inside[axis + at.sizes])
            note(axis * 2 + len(facts) + 1, inside[axis + at.strides])
        context[At.DIFFERENCE] = difference[0]
        code.give()
        return code

    def _define_walk(self, inner: Function | None) -> Function:
        code = Function(self.module, "walk" if inner else "walk_inner", 2, "noinline")
        context, item = code.args
        visit, flags = inner or self._enqueue, code.call("PyType_GetFlags", item[TYPE_WORD])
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
        code.give(code.call(self._enqueue, context, item))
        return code

    def _define_gradient(self) -> Function:
        """`gradient_address`. The parameter is plain if anything is expected, and has just been found unchanged."""
        code, at = Function(self.module, "gradient", 4, "noinline"), self._at
        context, param, grad, expect = code.args
        code.give_if(grad == context[At.NONE], ABSENT)
        sharded = param[TYPE_WORD] == context[At.DTENSOR]
        code.give_if((expect[Expect.ITEM_SIZE] == 0) | (sharded != (grad[TYPE_WORD] == context[At.DTENSOR])), AWKWARD)
        with code.when(sharded):
            code.give_if(grad[context[At.SPEC_SLOT]] != expect[Expect.SPEC], AWKWARD)
        local_grad = self._local(code, context, grad)
        self._give_unless_tensor(code, context, local_grad, AWKWARD)
        p, g = self._local(code, context, param)[at.handle], local_grad[at.handle]
        kind = (p[at.kind] & DEVICE_BITS) | expect[Expect.DTYPE]
        other_kind = (g[at.kind] & (DTYPE_BITS | DEVICE_BITS)) != kind
        code.give_if(self._is_unusual(g) | other_kind | (g[at.dim] != p[at.dim]), AWKWARD)
        numel, storage = g[at.numel], g[at.storage]
        with code.loop(0, g[at.dim]) as axis:
            size = g[axis + at.sizes]
            reordered = (numel != 0) & (size != 1) & (g[axis + at.strides] != p[axis + at.strides])
            code.give_if((size != p[axis + at.sizes]) | reordered, AWKWARD)
        code.give_if(numel == 0, EMPTY)
        unbacked = (g[at.offset] + numel) * expect[Expect.ITEM_SIZE] > storage[at.nbytes]
        code.give_if(unbacked | (storage[at.data] == 0), AWKWARD)
        code.give(storage[at.data] + g[at.offset] * expect[Expect.ITEM_SIZE])
        return code

    def _define_scan(self, walk: Function, record: Function, gradient: Function) -> None:
        """Returns -1 if anything differs. Otherwise it finds the gradients, and returns whether any is AWKWARD."""
        code = Function(self.module, "scan", 5, exported=True)
        context, params, grads, held, known_length = code.args
        context[At.LENGTH] = context[At.DIFFERENCE] = context[At.QUEUED] = 0
        code.call(walk, context, params)
        code.call(walk, context, held)
        queue, queued = context[At.QUEUE], context[At.QUEUED]
        code.give_if(queued > context[At.CAPACITY], -1)
        with code.loop(0, queued) as index:
            self._fetch_ahead(code, context, queue.__getitem__, index, queued)
            code.call(record, context, queue[index])
        code.give_if(context[At.DIFFERENCE] | (context[At.LENGTH] != known_length), -1)
        count, awkward = code.call("PyList_Size", params), code.stack(1)
        awkward[0] = 0
        with code.loop(0, count) as index:
            self._fetch_ahead(code, context, lambda at: code.call("PyList_GetItem", grads, at), index, count)
            pair = [code.call("PyList_GetItem", items, index) for items in (params, grads)]
            context[At.ADDRESSES][index] = code.call(
                gradient, context, *pair, context[At.EXPECTED] + index * (8 * len(Expect))
            )
            awkward[0] = awkward[0] | (context[At.ADDRESSES][index] == AWKWARD)
        code.give(awkward[0])

    def _define_bump(self) -> None:
        code = Function(self.module, "bump", 3, exported=True)
        written, count, addresses = code.args
        with code.loop(0, count) as index, code.when(addresses[written[index * 2]]):
            far, near = (written[code.minimum(index + ahead, count - 1) * 2 + 1] for ahead in (16, 8))
            code.prefetch(far[self._at.handle] + 32, far[self._at.handle] + 8 * self._at.keys)
            # The counter is an object of its own. Its pointer is one of the words before `dim`.
            code.prefetch(*(near[self._at.handle][self._at.dim - back] + 16 for back in (2, 3)))
            handle = written[index * 2 + 1] + 8 * self._at.handle
            with code.when(
                handle[0][self._at.keys] & torch_compat.VERSIONED_KEY
            ):  # it would throw for an inference tensor
                code.call(torch_compat.BUMP_VERSION_SYMBOL, handle)
        code.give()
