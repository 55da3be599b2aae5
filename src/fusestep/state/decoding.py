"""Decodes and encodes stored values outside a step, through the torch back end."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.backends.interface import Call, Operands, run_calls
from fusestep.backends.torch import TorchKernel, dtype_of
from fusestep.formats import LOADED_WEIGHT_FORMATS
from fusestep.formats.base import FP32, Format
from fusestep.formats.halves import Half
from fusestep.formats.noise import NO_NOISE
from fusestep.formats.rounded import Rounded
from fusestep.language.inputs import Name, Role, Storage
from fusestep.language.program import Program, build_program
from fusestep.language.rule import Rule
from fusestep.sharding.placements import Sharding
from fusestep.state.layout import PLAIN_FORMATS
from fusestep.state.schema import (
    HIDDEN_KEYS,
    buffers_by_key,
    find_format,
    is_encoded,
    known_buffers,
    known_formats,
    uses_blocks,
)
from fusestep.state.store import each_tensor
from fusestep.state.strides import flat


@lru_cache(maxsize=64)
def _conversion(source: Format, target: Format) -> Program:
    stores = target.write("target", source.read("source"), NO_NOISE)
    return build_program(Storage.FLOAT32, source.buffers("source")[0], stores)


WeightAndEntry = tuple[Tensor, Mapping[str, Any]]


def convert(source: Format, inputs: Sequence[Tensor], target: Format, outputs: Sequence[Tensor], segment: int) -> None:
    """Converts between formats, rounding to nearest. All tensors are local, and the outputs contiguous."""
    if inputs[0].numel():
        program = _conversion(source, target)
        tensors = dict(zip(source.buffers("source") + target.buffers("target"), (*inputs, *outputs), strict=True))
        row = {k: flat(tensors[b].contiguous(), dtype_of(b.storage)) for k, b in enumerate(program.buffers)}
        for calls in TorchKernel(program).calls_by_chunk(Operands(row, segment)):
            run_calls(calls)


def decode(stored_as: Format, tensors: Sequence[Tensor]) -> Tensor:
    """Returns a new fp32 tensor, sharded like the first of `tensors`."""
    shards = [torch_compat.local(tensor).detach() for tensor in tensors]
    dims = shards[0].dim()
    if stored_as.buffers("")[0].storage.size > shards[0].itemsize:  # the last dimension has the pieces of a value
        dims -= 1
    values = torch.zeros(shards[0].shape[:dims], dtype=torch.float32, device=shards[0].device)
    segment = math.prod(values.shape[shards[-1].dim() - 1 :]) if uses_blocks(stored_as) else 1
    convert(stored_as, [shard.to(values.device) for shard in shards], FP32, [values], segment)
    sharding = Sharding.of(tensors[0])
    return values if sharding is None else sharding.wrap(values, tuple(tensors[0].shape[:dims]))


def plain_value(entry: Mapping[str, Any], rule: Rule, name: Name) -> Tensor | None:
    """Returns the entry's own tensor if it holds plain numbers, or else a decoded copy."""
    if (stored_as := find_format(entry, rule, name)) is None:
        return None
    tensors = [entry[key] for key in buffers_by_key(name, stored_as)]
    return decode(stored_as, tensors) if is_encoded(stored_as) else tensors[0]


def widened(value: Any) -> Any:
    """Returns a bf16 or fp16 tensor in fp32, and anything else as it is."""
    is_half = isinstance(value, Tensor) and value.dtype in (torch.bfloat16, torch.float16)
    return value.float() if is_half else value


def decoded_entry(entry: Mapping[str, Any], rule: Rule) -> dict[str, Any]:
    """Returns a copy with plain numbers in fp32 or wider, and without the weights' hidden bits."""
    values = {name: plain_value(entry, rule, name) for name in known_formats(rule) if isinstance(name, str)}
    found = {name: widened(value) for name, value in values.items() if value is not None}
    found = {key: _copy(value) if value is entry.get(key) else value for key, value in found.items()}
    others = (key for key in entry if key not in known_buffers(rule))  # a matrix op's, or a wrapper's
    return found | {key: each_tensor(widened, _copy(entry[key])) for key in others}


def _copy(value: Any) -> Any:
    if type(value) is list:  # a deep copy of a view would copy all that it is a part of
        return list(map(_copy, value))
    return value.detach().clone() if isinstance(value, Tensor) else copy.deepcopy(value)


def _hidden_bits(entry: Mapping[str, Any], half: Half) -> tuple[Format, list[Tensor]] | None:
    """Finds the format and the tensors of the hidden bits that the entry has, for weights of this half."""
    if HIDDEN_KEYS.isdisjoint(entry):
        return None
    for make in LOADED_WEIGHT_FORMATS:
        stored_as = make(half)
        hidden = [entry.get(key) for key in buffers_by_key(Role.WEIGHT, stored_as)]
        if hidden and all(tensor is not None for tensor in hidden):
            return stored_as, hidden  # type: ignore[return-value]
    return None


def _halves_of(param: Tensor, entry: Mapping[str, Any]) -> list[Half]:
    """Finds the halves whose hidden bits may go with these weights.

    An fp32 or fp64 model may have been given a half's values, to go on from a run in that half.
    """
    if isinstance(plain := PLAIN_FORMATS.get(param.dtype), Rounded):
        return [plain.half]
    shard = torch_compat.local(param).detach()
    if not param.is_floating_point() or shard.is_meta or _hidden_bits(entry, Half.BF16) is None:
        return []
    return [half for half in Half if torch.equal(shard.to(getattr(torch, half.value)).to(shard.dtype), shard)]


def _half_of(param: Tensor, entry: Mapping[str, Any], others: Iterable[WeightAndEntry]) -> Half | None:
    """Finds the half that the hidden bits go with. Weights such as ones suit either, and then the others decide."""
    halves = _halves_of(param, entry)
    if len(halves) < 2:
        return halves[0] if halves else None
    theirs = (_halves_of(*pair) for pair in others if pair[0].itemsize > 2)
    return next((each[0] for each in theirs if len(each) == 1), Half.BF16)


def master_weight(param: Tensor, entry: Mapping[str, Any], others: Iterable[WeightAndEntry] = ()) -> Tensor:
    """Returns a copy of the weights with their hidden bits, in fp32 or wider."""
    return _master_weight(param, entry, _half_of(param, entry, others))


def _master_weight(param: Tensor, entry: Mapping[str, Any], half: Half | None) -> Tensor:
    dtype = torch.promote_types(param.dtype, torch.float32)
    shard = torch_compat.local(param).detach()
    if half and (hidden := _hidden_bits(entry, half)):
        shard = decode(hidden[0], [shard.to(getattr(torch, half.value)), *hidden[1]]).to(dtype)
    else:
        shard = shard.to(dtype, copy=True)
    sharding = Sharding.of(param)
    return shard if sharding is None else sharding.wrap(shard, tuple(param.shape))


def absorb_hidden_bits(pairs: Sequence[WeightAndEntry]) -> None:
    """Moves the hidden bits of weights that are now fp32 or fp64 into the weights themselves."""
    wide = [(param, entry, _half_of(param, entry, pairs)) for param, entry in pairs if param.itemsize > 2]
    for param, entry, half in wide:
        if half:
            values = _master_weight(param, entry, half)
            run_calls(calls_to_set_master_weight(param, entry, torch_compat.local(values)))


def calls_to_set_master_weight(param: Tensor, entry: Mapping[str, Any], values: Tensor) -> list[Call]:
    """Rounds this rank's `values` to nearest, for the weights and any hidden bits that the entry has."""
    plain = PLAIN_FORMATS.get(param.dtype)
    stored_as, hidden = _hidden_bits(entry, plain.half if isinstance(plain, Rounded) else Half.BF16) or (None, [])
    shards = [torch_compat.local(tensor).detach() for tensor in (param, *hidden)]
    new = [values, *map(torch.zeros_like, shards[1:])]
    if stored_as is not None and isinstance(plain, Rounded):
        new = [torch.empty(shard.shape, dtype=shard.dtype, device=values.device) for shard in shards]
        convert(FP32, [values.float()], stored_as, new, 1)
    torch.autograd.graph.increment_version([param, *hidden])
    return [partial(shard.copy_, each) for shard, each in zip(shards, new, strict=True)]
