"""Decides, for one parameter, its formats and its kernel, and refuses what cannot be updated safely."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.formats.halves import Half
from fusestep.language.formats import FP32, FP64, Format, Int8, Rounded, Split
from fusestep.language.rule import Rule
from fusestep.runtime import gradients
from fusestep.sharding.placements import Sharding
from fusestep.state.layout import PLAIN_FORMATS, Layout, is_backed, repeats_elements

WeightFormat = Literal["master", "master24", "stochastic", "nearest"]
StateFormat = Literal["fp32", "bf16", "int8"]


class Setting(NamedTuple):
    """What a group contributes to the choice of kernels."""

    rule: Rule
    shapes: tuple[Any, ...]  # see `Numbers.read`
    states: tuple[bool, ...]
    maximize: bool
    weight_format: str
    state_format: str
    counted: bool
    keeps_count: bool  # the count is the algorithm's own, and does not just mark the first step
    ignores_zeros: bool | None  # whether a zero gradient changes nothing; None if sparse gradients are refused
    in_logical_order: bool = False  # its elements must reach the scratch memory in index order
    extra: object = None  # whatever else a subclass's slots depend on


def weight_format(dtype: torch.dtype, name: str) -> Format:
    plain = PLAIN_FORMATS[dtype]
    if not isinstance(plain, Rounded) or name == "nearest":
        return plain
    return (
        Rounded(plain.half, stochastic=True)
        if name == "stochastic"
        else Split(plain.half, 16 if name == "master" else 8)
    )


def state_formats(layout: Layout, setting: Setting) -> tuple[Format | None, ...]:
    def choose(nonnegative: bool) -> Format:
        if PLAIN_FORMATS[layout.dtype] is FP64:
            return FP64
        if setting.state_format == "fp32" or layout.dtype.is_complex:
            return FP32
        if setting.state_format == "int8" and layout.has_blocks:
            return Int8(nonnegative)
        return Rounded(Half.BF16, stochastic=True)

    states = zip(setting.rule.states, setting.states, strict=True)
    return tuple(choose(state.nonnegative) if in_use else None for state, in_use in states)


def write_problem(tensor: Tensor) -> str | None:
    """What keeps a kernel from updating it, if anything."""
    if tensor.dtype not in PLAIN_FORMATS:
        return f"its dtype is {tensor.dtype}. Use float32, float64, bfloat16, float16, complex64 or complex128"
    if gradients.is_sparse(tensor):
        return f"its layout is {tensor.layout}: make it dense with to_dense()"
    if torch_compat.is_dtensor(tensor) and any(placement.is_partial() for placement in tensor.placements):  # type: ignore[attr-defined]
        return "its placement is Partial, so no rank holds its values: redistribute it to Shard or Replicate"
    if (sharding := Sharding.of(tensor)) and sharding.mesh.get_coordinate() is None:
        return "this rank is not in its mesh: leave it out of this rank's optimizer, and see the norm_group option"
    shard = torch_compat.local(tensor)
    if torch_compat.has_memory(shard) and not is_backed(shard):
        return "its storage has been freed or offloaded: restore it before step()"
    if torch_compat.has_memory(shard) and repeats_elements(shard):
        return "several of its elements share one address, as after expand(): clone() it"
    return None
