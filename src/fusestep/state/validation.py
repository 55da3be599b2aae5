"""Finds what would make a parameter, its gradient or its state unsafe to give to a kernel.

Each function returns the cause and the remedy, or None if there is no problem.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.language.inputs import STEP, Buffer
from fusestep.language.kinds import Per
from fusestep.language.rule import Rule
from fusestep.sharding.placements import Sharding
from fusestep.state.layout import PLAIN_FORMATS, Layout
from fusestep.state.schema import buffers_by_key, find_format, known_buffers, known_formats
from fusestep.state.strides import is_backed, repeats_elements


def is_sparse(tensor: Tensor) -> bool:
    return tensor.layout is not torch.strided


def check_indices(sparse: Tensor, owner: str) -> None:
    """Refuses an index that is out of range, which torch would take for another element's. It waits for a GPU."""
    indices = torch_compat.listed_parts(sparse if sparse.is_sparse else sparse.to_sparse_coo())[0]
    if indices.numel():
        lowest, highest = torch.stack(indices.aminmax(dim=1)).tolist()
        if min(lowest) < 0 or any(index >= size for index, size in zip(highest, sparse.shape, strict=False)):
            raise IndexError(f"the sparse gradient of {owner} has an index that is out of range: check how it was made")


def dense(grad: Tensor, owner: str = "a parameter") -> Tensor:
    """Returns the gradient itself or, if it is sparse, a dense one with its repeated rows added up in fp32 or wider."""
    if not is_sparse(grad):
        return grad
    check_indices(grad, owner)
    return grad.to(torch.promote_types(grad.dtype, torch.float32)).to_dense()


def is_shared(value: object) -> bool:
    """Tells whether it is a tensor that processes share."""
    return isinstance(value, Tensor) and value.is_cpu and torch_compat.is_plain(value) and value.is_shared()


def is_trained(param: Tensor) -> bool:
    """Tells whether it may get a gradient. A lazy module's parameter has no shape until the module first runs."""
    return param.requires_grad and not torch.nn.parameter.is_lazy(param)


def write_problem(tensor: Tensor) -> str | None:
    if tensor.dtype not in PLAIN_FORMATS:
        return f"its dtype is {tensor.dtype}. Use float32, float64, bfloat16, float16, complex64 or complex128"
    if is_sparse(tensor):
        return f"its layout is {tensor.layout}: make it dense with to_dense()"
    if sharding := Sharding.of(tensor):
        if any(placement.is_partial() for placement in sharding.placements):
            return "its placement is Partial, so no rank holds its values: redistribute it to Shard or Replicate"
        if sharding.mesh.get_coordinate() is None:
            return "this rank is not in its mesh: leave it out of this rank's optimizer, and see the norm_group option"
    if torch_compat.has_memory(shard := torch_compat.local(tensor)):
        if not is_backed(shard):
            return "its storage has been freed or offloaded: restore it before step()"
        if repeats_elements(shard):
            return "several of its elements share one address, as after expand(): clone() it"
    elif failure := _subclass_failure(shard):
        return (
            f"it is a {type(shard).__name__}, which does not support the ordinary arithmetic of a step ({failure}). "
            "Train it with torch.optim, or make it a plain tensor"
        )
    return None


def _subclass_failure(tensor: Tensor) -> str | None:
    """Tries on a copy what the torch back end will do, so that a step does not fail after it has written others."""
    if tensor.is_meta or type(tensor) in (Tensor, torch.nn.Parameter):
        return None
    try:
        copy = tensor.detach().clone()
        numbers = copy.view(torch.int16) if copy.itemsize == 2 else copy
        state = copy.new_zeros(copy.shape, dtype=torch.float32)
        applies = torch.ones((), dtype=torch.bool, device=copy.device)
        numbers.copy_(torch.where(applies, (numbers * state.sqrt()).to(numbers.dtype), numbers))
    except (NotImplementedError, RuntimeError, TypeError, ValueError) as error:
        return str(error).partition("\n")[0][:100]
    return None


def gradient_problem(grad: object, layout: Layout) -> str | None:
    if not isinstance(grad, Tensor):
        return f"its gradient is a {type(grad).__name__}, not a tensor"
    if grad.dtype not in PLAIN_FORMATS or grad.is_complex() != layout.dtype.is_complex:
        return f"it is {layout.dtype} but its gradient is {grad.dtype}: cast the gradient"
    sharding, shard = Sharding.of(grad), torch_compat.local(grad)
    if (sharding and sharding.mesh) != (layout.sharding and layout.sharding.mesh):
        return f"it is sharded as {layout.sharding} but its gradient as {sharding}: put both on one mesh"
    stale = "Gradients from before the parameter was replaced must be cleared with zero_grad()"
    if grad.shape != layout.shape or (sharding == layout.sharding and shard.shape != layout.local_shape):
        return f"its shape is {layout.local_shape} but its gradient's is {tuple(shard.shape)}. {stale}"
    if shard.device != layout.device and not layout.gradient_on_host:
        return f"it is on {layout.device} but its gradient is on {shard.device}. {stale}"
    if not shard.is_sparse and torch_compat.has_memory(shard) and not is_backed(shard):
        return "its gradient's storage has been freed: restore it, or set the gradient to None"
    if type(shard) is not Tensor and not layout.opaque and torch_compat.dispatches_in_python(shard):
        return (
            f"its gradient is a {type(shard).__name__}, whose memory may not mean its values. Make it a plain tensor "
            "or, if another optimizer left it, call zero_grad() and delete that one"
        )
    return None


def entry_problem(entry: Mapping[str, Any], rule: Rule, layout: Layout) -> str | None:
    """Finds what keeps a parameter's state from being converted to the form that its kernel needs."""
    for key, buffer in known_buffers(rule).items():
        if key != STEP and entry.get(key) is not None and (problem := _buffer_problem(entry[key], buffer, layout)):
            return f"its state {key!r} {problem}"
    for name, formats in known_formats(rule).items():
        for keys in (buffers_by_key(name, each).keys() for each in formats):
            if 0 < len(keys & entry.keys()) < len(keys):
                return f"its state must have both {' and '.join(map(repr, keys))}, but has only one"
    present = {name: bool(find_format(entry, rule, name)) for name in rule.always_needed(layout.shape)}
    if any(present.values()) and not all(present.values()):
        return f"its state needs {min(present, key=present.__getitem__)!r}, which is missing beside the rest"
    count = entry.get(STEP, 0)
    if isinstance(count, Tensor) and count.numel() == 1 and not count.is_complex():
        count = count.item() if count.is_cpu and torch_compat.is_plain(count) else 0
    if not isinstance(count, numbers.Real) or not 0 <= float(count) < math.inf:
        return f"its 'step' must be one number, at least 0, but is {count!r}"
    return None


def _buffer_problem(tensor: object, buffer: Buffer, layout: Layout) -> str | None:
    if not isinstance(tensor, Tensor):
        return f"is a {type(tensor).__name__}, not a tensor"
    if buffer.suffix and tensor.dtype is not getattr(torch, buffer.dtype):
        remedy = (
            "it was cast, as torch.optim does on loading. Load the original into fusestep's optimizer, after any "
            "from_optimizer(). Give torch's only a torch_state_dict()"
        )
        return f"is {tensor.dtype}, not torch.{buffer.dtype}: {remedy}"
    is_complex = layout.dtype.is_complex and buffer.per is Per.ELEMENT
    if not buffer.suffix and (tensor.dtype not in PLAIN_FORMATS or tensor.is_complex() != is_complex):
        return f"is {tensor.dtype}, which cannot go with a {layout.dtype} parameter"
    shape, wanted = layout.shape_of(buffer), layout.sharding_of(buffer)
    if shape is None or tensor.shape != shape:
        return f"has shape {tuple(tensor.shape)}, but the parameter needs {shape}: it belongs to another model or shard"
    shard = torch_compat.local(tensor)
    if (sharding := Sharding.of(tensor)) is not None:
        if wanted is None or sharding != wanted:
            remedy = "save it with torch.distributed.checkpoint, and reshard it with load_dcp"
            return f"is {sharding}, but the parameter is {wanted or 'not sharded'}: {remedy}"
        if sharding.place != wanted.place:
            return "is another rank's shard: use torch.distributed.checkpoint and load_dcp, or one file for each rank"
        if shard.shape != (wanted_shape := sharding.box(shape).sizes):
            return f"has a shard of shape {tuple(shard.shape)}, but this rank's is {wanted_shape}"
    elif wanted is not None and not wanted.is_boxes():
        return f"is whole, and the shards of {wanted} are interleaved: shard it with distribute_tensor first"
    if (shard.is_meta and layout.device.type != "meta") or (torch_compat.has_memory(shard) and not is_backed(shard)):
        return "has no storage: restore it first"
    return None
