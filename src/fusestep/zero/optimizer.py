from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusestep import torch_compat
from fusestep.checkpoints.groups import check_outline
from fusestep.optimizer import FusedOptimizer
from fusestep.options.arguments import as_flag
from fusestep.runtime.resources import Resources
from fusestep.sharding.placements import Sharding
from fusestep.state.store import each_tensor, extras
from fusestep.step.groups import param_name, params_of
from fusestep.zero.saving import Consolidated, OwnShards, whole_entries, whole_if_cut_unevenly
from fusestep.zero.strategy import ZeroStrategy

_REDUCE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class _Ranks(NamedTuple):
    group: Any

    def __deepcopy__(self, _: object) -> _Ranks:
        return self  # a process group cannot be copied


@cache
def _combined(zero_class: Any, optimizer_class: Any) -> type[Zero]:
    """Makes the class of a `Zero`, which has the members of the class that it shards."""
    members = {"__module__": zero_class.__module__, "_zero_class": zero_class, "_optimizer_class": optimizer_class}
    return type(zero_class.__name__, (zero_class, optimizer_class), members)


def _check_class(given: Any) -> None:
    if not isinstance(given, type) or not issubclass(given, FusedOptimizer):
        raise TypeError(
            f"Zero cannot shard {getattr(given, '__module__', '')}.{getattr(given, '__name__', given)}: each rank "
            "would give it a fragment of each tensor, and only fusestep's classes are known to be right on one. Pass "
            "one of those, or fusestep.Fused with rule=..."
        )
    name = given.__name__
    if given._has_own_step() or issubclass(given, Zero):
        raise TypeError(f"Zero cannot shard {name}: its own step() may need whole tensors")
    if hasattr(given, "_rule") and given._rule.needs_sparse:
        raise TypeError(f"Zero cannot shard {name}, because it makes gradients dense: use {name} by itself")


class Zero(FusedOptimizer):
    """Gives each of N ranks 1/N of a fusestep optimizer's state. `kwargs` go to `optimizer_class`.

    Stage 1 goes with DistributedDataParallel: each rank updates its shard of the weights and gathers the rest.

    Stage 2 takes an unwrapped model. It makes the ranks' weights equal at the start, and averages gradients by
    reduce-scatter during backward, in `reduce_dtype`. `.grad` then holds a placeholder for this rank's shard.

    The state is DTensors, which torch.distributed.checkpoint saves and reshards. To save from one rank, call
    `consolidate_state_dict()` first. With `each_rank_saves`, every rank may save its shards in a file of its own.
    All ranks call every method but `state_dict()` together.
    """

    _each_rank_saves = False
    _zero_class: Any = None
    _optimizer_class: type[FusedOptimizer]
    _step_strategy: ZeroStrategy

    def __init__(
        self,
        params: ParamsT,
        optimizer_class: type[torch.optim.Optimizer],
        *,
        stage: int = 1,
        process_group: Any = None,
        reduce_dtype: torch.dtype = torch.float32,
        each_rank_saves: bool = False,
        **kwargs: Any,
    ) -> None:
        _check_class(optimizer_class)
        if type(stage) is not int or stage not in (1, 2):
            raise ValueError(f"Invalid stage: {stage!r}. Use 1 or 2; to shard the weights too, use FSDP2's fully_shard")
        if reduce_dtype not in _REDUCE_DTYPES:
            raise ValueError(f"Invalid reduce_dtype: {reduce_dtype!r}. Use one of {_REDUCE_DTYPES}")
        if not dist.is_available() or not dist.is_initialized():
            raise RuntimeError("torch.distributed is not initialised: call init_process_group() before making a Zero")
        self._each_rank_saves = as_flag("each_rank_saves", each_rank_saves)
        self._stage, self._ranks, self._reduce_dtype = stage, _Ranks(process_group), reduce_dtype
        self._derive_from(optimizer_class)
        optimizer_class.__init__(self, params, **kwargs)  # type: ignore[call-arg]

    def _derive_from(self, optimizer_class: Any) -> None:
        zero_class: Any = self._zero_class or type(self)
        self.__class__ = _combined(zero_class, optimizer_class)

    @property
    def _algorithm_name(self) -> str:
        return self._optimizer_class.__name__

    @property
    def _group(self) -> Any:
        return dist.group.WORLD if self._ranks.group is None else self._ranks.group

    @property
    def _refuses_to_save_shards(self) -> bool:
        return self._group.size() > 1 and not self._each_rank_saves

    def _make_strategy(self, resources: Resources) -> ZeroStrategy:
        if self._config.offload == "all":
            raise ValueError(
                "offload='all' takes each gradient out of .grad, but Zero needs it there: use offload='state'"
            )
        return ZeroStrategy(self._config, resources, self._group, self._stage, self._reduce_dtype)

    def _other_arguments(self) -> dict[str, Any]:
        own = dict(optimizer_class=self._optimizer_class, stage=self._stage, reduce_dtype=self._reduce_dtype)
        optional = dict(process_group=self._ranks.group, each_rank_saves=self._each_rank_saves)
        return super()._other_arguments() | own | {name: value for name, value in optional.items() if value}

    def _check_new_group(self, group: dict[str, Any], index: int) -> None:
        super()._check_new_group(group, index)
        for place, param in enumerate(group["params"]):
            if not torch_compat.is_plain(param):
                raise TypeError(
                    f"Zero cannot shard {param_name(group, index, place)}: it is no plain tensor. If FSDP2 or tensor "
                    "parallelism has sharded it, the state is sharded already: use the optimizer class by itself"
                )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if self._stage == 2:
            for param in param_group["params"]:
                dense = param.detach().contiguous()
                dist.broadcast(dense, group=self._group, group_src=0)
                param.detach().copy_(dense)

    def step_in_backward(self, *, grad_scale: float | Tensor | None = None) -> NoReturn:
        raise RuntimeError(
            "step_in_backward() does not work with Zero, which reduces gradients after their hooks have run. "
            "Stage 2 frees them during backward already; or shard with FSDP2"
        )

    def share_memory(self) -> None:
        raise TypeError("a Zero's state is sharded between processes already, so it cannot be shared too")

    def explain(self) -> str:
        return f"Zero at stage {self._stage} over {self._group.size()} rank(s), around {super().explain()}"

    def consolidate_state_dict(self, to: int = 0) -> None:
        """Copies the whole state to the CPU of rank `to`, whose `state_dict()` gives it until the next step."""
        if type(to) is not int or not 0 <= to < self._group.size():
            raise ValueError(f"Invalid to: {to!r}. It must be a rank of the group, from 0 to {self._group.size() - 1}")
        self._consolidate(receives=self._group.rank() == to)

    def _consolidate(self, receives: bool) -> None:
        self._step_strategy.whole_state.clear()
        for index, entry in whole_entries(super()._save()["state"], "cpu" if receives else None):
            if receives:
                self._step_strategy.whole_state[index] = entry

    def _save(self) -> dict[str, Any]:
        """Gives this rank's shards, as DTensors, or what was consolidated. It needs no other rank."""
        result, whole_state = super()._save(), self._step_strategy.whole_state
        state = result["state"]
        for index, whole in whole_state.items():
            state[index] = {key: Consolidated.of(whole[key], shard) for key, shard in state[index].items()}
        if torch_compat.dcp_asks_with("full_state_dict"):
            for index in sorted(state.keys() - extras(self.state).keys()):
                state[index] = {key: each_tensor(whole_if_cut_unevenly, value) for key, value in state[index].items()}
        has_shards = state.keys() - whole_state.keys() - extras(self.state).keys()
        if has_shards and self._refuses_to_save_shards:
            return OwnShards(result, state=OwnShards(state))
        return result

    def torch_state_dict(self) -> dict[str, Any]:
        """Gives the whole state on every rank, decoded, which the `torch.optim` class loads."""
        result = super().torch_state_dict()
        result["state"].update(dict(whole_entries(result["state"])))
        return result

    def _load(self, state_dict: dict[str, Any]) -> None:
        """Takes this rank's shards, or whole tensors, of which it keeps its shard."""
        check_outline(state_dict, self.param_groups)
        state = dict(state_dict["state"])
        for key, param in zip(params_of(state_dict["param_groups"]), self._tensors().keys, strict=True):
            if isinstance(entry := state.get(key), Mapping):
                shard = self._step_strategy.shards.of(param)
                newest = {name: each_tensor(Consolidated.newest, value) for name, value in entry.items()}
                state[key] = {name: each_tensor(shard.resharded, value) for name, value in newest.items()}
        self._step_strategy.whole_state.clear()
        super()._load(state_dict | {"state": state})

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return object.__new__, (self._zero_class,), self.__getstate__()  # pickle cannot find a combined class

    def __getstate__(self) -> dict[str, Any]:
        names = ("_optimizer_class", "_stage", "_ranks", "_reduce_dtype", "_each_rank_saves")
        state = super().__getstate__() | {name: getattr(self, name) for name in names}
        return OwnShards(state) if self.state and self._refuses_to_save_shards else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if (inner := state.pop("_inner", None)) is not None:  # releases 0.1 and 0.2 kept a second optimizer
            state = inner.__getstate__() | state | {"_optimizer_class": type(inner)}
        if "_optimizer_class" in state:
            self._derive_from(state.pop("_optimizer_class"))
        super().__setstate__(state)
        shardings = (Sharding.of(value) for param in self._params() for value in self.state.get(param, {}).values())
        if any(sharding and sharding.place not in ([], [self._group.rank()]) for sharding in shardings):
            raise RuntimeError("this Zero has another rank's shards: load the pickle that this rank saved")
