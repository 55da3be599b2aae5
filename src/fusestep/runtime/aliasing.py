"""Orders the updates of tensors that share memory, so that they never race."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor

from fusestep import torch_compat
from fusestep.state.layout import extent, is_dense


class SelfOverlapError(Exception):
    """Two tensors of one update share memory. Its argument is that update's position."""


def _start(tensor: Tensor) -> int:
    if tensor.is_mps:  # its data pointer is a buffer object's, plus the offset
        return (tensor.untyped_storage().data_ptr() << 64) + int(tensor.storage_offset()) * tensor.itemsize
    return tensor.data_ptr()


def waves(updates: Sequence[Sequence[Tensor]]) -> list[int]:
    """Given what each update writes, numbers them so that each comes after the earlier ones that it overlaps."""
    spans = []
    for position, tensors in enumerate(updates):
        for tensor in tensors:
            if torch_compat.has_memory(tensor) and (size := extent(tensor)):
                spans.append((start := _start(tensor), start + size, position, tensor))
    spans.sort(key=lambda span: span[0])

    earlier: dict[int, set[int]] = defaultdict(set)
    unfinished: list[tuple[int, int, Tensor]] = []
    for start, end, position, tensor in spans:
        unfinished = [span for span in unfinished if span[0] > start]
        for _, other, other_tensor in unfinished:
            if other_tensor.device != tensor.device:
                continue
            if other != position:
                earlier[max(position, other)].add(min(position, other))
            elif (is_dense(tensor) and is_dense(other_tensor)) or _start(other_tensor) == start:
                raise SelfOverlapError(position)
        unfinished.append((end, position, tensor))

    numbers = [0] * len(updates)
    for position in sorted(earlier):
        numbers[position] = 1 + max(numbers[other] for other in earlier[position])
    return numbers
