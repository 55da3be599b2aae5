"""Sends each rank's updated part of the weights to all the others."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fusestep import torch_compat
from fusestep.sharding.placements import transport
from fusestep.zero.parts import Part

_BUCKET_BYTES = 2**25
_GLOO_BUCKET_BYTES = 2**22  # small enough to be packed and unpacked in the cache, while others are on the wire
_IN_PLACE_BYTES = 2**20  # from here on, a collective of its own costs less than packing and unpacking
_MOST_IN_FLIGHT = 4


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)


class _Gather:
    def __init__(self, group: Any, device_type: str) -> None:
        self._group, self.gloo = group, transport(group, device_type) == "gloo"
        self._in_flight: deque[tuple[list[Any], Sequence[Part], Tensor]] = deque()

    def _start(self, wholes: Sequence[tuple[Tensor, Sequence[Tensor]]]) -> list[Any]:
        """Each tensor comes with its pieces, one for each rank."""
        if not self.gloo:
            for whole, pieces in wholes:
                torch_compat.all_gather_flat(_bytes(whole), _bytes(pieces[self._group.rank()]), self._group)
            return []
        # gloo's all-gather copies everything twice. Its broadcast does not, and is fastest one sender at a time.
        sends = [(rank, pieces[rank]) for rank in range(self._group.size()) for _, pieces in wholes]
        broadcast = partial(dist.broadcast, group=self._group, async_op=True)
        return [broadcast(_bytes(piece), group_src=rank) for rank, piece in sends if piece.numel()]

    def in_place(self, parts: Sequence[Part]) -> None:
        wholes = [(part, part.param.detach()) for part in parts]
        for handle in self._start([(whole, [part.of(whole, k) for k in range(part.ranks)]) for part, whole in wholes]):
            handle.wait()

    def packed(self, parts: Sequence[Part]) -> None:
        self.finish(leaving=_MOST_IN_FLIGHT - 1)
        widths, first = [part.width for part in parts], parts[0]
        table = torch.empty(first.ranks, sum(widths), dtype=first.param.dtype, device=first.param.device)
        cells = [part.on_wire(cell) for part, cell in zip(parts, table[first.rank].split(widths), strict=True)]
        torch_compat.copy_each(cells, [torch_compat.local(part.shard) for part in parts])
        self._in_flight.append((self._start([(table, table.unbind())]), parts, table))

    def finish(self, leaving: int = 0) -> None:
        while len(self._in_flight) > leaving:
            handles, parts, table = self._in_flight.popleft()
            for handle in handles:
                handle.wait()
            for part, columns in zip(parts, table.split([part.width for part in parts], 1), strict=True):
                for target, source in part.pair_up(part.param.detach(), columns):
                    target.copy_(source)


def gather_weights(parts: Sequence[Part], group: Any) -> None:
    by_kind = defaultdict(list)
    for part in parts:
        if part.dim is not None and part.param.numel():
            by_kind[part.param.device.type].append(part)
    for device_type, alike in by_kind.items():
        _gather_alike(alike, _Gather(group, device_type))


def _gather_alike(parts: Sequence[Part], gather: _Gather) -> None:
    large = []
    buckets: dict[object, list[Part]] = defaultdict(list)
    sizes: dict[object, int] = defaultdict(int)
    for part in parts:
        param = part.param
        in_one_piece = part.dim == 0 and param.is_contiguous()
        if (
            in_one_piece
            and param.nbytes >= _IN_PLACE_BYTES
            and (gather.gloo or part.width * part.ranks == param.numel())
        ):
            large.append(part)
            continue
        kind = (param.device, param.dtype)
        buckets[kind].append(part)
        sizes[kind] += param.nbytes
        if sizes[kind] >= (_GLOO_BUCKET_BYTES if gather.gloo else _BUCKET_BYTES):
            gather.packed(buckets.pop(kind))
            sizes[kind] = 0
    for bucket in buckets.values():
        gather.packed(bucket)
    gather.in_place(large)
    gather.finish()
