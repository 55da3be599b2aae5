"""Makes an ordinary state dict from a torch.distributed.checkpoint folder. It has this rank's share, on the host."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from fusestep import torch_compat
from fusestep.checkpoints import dcp_names
from fusestep.checkpoints.dcp_folder import Folder, Unread
from fusestep.checkpoints.groups import check_outline
from fusestep.checkpoints.packages import flashoptim
from fusestep.language.kinds import Per
from fusestep.language.rule import Group, Rule
from fusestep.runtime.params import ParamInfo
from fusestep.sharding.flat import has_flat_shards
from fusestep.sharding.groups import covering_groups, failing_together, world_size
from fusestep.state.layout import home_device
from fusestep.state.schema import buffers_by_key, known_buffers, known_formats, uses_blocks
from fusestep.step.describe import Describer
from fusestep.step.groups import params_of


def read(
    model: nn.Module,
    path: str | os.PathLike[str],
    key: str,
    groups: list[dict[str, Any]],
    packed: Sequence[Group],
    rule_of: Callable[[Group], Rule],
    describer: Describer,
) -> dict[str, Any]:
    """Returns the state dict for our `groups`. `packed` are the same groups as a state dict has them."""
    try:
        if has_flat_shards(params_of(groups)):
            raise ValueError("FSDP1 has flattened the parameters. Use its optim_state_dict_to_load, or FSDP2")
        folder = Folder(path)
        torch_compat.reshard(model.modules())  # while FSDP2 has gathered the weights, the model lists those
        ranks = max((each.size() for each in _process_groups(model, params_of(groups))), default=1)
        may_be_a_stage = ranks < world_size()  # of a pipeline
        saved = dcp_names.numbered(folder.optimizer_at(key), model, groups, packed, rule_of, may_be_a_stage)
    except ValueError as error:
        raise _refusal(path, error) from error.__cause__
    check_outline(saved, groups)
    saved_ids = [saved_id for group in saved["param_groups"] for saved_id in group["params"]]
    indices = {saved_id: index for index, saved_id in enumerate(saved_ids)}
    tensors: dict[str, Tensor] = {}

    def with_tensors(value: Any, param: ParamInfo | None, name: str = "") -> Any:
        """Replaces each `Unread` in the value, which the parameter's state has under `name`, by a tensor to fill."""
        is_matrix_state = param is not None and name in param.matrix_states.names  # whose parts all go by its name
        if isinstance(value, dict):
            return {part: with_tensors(each, param, name if is_matrix_state else part) for part, each in value.items()}
        if type(value) is list:
            return [with_tensors(each, param, name if is_matrix_state else "") for each in value]
        if isinstance(value, Unread):
            _check_blocks(path, value)
            tensors[value.name] = _tensor_for(value, name, param)
            return tensors[value.name]
        return value

    for saved_id, entry in saved["state"].items():
        param = describer.param(indices[saved_id]) if saved_id in indices else None
        saved["state"][saved_id] = with_tensors(entry, param)
    try:
        folder.fill({name: tensor for name, tensor in tensors.items() if not tensor.is_meta})
    except ValueError as error:
        raise _refusal(path, error) from error.__cause__
    return saved


def _refusal(path: object, cause: object) -> ValueError:
    return ValueError(f"cannot load the folder {str(path)!r}: {cause}. The optimizer is unchanged")


def _check_blocks(path: object, stored: Unread) -> None:
    """Refuses flashoptim's codes if their blocks, which start afresh in each shard, are not the whole tensor's."""
    if not stored.name.endswith("::quantized") or not stored.shape:
        return
    row = math.prod(stored.shape[1:])
    if any(start[0] * row % flashoptim.BLOCK_SIZE or any(start[1:]) for start in stored.starts):
        raise _refusal(
            path,
            f"flashoptim saved {stored.name!r} in shards that are no whole numbers of its blocks. Resume with that on "
            "the same ranks, and switch with fusestep.from_optimizer",
        )


def _tensor_for(stored: Unread, key: str, param: ParamInfo | None) -> Tensor:
    """Returns zeros to read a tensor of a parameter's state into."""
    if param is not None and key in param.matrix_states.names:
        return param.matrix_states.to_read_into(key, stored.shape, stored.dtype)
    if param is not None and _has_the_wrong_size(stored, key, param):
        # Loading refuses it by its shape. To read all such tensors whole could use up the memory first.
        return torch.empty(stored.shape, dtype=stored.dtype, device="meta")
    if param is None or (sharding := param.layout.sharding) is None or not _can_read_a_shard(stored, key, param):
        return torch.zeros(stored.shape, dtype=stored.dtype, device="cpu")
    return sharding.wrap(torch.zeros(sharding.box(stored.shape).sizes, dtype=stored.dtype, device="cpu"), stored.shape)


def _has_the_wrong_size(stored: Unread, key: str, param: ParamInfo) -> bool:
    buffer = known_buffers(param.settings.rule).get(key)
    if buffer is None or buffer.per is not Per.ELEMENT or len(stored.shape) < 2:  # other packages flatten theirs
        return False
    return math.prod(stored.shape) != math.prod(param.layout.shape_of(buffer) or ())


def _can_read_a_shard(stored: Unread, key: str, param: ParamInfo) -> bool:
    """Tells whether this rank needs only its shard. Values for each row are small, and codes need whole blocks."""
    rule, layout = param.settings.rule, param.layout
    buffer = known_buffers(rule).get(key)
    if buffer is None:
        is_numbers = stored.dtype.is_floating_point and stored.dtype.itemsize > 1
        return is_numbers and stored.shape == layout.shape and math.prod(stored.shape) > 1
    if buffer.per not in (Per.ELEMENT, Per.BLOCK) or stored.shape != layout.shape_of(buffer):
        return False
    formats = known_formats(rule)[buffer.name]
    return layout.has_blocks or not any(uses_blocks(f) and key in buffers_by_key(buffer.name, f) for f in formats)


def _process_groups(model: nn.Module, weights: list[Tensor]) -> list[Any]:
    """Returns the process groups over which the weights are sharded or replicated."""
    wrappers = (module for module in model.modules() if isinstance(module, nn.parallel.DistributedDataParallel))
    return [*covering_groups(weights), *(ddp.process_group for ddp in wrappers)]


def failing_on_all(model: nn.Module, weights: list[Tensor], norm_group: Any) -> AbstractContextManager[None]:
    """Raises on all the ranks that train these weights together, if the block raises on any."""
    process_groups = _process_groups(model, weights)
    if norm_group:
        process_groups.append(norm_group)
    error = ValueError("another rank cannot load the folder, and its error says why. The optimizer is unchanged")
    return failing_together(process_groups, home_device(weights), error)
