"""A parameter's state: creating it, checking it, and bringing it into the form that its kernel needs."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.backends.interface import Operands
from fusestep.backends.torch import TorchKernel, dtype_of
from fusestep.formats.halves import Half
from fusestep.language.formats import FP32, Format, Int8, Part, Plain, Split
from fusestep.language.pipeline import EMA, Spec, conversion_program
from fusestep.language.program import Source
from fusestep.language.rule import Rule, State
from fusestep.runtime.bucket import flat
from fusestep.runtime.work import STEP, Slot
from fusestep.sharding.placements import Sharding
from fusestep.state.layout import PLAIN_FORMATS, Layout, is_backed, part_shape, scalar_device

Entry = dict[str, Any]

HIDDEN_PARTS = {bits: Split(Half.BF16, bits).parts[1] for bits in (16, 8)}
HIDDEN_KEYS = {bits: Source.WEIGHT.value + part.suffix for bits, part in HIDDEN_PARTS.items()}
_PLAIN = FP32.parts[0]


def forms_of(state: State) -> dict[str, Part]:
    """Its plain key, then those of its int8 codes and scales."""
    return {state.name + part.suffix: part for part in (_PLAIN, *Int8(state.nonnegative).parts)}


def known_parts(rule: Rule) -> dict[str, Part]:
    """Every key that this rule's state can have, in any format, but for the count."""
    parts = {EMA: _PLAIN} | {HIDDEN_KEYS[bits]: part for bits, part in HIDDEN_PARTS.items()}
    for state in rule.states:
        parts |= forms_of(state)
    return parts


def needed_parts(spec: Spec) -> Iterator[tuple[str, Part]]:
    for state, stored_as in zip(spec.rule.states, spec.states, strict=True):
        if stored_as is not None:
            yield from ((state.name + part.suffix, part) for part in stored_as.parts)
    yield from ((Source.WEIGHT.value + part.suffix, part) for part in spec.weight.parts[1:])
    if spec.ema:
        yield EMA, Plain(spec.work).parts[0]


def _is_count(value: object, layout: Layout) -> bool:
    if type(value) is not Tensor or not torch_compat.is_plain(value) or not is_backed(value):
        return False
    return (value.shape, value.dtype, value.device) == ((), torch.float32, scalar_device(layout.device))


def is_ready(entry: Mapping[str, Any], spec: Spec, layout: Layout) -> bool:
    if spec.counted and not _is_count(entry.get(STEP), layout):
        return False
    needed = dict(needed_parts(spec))
    if len(entry) > len(needed) + spec.counted:  # another form of the same value would go stale
        in_use = [state for state, stored_as in zip(spec.rule.states, spec.states, strict=True) if stored_as]
        forms = {*HIDDEN_KEYS.values()}.union(*map(forms_of, in_use))
        if not forms.isdisjoint(entry.keys() - needed.keys()):
            return False
    return all(layout.holds(entry.get(key), part) for key, part in needed.items())


def has_state(entry: Mapping[str, Any], state: State) -> bool:
    return any(entry.get(key) is not None for key in forms_of(state))


def entry_problem(entry: Mapping[str, Any], rule: Rule, layout: Layout) -> str | None:
    """What keeps this state from being converted for the parameter, if anything."""
    for key, part in known_parts(rule).items():
        if entry.get(key) is not None and (problem := _tensor_problem(entry[key], part, layout)):
            return f"its state {key!r} {problem}"
    for state in rule.states:
        _, codes, scales = forms_of(state)
        if (codes in entry) != (scales in entry):
            return f"its state must have both {codes!r} and {scales!r}, but has only one"
    present = {state.name: has_state(entry, state) for state in rule.states if state.when is None}
    if any(present.values()) and not all(present.values()):
        return f"its state lacks {min(present, key=present.__getitem__)!r}, without which the rest is wrong"
    count = entry.get(STEP, 0)
    if isinstance(count, Tensor) and count.numel() == 1 and not count.is_complex():
        count = count.item() if count.is_cpu and torch_compat.is_plain(count) else 0
    if not isinstance(count, numbers.Real) or not 0 <= float(count) < math.inf:
        return f"its 'step' must be one number, at least 0, but is {count!r}"
    return None


def _tensor_problem(tensor: object, part: Part, layout: Layout) -> str | None:
    if not isinstance(tensor, Tensor):
        return f"is a {type(tensor).__name__}, not a tensor"
    if part.suffix and tensor.dtype is not getattr(torch, part.dtype):
        return (
            f"is {tensor.dtype}, not torch.{part.dtype}: it must never be cast, so give torch.optim torch_state_dict()"
        )
    if not part.suffix and (tensor.dtype not in PLAIN_FORMATS or tensor.is_complex() != layout.dtype.is_complex):
        return f"is {tensor.dtype}, which cannot go with a {layout.dtype} parameter"
    shape = part_shape(layout.shape, part)
    if shape is None or tensor.shape != shape:
        return f"has shape {tuple(tensor.shape)}, but the parameter needs {shape}: it belongs to another model or shard"
    shard = torch_compat.local(tensor)
    if (sharding := Sharding.of(tensor)) is not None:
        if sharding != layout.sharding:
            wanted = layout.sharding or "not sharded"
            return f"is {sharding}, but the parameter is {wanted}: reshard it with torch.distributed.checkpoint"
        if layout.sharding is not None and sharding.place != layout.sharding.place:
            return "is another rank's shard: save and load with torch.distributed.checkpoint, or one file for each rank"
        if shard.shape != (wanted_shape := sharding.box(shape).sizes):
            return f"has a shard of shape {tuple(shard.shape)}, but this rank's is {wanted_shape}"
    elif layout.sharding is not None and not layout.sharding.is_boxes():
        return f"is whole, and the shards of {layout.sharding} are interleaved: shard it with distribute_tensor first"
    if (shard.is_meta and layout.device.type != "meta") or (torch_compat.has_memory(shard) and not is_backed(shard)):
        return "has no storage: restore it first"
    return None


def _convert(source: Format, inputs: Sequence[Tensor], target: Format, outputs: Sequence[Tensor], segment: int) -> None:
    """All tensors are local, and the outputs contiguous."""
    if inputs[0].numel():
        pairs = zip((*inputs, *outputs), (*source.parts, *target.parts), strict=True)
        tensors = [flat(tensor.contiguous(), dtype_of(part.storage)) for tensor, part in pairs]
        TorchKernel(conversion_program(source, target)).run([Operands(tensors, segment)], [])


def decode(stored_as: Format, tensors: Sequence[Tensor]) -> Tensor:
    """A new fp32 tensor, sharded like the first of `tensors`."""
    shards = [torch_compat.local(tensor).detach() for tensor in tensors]
    values = torch.zeros(shards[0].shape, dtype=torch.float32, device=shards[0].device)
    segment = math.prod(values.shape[shards[-1].dim() - 1 :]) if stored_as.parts[-1].per_block else 1
    _convert(stored_as, [shard.to(values.device) for shard in shards], FP32, [values], segment)
    sharding = Sharding.of(tensors[0])
    return values if sharding is None else sharding.wrap(values, tuple(tensors[0].shape))


def plain_value(entry: Mapping[str, Any], state: State) -> Tensor | None:
    codes = Int8(state.nonnegative)
    if entry.get(state.name) is None and state.name + codes.parts[0].suffix in entry:
        return decode(codes, [entry[state.name + part.suffix] for part in codes.parts])
    return entry.get(state.name)


class Conformer:
    """Builds the entry that a kernel needs from one in any format, layout or place, which has been checked.

    `reuse(key, tensor)` says whether a tensor that is already in the right form may be kept rather than copied.
    """

    def __init__(self, param: Tensor, slot: Slot, reuse: Callable[[str, Tensor], bool]) -> None:
        self._param, self._spec, self._layout, self._reuse = param, slot.spec, slot.layout, reuse
        # A rule whose states may all be off can have been counting without any.
        self._counts_without_state = slot.keeps_count and all(state.when for state in slot.spec.rule.states)

    def conform(self, old: Mapping[str, Any], first_values: Sequence[float], start_average: bool = True) -> Entry:
        spec, new = self._spec, {}
        if spec.counted:
            # State that is all new is at step 0. Without a count, all that is known is that there has been a step.
            begun = any(has_state(old, state) for state in spec.rule.states)
            restarts = any(spec.states) and not begun and not self._counts_without_state
            new[STEP] = self._count(0 if restarts else old.get(STEP, int(begun)))
        for state, stored_as, first in zip(spec.rule.states, spec.states, first_values, strict=True):
            if stored_as is not None or has_state(old, state):
                new |= self._state(old, state, stored_as or Plain(spec.work), first)
        if isinstance(spec.weight, Split):
            new[HIDDEN_KEYS[spec.weight.hidden_bits]] = self._hidden(old, spec.weight.hidden_bits)
        if spec.ema and old.get(EMA) is not None:
            new[EMA] = self._adopt(EMA, old[EMA], Plain(spec.work).parts[0])
        elif spec.ema and start_average:
            new[EMA] = self._copy(master_weight(self._param, old), Plain(spec.work).parts[0])
        foreign = old.keys() - known_parts(spec.rule).keys() - {STEP} if old else ()
        return new | {key: old[key] for key in old if key in foreign}

    def _count(self, count: Any) -> Tensor:
        if _is_count(count, self._layout) and self._reuse(STEP, count):
            return count
        device = scalar_device(self._layout.device)
        if isinstance(count, Tensor) and not torch_compat.local(count).is_cpu:
            return torch_compat.local(count).detach().reshape(()).to(device, torch.float32, copy=True)
        return torch.full((), float(count), dtype=torch.float32, device=device)

    def _own_part(self, tensor: Tensor) -> Tensor:
        """This rank's share of a tensor that is sharded like the parameter, or whole."""
        sharding = self._layout.sharding
        if sharding is None or torch_compat.is_dtensor(tensor):
            tensor = torch_compat.local(tensor).detach()
            return tensor if tensor.layout is torch.strided else tensor.to_dense()
        return sharding.box(tuple(tensor.shape)).of(tensor.detach())

    def _copy(self, tensor: Tensor, part: Part) -> Tensor:
        target = self._layout.zeros(part, self._param)
        torch_compat.local(target).copy_(self._own_part(tensor))
        return target

    def _adopt(self, key: str, tensor: Tensor, part: Part) -> Tensor:
        return tensor if self._layout.holds(tensor, part) and self._reuse(key, tensor) else self._copy(tensor, part)

    def _state(self, old: Mapping[str, Any], state: State, stored_as: Format, first: float) -> Entry:
        parts = {state.name + part.suffix: part for part in stored_as.parts}
        assigned_plain = state.name not in parts and old.get(state.name) is not None
        if not assigned_plain and all(old.get(key) is not None for key in parts):
            return {key: self._adopt(key, old[key], part) for key, part in parts.items()}
        values = plain_value(old, state) if old else None
        if values is None and first != 0:
            values = self._layout.zeros(Plain(self._spec.work).parts[0], self._param)
            torch_compat.local(values).fill_(complex(first, first) if values.is_complex() else first)
        if values is not None and not isinstance(stored_as, Int8):
            return {key: self._copy(values, part) for key, part in parts.items()}
        new = {key: self._layout.zeros(part, self._param) for key, part in parts.items()}
        if values is not None:
            source = self._own_part(values).to(self._layout.device, torch.float32)
            _convert(FP32, [source], stored_as, list(map(torch_compat.local, new.values())), self._layout.segment)
        return new

    def _hidden(self, old: Mapping[str, Any], bits: int) -> Tensor:
        """Converts the remainder by itself: the visible weights may not have been loaded yet."""
        key, part, other = HIDDEN_KEYS[bits], HIDDEN_PARTS[bits], old.get(HIDDEN_KEYS[24 - bits])
        if old.get(key) is not None:
            return self._adopt(key, old[key], part)
        new = self._layout.zeros(part, self._param)
        if other is not None and torch_compat.local(new).numel():
            other = self._own_part(other)
            if bits == 8:
                remainder = other.contiguous().view(torch.int16).squeeze(-1)
                torch_compat.local(new).copy_((remainder.clamp(max=2**15 - 129) + 128) >> 8)
            else:
                torch_compat.local(new).view(torch.int16).squeeze(-1).copy_(other.to(torch.int16) << 8)
        return new


def master_weight(param: Tensor, entry: Mapping[str, Any]) -> Tensor:
    """A copy of the weights with their hidden bits, in fp32 or wider."""
    half = getattr(PLAIN_FORMATS.get(param.dtype), "half", None)
    for bits, key in HIDDEN_KEYS.items():
        if half is not None and (hidden := entry.get(key)) is not None:
            return decode(Split(half, bits), [param, hidden])
    shard = torch_compat.local(param).detach().to(torch.promote_types(param.dtype, torch.float32), copy=True)
    sharding = Sharding.of(param)
    return shard if sharding is None else sharding.wrap(shard, tuple(param.shape))
