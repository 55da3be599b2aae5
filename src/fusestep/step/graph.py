"""What the loss's graph says about a step in backward, before backward has begun."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.offload.weights import host_weight
from fusestep.state.validation import is_trained

_SCALER_DEPTH = 4  # the scaled loss may have been divided, or added to others


def _inputs(node: Any) -> list[Any]:
    return [each for each, _ in node.next_functions if each is not None]


def _parameter_of(node: Any) -> object:
    leaf = getattr(node, "variable", None)
    return weight.param if (weight := host_weight(leaf)) else leaf


def _all_nodes(roots: list[Any]) -> set[Any]:
    seen, stack = set(roots), list(roots)
    while stack:
        new = set(_inputs(stack.pop())) - seen
        seen |= new
        stack += new
    return seen


def check_graph(losses: Sequence[Any], params: Sequence[Tensor], knows_scale: bool) -> None:
    """Refuses a loss that a GradScaler has scaled, and warns if most gradients come from one compiled graph."""
    roots = [loss.grad_fn for loss in losses if getattr(loss, "grad_fn", None) is not None]
    nodes = _all_nodes(roots)
    sizes = {id(param): param.numel() for param in params if is_trained(param)}
    # Other models may be training in other threads.
    is_ours = any(id(_parameter_of(node)) in sizes for node in nodes)
    if not knows_scale and (is_ours or any(map(torch_compat.is_dtensor, params))):
        _check_no_scaler(roots)
    for node in filter(torch_compat.is_compiled_node, nodes):
        inside = {id(_parameter_of(each)) for each in _inputs(node)} & sizes.keys()
        has_most_tensors = len(sizes) > 1 and len(inside) > len(sizes) / 2
        if has_most_tensors and sum(sizes[key] for key in inside) > sum(sizes.values()) / 2:
            warnings.warn(
                "fusestep: this model is compiled whole, so all its gradients exist at once, and step_in_backward() "
                "saves no memory. Compile each block instead, as with `for block in model.layers: block.compile()`",
                stacklevel=2,
            )


def _is_like_a_loss_scale(factor: Tensor) -> bool:
    """Tells whether it has a GradScaler's form and a usual value. Any other is more likely a weight or temperature."""
    if factor.dtype is not torch.float32 or factor.numel() != 1:
        return False
    return factor.item() in (2, 4, 8, 16, 32, 64, 128) or factor.item() >= 256


def _check_no_scaler(roots: list[Any]) -> None:
    """Looks near the roots for a GradScaler's product with a float32 scalar. Reading one waits for the GPU."""
    nodes = roots
    for _ in range(_SCALER_DEPTH):
        for factor in map(torch_compat.constant_factor, nodes):
            if factor is not None and _is_like_a_loss_scale(factor):
                raise RuntimeError(
                    "step_in_backward() cannot work with a GradScaler, which must see all gradients before any update, "
                    f"and this loss was multiplied by a tensor of {factor.item():g}, as by one. Train in bf16, which "
                    "needs none. If no GradScaler did that, pass grad_scale=1"
                )
        nodes = [each for node in nodes for each in _inputs(node)]
