"""Brings each sharded matrix whole to one rank, and its result back, in two all-to-alls for a whole batch."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fusestep import torch_compat
from fusestep.backends.newton_schulz import Precision, Recipe, orthogonalise
from fusestep.runtime.work import Slot
from fusestep.sharding.placements import Box, Shape, group_of


class _Matrix(NamedTuple):
    recipe: Recipe
    shape: Shape  # before it is flattened to rows and columns
    pieces: dict[int, Box]  # by rank; those that hold nothing are left out
    scratch: int  # where this rank's piece lies


def _matrices(slot: Slot, recipe: Recipe, stacked: bool, group: Any) -> list[_Matrix]:
    layout, rank = slot.layout, dist.get_rank(group)
    assert layout.sharding is not None
    by_world_rank = layout.sharding.boxes(layout.shape)
    boxes = {dist.get_group_rank(group, r): box for r, box in by_world_rank.items() if box.numel}
    if not stacked:
        return [_Matrix(recipe, layout.shape, boxes, slot.scratch)]
    matrices, scratch = [], slot.scratch
    for index in itertools.product(*map(range, layout.shape[:-2])):
        pieces = {
            holder: Box(box.sizes[-2:], box.offsets[-2:])
            for holder, box in boxes.items()
            if all(0 <= at - start < size for at, size, start in zip(index, box.sizes, box.offsets, strict=False))
        }
        matrices.append(_Matrix(recipe, layout.shape[-2:], pieces, scratch))
        scratch += pieces[rank].numel if rank in pieces else 0
    return matrices


def assign_owners(matrices: Sequence[_Matrix], ranks: int) -> list[int]:
    """The costliest first, each to the least loaded rank; among equals, to the one that already holds most of it."""
    loads, owners = [0] * ranks, [0] * len(matrices)
    for index in sorted(range(len(matrices)), key=lambda index: -matrices[index].recipe.cost):
        held = {rank: piece.numel for rank, piece in matrices[index].pieces.items()}
        owners[index] = owner = min(range(ranks), key=lambda rank: (loads[rank], -held.get(rank, 0)))
        loads[owner] += matrices[index].recipe.cost
    return owners


class _Route(NamedTuple):
    """The pieces that travel between holders and owners, as this rank sees them, by the rank at the other end."""

    held: list[list[slice]]  # of the scratch memory
    owned: list[list[tuple[int, Box]]]  # of this rank's whole matrices


class Exchange:
    """Every rank works out the same plan by itself, so making one needs no communication."""

    def __init__(self, jobs: Sequence[tuple[Slot, Recipe, bool]], mesh: Any, precision: Precision) -> None:
        self._group, self._precision, self._device_type = group_of(mesh), precision, mesh.device_type
        rank, ranks = dist.get_rank(self._group), dist.get_world_size(self._group)
        matrices = [matrix for job in jobs for matrix in _matrices(*job, self._group) if matrix.pieces]
        self._inward, self._outward = (_Route([[] for _ in range(ranks)], [[] for _ in range(ranks)]) for _ in "io")
        self._mine: list[_Matrix] = []
        for matrix, owner in zip(matrices, assign_owners(matrices, ranks), strict=True):
            # Of the ranks that hold the same piece, the nearest to the owner sends it. All get the result.
            nearest_last = sorted(matrix.pieces, key=lambda holder: -abs(holder - owner))
            senders = {matrix.pieces[holder]: holder for holder in nearest_last}
            for holder, piece in matrix.pieces.items():
                for route in (self._inward, self._outward) if senders[piece] == holder else (self._outward,):
                    if holder == rank:
                        route.held[owner].append(slice(matrix.scratch, matrix.scratch + piece.numel))
                    if owner == rank:
                        route.owned[holder].append((len(self._mine), piece))
            if owner == rank:
                self._mine.append(matrix)

    def __call__(self, scratch: Tensor) -> None:
        device = scratch.device if scratch.device.type == self._device_type else torch.device(self._device_type)
        by_recipe = defaultdict(list)
        for index, matrix in enumerate(self._mine):
            by_recipe[matrix.recipe].append(index)
        batches = {
            recipe: torch.empty(len(indices), recipe.rows, recipe.columns, dtype=scratch.dtype, device=device)
            for recipe, indices in by_recipe.items()
        }
        wholes = {
            index: whole.view(self._mine[index].shape)
            for recipe, indices in by_recipe.items()
            for index, whole in zip(indices, batches[recipe], strict=True)
        }

        def ends(route: _Route) -> tuple[list[list[Tensor]], list[list[Tensor]]]:
            owned = [[piece.of(wholes[index]) for index, piece in pieces] for pieces in route.owned]
            return [[scratch[span] for span in spans] for spans in route.held], owned

        self._all_to_all(*ends(self._inward), scratch.dtype, device)
        for recipe, batch in batches.items():
            orthogonalise(batch, recipe, self._precision.work)
        held, owned = ends(self._outward)
        self._all_to_all(owned, held, scratch.dtype, device)

    def _all_to_all(
        self, sources: list[list[Tensor]], targets: list[list[Tensor]], dtype: torch.dtype, device: torch.device
    ) -> None:
        """Moves bits, not numbers: on the way back they are of another dtype."""
        bits = {2: torch.int16, 4: torch.int32}[dtype.itemsize]

        def wire(by_rank: list[list[Tensor]]) -> tuple[Tensor, list[int], list[Tensor], list[Tensor]]:
            tensors = [tensor.view(bits) for tensors in by_rank for tensor in tensors]
            sizes = [tensor.numel() for tensor in tensors]
            buffer = torch.empty(sum(sizes), dtype=bits, device=device)
            cells = [cell.view(t.shape) for cell, t in zip(buffer.split(sizes), tensors, strict=True)] if sizes else []
            return buffer.view(torch.uint8), [sum(t.nbytes for t in tensors) for tensors in by_rank], tensors, cells

        sent, sent_sizes, originals, cells = wire(sources)
        if cells:
            torch_compat.copy_each(cells, originals)
        received, received_sizes, originals, cells = wire(targets)
        dist.all_to_all_single(received, sent, received_sizes, sent_sizes, group=self._group)
        if cells:
            torch_compat.copy_each(originals, cells)
