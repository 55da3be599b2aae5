"""Turns a state dict that names its parameters into one that numbers them, in the order of our groups."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from fusestep.checkpoints.dcp_folder import listing, put
from fusestep.language.rule import Group, Rule
from fusestep.step.groups import param_name

StateDict = dict[str, Any]
_WRAPPED = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_LISTS = ("params", "param_names")  # a group's keys that go by the order of its parameters


def numbered(
    saved: StateDict,
    model: nn.Module,
    groups: Sequence[Group],
    packed: Sequence[Group],
    rule_of: Callable[[Group], Rule],
    may_be_a_stage: bool,
) -> StateDict:
    """Returns the state dict for our `groups`. A group that was not saved keeps its values, which `packed` has."""
    is_flat = "param_groups" not in saved
    if is_flat:
        saved = _unflattened(saved)
    state, saved_groups = saved.get("state", {}), saved["param_groups"]
    if not isinstance(saved_groups, list) or not all(isinstance(g, dict) and "params" in g for g in saved_groups):
        raise ValueError("its 'param_groups' is not a list of groups with 'params': pass the key of a whole state dict")
    if all(type(key) is int for group in saved_groups for key in group["params"]):
        state = {int(key) if str(key).isdecimal() else key: entry for key, entry in state.items()}
        return {"state": state, "param_groups": saved_groups}

    state = {_unwrapped(name): entry for name, entry in state.items()}
    group_of = {_unwrapped(name): group for group in saved_groups for name in group["params"]}
    in_model = dict(_named_params(model))
    names = _saved_names(groups, in_model, group_of)
    # The stages of a pipeline save their optimizers flat under one key, and each has only its part of the model.
    unknown = [name for name in group_of if name in state and name not in in_model]
    if unknown and not (is_flat and may_be_a_stage):
        raise ValueError(f"it has state for {listing(unknown)}, which the model lacks: pass the model that it is for")

    empty_groups = (group for group in saved_groups if not group["params"])  # with no names, they match by order
    entries: dict[int, Any] = {}
    numbered_groups = []
    for index, (group, own) in enumerate(zip(groups, packed, strict=True)):
        found = {key: names[id(p)] for key, p in zip(own["params"], group["params"], strict=True) if id(p) in names}
        entries |= {key: state[name] for key, name in found.items() if name in state}
        if found:
            theirs = _common_hyperparameters({name: group_of[name] for name in found.values()}, index)
        elif not group["params"] and (counterpart := next(empty_groups, None)):
            theirs = _hyperparameters(counterpart)
        else:
            shared = [each.name for each in rule_of(group).shared_states]  # every group must have the same
            theirs = _hyperparameters(own)
            theirs |= {name: other[name] for other in saved_groups for name in shared if name in other}
        numbered_groups.append(theirs | {"params": own["params"]})
    return {"state": entries, "param_groups": numbered_groups}


def _named_params(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yields every name of each parameter, as it would be without DDP, compiling and activation checkpointing."""
    for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
        yield prefix + name, param
    for name, child in module.named_children():
        is_wrapped = name in _WRAPPED or isinstance(module, nn.parallel.DistributedDataParallel)
        yield from _named_params(child, prefix if is_wrapped else f"{prefix}{name}.")


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPED)


def _saved_names(
    groups: Sequence[Group], in_model: Mapping[str, Tensor], group_of: Mapping[str, Group]
) -> dict[int, str]:
    """Returns the name under which each parameter was saved, by its id. Only a frozen one may have none."""
    any_name = {id(param): name for name, param in in_model.items()}
    saved_name = {id(param): name for name, param in in_model.items() if name in group_of}
    missing = []
    for index, group in enumerate(groups):
        for place, param in enumerate(group["params"]):
            if id(param) not in any_name:
                raise ValueError(
                    f"{param_name(group, index, place)} is not in the model: pass a module that has all of this "
                    "optimizer's parameters, under the names that they were saved with"
                )
            if param.requires_grad and id(param) not in saved_name:
                missing.append(any_name[id(param)])
    if missing:
        raise ValueError(
            f"its groups lack {listing(missing)}. They have {listing(group_of)}. Pass the model that it was saved "
            "with, and add any new parameters after loading, with add_param_group"
        )
    return saved_name


def _hyperparameters(group: Group) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _LISTS}


def _common_hyperparameters(group_of: Mapping[str, Group], index: int) -> dict[str, Any]:
    """Returns the values of the saved groups of one of our groups' parameters, which must agree."""
    (first_name, first), *others = group_of.items()
    values = _hyperparameters(first)
    for name, other in others:
        if other is first:
            continue
        for key in values | _hyperparameters(other):
            if _comparable(first.get(key)) != _comparable(other.get(key)):
                raise ValueError(
                    f"{first_name!r} was saved with {key}={first.get(key)!r} and {name!r} with {other.get(key)!r}, "
                    f"but both are in group {index} of this optimizer: put them in separate groups"
                )
    return values


def _comparable(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_comparable, value))
    return value.tolist() if hasattr(value, "tolist") else value


def _unflattened(flat: StateDict) -> StateDict:
    """Undoes `flatten_optimizer_state_dict`, whose keys are "state.NAME.KEY" and "param_groups.NAME.KEY".

    The groups are lost, so each parameter gets one of its own.
    """
    groups: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in flat.items():
        if key.startswith("param_groups."):
            name, _, last = key.removeprefix("param_groups.").rpartition(".")
            groups[name][last] = value
    state: dict[str, Any] = {}
    for key, value in flat.items():
        if key.startswith("state."):
            parts = key.split(".")[1:]
            length = next((count for count in range(1, len(parts)) if ".".join(parts[:count]) in groups), None)
            if length is None:
                raise ValueError(f"it has {key!r}, but no group for that parameter: pass the key of a whole state dict")
            put(state, [".".join(parts[:length]), *parts[length:]], value)
    return {"state": state, "param_groups": [values | {"params": [name]} for name, values in groups.items()]}
