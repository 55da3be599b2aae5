"""Creates a parameter's state, or brings it from any format, layout or device into the form that its kernel needs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.backends.interface import Call
from fusestep.formats.base import FP32, Format
from fusestep.formats.corrected import Correction
from fusestep.language.inputs import STEP, Buffer, Name, Role
from fusestep.language.rule import Group, State
from fusestep.options import OPTION_STATES
from fusestep.state.decoding import calls_to_set_master_weight, convert, master_weight, plain_value
from fusestep.state.layout import Layout, fill
from fusestep.state.matrices import MatrixStates
from fusestep.state.schema import Entry, Schema, buffers_by_key, find_format, is_encoded, known_buffers, plain_format

_MOST_ELEMENTS_AT_ONCE = 2**24


def _in_rows(tensors: list[Tensor]) -> Iterable[Sequence[Tensor]]:
    """Cuts tensors along their first dimension, which no block runs along, so that temporaries stay small."""
    if (pieces := math.ceil(tensors[0].numel() / _MOST_ELEMENTS_AT_ONCE)) < 2:
        return [tensors]
    return zip(*(tensor.chunk(pieces) for tensor in tensors), strict=True)


def fresh_entries(
    params: Sequence[Tensor], layout: Layout, schema: Schema, matrix_states: MatrixStates, group: Group
) -> list[Entry]:
    """Creates the state of like parameters that have none."""
    entries: list[Entry] = [{} for _ in params]
    for key, buffer in schema.buffers.items():
        for entry, zeros in zip(entries, layout.zeros_for_each(buffer, params), strict=True):
            entry[key] = zeros
    if schema.may_start_nonzero or matrix_states:
        for param, entry in zip(params, entries, strict=True):
            Converter(param, layout, schema, matrix_states, own={}).set_first_values(entry, group)
    return entries


class Converter:
    """Makes one parameter's entry. An old one must have passed `entry_problem`, and is copied unless in `own`."""

    def __init__(
        self, param: Tensor, layout: Layout, schema: Schema, matrix_states: MatrixStates, own: Mapping[str, Any]
    ) -> None:
        self._param, self._layout, self._schema, self._own = param, layout, schema, own
        self._matrix_states = matrix_states
        self.writes: list[Call] = []  # to make along with storing the new entry: they may round the weights anew

    def set_first_values(self, zeros: Entry, group: Group) -> None:
        """Completes an entry that has all of the schema's buffers, as zeros."""
        schema = self._schema
        for state in schema.may_start_nonzero:
            if (values := self._first_values(state, {}, group)) is not None:
                self._encode(state.name, schema.formats[state.name], values, zeros)
        zeros |= self._matrix_states.converted({}, {}, partial(schema.rule.first_value, group))

    def convert(self, old: Mapping[str, Any], group: Group, weights_are_loaded: bool = True) -> Entry:
        """Returns the entry in the schema's formats. Keys that are not ours come along as they are.

        What needs the weights waits for the next step unless `weights_are_loaded`: starting an average, reading
        another package's hidden bits, and adding hidden bits to weights that have become wider.
        """
        rule, formats, new = self._schema.rule, self._schema.formats, Entry()
        if STEP in formats:
            new[STEP] = self._count(old)
        for state in rule.own_states:
            stored_as = formats.get(state.name) or plain_format(rule, state, self._schema.plain)
            if find_format(old, rule, state.name):
                new |= self._value(old, state.name, stored_as)
            elif state.name in formats:
                new |= self._store(state.name, stored_as, self._first_values(state, old, group))
        new |= self._hidden_bits(old, weights_are_loaded)
        for name, state in OPTION_STATES.items():
            if name in formats and old.get(name) is not None:
                new |= self._value(old, name, formats[name])
            elif name in formats and weights_are_loaded:
                new |= self._store(name, formats[name], self._first_values(state, old, group))
        new |= self._matrix_states.converted(old, self._own, partial(rule.first_value, group))
        others = {key: value for key, value in old.items() if key not in known_buffers(rule) and key not in new}
        # Where we have no use for these names, a wrapper may. Our own count is a tensor.
        if STEP in old and STEP not in formats and not isinstance(old[STEP], Tensor):
            others[STEP] = old[STEP]
        for name in (OPTION_STATES.keys() & old.keys()) - formats.keys():
            if self._own.get(name) is old[name]:
                others[name] = old[name]
        return new | others

    def _hidden_bits(self, old: Mapping[str, Any], weights_are_loaded: bool) -> Entry:
        wanted, found = self._schema.formats[Role.WEIGHT].hidden, find_format(old, self._schema.rule, Role.WEIGHT)
        is_correction = wanted is not None and isinstance(found, Correction)
        if not weights_are_loaded and (is_correction or self._layout.dtype.itemsize > 2):
            wanted = found
        if wanted is None:
            return {}
        if wanted is found or not is_correction:
            return self._value(old, Role.WEIGHT, wanted)
        new = self._store(Role.WEIGHT, wanted, None)
        self.writes = calls_to_set_master_weight(self._param, new, torch_compat.local(master_weight(self._param, old)))
        return new

    def _count(self, old: Mapping[str, Any]) -> Tensor:
        rule, buffer = self._schema.rule, self._schema.buffers[STEP]
        begun = any(find_format(old, rule, state.name) for state in rule.own_states)
        if begun and STEP not in old and callable(rule.counted):  # `init_state()` made it when no count was needed
            values = (plain_value(old, rule, state.name) for state in rule.own_states)
            begun = any(torch_compat.local(value).any() for value in values if value is not None)
        has_states = any(state.name in self._schema.formats for state in rule.own_states)
        # State that is all new is at step 0, unless the rule can have been counting with all of its states off.
        restarts = (
            has_states
            and not begun
            and not (rule.keeps_count and all(isinstance(state.when, str) for state in rule.own_states))
        )
        # Without a count, all that is known is that there has been a step.
        count = 0 if restarts else old.get(STEP, int(begun))
        if self._own.get(STEP) is count and self._layout.holds(count, buffer):
            return count  # type: ignore[return-value]
        new = self._layout.zeros(buffer, self._param)
        if isinstance(count, Tensor) and not torch_compat.local(count).is_cpu:
            return new.copy_(torch_compat.local(count).detach().reshape(()))
        return new.fill_(float(count)) if count else new

    def _first_values(self, state: State, old: Mapping[str, Any], group: Group) -> Tensor | None:
        """Returns what a state starts at, or None for zeros."""
        rule = self._schema.rule
        if state.weights:
            return master_weight(self._param, old)
        if not isinstance(first := rule.first_value(group, state), Tensor) and first == 0:
            return None
        values = self._layout.zeros(plain_format(rule, state, self._schema.plain).buffers(state.name)[0], self._param)
        shard = torch.view_as_real(local) if (local := torch_compat.local(values)).is_complex() else local
        fill(shard, first)
        return values

    def _value(self, old: Mapping[str, Any], name: Name, stored_as: Format) -> Entry:
        buffers, found = buffers_by_key(name, stored_as), find_format(old, self._schema.rule, name)
        if found is not None and buffers_by_key(name, found).keys() == buffers.keys():
            return {key: self._adopt(key, old[key], buffer) for key, buffer in buffers.items()}
        return self._store(name, stored_as, plain_value(old, self._schema.rule, name))

    def _store(self, name: Name, stored_as: Format, values: Tensor | None) -> Entry:
        """Encodes the values, or zeros, into new buffers. In every format, zero bytes mean zero."""
        new = {key: self._layout.zeros(b, self._param) for key, b in buffers_by_key(name, stored_as).items()}
        if values is not None:
            self._encode(name, stored_as, values, new)
        return new

    def _encode(self, name: Name, stored_as: Format, values: Tensor, entry: Entry) -> None:
        """Writes the values to their buffers in the entry."""
        shards = [torch_compat.local(entry[key]) for key in buffers_by_key(name, stored_as)]
        values = self._own_part(values, stored_as.buffers(name)[0])
        if not is_encoded(stored_as):
            shards[0].copy_(values)
            return
        for source, *targets in _in_rows([values, *shards]):
            encoded = [target.contiguous() for target in targets]
            convert(FP32, [source.to(targets[0].device, torch.float32)], stored_as, encoded, self._layout.segment)
            torch_compat.copy_each(targets, encoded)

    def _adopt(self, key: str, tensor: Tensor, buffer: Buffer) -> Tensor:
        if self._own.get(key) is tensor and self._layout.holds(tensor, buffer):
            return tensor
        copy = self._layout.zeros(buffer, self._param)
        torch_compat.local(copy).copy_(self._own_part(tensor, buffer))
        return copy

    def _own_part(self, tensor: Tensor, buffer: Buffer) -> Tensor:
        """Returns this rank's share of a tensor that is sharded like the buffer, or whole."""
        sharding = self._layout.sharding_of(buffer)
        if sharding is None or torch_compat.is_dtensor(tensor):
            tensor = torch_compat.local(tensor).detach()
            return tensor if tensor.layout is torch.strided else tensor.to_dense()
        return sharding.box(tuple(tensor.shape)).of(tensor.detach())
