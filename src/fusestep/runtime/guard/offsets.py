"""Where torch keeps a tensor's facts in memory.

That is private, so nothing is assumed: each place is found by searching sample tensors for values that the Python
accessors give. `native.py` then tries the result against those accessors before it relies on it.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusestep import torch_compat

TYPE_WORD = 1  # of any Python object
INLINE_DIMS = 5  # sizes and strides of more dimensions are kept elsewhere
DTYPE_BITS, DEVICE_BITS = 0xFFFF, 0xFFFF_0000
_IMPLEMENTATION_WORDS = 26  # the most that torch lets a TensorImpl grow to
_POINTER_WORDS = 8  # at its start. Later ones have padding, whose contents would mislead a search
_STORAGE_WORDS, _AUTOGRAD_WORDS, _COUNTER_WORDS = 10, 12, 3


class Offsets(NamedTuple):
    """Indices of 64-bit words."""

    handle: int  # in the Python object; it points to the implementation
    storage: int  # this one and those up to `counter` are in the implementation
    dim: int
    sizes: int
    strides: int
    offset: int
    numel: int
    kind: int  # the dtype and the device
    keys: int
    autograd: int
    counter: int  # of versions
    grad: int  # in what `autograd` points to
    version: int  # in the counter; it is the low half of this word
    data: int  # this one and the next are in the storage; between them lies what tells a lazy clone
    nbytes: int


def _word(address: int, index: int) -> int:
    return ctypes.c_uint64.from_address(address + 8 * index).value


def _find(samples: Sequence[Any], where: Callable[[Any], int], length: int, what: Callable[[Any], int]) -> int:
    for index in range(length):
        if all(_word(where(sample), index) == what(sample) for sample in samples):
            return index
    raise LookupError


def _samples() -> list[Tensor]:
    a = torch.zeros(4000, dtype=torch.float32, device="cpu").as_strided((3, 7), (101, 11), 23)
    b = torch.zeros(9000, dtype=torch.float64, device="cpu").as_strided((6, 4, 9, 2, 8), (13, 17, 19, 29, 31), 37)
    return [a, torch.nn.Parameter(b)]


def _storage_address(tensor: Tensor) -> int:
    return torch_compat.implementation_address(tensor.untyped_storage())


def _first_words(tensor: Tensor) -> list[int]:
    return [_word(torch_compat.implementation_address(tensor), index) for index in range(_POINTER_WORDS)]


def _only(indices: list[int]) -> int:
    if len(indices) != 1:
        raise LookupError
    return indices[0]


def _find_gradient() -> tuple[int, int]:
    """Finds `autograd`, which is null until a tensor needs it, and `grad`."""
    sample = torch.zeros(3, dtype=torch.float32, device="cpu")
    grads, before = [torch.zeros_like(sample) for _ in range(3)], _first_words(sample)
    sample.grad = grads[0]
    after = _first_words(sample)
    autograd = _only([index for index in range(_POINTER_WORDS) if after[index] and not before[index]])

    def with_gradient(grad: Tensor) -> int:
        sample.grad = grad
        return after[autograd]

    # It tries several in turn, because a word that is not initialised may hold any one's address.
    return autograd, _find(grads, with_gradient, _AUTOGRAD_WORDS, torch_compat.implementation_address)


def _find_version() -> tuple[int, int]:
    """Finds `counter`, which `detach()` shares and `.data` does not, and `version`."""
    sample = torch.zeros(3, dtype=torch.float32, device="cpu")
    sharing, separate = sample.detach(), sample.data
    own, shared, other = map(_first_words, (sample, sharing, separate))
    counter = _only([index for index in range(_POINTER_WORDS) if own[index] == shared[index] != other[index]])
    torch.autograd.graph.increment_version([sample] * 77)
    halves = (_word(own[counter], index) & 0xFFFF_FFFF for index in range(_COUNTER_WORDS))
    return counter, _only([index for index, half in enumerate(halves) if half == torch_compat.version(sample)])


@cache
@torch.inference_mode(False)
def find_offsets() -> Offsets | None:
    if sys.implementation.name != "cpython" or ctypes.sizeof(ctypes.c_void_p) != 8:
        return None
    samples = _samples()

    def inside(what: Callable[[Tensor], int]) -> int:
        return _find(samples, torch_compat.implementation_address, _IMPLEMENTATION_WORDS, what)

    try:
        if _find(samples, id, TYPE_WORD + 1, lambda sample: id(type(sample))) != TYPE_WORD:
            return None
        (autograd, grad), (counter, version) = _find_gradient(), _find_version()
        found = Offsets(
            handle=_find(samples, id, Tensor.__basicsize__ // 8, torch_compat.implementation_address),
            storage=inside(_storage_address),
            dim=inside(Tensor.dim),
            sizes=inside(lambda sample: sample.shape[0]),
            strides=inside(lambda sample: sample.stride(0)),
            offset=inside(lambda sample: int(sample.storage_offset())),
            numel=inside(Tensor.numel),
            kind=inside(Tensor.numel) + 1,
            keys=inside(torch_compat.dispatch_keys),
            autograd=autograd,
            counter=counter,
            grad=grad,
            version=version,
            data=_find(samples, _storage_address, _STORAGE_WORDS, lambda sample: sample.untyped_storage().data_ptr()),
            nbytes=_find(samples, _storage_address, _STORAGE_WORDS, lambda sample: sample.untyped_storage().nbytes()),
        )
    except LookupError:
        return None
    widest = torch_compat.implementation_address(samples[1])
    arrays = [tuple(_word(widest, at + dim) for dim in range(INLINE_DIMS)) for at in (found.sizes, found.strides)]
    kinds = [kind_word(found, sample) for sample in samples]
    # A CPU is device type 0 with index -1.
    kinds_fit = kinds[0] != kinds[1] and {kind & DEVICE_BITS for kind in kinds} == {0xFF00_0000}
    arrays_fit = arrays == [samples[1].shape, samples[1].stride()]
    return found if arrays_fit and kinds_fit and found.data < found.nbytes else None


def kind_word(offsets: Offsets, tensor: Tensor) -> int:
    return _word(torch_compat.implementation_address(tensor), offsets.kind) & (DTYPE_BITS | DEVICE_BITS)


def find_slot(instance: object, name: str) -> int | None:
    """Finds the word in which instances of this type keep an attribute, if it is one of their `__slots__`."""
    try:
        return _find([instance], id, type(instance).__basicsize__ // 8, lambda each: id(getattr(each, name)))
    except LookupError:
        return None
