"""`Zero`'s state for trainers, which save from rank 0 alone."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from torch import Tensor

from fusestep import torch_compat
from fusestep.sharding.placements import Sharding
from fusestep.state.store import each_tensor


def whole_entries(state: Mapping[Any, Any], device: str | None = None) -> Iterator[tuple[int, dict[str, Any]]]:
    """Gathers a packed state one parameter at a time, and copies it to `device` if there is one."""

    def gathered(tensor: Tensor) -> Tensor:
        tensor = torch_compat.whole(tensor)
        return tensor.to(device, copy=True) if device else tensor

    sharded = [key for key, entry in state.items() if type(key) is int and isinstance(entry, Mapping)]
    for index in sorted(sharded):  # collectives need one order
        yield index, {key: each_tensor(gathered, state[index][key]) for key in sorted(state[index], key=str)}


def whole_if_cut_unevenly(tensor: Tensor) -> Tensor:
    """Gathers, in the place of torch's `full_state_dict=True`, a tensor whose inner dimension is cut unevenly.

    Up to 2.11, torch would leave its padding in memory, and `broadcast_from_rank0` would then send wrong values.
    """
    sharding = Sharding.of(tensor)
    if sharding is None or not any(tensor.shape[dim] % sharding.pieces() for dim in sharding.inner_dims(tensor.dim())):
        return tensor
    whole = torch_compat.whole(tensor).contiguous()
    return whole.cpu() if torch_compat.dcp_asks_with("cpu_offload") else whole


class OwnShards(dict[Any, Any]):
    """A dict with one rank's shards, which refuses to be pickled. Otherwise the loss would show only on resuming."""

    def __reduce__(self) -> NoReturn:
        raise RuntimeError(
            "this holds one rank's shards of a Zero, which are not enough to resume from. Call "
            "consolidate_state_dict() on all ranks and then save state_dict(), or use torch.distributed.checkpoint. "
            "If every rank saves a file of its own, pass each_rank_saves=True to Zero"
        )

    def __copy__(self) -> OwnShards:
        return OwnShards(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> OwnShards:
        return OwnShards(copy.deepcopy(dict(self), memo))


class Consolidated(Tensor):
    """A whole tensor, of which torch.distributed.checkpoint sees this rank's shard, as it does on the other ranks."""

    __torch_function__ = torch_compat.NO_TORCH_FUNCTION
    shard: Any
    is_outdated = False  # a checkpoint has been loaded into the shard

    @staticmethod
    def of(whole: Any, shard: Any) -> Any:
        if type(shard) is list:
            return list(map(Consolidated.of, whole, shard))
        if not torch_compat.is_dtensor(shard):
            return whole
        if torch_compat.dcp_asks_with("full_state_dict"):  # the other ranks would wait for this one
            return shard
        tensor = whole.as_subclass(Consolidated)
        tensor.shard = shard
        return tensor

    @staticmethod
    def newest(value: Any) -> Any:
        return value.shard if isinstance(value, Consolidated) and value.is_outdated else value

    @property
    def _has_a_shard(self) -> bool:
        """Is false for matrix state that another rank owns."""
        return self.shard.device_mesh.get_coordinate() is not None

    def __create_write_items__(self, name: str, _: object) -> Any:
        return self.shard.__create_write_items__(name, self.shard) if self._has_a_shard else []

    def __create_chunk_list__(self) -> Any:
        self.is_outdated = True  # only loading asks for this
        return self.shard.__create_chunk_list__() if self._has_a_shard else []

    def __get_tensor_shard__(self, index: Any) -> Any:
        return self.shard.__get_tensor_shard__(index)

    def new_empty(self, *args: Any, **kwargs: Any) -> Tensor:
        return super().new_empty(*args, **kwargs).as_subclass(Consolidated)  # async_save makes its copy so

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return Consolidated.of(self.as_subclass(Tensor).clone(), copy.deepcopy(self.shard, memo))
