"""Splits Muon's parameters into batches whose scratch memory is bounded, and each update into two passes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fusestep.backends.newton_schulz import Recipe, orthogonalise, precision_for
from fusestep.language.pipeline import Stage
from fusestep.language.rule import Rule
from fusestep.runtime.work import Description, Interlude, Slot
from fusestep.sharding.matrices import Exchange
from fusestep.state.layout import PLAIN_FORMATS

# Elements in a batch, unless one parameter has more. A CPU gains nothing from large batches.
BATCH_ELEMENTS = {"cpu": 2**23}
GPU_BATCH_ELEMENTS = 2**27


class Job(NamedTuple):
    slot: Slot
    recipe: Recipe
    stacked: bool


def _batches(jobs: Sequence[Job]) -> Iterator[list[Job]]:
    """A local batch has one recipe. A sharded one mixes them, so that there are enough matrices to share out."""
    kinds: dict[object, list[Job]] = defaultdict(list)
    for job in jobs:
        layout = job.slot.layout
        kinds[layout.device, layout.sharding.mesh if layout.sharding else job.recipe].append(job)
    for alike in kinds.values():
        limit = BATCH_ELEMENTS.get(alike[0].slot.layout.device.type, GPU_BATCH_ELEMENTS)
        batch: list[Job] = []
        size = 0.0
        for job in sorted(alike, key=lambda job: job.recipe):
            layout = job.slot.layout
            # The average share, not this rank's: all ranks must cut the batches alike.
            share = torch.Size(layout.shape).numel() / (layout.sharding.pieces() if layout.sharding else 1)
            if batch and size + share > limit:
                yield batch
                batch, size = [], 0.0
            batch.append(job)
            size += share
        yield batch


def _orthogonalise_in_place(scratch: Tensor, recipe: Recipe, work: torch.dtype) -> None:
    if scratch.numel():
        orthogonalise(scratch.view(-1, recipe.rows, recipe.columns), recipe, work)


def add_phases(description: Description, jobs: Sequence[Job], apply: Rule) -> None:
    """Each batch takes two phases: its momentum goes to scratch, and is applied from there once orthogonalised."""
    for number, batch in enumerate(_batches(jobs)):
        layout, phase, size = batch[0].slot.layout, 2 * number + 1, 0
        precision = precision_for(layout.sharding.mesh.device_type if layout.sharding else layout.device.type)
        placed = []
        for slot, recipe, stacked in batch:
            emit = slot.spec._replace(stage=Stage.EMIT, scratch=PLAIN_FORMATS[precision.raw])
            finish = slot.spec._replace(stage=Stage.APPLY, scratch=PLAIN_FORMATS[precision.work], rule=apply, states=())
            placed.append((replace(slot, spec=emit, phase=phase, scratch=size), recipe, stacked))
            description.slots += [placed[-1][0], replace(slot, spec=finish, phase=phase + 1, scratch=size)]
            size += slot.layout.numel
        description.interludes[phase] = Interlude(
            layout.device,
            precision.raw,
            size,
            Exchange(placed, layout.sharding.mesh, precision)
            if layout.sharding
            else partial(_orthogonalise_in_place, recipe=batch[0].recipe, work=precision.work),
        )
