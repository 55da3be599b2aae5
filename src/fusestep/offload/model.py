"""`offload_weights`: checks its arguments, pins the blocks' weights, and replaces their methods."""

from __future__ import annotations

import ctypes
import operator
import sys
from collections.abc import Iterable
from typing import TypeVar

import torch
from torch import nn

from fusestep import torch_compat
from fusestep.offload import finding, host
from fusestep.offload.methods import BlocksApply, Forward, Method
from fusestep.offload.prefetcher import Prefetcher, check_one_rank
from fusestep.offload.weights import HostWeight, host_weight

_Model = TypeVar("_Model", bound=nn.Module)


def offload_weights(
    model: _Model,
    device: torch.device | str | int = "cuda",
    *,
    blocks: Iterable[nn.Module] | None = None,
    keep: int = 0,
) -> _Model:
    """Keeps the weights of the model's repeated blocks in pinned host memory, and moves the rest to the device.

    Call it in the place of `model.cuda()`. A block's weights are copied in ahead of its forward and of its backward,
    and training gives the same bits as with all of them on the device. The parameters stay ordinary CPU tensors.
    With a CPU as the device, it changes nothing. It returns the model.

    Args:
        blocks: the modules to offload, if they are not the members of the model's outermost lists.
        keep: how many of the blocks stay on the device. Each saves its share of the copies.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    check_one_rank()
    chosen = _found_blocks(model) if blocks is None else _given_blocks(model, blocks)
    kept = finding.evenly_spaced(chosen, _checked_keep(keep))
    offloaded = [block for block in chosen if block not in kept]
    device = _checked_device(device)
    if (link := host.link_to(device)) is None:
        return model
    resident = finding.parameters_outside(model, set(offloaded))
    on_host = {name: p for name, p in model.named_parameters() if p not in resident and p.numel()}
    _check_weights(on_host, link)

    weights = [_pinned(param, link) for param in on_host.values()]
    for module in model.modules():
        Method.uninstall_all(module)
    prefetcher = Prefetcher(device, offloaded, list(resident))
    for index, block in enumerate(offloaded):
        Forward.install(block, prefetcher, index)
        BlocksApply.install(block, prefetcher, index)
    for parent in finding.parents_of(offloaded, model):
        Forward.install(parent, prefetcher)
    model.to(device)  # which has the blocks list their weights, and keep them from then on
    del weights
    return model


def _found_blocks(model: nn.Module) -> list[nn.Module]:
    if blocks := finding.repeated_blocks(model):
        return blocks
    raise ValueError(
        f"offload_weights finds no ModuleList or Sequential of repeated blocks in this {type(model).__name__}. "
        "Pass blocks=[...], with modules that its forward calls"
    )


def _given_blocks(model: nn.Module, blocks: Iterable[nn.Module]) -> list[nn.Module]:
    names = {module: name for name, module in model.named_modules()}
    given = list(blocks) if isinstance(blocks, Iterable) and not isinstance(blocks, str | nn.ModuleDict) else [blocks]
    for block in given:
        if not isinstance(block, nn.Module) or block not in names:
            raise ValueError(
                f"blocks must list this model's own modules, but has {block!r:.60}. Pass model.get_submodule(name), or "
                "a ModuleList such as model.layers"
            )
    chosen = dict.fromkeys(finding.called_members(given))
    for block in chosen:
        if inner := [names[module] for module in block.modules() if module is not block and module in chosen]:
            raise ValueError(f"blocks has both {names[block]!r} and {inner[0]!r}, which is inside it: leave one out")
    return list(chosen)


def _checked_keep(keep: object) -> int:
    if isinstance(keep, bool) or not hasattr(keep, "__index__") or operator.index(keep) < 0:
        raise ValueError(f"keep is the number of blocks that stay on the device: pass an int from 0 up, not {keep!r}")
    return operator.index(keep)


def _checked_device(given: torch.device | str | int) -> torch.device:
    device = torch.device("cuda", given) if isinstance(given, int) else torch.device(given)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda" or not torch.cuda.is_available():
        cause = "there is no CUDA GPU" if device.type == "cuda" else "only a CUDA GPU is supported"
        raise ValueError(f"offload_weights cannot use device={given!r}, because {cause}. Pass 'cpu' to change nothing")
    return torch.empty(0, device=device).device  # with its index


def _check_weights(named: dict[str, nn.Parameter], link: host.HostLink) -> None:
    for name, param in named.items():
        if param.is_meta:
            raise ValueError(f"{name!r} is on the meta device: load the weights on the CPU first, with no device_map")
        if type(param) is not nn.Parameter or not torch_compat.is_plain(param):
            raise ValueError(
                f"offload_weights cannot copy {name!r}, which is a {type(param).__name__}, as sharded and quantised "
                "weights are. Load plain weights, or leave its block out of blocks="
            )
    moving = [param for param in named.values() if not (param.is_cpu and link.is_pinned(param))]
    # A tensor with memory of its own frees that as it moves. One that is mapped from a file frees nothing.
    added = [param for param in moving if not (param.is_cpu and param.untyped_storage().resizable())]
    if added:
        host.check_room(sum(param.nbytes for param in added))
    elif moving:
        host.check_room(max(param.nbytes for param in moving))


def _pinned(param: nn.Parameter, link: host.HostLink) -> HostWeight:
    grad, param.grad = param.grad, None
    weight = host_weight(param) or HostWeight(param, link)
    param.grad = None if grad is None else grad.cpu()
    _return_free_memory()
    return weight


def _return_free_memory() -> None:
    """Has glibc give freed memory back. It would keep tensors of up to 32 MB, and so hold the model twice."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
