"""Sends each rank's updated shard of the weights to all the others."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fusestep import torch_compat
from fusestep.sharding.groups import transport
from fusestep.sharding.parameters import ParamShard

_BUCKET_BYTES = 2**25
_GLOO_BUCKET_BYTES = 2**22  # small enough to be packed and unpacked in the cache, while others are being sent
_IN_PLACE_BYTES = 2**20  # from here on, a collective of its own costs less than packing and unpacking
_MOST_IN_FLIGHT = 4


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)


class _Gather:
    def __init__(self, group: Any, device_type: str) -> None:
        self._group, self.gloo = group, transport(group, device_type) == "gloo"
        self._in_flight: deque[tuple[list[Any], Sequence[ParamShard], Tensor]] = deque()

    def _start(self, wholes: Sequence[tuple[Tensor, Sequence[Tensor]]]) -> list[Any]:
        """Starts gathering the tensors, of which each comes with one piece for each rank."""
        if not self.gloo:
            for whole, pieces in wholes:
                torch_compat.all_gather_flat(_bytes(whole), _bytes(pieces[self._group.rank()]), self._group)
            return []
        # gloo's all-gather copies everything twice. Its broadcast does not, and is fastest one sender at a time.
        sends = [(rank, pieces[rank]) for rank in range(self._group.size()) for _, pieces in wholes]
        broadcast = partial(dist.broadcast, group=self._group, async_op=True)
        return [broadcast(_bytes(piece), group_src=rank) for rank, piece in sends if piece.numel()]

    def suits_in_place(self, shard: ParamShard) -> bool:
        """Tells whether it is large, and its ranks' shards lie one after another. Only gloo takes uneven ones."""
        param = shard.param
        if shard.dim != 0 or not param.is_contiguous() or param.nbytes < _IN_PLACE_BYTES:
            return False
        return self.gloo or shard.width * shard.ranks == param.numel()

    def in_place(self, shards: Sequence[ParamShard]) -> None:
        """Gathers straight into the parameters, and waits."""
        wholes = []
        for shard in shards:
            whole = shard.param.detach()
            wholes.append((whole, [shard.of(whole, rank) for rank in range(shard.ranks)]))
        for handle in self._start(wholes):
            handle.wait()

    def packed(self, shards: Sequence[ParamShard]) -> None:
        """Starts gathering the shards in one table, with a row for each rank."""
        self.finish(leaving=_MOST_IN_FLIGHT - 1)
        widths, first = [shard.width for shard in shards], shards[0]
        table = torch.empty(first.ranks, sum(widths), dtype=first.param.dtype, device=first.param.device)
        cells = [shard.in_row(cell) for shard, cell in zip(shards, table[first.rank].split(widths), strict=True)]
        torch_compat.copy_each(cells, [torch_compat.local(shard.weights) for shard in shards])
        self._in_flight.append((self._start([(table, table.unbind())]), shards, table))

    def finish(self, leaving: int = 0) -> None:
        """Waits for all the tables but the `leaving` newest, and copies them into the parameters."""
        while len(self._in_flight) > leaving:
            handles, shards, table = self._in_flight.popleft()
            for handle in handles:
                handle.wait()
            for shard, columns in zip(shards, table.split([shard.width for shard in shards], 1), strict=True):
                for target, source in shard.pair_up(shard.param.detach(), columns):
                    target.copy_(source)


def gather_weights(shards: Sequence[ParamShard], group: Any) -> None:
    by_kind = defaultdict(list)
    for shard in shards:
        if shard.dim is not None and shard.param.numel():
            by_kind[shard.param.device.type].append(shard)
    for device_type, alike in by_kind.items():
        _gather_alike(alike, _Gather(group, device_type))


def _gather_alike(shards: Sequence[ParamShard], gather: _Gather) -> None:
    large = []
    buckets: dict[object, list[ParamShard]] = defaultdict(list)
    sizes: dict[object, int] = defaultdict(int)
    for shard in shards:
        if gather.suits_in_place(shard):
            large.append(shard)
            continue
        kind = (shard.param.device, shard.param.dtype)
        buckets[kind].append(shard)
        sizes[kind] += shard.param.nbytes
        if sizes[kind] >= (_GLOO_BUCKET_BYTES if gather.gloo else _BUCKET_BYTES):
            gather.packed(buckets.pop(kind))
            sizes[kind] = 0
    for bucket in buckets.values():
        gather.packed(bucket)
    gather.in_place(large)
    gather.finish()
