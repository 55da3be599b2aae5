"""torch.distributed.checkpoint makes state appear by stepping at lr 0 on zero gradients. That is no real step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fusestep import torch_compat
from fusestep.sharding.groups import covering_groups, sum_over


def only_asks_for_state(
    groups: Sequence[Mapping[str, Any]], params: list[Tensor], grads: list[Tensor | None], norm_group: Any
) -> bool:
    """Ask only while the state is empty. All ranks decide together."""
    for group in groups:
        lr = group["lr"]
        if (isinstance(lr, Tensor) and not lr.is_cpu) or lr != 0:
            return False
    present = [torch_compat.local(grad) for grad in grads if grad is not None]
    nonzero = any(grad.layout is not torch.strided or bool(grad.any()) for grad in present)
    votes = torch.tensor([len(present), nonzero], dtype=torch.float64, device="cpu")
    if dist.is_available():
        for process_group in (*covering_groups(params), *filter(None, [norm_group])):
            sum_over(process_group, votes)
    return bool(votes[0] and not votes[1])
