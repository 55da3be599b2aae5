"""Each rank updates its shard of every parameter, and gathers the rest."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.formats import STATE_FORMATS
from fusestep.gradients.sharded import Averaged, Reduced
from fusestep.language.rule import Group
from fusestep.offload.weights import any_on_host, host_weight
from fusestep.options import Config
from fusestep.runtime.aliasing import MemoryMap, spans_of
from fusestep.runtime.resources import Resources
from fusestep.runtime.signals import with_signals_deferred
from fusestep.sharding.parameters import ParamShard, memory_key
from fusestep.state.layout import first_block_dim
from fusestep.state.schema import uses_blocks
from fusestep.step.strategy import Strategy
from fusestep.zero.gather import gather_weights


class _Shards:
    """Keeps a shard of each parameter, and makes a new one when the parameter has moved."""

    def __init__(self, process_group: Any) -> None:
        self._process_group = process_group
        self._meshes: dict[str, Any] = {}
        self.by_id: dict[int, ParamShard] = {}
        self.state_formats: dict[int, str] = {}
        self.has_new = False

    def of(self, param: Tensor) -> ParamShard:
        shard = self.by_id.get(id(param))
        if shard is None or shard.memory_key != memory_key(param):
            kind = param.device.type
            if kind not in self._meshes:
                self._meshes[kind] = torch.distributed.device_mesh.DeviceMesh.from_group(self._process_group, kind)
            # A cut through a block would rule out the format, and change a checkpoint's keys.
            formats = STATE_FORMATS.get(self.state_formats[id(param)])
            dims = first_block_dim(param.shape) if formats and uses_blocks(formats(False)[0]) else None
            self.has_new = True
            shard = self.by_id[id(param)] = ParamShard(param, self._meshes[kind], dims)
        return shard


class ZeroStrategy(Strategy):
    follows_params = True

    def __init__(self, config: Config, resources: Resources, group: Any, stage: int, reduce_dtype: torch.dtype) -> None:
        self._group, self._state_format = group, config.state_format
        self.shards = _Shards(group)
        self.whole_state: dict[int, Any] = {}  # what `consolidate_state_dict()` gathered, until the state changes
        if stage == 1:
            self.gradients = Averaged(self.shards.of, group)
        else:
            self.gradients = Reduced(self.shards.of, group, reduce_dtype, resources)

    def set_params(self, groups: Sequence[Group], params: list[Tensor]) -> None:
        if any_on_host() and any(map(host_weight, params)):
            raise RuntimeError(
                "Zero cannot shard the weights that offload_weights keeps on the host, and one rank has nothing to "
                "share: use the optimizer's class itself, with offload='state'"
            )
        formats = {id(p): group.get("state_format", self._state_format) for group in groups for p in group["params"]}
        self.shards.state_formats = formats
        for key in self.shards.by_id.keys() - formats.keys():
            del self.shards.by_id[key]
        super().set_params(groups, params)

    def weights(self, params: list[Tensor]) -> list[Tensor]:
        shards = list(map(self.shards.of, params))
        if self.shards.has_new:
            # A shard whose parameter has moved since is checked when it is replaced.
            _check_overlaps(
                [shard for shard in self.shards.by_id.values() if shard.memory_key == memory_key(shard.param)]
            )
            self.shards.has_new = False
        return [shard.weights for shard in shards]

    @torch.no_grad()
    def gather(self, params: Iterable[Tensor]) -> None:
        try:
            with_signals_deferred(partial(gather_weights, list(map(self.shards.of, params)), self._group))
        except BaseException as error:
            error.add_note(
                "fusestep: the change was partial. This rank's shards have their new values, but it may lack the other "
                "ranks'. The next step brings them"
            )
            raise

    def gathered(self, value: Any) -> Any:
        return torch_compat.whole(value)

    def run_update(self, work: Callable[[], None]) -> None:
        self.whole_state.clear()
        # Until the weights are gathered, a signal handler that saved the model would save parts of two steps.
        with_signals_deferred(work)


def _check_overlaps(shards: list[ParamShard]) -> None:
    """Refuses unlike views of one memory: two ranks would update one element, and one update be lost."""
    views = {}  # of views that are alike, only the last
    for index, shard in enumerate(shards):
        param = shard.param
        views[param.data_ptr(), param.shape, param.stride(), param.dtype, param.device, shard.dim] = index
    memory = MemoryMap(span for index in views.values() for span in spans_of(shards[index].param, index))
    for index, shard in enumerate(shards):
        if memory.turns.get(index):
            raise ValueError(
                f"Zero cannot shard a parameter of shape {tuple(shard.param.shape)}: it shares memory with another "
                "that is laid out differently. Use one Parameter for both, or clone() it"
            )
