"""Wrappers that give each rank other parameters, or flat pieces of them, with no DTensor to say so."""

from __future__ import annotations

import inspect
from collections.abc import Sequence

import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.language.inputs import Buffer, Scope
from fusestep.language.schedule import Schedule
from fusestep.sharding.groups import world_size

_PARTITIONERS = ("torch.distributed.optim.zero_redundancy_optimizer", "fairscale.optim.oss")


def is_being_partitioned() -> bool:
    """Tells whether the caller is a wrapper that makes each rank's optimizer from some of the parameters."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") not in _PARTITIONERS:
        frame = frame.f_back
    return frame is not None and world_size() > 1


def has_flat_shards(weights: Sequence[Tensor]) -> bool:
    """Tells whether FSDP1 has cut up the weights. With NO_SHARD, it leaves them their size or their shapes."""
    answers = {torch_compat.is_sharded_by_fsdp1(weight) for weight in weights}
    return world_size() > 1 and answers - {None} == {True}  # None is for weights that FSDP1 does not manage


def flat_shard_problem(schedule: Schedule, sees_shape: bool, has_norm_group: bool) -> str | None:
    has_tensor_sums = any(
        number.scope in (Scope.SUM, Scope.KEPT) for program in schedule.passes for number in program.numbers
    )
    if sees_shape or has_tensor_sums or schedule.matrix_ops:
        return (
            "FSDP1 gives each rank a flat piece of it, but this algorithm, max_tensor_grad_norm, max_grad_spike, "
            "skip_nonfinite='tensor' or track_norms needs whole tensors. "
            "Use FSDP2's fully_shard (fsdp_version=2 in accelerate)"
        )
    if schedule.barriers and not has_norm_group:
        return (
            "FSDP1 gives each rank a flat piece of it, so each would sum, clip and skip by its own piece. Pass the "
            "ranks that it is sharded over as norm_group, such as torch.distributed.group.WORLD, or use FSDP2"
        )
    return None


def fsdp1_can_save(buffer: Buffer) -> bool:
    return getattr(torch, buffer.dtype).is_floating_point
