"""optimi keeps its averages with their bias corrected, one count for a group, and a Kahan term for each half."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fusestep.checkpoints.deferred import Deferred, copied, scaled
from fusestep.checkpoints.origin import renamed, without
from fusestep.formats.corrected import KahanTerm
from fusestep.language.inputs import STEP, Role
from fusestep.language.rule import Group
from fusestep.state.schema import Entry, buffers_by_key

_BETAS = ("beta1", "beta2", "beta3")
(_KAHAN_KEY,) = buffers_by_key(Role.WEIGHT, KahanTerm())


def group(saved: Group) -> Group:
    plain = without(saved, *_BETAS, "setup", "triton", "kahan_sum", "gradient_release", "decouple_lr")
    if betas := tuple(saved[name] for name in _BETAS if name in saved):
        plain["betas"] = betas
    return plain


def stable_adamw_group(saved: Group) -> Group:
    return {**group(saved), "decouple_lr": saved["decouple_lr"]}


def adam_group(saved: Group) -> Group:
    return {**renamed(group(saved), decouple_wd="decoupled_weight_decay"), "amsgrad": False}


def adan_group(saved: Group) -> Group:
    return renamed(group(saved), adam_wd="no_prox")


def sgd_group(saved: Group) -> Group:
    dampening = saved["momentum"] if saved["dampening"] else 0
    return without(group(saved), "decouple_wd", "torch_init") | {"dampening": dampening, "nesterov": False}


def settings(optimizer: Any, group: Group) -> Group:
    if group["gradient_release"]:
        raise ValueError("with gradient_release=True its hooks step in backward: load its state_dict() instead")
    if group.get("dampening") and not group["torch_init"] and not optimizer.state:
        raise ValueError("fusestep's SGD does not dampen the first step: switch after that step")
    return {}


def entry(saved: Entry, group: Group) -> Entry:
    plain = without(saved, "kahan_comp", "eps_sq", "mean_square", "group")
    if plain.get(STEP) == 0:  # with gradient_release, an ordinary step counts in the group
        del plain[STEP]
    term = saved.get("kahan_comp")
    # Where there is none, its Triton kernels want one zero.
    if isinstance(term, Tensor) and term.is_floating_point() and (term.numel() != 1 or term.any()):
        plain[_KAHAN_KEY] = Deferred(term, lambda: copied(term, torch.bfloat16), torch.bfloat16)
    return plain


def _with_bias(saved: Entry, group: Group, averages: tuple[str, ...]) -> Entry:
    """Returns the entry with the bias correction of these averages undone. They go in the order of their betas."""
    plain = entry(saved, group)
    count = float(plain[STEP] if STEP in plain else group.get(STEP, 0))
    for name, beta in zip(averages, _BETAS, strict=False):
        if name in plain:
            plain[name] = scaled(plain[name], 1 - group[beta] ** count)
    return plain


def adam_entry(saved: Entry, group: Group) -> Entry:
    return _with_bias(saved, group, ("exp_avg", "exp_avg_sq"))


def adan_entry(saved: Entry, group: Group) -> Entry:
    return renamed(_with_bias(saved, group, ("exp_avg", "exp_avg_diff", "exp_avg_sq")), prev_grad="neg_pre_grad")


def sgd_entry(saved: Entry, group: Group) -> Entry:
    plain = entry(saved, group)
    return renamed(plain, exp_avg="momentum_buffer") if group["momentum"] else without(plain, "exp_avg")
