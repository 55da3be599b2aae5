"""Keller Jordan's Muon has its iteration built in, and marks the groups that run AdamW with `use_muon=False`."""

from __future__ import annotations

from typing import Any

from fusestep.checkpoints.origin import without
from fusestep.language.rule import Group
from fusestep.linalg.newton_schulz import MUON_COEFFICIENTS

_KEYS = {"params", "lr", "weight_decay", "momentum", "betas", "eps", "use_muon"}
_ADDED_BY_TORCH = {"param_names", "initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum"}


def has_no_other_keys(group: Group) -> bool:
    """Tells it from its many relatives, which have `use_muon` too."""
    return group.keys() <= _KEYS | _ADDED_BY_TORCH


def muon_group(saved: Group) -> Group:
    iteration = {"ns_coefficients": MUON_COEFFICIENTS, "ns_steps": 5, "eps": 1e-7}
    return without(saved, "use_muon") | iteration | {"nesterov": True, "adjust_lr_fn": None}


def adamw_group(saved: Group) -> Group:
    return without(saved, "use_muon") | {"amsgrad": False, "decoupled_weight_decay": True}


def muon_settings(optimizer: Any, group: Group) -> Group:
    """Sets `matrices`. It takes four dimensions for a convolution kernel, and others past two for a stack."""
    kernels = [param for param in group["params"] if param.dim() == 4]
    stacks = [param for param in group["params"] if param.dim() > 2 and param.dim() != 4]
    if kernels and stacks:
        raise ValueError("a group has both convolution kernels and stacks of matrices: give each kind its own")
    for kernel in kernels:
        if kernel.shape[0] > kernel[0].numel() or kernel.shape[2] > kernel.shape[3]:
            raise ValueError(f"its versions differ in how they scale a kernel of shape {tuple(kernel.shape)}")
    if kernels:
        return {"matrices": "flatten"}
    return {"matrices": "stack"} if stacks else {}


def adamw_settings(optimizer: Any, group: Group) -> Group:
    return {"algorithm": "adamw"}
