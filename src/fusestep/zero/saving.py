"""`Zero`'s state for trainers, which save from rank 0 alone."""

from __future__ import annotations

import copy
import warnings
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from fusestep import torch_compat


def whole_entries(state: Mapping[Any, Any], device: str | None = None) -> Iterator[tuple[int, dict[str, Any]]]:
    """Gathers a packed state one parameter at a time, and copies it to `device` if there is one."""

    def gathered(value: Any) -> Any:
        value = torch_compat.whole(value)
        return value.to(device, copy=True) if device and isinstance(value, Tensor) else value

    sharded = [key for key, entry in state.items() if type(key) is int and isinstance(entry, Mapping)]
    for index in sorted(sharded):  # collectives need one order
        yield index, {key: gathered(state[index][key]) for key in sorted(state[index], key=str)}


class OwnShards(dict[str, Any]):
    """A state dict that warns when it is pickled. Otherwise the loss would show only on resuming."""

    def __reduce__(self) -> tuple[Any, ...]:
        warnings.warn(
            "fusestep: this state dict of Zero's holds one rank's shards, which are not enough to resume from. Unless "
            "every rank saves its own, call consolidate_state_dict() on all ranks first, or use "
            "torch.distributed.checkpoint",
            stacklevel=2,
        )
        return OrderedDict, (), None, None, iter(self.items())  # a class that weights_only=True admits

    def __copy__(self) -> OwnShards:
        return OwnShards(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> OwnShards:
        return OwnShards(copy.deepcopy(dict(self), memo))
