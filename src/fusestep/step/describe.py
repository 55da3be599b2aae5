"""Makes ParamInfos from an optimizer's groups, checking every tensor on the way, and creates their state."""

from __future__ import annotations

import warnings
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.backends.cpu.threads import safe_after_fork
from fusestep.gradients.source import Gradients
from fusestep.language.inputs import Role, Storage
from fusestep.language.rule import Group
from fusestep.offload import host
from fusestep.options import GROUP_OPTIONS, OPTION_STATES, Config
from fusestep.options.arguments import check_choice
from fusestep.runtime.hyperparameters import Settings
from fusestep.runtime.params import ParamInfo, Tensors, traced
from fusestep.runtime.planner import find_repeats
from fusestep.sharding.flat import flat_shard_problem, fsdp1_can_save, has_flat_shards
from fusestep.sharding.owners import owners_of
from fusestep.state.decoding import absorb_hidden_bits
from fusestep.state.layout import Layout, gradient_dtype
from fusestep.state.schema import buffers_by_key, choose_schema, find_format, without_outdated
from fusestep.state.store import replace_entry, tensors_in
from fusestep.state.validation import entry_problem, is_shared, is_sparse, write_problem
from fusestep.step.groups import check_forms, param_name, trained


class Warner:
    def __init__(self) -> None:
        self._given: set[str] = set()

    def __call__(self, message: str) -> None:
        if message not in self._given:
            self._given.add(message)
            warnings.warn(f"fusestep: {message}", stacklevel=3)


def _check_stays_shared(param: ParamInfo, old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    kept = old.keys() & new.keys() & param.own_keys
    if not any(is_shared(tensor) for key in kept for tensor in tensors_in(old[key])):
        return
    for key in [*param.schema.buffers, *sorted(param.matrix_states.names)]:
        if list(map(id, tensors_in(new[key]))) != list(map(id, tensors_in(old.get(key)))):
            raise param.error(
                f"its state is in shared memory, but {key!r} is missing or not in the dtype or layout that is "
                "needed, and other processes would not see a new one. Make it with optimizer.share_memory()"
            )


class Describer:
    def __init__(
        self,
        groups: Sequence[Group],
        settings: Sequence[Settings],
        tensors: Tensors,
        config: Config,
        gradients: Gradients,
        warn_once: Warner,
        in_backward: bool = False,
    ) -> None:
        for index, (group, each) in enumerate(zip(groups, settings, strict=True)):
            check_forms(each.rule, group, index)
            for name, choices in GROUP_OPTIONS.items():
                check_choice(name, getattr(each, name), choices)
        self._groups, self._settings, self._tensors = groups, settings, tensors
        self.config, self._gradients, self._warn_once = config, gradients, warn_once
        self._in_backward = in_backward
        self._starts = [0, *accumulate(len(group["params"]) for group in groups)]

    def _position(self, index: int) -> tuple[int, int]:
        group = bisect_right(self._starts, index) - 1
        return group, index - self._starts[group]

    def name(self, index: int) -> str:
        group, place = self._position(index)
        return param_name(self._groups[group], group, place)

    def param(self, index: int) -> ParamInfo:
        """Decides its formats and its schedule. It does not look at the state."""
        weight, grad = self._tensors.weights[index], self._tensors.grads[index]
        if problem := write_problem(weight):
            raise ValueError(f"{self.name(index)} cannot be updated: {problem}")
        group = self._position(index)[0]
        settings = self._settings[group]
        gradient_stays = self._in_backward or (isinstance(grad, Tensor) and is_sparse(grad))
        layout = Layout(weight, settings.flattens, settings.offload, gradient_stays)
        in_use, has_blocks = settings.states_for(layout.shape), layout.has_blocks
        if has_blocks and not layout.has_blocks_in_rows:
            has_blocks = not traced(settings, in_use, True, Storage.FLOAT32, layout.form).has_vectors
        kept = in_use, settings.wide, settings.counted, settings.transforms
        formats = settings.weight_format, settings.state_format
        schema = choose_schema(settings.rule, *kept, *formats, layout.dtype, has_blocks)
        if for_gradient := self._gradients.transforms(layout):
            settings = settings._replace(transforms=(*settings.transforms, *for_gradient))
        grad_or_dtype = gradient_dtype(weight) if grad is None else grad
        return ParamInfo(
            index, group, self.name(index), layout, settings, schema, grad_or_dtype, lambda: self._owners[index]
        )

    @cached_property
    def _owners(self) -> list[int | None]:
        rules = (each.rule for each, group in zip(self._settings, self._groups, strict=True) for _ in group["params"])
        return owners_of(zip(self._tensors.weights, rules, strict=True))

    def is_ready(self, param: ParamInfo) -> bool:
        """Tells whether kernels can use its state as it is."""
        entry = self._tensors.entry(param.index)
        return param.schema.describes(entry, param.layout) and param.matrix_states.are_in(entry)

    def params_for_a_step(self, indices: list[int]) -> list[ParamInfo]:
        """Describes them for a planner. A parameter with no gradient keeps a row if one may come."""
        tensors = self._tensors
        if repeats := find_repeats(tensors.keys):
            self._warn_once(f"{self.name(min(repeats))} is listed more than once, and is updated once")
        params = [self.param(i) for i in indices if tensors.grads[i] is not None or self._may_get_a_gradient(i)]
        self._check_flat_shards(params)
        is_ready = {param: self.is_ready(param) for param in params}
        unready = [param for param in params if not is_ready[param] and tensors.grads[param.index] is not None]
        self._make_state(unready)
        for param in [*filter(is_ready.get, params), *unready]:
            param.locate(tensors)
        return params

    def _may_get_a_gradient(self, index: int) -> bool:
        weight = self._tensors.weights[index]
        return bool(weight.requires_grad or self._tensors.entry(index)) and not write_problem(weight)

    @safe_after_fork
    @torch.inference_mode(False)  # state made under it could not be changed outside it
    @torch.no_grad()
    def init_state(self, sharing: bool) -> list[ParamInfo]:
        """Creates all state that is missing. With `sharing`, the caller will share what is new."""
        params = list(map(self.param, trained(self._tensors.keys)))
        self._check_flat_shards(params)
        self._make_state([param for param in params if not self.is_ready(param)], sharing)
        return params

    def _make_state(self, params: list[ParamInfo], sharing: bool = False) -> None:
        self.check_state(params)
        absorb_hidden_bits([(self._tensors.weights[each.index], self._tensors.entry(each.index)) for each in params])
        for param in params:
            self._make_ready(param, sharing)

    def check_state(self, params: list[ParamInfo]) -> None:
        """Refuses state that cannot be made ready."""
        for param in params:
            entry = without_outdated(self._tensors.entry(param.index), param.settings.rule, param.layout.shape)
            if not entry:
                continue
            problem = entry_problem(entry, param.settings.rule, param.layout)
            if problem := problem or param.matrix_states.problem(entry, has_begun=False):
                raise param.error(f"{problem}. To start its state afresh, delete optimizer.state[parameter]")
        self.check_host_memory(params)

    def check_host_memory(self, params: Iterable[ParamInfo]) -> None:
        """Refuses if there is no room for the offloaded state that they do not have yet."""
        needed = 0
        for param in params:
            entry, layout = self._tensors.entry(param.index), param.layout
            if layout.link is not None:
                buffers = param.schema.buffers.items()
                needed += layout.host_bytes(each for key, each in buffers if not layout.holds(entry.get(key), each))
                needed += 0 if param.matrix_states.are_in(entry) else param.matrix_states.host_bytes
        host.check_room(needed)

    def add_hidden_bits(self, param: ParamInfo) -> bool:
        """Adds zeros if its format has hidden bits and its state has none, and returns whether it did."""
        hidden = param.schema.formats[Role.WEIGHT].hidden
        entry = without_outdated(self._tensors.entry(param.index), param.settings.rule, param.layout.shape)
        if hidden is None or find_format(entry, param.settings.rule, Role.WEIGHT):
            return False
        weight, buffers = self._tensors.weights[param.index], buffers_by_key(Role.WEIGHT, hidden)
        zeros = {key: param.layout.zeros(buffer, weight) for key, buffer in buffers.items()}
        replace_entry(self._tensors.state, self._tensors.keys[param.index], entry | zeros)
        return True

    def _make_ready(self, param: ParamInfo, sharing: bool) -> None:
        """Creates what is missing and converts the rest."""
        entry = self._tensors.entry(param.index)
        if entry and param.layout.link is not None:
            param.layout.link.wait()
        old = without_outdated(entry, param.settings.rule, param.layout.shape)
        converter = param.converter(self._tensors.weights[param.index], own=old)
        new = converter.convert(old, self._groups[param.group])
        if not sharing:
            _check_stays_shared(param, old, new)
        for name in (OPTION_STATES.keys() & entry.keys()) - old.keys():
            meaning = OPTION_STATES[name].meaning
            warnings.warn(f"fusestep: {param.name} was resized, so its {meaning} starts afresh", stacklevel=2)
        replace_entry(self._tensors.state, self._tensors.keys[param.index], new, converter.writes)

    def _check_flat_shards(self, params: Sequence[ParamInfo]) -> None:
        weights = self._tensors.weights
        flat = [param for param in params if torch_compat.is_sharded_by_fsdp1(weights[param.index]) is not None]
        if flat and has_flat_shards(weights):
            for param in flat:
                if problem := flat_shard_problem(param.schedule, param.sees_shape, self.config.norm_group is not None):
                    raise param.error(problem)
        for param in flat:
            if not all(map(fsdp1_can_save, param.schema.buffers.values())):
                raise param.error(
                    "FSDP1's optim_state_dict() takes only floating-point state, so it could not save the weights' "
                    "hidden bits. Use weight_format='stochastic', fp32 parameters with FSDP's mixed precision, or FSDP2"
                )
