"""bitsandbytes numbers the tensors of its state, and may keep them in 8 bits."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.checkpoints.deferred import Deferred, looked_up, scale_blocks
from fusestep.checkpoints.origin import NARROW, QUANTISED, decoupled, without
from fusestep.language.inputs import STEP
from fusestep.language.rule import Group
from fusestep.runtime.hyperparameters import is_nonzero
from fusestep.state.schema import Entry

_WRAPPER = "__bnb_optimizer_quant_state__"
_BLOCK_SIZES = (256, 2048)  # since version 0.44, and before it
_LACKED = {"max_unorm": 0, "skip_zeros": False, "percentile_clipping": 100}
_ONLY_ABOUT_STORAGE = {"optim_bits", "min_8bit_size", "block_wise", "is_sparse"}
_OTHER_DECAY = "its CUDA kernel adds the decay to the gradient for the state, but not for the update"


def adam_group(group: Group) -> Group:
    return decoupled(without(group, "alpha", "t_alpha", "t_beta3"))


def sgd_group(group: Group) -> Group:
    # Its kernels ignore the second of `betas`, here and in RMSprop.
    return without(group, "betas", "eps") | {"momentum": group["betas"][0], "dampening": 0, "nesterov": False}


def rmsprop_group(group: Group) -> Group:
    return without(group, "betas") | {"alpha": group["betas"][0], "momentum": 0, "centered": False}


def adagrad_group(group: Group) -> Group:
    return without(group, "betas") | {"lr_decay": 0, "initial_accumulator_value": 0}


def ademamix_group(group: Group) -> Group:
    return {**group, "maximize": False}


def lion_group(group: Group) -> Group:
    return without(group, "eps")


def settings(optimizer: Any, group: Group) -> Group:
    """Returns our options that match its memory. Paged state is offloaded, as it may not fit on the GPU."""
    arguments = getattr(optimizer, "args", None)  # a copy of an optimizer has no attributes
    for name, harmless in _LACKED.items():
        if (value := getattr(arguments, name, harmless)) != harmless:
            raise ValueError(f"fusestep has nothing like its {name}={value!r}")
    for override in _overrides(optimizer, group["params"]):
        if names := override.keys() - _ONLY_ABOUT_STORAGE:
            raise ValueError(f"GlobalOptimManager sets {min(names)!r} for one parameter: give that a group instead")
    has_8_bits = getattr(arguments, "optim_bits", None) == 8 or type(optimizer).__name__.endswith("8bit")
    if arguments is None:
        has_8_bits |= any("qmap1" in entry for entry in optimizer.state.values())
    options: dict[str, Any] = {}
    if getattr(optimizer, "is_paged", False):
        options |= {**NARROW, "offload": "state"}
    if has_8_bits:
        options |= QUANTISED
    return options


def rmsprop_or_adagrad_settings(optimizer: Any, group: Group) -> Group:
    found = settings(optimizer, group)
    on_a_gpu = (param for param in group["params"] if param.is_cuda)
    if is_nonzero(group["weight_decay"]) and any(_steps_in_8_bits(optimizer, param) for param in on_a_gpu):
        raise ValueError(
            f"with 8-bit state, its weight_decay={group['weight_decay']!r} is another algorithm, as {_OTHER_DECAY}"
        )
    return found


def _steps_in_8_bits(optimizer: Any, param: Tensor) -> bool:
    """Tells whether a parameter's state has 8 bits or, before its first step, will have."""
    if saved := optimizer.state.get(param):
        return "qmap1" in saved
    config = dict(vars(optimizer.args)) if hasattr(optimizer, "args") else {}
    for override in _overrides(optimizer, [param]):
        config |= override
    return config.get("optim_bits") == 8 and param.numel() >= config.get("min_8bit_size", 0)


def _overrides(optimizer: Any, params: list[Tensor]) -> list[Group]:
    """Returns the settings that GlobalOptimManager has for any of these parameters."""
    if (manager := getattr(optimizer, "mng", None)) is None:
        return []
    registered = {id(getattr(module, name)): values for module, name, values in manager.module_weight_config_triple}
    return [each[id(p)] for p in params for each in (manager.pid2config, registered) if id(p) in each]


def unwrapped(entry: Mapping[str, Any]) -> Entry:
    return without(entry, _WRAPPER) | dict(entry.get(_WRAPPER, {}))


def entry(saved: Entry, group: Group, names: tuple[tuple[str, ...], ...]) -> Entry:
    """Gives `state1` and `state2` these names. Several names stand for tensors that are stacked."""
    plain = unwrapped(saved)
    if isinstance(norms := plain.pop("gnorm_vec", None), Tensor) and norms.any():
        raise ValueError("fusestep has no percentile_clipping, whose 'gnorm_vec' it has. To go on without, delete that")
    for number, parts in enumerate(names, start=1):
        values, table, scales = (plain.pop(f"{key}{number}", None) for key in ("state", "qmap", "absmax"))
        if not isinstance(values, Tensor):
            continue
        values = _as_written(values, group)
        tensors: list[Any] = [values] if len(parts) == 1 else [*values]
        if values.dtype is torch.uint8 or table is not None:
            size = _block_size(f"state{number}", tensors, table, scales)
            rows = [*scales.reshape(len(parts), -1)]
            if len(parts) == 2 and tensors[0].numel() % size and _starts_early(rows[1], plain.get("absmax2")):
                rows = _without_the_shared_scale(rows[0], rows[1], tensors[0], size)
            pairs = zip(tensors, rows, strict=True)
            tensors = [Deferred(codes, partial(_decoded, codes, table, row, size)) for codes, row in pairs]
        plain.update(zip(parts, tensors, strict=True))
    if type(plain.get(STEP)) is int:
        plain[STEP] = torch.tensor(plain[STEP], dtype=torch.float32, device="cpu")
    return plain


def rmsprop_or_adagrad_entry(saved: Entry, group: Group, names: tuple[tuple[str, ...], ...]) -> Entry:
    """Refuses saved 8-bit state with decay, as nearly all is from a GPU. A live optimizer has been checked."""
    if not _is_live(group) and is_nonzero(group["weight_decay"]) and "qmap1" in unwrapped(saved):
        raise ValueError(
            f"bitsandbytes' 8-bit RMSprop or Adagrad saved it, whose weight_decay={group['weight_decay']!r} is another "
            f"algorithm on a GPU, as {_OTHER_DECAY}. Resume with that. If it ran on a CPU, or to accept the change, "
            "set weight_decay=0 in the saved groups, and set it back after loading"
        )
    return entry(saved, group, names)


def _is_live(group: Group) -> bool:
    return any(isinstance(param, Tensor) for param in group["params"])


def _as_written(state: Tensor, group: Group) -> Tensor:
    """Returns the state in the order in which it was filled. A GPU's kernels ignore channels_last strides."""
    # A checkpoint does not say where it is from, but nearly all are from a GPU.
    is_from_a_gpu = not _is_live(group) or state.device.type in ("cuda", "xpu")
    if not is_from_a_gpu or state.is_contiguous() or torch_compat.is_dtensor(state):
        return state
    return state.as_strided([state.numel()], [1]).view(state.shape)


def _block_size(key: str, codes: list[Tensor], table: object, scales: object) -> int:
    remedy = "load it with the bitsandbytes that saved it, or from an undamaged copy"
    if not (isinstance(table, Tensor) and table.shape == (256,) and isinstance(scales, Tensor) and scales.dim() > 0):
        raise ValueError(f"bitsandbytes' {key!r} has no 'qmap' of 256 values, or no 'absmax' for its blocks: {remedy}")
    if codes[0].dtype is not torch.uint8:
        raise ValueError(f"bitsandbytes' 8-bit {key!r} was cast to {codes[0].dtype}: load the original")
    for size in _BLOCK_SIZES:
        if len(codes) * math.ceil(codes[0].numel() / size) == scales.numel():
            return size
    raise ValueError(f"bitsandbytes' {key!r} has {codes[0].numel()} values for {scales.shape[-1]} blocks: {remedy}")


def _starts_early(slow: Tensor, of_squares: object) -> bool:
    """Tells whether AdEMAMix's slow scales start one place early, as a GPU writes them after a short last block.

    It then never writes the last. From a CPU, only the blocks that have had no gradient have a scale of zero, as they
    have for the squares.
    """
    is_from_a_cpu = isinstance(of_squares, Tensor) and torch.equal(slow.cpu() == 0, of_squares.cpu() == 0)
    return bool(slow[-1] == 0) and not is_from_a_cpu


def _without_the_shared_scale(fast: Tensor, slow: Tensor, codes: Tensor, size: int) -> list[Tensor]:
    """Zeroes the scale that two blocks race to write. The loser's values are far off, and either may have lost."""
    warnings.warn(
        "fusestep: on a GPU, bitsandbytes' 8-bit AdEMAMix damages the state of a parameter whose size is no multiple "
        f"of {size}, such as this one of shape {tuple(codes.shape)}. The slow average of its first {size} elements "
        f"and the fast average of its last {codes.numel() % size} start again from zero",
        stacklevel=2,
    )
    zero = fast.new_zeros(1)
    return [torch.cat([fast[:-1], zero]), torch.cat([zero, slow[:-1]])]


def _decoded(codes: Tensor, table: Tensor, scales: Tensor, size: int) -> Tensor:
    return scale_blocks(looked_up(codes, table), scales, size)
