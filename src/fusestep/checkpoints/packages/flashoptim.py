"""flashoptim keeps 8-bit state under two keys, and 8 or 16 more bits of each weight."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.checkpoints.deferred import Deferred, copied, scale_blocks
from fusestep.checkpoints.origin import NARROW, QUANTISED, without
from fusestep.formats.corrected import ErrorBits
from fusestep.language.inputs import Role
from fusestep.language.rule import Group
from fusestep.state.schema import Entry, buffers_by_key

BLOCK_SIZE = 32
_WEIGHT_FORMATS = {3: "master24", 4: "master"}  # by the bytes of a master weight


def group(saved: Group) -> Group:
    return without(saved, "master_bytewidth", "quantize")


def settings(optimizer: Any, group: Group) -> Group:
    if getattr(optimizer, "_gradient_release", False):
        raise ValueError("its hooks step in backward: remove() them first, and use step_in_backward()")
    found: dict[str, Any] = {"decouple_lr": getattr(optimizer, "_decouple_lr", False)}
    is_decoupled = getattr(optimizer, "_decoupled", type(optimizer).__name__.endswith("W"))
    if "eps" in group:
        found |= {"amsgrad": False, "decoupled_weight_decay": is_decoupled}
    if "momentum" in group:
        if is_decoupled and group["weight_decay"]:
            raise ValueError("fusestep's SGD has no decoupled weight decay")
        if group["dampening"] and not optimizer.state:
            raise ValueError("fusestep's SGD does not dampen the first step: switch after that step")
        found["nesterov"] = getattr(optimizer, "_nesterov", False)
    found |= QUANTISED if group["quantize"] else NARROW
    if group["master_bytewidth"]:
        found["weight_format"] = _WEIGHT_FORMATS[group["master_bytewidth"]]
    return found


def entry(saved: Entry, group: Group) -> Entry:
    plain: Entry = {}
    for key, value in saved.items():
        if hasattr(value, "is_quantized") and not isinstance(value, Tensor):  # in a live optimizer
            plain |= value.state_dict(key, allow_quantized=True)
        else:
            plain[key] = value
    for name in [key.removesuffix("::quantized") for key in plain if key.endswith("::quantized")]:
        codes, scales = plain.pop(f"{name}::quantized"), plain.pop(f"{name}::scales", None)
        blocks = math.ceil(torch_compat.local(codes).numel() / BLOCK_SIZE)
        if codes.itemsize != 1 or not isinstance(scales, Tensor) or scales.itemsize != 2:
            raise ValueError(f"flashoptim's 8-bit {name!r} was cast, or lacks its scales: load the original")
        if torch_compat.local(scales).numel() != blocks:
            raise ValueError(f"the scales of flashoptim's {name!r} are not its own: load it on the ranks that saved it")
        plain[name] = Deferred(codes, partial(_decoded, codes, scales))
    if (errors := plain.pop("error_bits", None)) is not None:
        plain |= _error_bits(errors, bits=8 * (group["master_bytewidth"] - 2))
    return plain


def _decoded(codes: Tensor, scales: Tensor) -> Tensor:
    """Returns the fp32 values. Its blocks run along the memory of the codes, which may be channels_last."""
    codes = torch_compat.local(codes)
    values = copied(codes.as_strided([codes.numel()], [1]))
    scales = torch_compat.local(scales).view(torch.float16)  # it saves their bits as bf16 beside bf16 weights
    if codes.dtype is torch.uint8:  # the root of a second moment
        scale_blocks(values.div_(255), scales, BLOCK_SIZE).square_()
    else:
        scale_blocks(values.div_(values.abs().neg_().add_(254)), scales, BLOCK_SIZE)
    return values.as_strided(codes.shape, codes.stride()).contiguous()


def _error_bits(errors: Tensor, bits: int) -> Entry:
    """Returns the weights' extra bits under our key. It saves 8 as numbers in their dtype, and 16 as its bits."""
    (key,) = buffers_by_key(Role.WEIGHT, ErrorBits(bits))
    if bits == 8:
        return {key: Deferred(errors, partial(copied, errors, torch.int8), torch.int8)}
    if errors.itemsize != 2:
        raise ValueError(f"flashoptim's 'error_bits' was cast to {errors.dtype}: load the original")

    def as_bytes() -> Tensor:
        return copied(errors, errors.dtype).view(-1).view(torch.uint8)

    return {key: Deferred(errors, as_bytes, torch.uint8, more_dims=(2,))}
