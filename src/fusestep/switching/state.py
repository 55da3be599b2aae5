"""Moves a live optimizer's state into ours."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fusestep import torch_compat
from fusestep.checkpoints import foreign
from fusestep.checkpoints.deferred import Deferred
from fusestep.checkpoints.loading import Loader
from fusestep.checkpoints.origin import Origin
from fusestep.gradients.placeholder import held_by
from fusestep.language.inputs import STEP
from fusestep.language.rule import Group, Rule
from fusestep.optimizer import FusedOptimizer
from fusestep.options import OPTION_STATES
from fusestep.sharding.placements import Sharding
from fusestep.state.schema import HIDDEN_KEYS, Entry
from fusestep.state.store import StoredEntry, extras
from fusestep.switching.recipe import origin_by_class


def loader_for(old: torch.optim.Optimizer, new: FusedOptimizer) -> Loader:
    """Returns a loader that has checked that the state can move. Until its `move`, both train as they did."""
    if isinstance(old, FusedOptimizer):
        old._in_backward.check_outside()
        old._stepper.check_loaded()
        old._stepper.check_own_weights("a switch made")
        old._bring_up_to_date()
        _check_gradients(old, new)
    sources: dict[int, tuple[Group, Origin]] = {}  # by the parameter's id
    for group in old.param_groups:
        origin = origin_by_class(old, group)
        sources |= dict.fromkeys(map(id, group["params"]), (group, origin))
        if origin.divides_state:
            _gather_momentum(old, group)
    saved = new.state_dict()
    for group, packed in zip(new.param_groups, saved["param_groups"], strict=True):
        for param, index in zip(group["params"], packed["params"], strict=True):
            if old.state.get(param):
                old_group, origin = sources[id(param)]
                saved["state"][index] = _our_entry(old, old_group, origin, param, new._rules.of(group))
    saved["state"] |= extras(old.state)
    tensors = new._tensors()
    return Loader(saved, new.param_groups, new.param_groups, new._stepper.describer(new.param_groups, tensors), tensors)


def _check_gradients(old: FusedOptimizer, new: FusedOptimizer) -> None:
    held = (held_by(param.grad) for param in old._params())
    if new._config.offload != "all" and any(each is not None and not each.is_spent for each in held):
        raise ValueError("gradients wait on the host, where only offload='all' reads them: switch after the next step")


def _our_entry(old: torch.optim.Optimizer, group: Group, origin: Origin, param: Tensor, rule: Rule) -> Entry:
    """Returns all of a parameter's state if the maths is the rule's, or else what belongs to the weights."""
    entry = old.state[param]
    if isinstance(old, FusedOptimizer):
        is_same = foreign.same_maths(rule, old._rules.of(group))
    elif isinstance(entry, StoredEntry):  # an earlier call moved it, and was interrupted
        is_same = True
    else:
        is_same = rule.built_in and foreign.has_the_maths(rule, origin)
        entry = {key: _sharded_like(param, value) for key, value in origin.entry(dict(entry), group).items()}
        scalars = [STEP, *(state.name for state in rule.own_states)]
        entry = {key: value for key, value in rule.imports_group(group).items() if key in scalars} | entry
    return {key: value for key, value in entry.items() if is_same or key in HIDDEN_KEYS or key in OPTION_STATES}


def _sharded_like(param: Tensor, value: Any) -> Any:
    """Makes a DTensor of state that a package keeps as this rank's plain shard."""
    like = value.like if isinstance(value, Deferred) else value
    sharding = Sharding.of(param)
    if sharding is None or not isinstance(like, Tensor) or torch_compat.is_dtensor(like):
        return value
    if like.dim() == 0 or like.shape != torch_compat.local(param).shape:
        return value
    whole = sharding.wrap(like, tuple(param.shape))
    return replace(value, like=whole) if isinstance(value, Deferred) else whole


def _gather_momentum(old: torch.optim.Optimizer, group: Group) -> None:
    """Gives every rank the momentum that only every n-th one keeps. It goes unused if the switch is refused."""
    if "SingleDevice" in type(old).__name__ or not dist.is_initialized():
        return
    has_stepped = [bool(old.state.get(group["params"][0]))]
    dist.broadcast_object_list(has_stepped, src=0)
    if not has_stepped[0]:
        return
    for index, param in enumerate(group["params"]):
        momentum = old.state[param].setdefault("momentum_buffer", torch.zeros_like(param))
        dist.broadcast(momentum, src=index % dist.get_world_size())
