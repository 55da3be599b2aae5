"""Finds what else reads `.grad` after backward. None of these marks the parameters, so live objects are searched."""

from __future__ import annotations

import gc
import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fusestep import torch_compat


def _instances(*classes: type) -> list[Any]:
    def search() -> list[Any]:
        return [each for each in gc.get_objects() if issubclass(type(each), classes)]

    if not search():
        return []
    gc.collect()  # what was found may be garbage
    return search()


def wrapper_of(params: Sequence[Tensor]) -> str | None:
    """The name of a wrapper that reduces or accumulates these gradients after their hooks have run. It is slow."""
    if any(torch_compat.is_sharded_by_fsdp1(param) is not None for param in params):
        return "FSDP1"
    if not (dist.is_available() and dist.is_initialized()):
        return None
    wanted, parallel = set(map(id, params)), torch.nn.parallel.DistributedDataParallel
    for each in _instances(parallel, *torch_compat.pipeline_stage_classes()):
        model = getattr(each, "module" if isinstance(each, parallel) else "submod", None)
        if model is not None and not wanted.isdisjoint(map(id, model.parameters())):
            return "DistributedDataParallel" if isinstance(each, parallel) else "a pipeline stage"
    return None


def is_scaled_by_a_scaler(thread: int) -> bool:
    """Whether the backward pass that this thread is in seems to have started from `GradScaler.scale(loss)`."""
    frame = sys._current_frames().get(thread)
    roots: Any = ()
    while frame is not None:
        if frame.f_code is torch.autograd.backward.__code__:
            roots = frame.f_locals["tensors"]
        frame = frame.f_back
    nodes = (getattr(root, "grad_fn", None) for root in ([roots] if isinstance(roots, Tensor) else roots))
    is_a_product = any(type(node).__name__ == "MulBackward0" for node in nodes)
    return is_a_product and any(map(torch_compat.has_scaled, _instances(torch.amp.GradScaler)))
