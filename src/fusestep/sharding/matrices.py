"""Brings each sharded matrix whole to one rank, and its result back, in an all-to-all for a whole bucket."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fusestep import torch_compat
from fusestep.sharding.groups import failing_together, group_of, groups_of, ranks_of, transport
from fusestep.sharding.placements import Box, Shape, Sharding
from fusestep.sharding.relay import relay


class ShardedMatrices(NamedTuple):
    """One parameter's matrices."""

    sharding: Sharding
    shape: Shape
    matrix_shape: tuple[int, int]
    batch_key: object  # equal for those that can share a batch
    stack_dims: int  # the leading dimensions, which count the matrices
    offset: int  # of this rank's shard in the scratch memory
    owner: int | None  # the rank that must have them all, because their state is there


class _Matrix(NamedTuple):
    param: int  # its place among those of the exchange
    owner: int | None
    batch_key: object
    matrix_shape: tuple[int, int]
    shape: Shape  # before it is flattened to rows and columns
    pieces: dict[int, Box]  # by rank; those that hold nothing are left out
    offset: int  # of this rank's piece

    @property
    def cost(self) -> int:
        return math.prod(self.matrix_shape) * min(self.matrix_shape)


def _matrices(place: int, param: ShardedMatrices, peers: Sequence[int]) -> Iterator[_Matrix]:
    """Yields each of the parameter's matrices. Ranks are counted by their place in `peers`."""
    rank = peers.index(dist.get_rank())
    owner = None if param.owner is None else peers.index(param.owner)
    dims, offset = param.stack_dims, param.offset
    boxes = {peers.index(peer): box for peer, box in param.sharding.boxes(param.shape).items() if box.numel}
    for index in itertools.product(*map(range, param.shape[:dims])):
        pieces = {
            holder: Box(box.sizes[dims:], box.offsets[dims:])
            for holder, box in boxes.items()
            if all(0 <= at - start < size for at, size, start in zip(index, box.sizes, box.offsets, strict=False))
        }
        yield _Matrix(place, owner, param.batch_key, param.matrix_shape, param.shape[dims:], pieces, offset)
        if rank in pieces:
            offset += pieces[rank].numel


def _owners(matrices: Sequence[_Matrix], ranks: int) -> list[int]:
    """Returns the rank that works on each matrix.

    Those with no owner yet go, the costliest first, to the least loaded rank, or of those to the one that holds most.
    """
    loads, owners = [0] * ranks, [0] * len(matrices)
    for index in sorted(range(len(matrices)), key=lambda index: -matrices[index].cost):
        held = {rank: piece.numel for rank, piece in matrices[index].pieces.items()}
        if (owner := matrices[index].owner) is None:
            owner = min(range(ranks), key=lambda rank: (loads[rank], -held.get(rank, 0)))
        owners[index] = owner
        loads[owner] += matrices[index].cost
    return owners


class _Route:
    """The pieces that travel between holders and owners, as this rank sees them, by the rank at the other end."""

    def __init__(self, ranks: int) -> None:
        self.held: list[list[slice]] = [[] for _ in range(ranks)]  # of the scratch memory
        self.owned: list[list[tuple[int, Box]]] = [[] for _ in range(ranks)]  # of this rank's whole matrices
        self.elements = Counter[tuple[int, int]]()  # by sender and receiver, for all ranks


class _Message:
    """One buffer for the pieces that go to, or come from, all ranks. It has bits: results may be of another dtype."""

    def __init__(self, by_rank: list[list[Tensor]], dtype: torch.dtype, device: torch.device) -> None:
        bits = {2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize]
        self.pieces = [piece.view(bits) for pieces in by_rank for piece in pieces]
        sizes = [piece.numel() for piece in self.pieces]
        buffer = torch.empty(sum(sizes), dtype=bits, device=device)
        cells = buffer.split(sizes) if sizes else []
        self.cells = [cell.view(piece.shape) for cell, piece in zip(cells, self.pieces, strict=True)]
        self.bytes = buffer.view(torch.uint8)
        self.bytes_by_rank = [sum(piece.nbytes for piece in pieces) for pieces in by_rank]


class Exchange:
    """The `Batches` of sharded matrices. Every rank works out the same plan by itself, with no communication."""

    def __init__(self, params: Sequence[ShardedMatrices]) -> None:
        """Parameters that can share a batch must be next to each other."""
        self._mesh = mesh = params[0].sharding.mesh
        self._group, self._device_type = group_of(mesh), mesh.device_type
        self._peers = dist.get_process_group_ranks(self._group) if self._group else ranks_of(mesh)
        self._voters = groups_of(mesh)
        self._rank, ranks = self._peers.index(dist.get_rank()), len(self._peers)
        matrices: list[_Matrix] = []
        for place, param in enumerate(params):
            matrices += [matrix for matrix in _matrices(place, param, self._peers) if matrix.pieces]
        self._inward, self._outward = _Route(ranks), _Route(ranks)
        self._mine: list[_Matrix] = []
        for matrix, owner in zip(matrices, _owners(matrices, ranks), strict=True):
            self._add_matrix(matrix, owner)
        self._alike = [list(alike) for _, alike in itertools.groupby(self._mine, lambda matrix: matrix.batch_key)]
        self.rows = [[matrix.param for matrix in alike] for alike in self._alike]

    def _add_matrix(self, matrix: _Matrix, owner: int) -> None:
        """Routes its pieces. Of the ranks that hold the same piece, the nearest sends it, and all get the result."""

        def add(route: _Route, holder: int, piece: Box, sender: int, receiver: int) -> None:
            route.elements[self._peers[sender], self._peers[receiver]] += piece.numel
            if holder == self._rank:
                route.held[owner].append(slice(matrix.offset, matrix.offset + piece.numel))
            if owner == self._rank:
                route.owned[holder].append((len(self._mine), piece))

        nearest_last = sorted(matrix.pieces, key=lambda holder: -abs(holder - owner))
        senders = {matrix.pieces[holder]: holder for holder in nearest_last}
        for holder, piece in matrix.pieces.items():
            if senders[piece] == holder:
                add(self._inward, holder, piece, sender=holder, receiver=owner)
            add(self._outward, holder, piece, sender=owner, receiver=holder)
        if owner == self._rank:
            self._mine.append(matrix)

    def gather(self, scratch: Tensor) -> list[Tensor]:
        device = self._device_for(scratch)
        shapes = ((len(alike), *alike[0].matrix_shape) for alike in self._alike)
        batches = [torch.empty(shape, dtype=scratch.dtype, device=device) for shape in shapes]
        held, owned = self._ends(self._inward, batches, scratch)
        self._all_to_all(self._inward, held, owned, scratch.dtype, device)
        return batches

    def scatter(self, batches: list[Tensor], scratch: Tensor) -> None:
        held, owned = self._ends(self._outward, batches, scratch)
        self._all_to_all(self._outward, owned, held, scratch.dtype, self._device_for(scratch))

    @contextmanager
    def failing_together(self, op: object) -> Iterator[None]:
        """Raises on all ranks if the block raises on any, where they would otherwise wait in `scatter`.

        A vote that has to go through the GPU waits for it, so that is taken only until the block has once succeeded.
        """
        error = RuntimeError(f"{op} failed on another rank, whose error says why")
        with failing_together(self._voters, "cpu", error):
            yield
        if not all(transport(group, "cpu") for group in self._voters):
            self._voters = []

    def _device_for(self, scratch: Tensor) -> torch.device:
        """Returns where the matrices are worked on: where the mesh is, even if FSDP2 keeps its shards on the host."""
        return scratch.device if scratch.device.type == self._device_type else torch.device(self._device_type)

    def _ends(self, route: _Route, batches: list[Tensor], scratch: Tensor) -> tuple[list[list[Tensor]], ...]:
        """Returns this rank's pieces in the scratch memory, and the pieces of its whole matrices."""
        wholes = [whole.view(matrix.shape) for whole, matrix in zip(itertools.chain(*batches), self._mine, strict=True)]
        owned = [[piece.of(wholes[index]) for index, piece in pieces] for pieces in route.owned]
        return [[scratch[span] for span in spans] for spans in route.held], owned

    def _all_to_all(
        self,
        route: _Route,
        sources: list[list[Tensor]],
        targets: list[list[Tensor]],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        """Sends each rank its `sources`, and fills the `targets` with what each sends here."""
        sent = _Message(sources, dtype, device)
        if sent.pieces:
            torch_compat.copy_each(sent.cells, sent.pieces)
        received = _Message(targets, dtype, device)
        if self._group:
            dist.all_to_all_single(received.bytes, sent.bytes, received.bytes_by_rank, sent.bytes_by_rank, self._group)
        else:
            sizes = {ends: count * dtype.itemsize for ends, count in route.elements.items()}
            torch.cat(relay(self._mesh, sent.bytes.split(sent.bytes_by_rank), sizes), out=received.bytes)
        if received.pieces:
            torch_compat.copy_each(received.pieces, received.cells)
