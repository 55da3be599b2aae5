"""Generates the native checks: what `portable.py` does, on the Python objects' own memory, and `dicts.py`'s."""

from __future__ import annotations

from collections.abc import Callable
from enum import IntEnum

from llvmlite import ir

from fusestep import torch_compat
from fusestep.backends.llvm import I32, Function, Word
from fusestep.runtime.guard.offsets import DEVICE_BITS, DTYPE_BITS, INLINE_DIMS, TYPE_WORD, Offsets
from fusestep.runtime.guard.portable import ABSENT, CHANGED, IRREGULAR, NO_ADDRESS

PYTHON_FUNCTIONS = (
    "PyDict_GetItemWithError",
    "PyDict_Next",
    "PyDict_Size",
    "PyList_GetItem",
    "PyList_SetItem",
    "PyList_Size",
    "PyType_GetFlags",
    "PyType_IsSubtype",
    "Py_IncRef",
    "_PyDict_GetItem_KnownHash",
)
_DICT_FLAG = 1 << 29
_DICT_TABLE_WORD = 4  # it is only prefetched, so being wrong would only be slower
UNCHECKED = -3  # in the place of an address: the row has no native record


class Types(IntEnum):
    """The addresses of Python objects, and where a DTensor keeps its shard and its spec. 0 until one has been seen."""

    NONE, TENSOR, PARAMETER, DTENSOR, LOCAL_SLOT, SPEC_SLOT = range(6)


class Context(IntEnum):
    """The words of one guard. The queue has, for each row to check, its weight, its state tensors and its gradient."""

    TYPES, INDICES, RECORDS, ADDRESSES, KEYS, QUEUED_ROWS, QUEUE, UNUSUAL, COUNTERS = range(9)  # addresses of arrays
    ROWS, KEY_COUNT, ALL_KEY_COUNT, QUEUED, PRESENT, COUNTER_COUNT = range(9, 15)


class Head(IntEnum):
    """The start of a record: what a gradient that can be read in place is like."""

    GRAD_DTYPE = 0
    GRAD_ITEM_SIZE = 1  # 0 if none can
    GRAD_SPEC = 2  # of a DTensor: one that Python has found to be its parameter's


def most_facts(offsets: Offsets) -> int:
    """Returns the most words that one tensor takes in a record."""
    return 5 + (offsets.nbytes + 1 - offsets.data) + 2 * INLINE_DIMS


class _Generator:
    def __init__(self, offsets: Offsets) -> None:
        self.module = ir.Module("guard")
        self._at = offsets
        self._define_record(self._define_facts(compares=False))
        self._define_check(self._define_list_state(), self._define_facts(compares=True), self._define_gradient())
        self._define_bump()
        self._define_read_gradients()
        self._define_same_items()

    @staticmethod
    def _is_plain_type(types: Word, item: Word) -> Word:
        return (item[TYPE_WORD] == types[Types.TENSOR]) | (item[TYPE_WORD] == types[Types.PARAMETER])

    def _return_unless_tensor(self, code: Function, types: Word, item: Word, result: int) -> None:
        with code.when(self._is_plain_type(types, item) == 0):
            code.return_if(code.call("PyType_IsSubtype", item[TYPE_WORD], types[Types.TENSOR]).int32() == 0, result)

    @staticmethod
    def _local(code: Function, types: Word, tensor: Word) -> Word:
        cell = code.stack(1)
        cell[0] = tensor
        with code.when(tensor[TYPE_WORD] == types[Types.DTENSOR]):
            shard = tensor[types[Types.LOCAL_SLOT]]
            cell[0] = code.select(shard, shard, types[Types.NONE])
        return cell[0]

    def _is_unusual(self, inside: Word) -> Word:
        at = self._at
        keys = inside[at.keys] & ~torch_compat.PLAIN_KEYS
        return keys | (inside[at.dim] > INLINE_DIMS) | (inside[at.storage] == 0)

    def _fetch_ahead(self, code: Function, types: Word, item_at: Callable[[int], Word]) -> None:
        """Prefetches later tensors. Each is three dependent cache misses: its object, implementation and storage."""
        far, middle, near = map(item_at, (12, 6, 3))
        code.prefetch(far + 8 * self._at.handle)
        for item in (middle, near):
            tensor = self._local(code, types, item)
            with code.when(self._is_plain_type(types, tensor)):
                inside = tensor[self._at.handle]
                if item is near:
                    code.prefetch(*(inside[self._at.storage] + 8 * word for word in (self._at.data, self._at.nbytes)))
                else:
                    code.prefetch(*(inside + offset for offset in (0, 64, 128, 8 * self._at.keys)))

    def _define_facts(self, compares: bool) -> Function:
        """Writes a tensor's facts at an address, or compares them. Returns their end, or 0 if that fails."""
        code = Function(self.module, "compare" if compares else "write", 3, "alwaysinline")
        at = self._at
        types, item, cells = code.args
        tensor = self._local(code, types, item)
        self._return_unless_tensor(code, types, tensor, 0)
        inside = tensor[at.handle]
        code.return_if(self._is_unusual(inside))
        dim = inside[at.dim]
        difference = code.stack(1)
        difference[0] = 0

        def note(index: Word | int, fact: Word) -> None:
            if compares:
                difference[0] = difference[0] | (cells[index] ^ fact)
            else:
                cells[index] = fact

        wrapper = code.select(tensor == item, 0, item)
        facts = [dim, wrapper, inside[at.keys], inside[at.offset], inside[at.kind] & (DTYPE_BITS | DEVICE_BITS)]
        facts += [inside[at.storage][word] for word in range(at.data, at.nbytes + 1)]
        for index, fact in enumerate(facts):
            note(index, fact)
        with code.loop(0, dim) as axis:
            note(axis * 2 + len(facts), inside[axis + at.sizes])
            note(axis * 2 + len(facts) + 1, inside[axis + at.strides])
        code.return_(code.select(difference[0], 0, cells + (dim * 2 + len(facts)) * 8))
        return code

    def _define_record(self, write: Function) -> None:
        code = Function(self.module, "record", 3, exported=True)
        types, tensors, first_cell = code.args
        cursor = code.stack(1)
        cursor[0] = first_cell
        with code.loop(0, code.call("PyList_Size", tensors)) as index:
            cursor[0] = code.call(write, types, code.call("PyList_GetItem", tensors, index), cursor[0])
            code.return_if(cursor[0] == 0)
        code.return_(1)

    def _find_entry(self, code: Function, types: Word, state: Word, key: Word) -> Word:
        entry = code.stack(1)
        # A tensor's hash is its address, but finding that out would run Python code.
        hash_is_known = self._is_plain_type(types, key) | (key[TYPE_WORD] == types[Types.DTENSOR])
        with code.when(hash_is_known):
            entry[0] = code.call("_PyDict_GetItem_KnownHash", state, key, key)
        with code.when(hash_is_known == 0):
            entry[0] = code.call("PyDict_GetItemWithError", state, key)
        return entry[0]

    def _define_list_state(self) -> Function:
        """Lists an entry's tensors at an address, and fetches a later entry. Returns whether it has the right keys."""
        code = Function(self.module, "list_state", 4, "alwaysinline")
        context, entry, later, cells = code.args
        keys, count = context[Context.KEYS], context[Context.KEY_COUNT]
        code.return_if(entry == 0, count == 0)
        code.return_if((code.call("PyType_GetFlags", entry[TYPE_WORD]) & _DICT_FLAG) == 0, count == 0)
        with code.when(later), code.when(later[TYPE_WORD] == entry[TYPE_WORD]):
            code.prefetch(*(later[_DICT_TABLE_WORD] + line for line in (0, 64, 128)))
        with code.loop(0, count) as index:
            cells[index] = code.call("PyDict_GetItemWithError", entry, keys[index])
            code.return_if(cells[index] == 0)
        with (
            code.when(code.call("PyDict_Size", entry) > count),
            code.loop(count, context[Context.ALL_KEY_COUNT]) as index,
        ):
            code.return_if(code.call("PyDict_GetItemWithError", entry, keys[index]))
        code.return_(1)
        return code

    def _define_gradient(self) -> Function:
        """Defines `gradient_address`, for a parameter that has just been found unchanged."""
        code = Function(self.module, "gradient", 4, "alwaysinline")
        at = self._at
        types, weight, grad, head = code.args
        sharded = weight[TYPE_WORD] == types[Types.DTENSOR]
        item_size = head[Head.GRAD_ITEM_SIZE]
        code.return_if((item_size == 0) | (sharded != (grad[TYPE_WORD] == types[Types.DTENSOR])), IRREGULAR)
        with code.when(sharded):
            code.return_if(grad[types[Types.SPEC_SLOT]] != head[Head.GRAD_SPEC], IRREGULAR)
        local_grad = self._local(code, types, grad)
        self._return_unless_tensor(code, types, local_grad, IRREGULAR)
        p, g = self._local(code, types, weight)[at.handle], local_grad[at.handle]
        kind = (p[at.kind] & DEVICE_BITS) | head[Head.GRAD_DTYPE]
        other_kind = (g[at.kind] & (DTYPE_BITS | DEVICE_BITS)) != kind
        code.return_if(self._is_unusual(g) | other_kind | (g[at.dim] != p[at.dim]), IRREGULAR)
        numel, storage = g[at.numel], g[at.storage]
        with code.loop(0, g[at.dim]) as axis:
            size = g[axis + at.sizes]
            reordered = (numel != 0) & (size != 1) & (g[axis + at.strides] != p[axis + at.strides])
            code.return_if((size != p[axis + at.sizes]) | reordered, IRREGULAR)
        code.return_if(numel == 0, NO_ADDRESS)
        code.return_if(((g[at.offset] + numel) * item_size > storage[at.nbytes]) | (storage[at.data] == 0), IRREGULAR)
        code.return_(storage[at.data] + g[at.offset] * item_size)
        return code

    def _list_counters(self, code: Function, context: Word, tensor: Word) -> None:
        """Notes a tensor's version counter for `bump`, while the tensor is in the cache. A DTensor has two."""
        types = context[Context.TYPES]

        def add(each: Word) -> None:
            counter, count = each[self._at.handle][self._at.counter], context[Context.COUNTER_COUNT]
            with code.when(counter):  # an inference tensor has none
                context[Context.COUNTERS][count], context[Context.COUNTER_COUNT] = counter, count + 1

        add(tensor)
        with code.when(tensor[TYPE_WORD] == types[Types.DTENSOR]):
            add(self._local(code, types, tensor))

    def _define_check(self, list_state: Function, compare: Function, gradient: Function) -> None:
        """Fills in the addresses. Lists the rows that Python must look at in UNUSUAL, and returns how many there are.

        It finds the entries, then their tensors, and then compares those, so that each loop can fetch memory ahead.
        """
        code = Function(self.module, "check", 5, exported=True)
        context, weights, grads, state, keys = code.args
        types, addresses, records = context[Context.TYPES], context[Context.ADDRESSES], context[Context.RECORDS]
        queue, width = context[Context.QUEUE], context[Context.KEY_COUNT] + 2
        context[Context.QUEUED] = context[Context.PRESENT] = context[Context.COUNTER_COUNT] = 0
        with code.loop(0, context[Context.ROWS]) as row:
            index = context[Context.INDICES][row]
            grad = code.call("PyList_GetItem", grads, index)
            addresses[row] = ABSENT
            with code.when(grad != types[Types.NONE]):
                context[Context.PRESENT] = context[Context.PRESENT] + 1
                addresses[row] = code.select(records[row], CHANGED, UNCHECKED)
                with code.when(records[row]):
                    queued = context[Context.QUEUED]
                    entry = self._find_entry(code, types, state, code.call("PyList_GetItem", keys, index))
                    code.prefetch(entry, entry + 8 * _DICT_TABLE_WORD)
                    queue[queued * width], queue[queued * width + width - 1] = entry, grad
                    context[Context.QUEUED_ROWS][queued], context[Context.QUEUED] = row, queued + 1

        found = context[Context.QUEUED]
        context[Context.QUEUED] = 0
        with code.loop(0, found) as place:  # which closes the gaps of rows whose entries have changed
            row, queued = context[Context.QUEUED_ROWS][place], context[Context.QUEUED]
            entry, grad, cells = queue[place * width], queue[place * width + width - 1], queue + queued * width * 8
            later = queue[code.minimum(place + 6, found - 1) * width]
            with code.when(code.call(list_state, context, entry, later, cells + 8)):
                cells[0], cells[width - 1] = code.call("PyList_GetItem", weights, context[Context.INDICES][row]), grad
                context[Context.QUEUED_ROWS][queued], context[Context.QUEUED] = row, queued + 1

        queued = context[Context.QUEUED]
        cursor = code.stack(1)
        with code.loop(0, queued) as place:
            row, first = context[Context.QUEUED_ROWS][place], place * width
            upcoming = records[context[Context.QUEUED_ROWS][code.minimum(place + 2, queued - 1)]]
            code.prefetch(*(upcoming + line for line in range(0, 512, 64)))
            cursor[0] = records[row] + 8 * len(Head)
            with code.loop(first, first + width) as at:
                self._fetch_ahead(code, types, lambda ahead: queue[code.minimum(at + ahead, queued * width - 1)])
                with code.when((cursor[0] != 0) & (at < first + width - 1)):
                    cursor[0] = code.call(compare, types, queue[at], cursor[0])
                    with code.when(cursor[0]):
                        self._list_counters(code, context, queue[at])
            with code.when(cursor[0]):
                addresses[row] = code.call(gradient, types, queue[first], queue[first + width - 1], records[row])

        unusual = code.stack(1)
        unusual[0] = 0
        with code.loop(0, context[Context.ROWS]) as row, code.when(addresses[row] < 0):
            context[Context.UNUSUAL][unusual[0]], unusual[0] = row, unusual[0] + 1
        code.return_(unusual[0])

    def _define_bump(self) -> None:
        """Adds 1 to the version of each tensor that the last check found unchanged."""
        code = Function(self.module, "bump", 1, exported=True)
        (context,) = code.args
        counters, count = context[Context.COUNTERS], context[Context.COUNTER_COUNT]
        with code.loop(0, count) as index:
            code.prefetch(counters[code.minimum(index + 24, count - 1)] + 8 * self._at.version)
            # This is not atomic, which would take longer than all the rest. A lost race still changes the version.
            version = counters[index] + 8 * self._at.version
            code.store(version, code.builder.add(code.load(version, I32), I32(1)))
        code.return_()

    def _define_read_gradients(self) -> None:
        """Puts each parameter's `.grad` in a list as long as theirs. Returns 0 if a subclass might override that."""
        code = Function(self.module, "read_gradients", 3, exported=True)
        at = self._at
        types, params, grads = code.args
        count = code.call("PyList_Size", params)

        def param_at(index: Word) -> Word:
            return code.call("PyList_GetItem", params, code.minimum(index, count - 1))

        with code.loop(0, count) as index:
            param = param_at(index)
            code.prefetch(param_at(index + 8))
            code.return_if((self._is_plain_type(types, param) | (param[TYPE_WORD] == types[Types.DTENSOR])) == 0)
            code.prefetch(param[at.handle] + 8 * at.autograd)
        with code.loop(0, count) as index:
            autograd, near, far = (param_at(index + ahead)[at.handle][at.autograd] for ahead in (0, 4, 8))
            code.prefetch(far + 8 * at.grad)
            with code.when(near):
                code.prefetch(near[at.grad], near[at.grad] + 64)
            with code.when(autograd):
                grad = code.call(torch_compat.WRAP_SYMBOL, autograd + 8 * at.grad)
                code.return_if(grad == 0)
                code.call("PyList_SetItem", grads, index, grad)
            with code.when(autograd == 0):
                code.call("Py_IncRef", types[Types.NONE])
                code.call("PyList_SetItem", grads, index, types[Types.NONE])
        code.return_(1)

    def _define_same_items(self) -> None:
        """Compares a list of dicts with a record: their number and type, then each one's size, keys and values.

        A value of 0 in the record stands for any.
        """
        code = Function(self.module, "same_items", 2, exported=True)
        dicts, record = code.args
        cursor, position, key, value = (code.stack(1) for _ in range(4))
        code.return_if(code.call("PyList_Size", dicts) != record[0])
        cursor[0] = record + 16
        with code.loop(0, record[0]) as index:
            each, size, items = code.call("PyList_GetItem", dicts, index), cursor[0][0], cursor[0] + 8
            code.return_if(each[TYPE_WORD] != record[1])
            code.return_if(code.call("PyDict_Size", each) != size)
            position[0], cursor[0] = 0, items + size * 16
            with code.loop(0, size) as place:
                code.call("PyDict_Next", each, position, key, value)
                wanted = items + place * 16
                code.return_if((key[0] != wanted[0]) | ((wanted[1] != 0) & (value[0] != wanted[1])))
        code.return_(1)


def generate(offsets: Offsets) -> str:
    return str(_Generator(offsets).module)
