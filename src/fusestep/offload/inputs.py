"""Lets `backward(inputs=...)` and `torch.autograd.grad` reach an offloaded parameter, whose graph has its stand-in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fusestep import torch_compat
from fusestep.offload.weights import stand_in_of


def with_stand_ins(run: Callable[..., Any], inputs: Sequence[Any], allows_unused: bool, accumulates: bool) -> Any:
    """Runs a backward pass for the inputs and their stand-ins. `run` takes the inputs and `allows_unused`."""
    stand_ins = {index: found for index, each in enumerate(inputs) if (found := stand_in_of(each)) is not None}
    if not stand_ins:
        return run(inputs, allows_unused)
    results = run((*inputs, *stand_ins.values()), True)
    if accumulates:  # the stand-ins' hooks have passed the gradients on
        return results
    grads = list(results[: len(inputs)])
    for index, grad in zip(stand_ins, results[len(inputs) :], strict=True):
        if grad is not None:
            grad = torch_compat.through_gradient_hooks(inputs[index], grad).to(inputs[index].device)
            grads[index] = grad if grads[index] is None else grads[index] + grad
    if not allows_unused and (unused := [index for index, grad in enumerate(grads) if grad is None]):
        raise RuntimeError(f"input {unused[0]} was not used in the graph. Pass allow_unused=True if that is meant")
    return tuple(grads)
