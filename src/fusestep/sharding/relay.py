"""An all-to-all among the ranks of a mesh that has no process group of its own.

Sends in pairs would go through the default group, whose first NCCL call must be made by all its ranks.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fusestep.sharding.groups import ranks_of

Ends = tuple[int, int]  # a message's sender and receiver


def relay(mesh: Any, sent: Sequence[Tensor], sizes: Mapping[Ends, int]) -> list[Tensor]:
    """Sends a vector to each of `ranks_of(mesh)`, and returns one from each. `sizes` lists all ranks' messages.

    A message moves along each dimension of the mesh in turn, to its receiver's coordinate in that dimension.
    """
    rank, ranks = dist.get_rank(), ranks_of(mesh)
    places = dict(zip(mesh.mesh.flatten().tolist(), itertools.product(*map(range, mesh.shape)), strict=True))

    def passing(start: int, end: int, dim: int) -> list[Ends]:
        """Lists the messages that go from `start` to `end` along a dimension."""
        senders = [each for each in ranks if places[each][dim:] == places[start][dim:]]
        receivers = [each for each in ranks if places[each][: dim + 1] == places[end][: dim + 1]]
        return list(itertools.product(senders, receivers))

    def sizes_of(messages: list[Ends]) -> list[int]:
        return [sizes.get(ends, 0) for ends in messages]

    held = {(rank, receiver): message for receiver, message in zip(ranks, sent, strict=True)}
    for dim, group in enumerate(mesh.get_all_groups()):
        if len(peers := dist.get_process_group_ranks(group)) == 1:
            continue
        leaving, arriving = [passing(rank, peer, dim) for peer in peers], [passing(peer, rank, dim) for peer in peers]
        leaving_sizes = [sum(sizes_of(messages)) for messages in leaving]
        arriving_sizes = [sum(sizes_of(messages)) for messages in arriving]
        outgoing = torch.cat([held.pop(ends) for ends in itertools.chain(*leaving)])
        incoming = outgoing.new_empty(sum(arriving_sizes))
        dist.all_to_all_single(incoming, outgoing, arriving_sizes, leaving_sizes, group=group)
        arrived = list(itertools.chain(*arriving))
        held = dict(zip(arrived, incoming.split(sizes_of(arrived)), strict=True))
    return [held[sender, rank] for sender in ranks]
