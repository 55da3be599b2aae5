"""What autograd saves inside an offloaded block. A weight is saved by reference, so that its copy can be freed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.offload.weights import HostWeight

_Unpack = Callable[[], Tensor]


def saving_by_reference(weights: Sequence[HostWeight], before_use: Callable[[], None]) -> Any:
    """Returns a context for a block's forward. In backward, `before_use` comes before each use of a saved tensor.

    Other tensors go to the hooks that were in force, such as activation checkpointing's.
    """
    by_address = {each.copy.data_ptr(): each for each in weights if each.copy is not None}
    outer = torch_compat.saved_tensor_hooks() or (_with_version, _if_unchanged)
    pack, unpack = partial(_pack, by_address, *outer), partial(_unpack, weights, before_use)
    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


@torch_compat.opaque_to_compile
def _pack(by_address: dict[int, HostWeight], outer_pack: Any, outer_unpack: Any, tensor: Tensor) -> _Unpack:
    if torch_compat.is_plain(tensor) and (weight := by_address.get(tensor.untyped_storage().data_ptr())):
        view = tensor.storage_offset(), tensor.shape, tensor.stride()
        return partial(_view_of, weight, torch_compat.version(weight.param), tensor.dtype, view)
    return partial(outer_unpack, outer_pack(tensor))


def _unpack(weights: Sequence[HostWeight], before_use: Callable[[], None], packed: _Unpack) -> Tensor:
    before_use()
    tensor = packed()
    # With create_graph=True another graph keeps it, and a cast's memory goes when its block does.
    if torch.is_grad_enabled() and torch_compat.is_plain(tensor) and any(each.casts.has(tensor) for each in weights):
        return tensor.clone()
    return tensor


def _with_version(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor.detach(), torch_compat.version(tensor)


def _if_unchanged(packed: tuple[Tensor, int]) -> Tensor:
    _check_version(*packed)
    return packed[0]


def _view_of(weight: HostWeight, version: int, dtype: torch.dtype, view: tuple[Any, ...]) -> Tensor:
    _check_version(weight.param, version)
    with torch_compat.without_modes():
        copy = weight.on_device()
        return copy.new_empty(0, dtype=dtype).set_(copy.untyped_storage(), *view)


def _check_version(tensor: Tensor, version: int) -> None:
    """Does what autograd does for a tensor that no hook has taken."""
    if torch_compat.version(tensor) != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace operation: a "
            f"{tensor.dtype} tensor of shape {tuple(tensor.shape)} is at version {torch_compat.version(tensor)}; "
            f"expected version {version} instead"
        )
