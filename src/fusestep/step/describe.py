"""Makes ParamInfos from an optimizer's groups, checking every tensor on the way, and creates their state."""

from __future__ import annotations

import warnings
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from itertools import accumulate
from typing import Any
from weakref import WeakValueDictionary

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
from fusestep.runtime.description import Description, cannot_update, traced
from fusestep.runtime.hyperparameters import Settings
from fusestep.runtime.params import Namer, ParamInfo, Tensors
from fusestep.sharding.flat import flat_shard_problem, fsdp1_can_save, has_flat_shards
from fusestep.sharding.owners import owners_of
from fusestep.state.conversion import fresh_entries
from fusestep.state.decoding import absorb_hidden_bits
from fusestep.state.layout import Layout, gradient_dtype, signature
from fusestep.state.schema import Entry, buffers_by_key, choose_schema, find_format, without_outdated
from fusestep.state.store import replace_entry, tensors_in
from fusestep.state.validation import entry_problem, is_shared, is_sparse, is_trained, write_problem
from fusestep.step.groups import check_forms, name_in_group, names_of, param_name, trained_indices

_Kind = tuple[Hashable, Hashable]  # the signatures of a weight and of its gradient, or the dtype that this will have
Descriptions = WeakValueDictionary[tuple[Any, ...], Description]
"""One optimizer's, by all that they were made from. Each lasts only as long as a ParamInfo has it."""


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
        descriptions: Descriptions,
        in_backward: bool = False,
    ) -> None:
        for index, (group, each) in enumerate(zip(groups, settings, strict=True)):
            check_forms(each.rule, group, index)
            for name, choices in GROUP_OPTIONS.items():
                check_choice(name, getattr(each, name), choices)
        self._groups, self._settings, self._tensors = groups, settings, tensors
        self.config, self._gradients, self._warn_once = config, gradients, warn_once
        self._descriptions, self._in_backward = descriptions, in_backward
        self._starts = [0, *accumulate(len(group["params"]) for group in groups)]
        self._seen: dict[tuple[int, _Kind], tuple[Description, Namer]] = {}  # by group, which saves hashing settings

    def _group_of(self, index: int) -> int:
        return bisect_right(self._starts, index) - 1

    def name(self, index: int) -> str:
        group = self._group_of(index)
        return param_name(self._groups[group], group, index - self._starts[group])

    def param(self, index: int) -> ParamInfo:
        """Decides its formats and its schedule. It does not look at the state."""
        if (param := self._param_if_writable(index)) is None:
            raise cannot_update(self.name(index), write_problem(self._tensors.weights[index]))
        return param

    def _param_if_writable(self, index: int) -> ParamInfo | None:
        weight, grad, group = self._tensors.weights[index], self._tensors.grads[index], self._group_of(index)
        kind = signature(weight), gradient_dtype(weight) if grad is None else signature(grad)
        if (found := self._seen.get((group, kind)) or self._find(index, group, kind)) is None:
            return None
        description, namer = found
        return ParamInfo(description, index, group, namer)

    def _find(self, index: int, group: int, kind: _Kind) -> tuple[Description, Namer] | None:
        """Finds the description of a like parameter, which has passed the same checks, or else makes one."""
        settings = self._settings[group]
        key = kind, settings, self._in_backward, type(self._gradients)
        if (description := self._descriptions.get(key)) is None:
            if write_problem(self._tensors.weights[index]):
                return None
            description = self._describe(index, settings)
        namer = partial(name_in_group, names_of(self._groups[group]), group, self._starts[group])
        # The rank that owns matrix state differs from one parameter to the next.
        if None not in kind and description.matrix_states.owner is None:
            self._descriptions[key] = description
            self._seen[group, kind] = description, namer
        return description, namer

    def _describe(self, index: int, settings: Settings) -> Description:
        weight, grad = self._tensors.weights[index], self._tensors.grads[index]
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
        return Description(self.name(index), layout, settings, schema, grad_or_dtype, lambda: self._owners[index])

    @cached_property
    def _owners(self) -> list[int | None]:
        rules = (each.rule for each, group in zip(self._settings, self._groups, strict=True) for _ in group["params"])
        return owners_of(zip(self._tensors.weights, rules, strict=True))

    def is_ready(self, param: ParamInfo) -> bool:
        """Tells whether kernels can use its state as it is."""
        if not (entry := self._tensors.entry(param.index)):
            return param.description.is_stateless
        return param.schema.describes(entry, param.layout) and param.matrix_states.are_in(entry)

    def params_for_a_step(self, indices: list[int], repeats: Collection[int]) -> list[ParamInfo]:
        """Describes them for a planner, and locates those that have state or a gradient."""
        if repeats:
            self._warn_once(f"{self.name(min(repeats))} is listed more than once, and is updated once")
        tensors, params = self._tensors, []
        for index in indices:
            if tensors.grads[index] is not None:
                params.append(self.param(index))
            elif self._may_get_a_gradient(index) and (reserved := self._param_if_writable(index)):
                params.append(reserved)
        self._check_flat_shards(params)
        ready, unready = [], []
        for param in params:
            if self.is_ready(param):
                ready.append(param)
            elif tensors.grads[param.index] is not None:
                unready.append(param)
        shared = self._sharing_an_entry_with(unready)
        converted = self._make_state(unready)
        for param in ready:
            if param.index not in shared or self.is_ready(param):
                param.locate(tensors)
        for param in unready:
            param.locate(tensors, is_fresh=param not in converted)
        return params

    def _sharing_an_entry_with(self, unready: list[ParamInfo]) -> set[int]:
        """Finds the others whose state is the same dict as one of these. Refuses one that needs another form of it."""
        _, grads, state, keys = self._tensors
        owners = {id(dict.get(state, keys[param.index])): param for param in unready}
        owners.pop(id(None), None)
        if not owners:
            return set()
        shared = set()
        for index, key in enumerate(keys):
            if (owner := owners.get(id(dict.get(state, key)))) is None or key is keys[owner.index]:
                continue
            if grads[index] is not None and self.param(index).description is not owner.description:
                raise owner.error(
                    f"its entry in optimizer.state is the same dict as that of {self.name(index)}, whose shape, dtype, "
                    "layout or options differ. Give each its own, with copy.deepcopy()"
                )
            shared.add(index)
        return shared

    def _may_get_a_gradient(self, index: int) -> bool:
        return is_trained(self._tensors.weights[index]) or bool(self._tensors.entry(index))

    @safe_after_fork
    @torch.inference_mode(False)  # state made under it could not be changed outside it
    @torch.no_grad()
    def init_state(self, sharing: bool) -> list[ParamInfo]:
        """Creates all state that is missing. With `sharing`, the caller will share what is new."""
        params = list(map(self.param, trained_indices(self._tensors.keys)))
        self._check_flat_shards(params)
        self._make_state([param for param in params if not self.is_ready(param)], sharing)
        return params

    def _make_state(self, params: list[ParamInfo], sharing: bool = False) -> Collection[ParamInfo]:
        """Creates or converts their state. Returns those that had some."""
        weights, _, state, keys = self._tensors
        old = {param: entry for param in params if (entry := self._tensors.entry(param.index))}
        self._check_entries(old)
        self.check_host_memory(params)
        absorb_hidden_bits([(weights[param.index], entry) for param, entry in old.items()])
        fresh = self._fresh_entries(param for param in params if param not in old)
        for param in params:
            if param in old:
                self._convert(param, sharing)
            else:
                replace_entry(state, keys[param.index], fresh[param.index])
        return old.keys()

    def _fresh_entries(self, params: Iterable[ParamInfo]) -> dict[int, Entry]:
        """Creates state for these, by index. Like parameters get theirs together."""
        alike: dict[tuple[Description, int], list[int]] = defaultdict(list)
        for param in params:
            alike[param.description, param.group].append(param.index)
        entries: dict[int, Entry] = {}
        for (each, group), indices in alike.items():
            weights = [self._tensors.weights[index] for index in indices]
            new = fresh_entries(weights, each.layout, each.schema, each.matrix_states, self._groups[group])
            entries.update(zip(indices, new, strict=True))
        return entries

    def check_state(self, params: list[ParamInfo]) -> None:
        """Refuses state that cannot be made ready."""
        self._check_entries(params)
        self.check_host_memory(params)

    def _check_entries(self, params: Iterable[ParamInfo]) -> None:
        for param in params:
            entry = without_outdated(self._tensors.entry(param.index), param.settings.rule, param.layout.shape)
            if not entry:
                continue
            problem = entry_problem(entry, param.settings.rule, param.layout)
            if problem := problem or param.matrix_states.problem(entry, has_begun=False):
                raise param.error(f"{problem}. To start its state afresh, delete optimizer.state[parameter]")

    def check_host_memory(self, params: Iterable[ParamInfo]) -> None:
        """Refuses if there is no room for the offloaded state that they do not have yet."""
        needed = 0
        for param in params:
            if (layout := param.layout).link is not None:
                entry, buffers = self._tensors.entry(param.index), param.schema.buffers.items()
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

    def _convert(self, param: ParamInfo, sharing: bool) -> None:
        """Converts the state that it has, and creates the rest."""
        entry = self._tensors.entry(param.index)
        if param.layout.link is not None:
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
                sees_shape, has_norm_group = param.description.sees_shape, self.config.norm_group is not None
                if problem := flat_shard_problem(param.schedule, sees_shape, has_norm_group):
                    raise param.error(problem)
        for param in flat:
            if not all(map(fsdp1_can_save, param.schema.buffers.values())):
                raise param.error(
                    "FSDP1's optim_state_dict() takes only floating-point state, so it could not save the weights' "
                    "hidden bits. Use weight_format='stochastic', fp32 parameters with FSDP's mixed precision, or FSDP2"
                )
