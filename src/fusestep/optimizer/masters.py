"""A model's state dict with the optimizer's master weights, out and in."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.backends.interface import run_calls
from fusestep.language.inputs import Role
from fusestep.language.rule import Rule
from fusestep.runtime.params import Tensors
from fusestep.runtime.planner import find_repeats
from fusestep.sharding.placements import Sharding
from fusestep.state.decoding import calls_to_set_master_weight, master_weight
from fusestep.step.describe import Describer


def _live_tensors(model: torch.nn.Module, params: Iterable[Tensor]) -> tuple[dict[str, Any], dict[Tensor, str]]:
    """Returns the state dict with the Parameters themselves in it, and a key for each of `params` that it has."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be the torch.nn.Module that has the parameters, not a {type(model).__name__}")
    torch_compat.reshard(model.modules())
    live, ours = model.state_dict(keep_vars=True), set(map(id, params))
    keys = {value: key for key, value in live.items() if id(value) in ours}
    # FSDP1, and hooks that put copies in the state dict, would silently leave the visible weights there.
    hidden = [name for name, param in model.named_parameters() if id(param) in ours and param not in keys]
    if hidden or not keys:
        cause = f"has a copy of {hidden[0]!r}, as under FSDP1" if hidden else "has none of this optimizer's parameters"
        raise ValueError(f"the model's state dict {cause}: pass the model that is trained, or use master_weight(p)")
    return live, keys


def state_dict_with(
    model: torch.nn.Module, params: Iterable[Tensor], value_of: Callable[[Tensor], Tensor]
) -> dict[str, Any]:
    """Returns the model's state dict with other values for `params`. Tied ones stay one tensor."""
    live, keys = _live_tensors(model, params)
    value_of = cache(value_of)
    for key, value in live.items():
        if isinstance(value, Tensor):
            live[key] = value_of(value) if value in keys else value.detach()
    return live


def checked_state_dict(
    model: torch.nn.Module, params: Iterable[Tensor], given: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[Tensor, Tensor]]:
    """Returns a state dict that the model will take whole, and its values for those of `params` that it has."""
    live, keys = _live_tensors(model, params)
    if not isinstance(given, Mapping):
        raise TypeError(f"state_dict must be a dict of the model's tensors, not a {type(given).__name__}")
    if unknown := [key for key in given if key not in live]:
        raise _refusal(f"it has {unknown[0]!r}, which the model lacks. The model's keys are like {[*live][:2]}")
    names = {id(live[key]): key for key in given}  # of tied tensors, safetensors keeps only one
    values = type(live)()
    for key, own in live.items():
        if (name := names.get(id(own))) is None:
            raise _refusal(f"it lacks {key!r}. To load a part, pass master_state_dict(model) | part")
        values[key] = given.get(key, given[name])
        if isinstance(own, Tensor):
            has_two_values = values[key] is not given[name]
            value = values[key] = _sharded_like(own, values[key], key)
            if has_two_values and not torch.equal(value, _sharded_like(own, given[name], name).to(value.device)):
                raise _refusal(f"{key!r} and {name!r} are tied, but their values differ: set both")
    if metadata := getattr(given, "_metadata", getattr(live, "_metadata", None)):  # the modules' versions
        values._metadata = metadata  # type: ignore[attr-defined]
    return values, {param: values[key] for param, key in keys.items()}


def _sharded_like(own: Tensor, value: object, key: str) -> Tensor:
    """Checks a state dict's value against the model's own tensor, and shards it likewise if it is whole."""
    if not isinstance(value, Tensor) or value.is_meta or value.shape != own.shape:
        found = f"{value.device.type} {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise _refusal(f"its {key!r} must be a tensor with values, of shape {tuple(own.shape)}, but is a {found}")
    sharding, theirs = Sharding.of(own), Sharding.of(value)
    if theirs not in (None, sharding):
        raise _refusal(f"its {key!r} is {theirs}, but the model's is {sharding or 'whole'}: pass its full_tensor()")
    return sharding.share_of(value.detach()) if sharding and not theirs else value.detach()


def local_part(value: Tensor, weight: Tensor) -> Tensor:
    """Returns this rank's part of a value. `Zero`'s weights are shards, though the model's are whole."""
    sharding = Sharding.of(weight)
    if sharding is None or torch_compat.is_dtensor(value):
        return torch_compat.local(value)
    return sharding.box(tuple(value.shape)).of(value)


@torch.no_grad()
def restart_copies(
    weight: Tensor, entry: Mapping[str, Any], rule: Rule, values: Tensor, before: dict[Any, Tensor]
) -> None:
    """Restarts a rule's copies of the weights where new values differ. They would draw the old weights back.

    `before` keeps what the last step left, on the host, so that loading those weights again undoes this.
    """
    names = [state.name for state in rule.own_states if state.weights and state.name in entry]
    copies = {name: torch_compat.local(entry[name]) for name in names if entry[name].shape == weight.shape}
    if not copies:
        return
    if not before:
        old = torch_compat.local(master_weight(weight, entry)).cpu()
        if torch.equal(old, values.to(old)):
            return
        before.update({Role.WEIGHT: old} | {name: copy.to("cpu", copy=True) for name, copy in copies.items()})
    new = values.to(before[Role.WEIGHT])
    for name in copies.keys() & before.keys():
        copies[name].copy_(torch.where(new == before[Role.WEIGHT], before[name], new))


@torch.inference_mode(False)
@torch.no_grad()
def set_weights(describer: Describer, tensors: Tensors, values: Mapping[int, Tensor]) -> bool:
    """Sets the weights and their hidden bits, and returns whether that made state. `values` are local, by index."""
    distinct = sorted(values.keys() - find_repeats(tensors.keys))
    indices = [index for index in distinct if tensors.keys[index].requires_grad or tensors.entry(index)]
    params = [describer.param(index) for index in indices]
    added = [describer.add_hidden_bits(param) for param in params]
    for index in indices:
        run_calls(calls_to_set_master_weight(tensors.weights[index], tensors.entry(index), values[index]))
    return any(added)


def _refusal(cause: str) -> ValueError:
    return ValueError(f"cannot load this state dict: {cause}. Nothing was changed")
