"""Sends each rank's updated part of the weights to all the others."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fusestep.backends import compat
from fusestep.distributed.parts import Part

_BUCKET_BYTES = 2**25
_IN_PLACE_BYTES = 2**20  # from here on, a collective of its own costs less than packing and unpacking


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)


def gather_weights(parts: Sequence[Part], group: Any) -> None:
    gloo = "gloo" in str(dist.get_backend(group))
    waiting = []
    buckets: dict[object, list[Part]] = defaultdict(list)
    sizes: dict[object, int] = defaultdict(int)
    for part in parts:
        whole = part.param.detach()
        if part.dim is None or not whole.numel():
            continue
        in_place = whole.nbytes >= _IN_PLACE_BYTES and part.dim == 0 and whole.is_contiguous()
        if in_place and gloo:  # its all-gather copies everything twice, and its broadcast does not
            for rank in range(part.ranks):
                if (piece := part.of(whole, rank)).numel():
                    waiting.append(dist.broadcast(_bytes(piece), group=group, group_src=rank, async_op=True))
        elif in_place and part.width * part.ranks == whole.numel():
            compat.all_gather_flat(_bytes(whole), _bytes(part.of(whole)), group)
        else:
            kind = (whole.device, whole.dtype)
            buckets[kind].append(part)
            sizes[kind] += whole.nbytes
            if sizes[kind] >= _BUCKET_BYTES:
                _gather_packed(buckets.pop(kind), group)
                sizes[kind] = 0
    for bucket in buckets.values():
        _gather_packed(bucket, group)
    for handle in waiting:
        handle.wait()


def _gather_packed(parts: Sequence[Part], group: Any) -> None:
    widths, first = [part.width for part in parts], parts[0]
    table = torch.empty(first.ranks, sum(widths), dtype=first.param.dtype, device=first.param.device)
    own = torch.zeros_like(table[0])
    cells = [part.on_wire(cell) for part, cell in zip(parts, own.split(widths), strict=True)]
    compat.copy_each(cells, [compat.local(part.shard) for part in parts])
    compat.all_gather_flat(_bytes(table), _bytes(own), group)
    for part, columns in zip(parts, table.split(widths, dim=1), strict=True):
        for target, source in part.pair_up(part.param.detach(), columns):
            target.copy_(source)
