"""Gradients that a kernel cannot read in place. They are copied; the originals are never written."""

from __future__ import annotations

import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.runtime.work import Slot
from fusestep.sharding.placements import Sharding
from fusestep.state.layout import PLAIN_FORMATS, Layout, is_backed


def is_sparse(grad: Tensor) -> bool:
    return grad.layout is not torch.strided


def gradient_problem(grad: object, layout: Layout) -> str | None:
    """What is wrong with it, if anything."""
    if not isinstance(grad, Tensor):
        return f"its gradient is a {type(grad).__name__}, not a tensor"
    if grad.dtype not in PLAIN_FORMATS or grad.is_complex() != layout.dtype.is_complex:
        return f"it is {layout.dtype} but its gradient is {grad.dtype}: cast the gradient"
    sharding, shard = Sharding.of(grad), torch_compat.local(grad)
    if (sharding and sharding.mesh) != (layout.sharding and layout.sharding.mesh):
        return f"it is sharded as {layout.sharding} but its gradient as {sharding}: put both on one mesh"
    stale = "Gradients from before the parameter was replaced must be cleared with zero_grad()"
    if grad.shape != layout.shape or (sharding == layout.sharding and shard.shape != layout.local_shape):
        return f"its shape is {layout.local_shape} but its gradient's is {tuple(shard.shape)}. {stale}"
    if shard.device != layout.device:
        return f"it is on {layout.device} but its gradient is on {shard.device}. {stale}"
    if torch_compat.has_memory(shard) and not is_backed(shard):
        return "its gradient's storage has been freed: restore it, or set the gradient to None"
    return None


def readable(grad: Tensor, slot: Slot) -> Tensor:
    """The local gradient in the order of the parameter's elements."""
    layout = slot.layout
    if layout.sharding is not None and Sharding.of(grad) != layout.sharding:
        grad = grad.redistribute(*layout.sharding)  # type: ignore[attr-defined]  # reduces a Partial one
    grad = torch_compat.local(grad)
    if slot.gathers:
        return grad.to_sparse_coo().coalesce()
    if is_sparse(grad):
        grad = grad.to_dense()
    return grad if layout.opaque or layout.in_order(grad) else layout.blank(grad.dtype).copy_(grad)
