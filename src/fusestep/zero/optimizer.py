from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusestep import torch_compat
from fusestep.algorithms.adan import Adan
from fusestep.optimizer import FusedOptimizer, Group
from fusestep.runtime.describe import members
from fusestep.state import checkpoints
from fusestep.state.dcp import is_state_probe
from fusestep.state.store import StateStore, extras
from fusestep.zero.gather import gather_weights
from fusestep.zero.parts import Cutter, Part
from fusestep.zero.reducer import Account, reducer_for
from fusestep.zero.saving import OwnShards, whole_entries

_REDUCE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class _Ranks(NamedTuple):
    group: Any

    def __deepcopy__(self, _: object) -> _Ranks:
        return self  # a process group cannot be copied


class Zero(torch.optim.Optimizer):
    """Gives each of N ranks 1/N of a fusestep optimizer's state. `kwargs` go to `optimizer_class`.

    Stage 1 goes with DistributedDataParallel: each rank updates its part of the weights and gathers the rest.

    Stage 2 takes an unwrapped model. It makes the ranks' weights equal at the start, averages gradients by
    reduce-scatter during backward, in `reduce_dtype`, frees `.grad`, and accumulates its part until `step()` or
    `zero_grad()`. `clip_grad_norm_` and `GradScaler` then see no gradients: use `max_grad_norm`, `skip_nonfinite` and
    `step(grad_scale=...)`.

    The state is DTensors, which torch.distributed.checkpoint saves and reshards. To save from one rank, call
    `consolidate_state_dict()` first. All ranks call every method but `state_dict()` together.
    """

    def __init__(
        self,
        params: ParamsT,
        optimizer_class: type[torch.optim.Optimizer],
        *,
        stage: int = 1,
        process_group: Any = None,
        reduce_dtype: torch.dtype = torch.float32,
        **kwargs: Any,
    ) -> None:
        if not isinstance(optimizer_class, type) or not issubclass(optimizer_class, FusedOptimizer):
            name = (
                f"{getattr(optimizer_class, '__module__', '')}.{getattr(optimizer_class, '__name__', optimizer_class)}"
            )
            raise TypeError(
                f"Zero cannot shard {name}: each rank would give it a fragment of each tensor, and only fusestep's "
                "classes are known to be right on one. Pass one of those, or fusestep.Fused with rule=..."
            )
        if inspect.unwrap(optimizer_class.step) is not FusedOptimizer.step:
            raise TypeError(f"Zero cannot shard {optimizer_class.__name__}: its own step() may need whole tensors")
        if type(stage) is not int or stage not in (1, 2):
            raise ValueError(f"Invalid stage: {stage!r}. Use 1 or 2; to shard the weights too, use FSDP2's fully_shard")
        if reduce_dtype not in _REDUCE_DTYPES:
            raise ValueError(f"Invalid reduce_dtype: {reduce_dtype!r}. Use one of {_REDUCE_DTYPES}")
        if not dist.is_available() or not dist.is_initialized():
            raise RuntimeError("Zero needs ranks: call torch.distributed.init_process_group() first")
        self._inner: FusedOptimizer = optimizer_class(params, **kwargs)  # type: ignore[call-arg]
        self._stage, self._ranks, self._reduce_dtype = stage, _Ranks(process_group), reduce_dtype
        groups, self._inner.param_groups = self._inner.param_groups, []
        self._start()
        super().__init__(groups, self._inner.defaults)
        self.state = StateStore()  # type: ignore[assignment]

    def _start(self) -> None:
        self._group: Any = dist.group.WORLD if self._ranks.group is None else self._ranks.group
        self._cutter = Cutter(self._group, self._inner._config.state_format)
        self._reducer = reducer_for(self._group) if self._stage == 2 else None
        self._accounts: dict[int, Account] = {}  # by the parameter's id
        self._probed = False
        self._consolidated: dict[int, Any] = {}  # whole entries, until the state changes
        if self._reducer is not None:
            weakref.finalize(self, self._reducer.close, self._accounts.values())
        # GradScaler looks for overflows in `.grad`, which stage 2 frees.
        if self._stage == 1 and getattr(self._inner, "_step_supports_amp_scaling", False):
            self._step_supports_amp_scaling = True

    def add_param_group(self, param_group: Group) -> None:
        self._inner.param_groups = self.param_groups
        self._inner.add_param_group(param_group)
        for member in members([param_group]):
            if not torch_compat.is_plain(member.param):
                self.param_groups.pop()
                raise TypeError(
                    f"Zero cannot shard {member.name}: it is no plain tensor. If FSDP2 or tensor parallelism has "
                    "sharded it, the state is sharded already: use the optimizer class by itself"
                )
        if self._reducer is not None:
            for param in param_group["params"]:
                dense = param.detach().contiguous()
                dist.broadcast(dense, group=self._group, group_src=0)
                param.detach().copy_(dense)
            self._hook_up()

    def _hook_up(self) -> None:
        """Follows the groups: parameters may have been added, swapped or unfrozen."""
        if (reducer := self._reducer) is None:
            return
        listed = {id(param): (param, group) for group in self.param_groups for param in group["params"]}
        reducer.close([self._accounts.pop(key) for key in self._accounts.keys() - listed.keys()])
        for key, (param, group) in listed.items():
            if key not in self._accounts:
                self._accounts[key] = reducer.open(param, partial(self._cutter.part, param, group), self._reduce_dtype)
            elif not reducer.is_open(self._accounts[key]):
                raise RuntimeError("a newer Zero at stage 2 has taken over this one's parameters: step that one")
            reducer.listen(self._accounts[key])

    @contextmanager
    def _on_parts(self) -> Iterator[list[Part]]:
        """Inside, the inner optimizer has our groups and state, with each parameter replaced by this rank's part."""
        inner = self._inner
        by_group = self._cutter.cut(self.param_groups)
        parts = [part for group in by_group for part in group]
        pairs = zip(self.param_groups, by_group, strict=True)
        inner.param_groups = [group | {"params": [part.shard for part in own]} for group, own in pairs]
        entries = ((part.shard, self.state.pop(part.param, None)) for part in parts)
        inner.state = StateStore({shard: entry for shard, entry in entries if entry})  # type: ignore[assignment]
        inner.state.update({key: self.state.pop(key) for key in extras(self.state)})
        try:
            yield parts
        finally:
            self.state.update(extras(inner.state))
            self.state.update({part.param: inner.state[part.shard] for part in parts if part.shard in inner.state})
            inner.state.clear()

    def step(self, closure: Callable[[], Any] | None = None, *, grad_scale: float | Tensor | None = None) -> Any:  # type: ignore[override]
        """Updates this rank's part of the weights, and gathers the other ranks'."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._update(grad_scale)
        return loss

    @torch_compat.opaque_to_compile
    @torch.no_grad()
    def _update(self, grad_scale: float | Tensor | None) -> None:
        reducer = self._reducer
        self._consolidated.clear()
        if reducer is not None:
            self._hook_up()
            # The probe must be told from `.grad` alone: gradients that are already reduced would hide it.
            params = [account.param for account in self._accounts.values()]
            grads = [param.grad for param in params]
            self._probed = not self.state and is_state_probe(self.param_groups, params, grads, self._group)
            if self._probed:
                self.init_state()
                return
            reducer.finish(self._accounts.values())
        with self._on_parts() as parts:
            if reducer is None:
                own = [None if (g := part.param.grad) is None else part.of(g.to_dense()) for part in parts]
            else:
                own = [self._accounts[id(part.param)].reduced for part in parts]
            grads = [None if g is None else part.lend_gradient(g) for part, g in zip(parts, own, strict=True)]
            try:
                amp = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
                self._inner._update(grad_scale, *amp, grads)
            finally:
                for part in parts:
                    part.drop_gradient()
        if reducer is not None:
            reducer.clear(self._accounts.values())
        gather_weights(
            [p for p, g in zip(parts, own, strict=True) if p.param.requires_grad or g is not None], self._group
        )

    def zero_grad(self, set_to_none: bool = True) -> None:
        # After its probe, torch.distributed.checkpoint clears its own zeros. What backward gave must stay.
        ends_probe = self._probed and any(account.param.grad is not None for account in self._accounts.values())
        self._probed = False
        super().zero_grad(set_to_none)
        self._hook_up()
        if self._reducer is not None and not ends_probe:
            self._reducer.clear(self._accounts.values())

    def restart_opt(self) -> None:
        """Around `Adan`: returns it to t = 0."""
        if not isinstance(self._inner, Adan):
            raise TypeError(f"restart_opt() is Adan's, but this Zero is around {type(self._inner).__name__}")
        self._consolidated.clear()
        with self._on_parts():
            self._inner.restart_opt()

    def init_state(self) -> None:
        """Creates all state now, at step 0."""
        with self._on_parts():
            self._inner.init_state()

    @property
    def grad_norm(self) -> Tensor | None:
        """The last global norm, as the wrapped class gives it."""
        return self._inner.grad_norm

    @property
    def skipped_steps(self) -> Tensor:
        return self._inner.skipped_steps

    def master_weight(self, p: Tensor) -> Tensor:
        """The whole fp32 value that the ranks hold for `p`."""
        with self._on_parts() as parts:
            shard = next((part.shard for part in parts if part.param is p), p)
            return torch_compat.whole(self._inner.master_weight(shard))

    @contextmanager
    def ema_weights(self, model: torch.nn.Module | None = None) -> Iterator[None]:
        """Inside, the parameters hold their averages; afterwards, their own values again, bit for bit."""
        with ExitStack() as stack:
            with self._on_parts() as parts:
                averaged = [part for part in parts if part.param.requires_grad or part.shard in self._inner.state]
                stack.callback(gather_weights, averaged, self._group)
                stack.enter_context(self._inner.ema_weights())
            gather_weights(averaged, self._group)
            yield

    def explain(self) -> str:
        with self._on_parts():
            return f"Zero at stage {self._stage} over {self._group.size()} rank(s), around {self._inner.explain()}"

    def consolidate_state_dict(self, to: int = 0) -> None:
        """Copies the whole state to the CPU of rank `to`, whose `state_dict()` gives it until the next step."""
        if type(to) is not int or not 0 <= to < self._group.size():
            raise ValueError(f"Invalid to: {to!r}. It must be a rank of the group, from 0 to {self._group.size() - 1}")
        self._consolidated.clear()
        receives = self._group.rank() == to
        for index, entry in whole_entries(self._shards()["state"], "cpu" if receives else None):
            if receives:
                self._consolidated[index] = entry

    def state_dict(self) -> dict[str, Any]:
        """This rank's shards, as DTensors, or what `consolidate_state_dict()` gathered. It needs no other rank."""
        return checkpoints.save_with_hooks(self, self._save)

    def _shards(self) -> dict[str, Any]:
        with self._on_parts():
            return self._inner.state_dict()

    def _save(self) -> dict[str, Any]:
        result = self._shards()
        result["state"].update(self._consolidated)
        is_partial = (
            self._group.size() > 1 and result["state"].keys() - self._consolidated.keys() - extras(self.state).keys()
        )
        return OwnShards(result) if is_partial else result

    def torch_state_dict(self) -> dict[str, Any]:
        """The whole state on every rank, decoded, which the `torch.optim` class loads."""
        with self._on_parts():
            result = self._inner.torch_state_dict()
        result["state"].update(dict(whole_entries(result["state"])))
        return result

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes this rank's shards, or whole tensors, of which it keeps its part."""
        checkpoints.load_with_hooks(self, self._load, state_dict)

    def _load(self, state_dict: dict[str, Any]) -> None:
        with self._on_parts() as parts:
            checkpoints.check_outline(state_dict, self.param_groups)
            keys = [key for group in state_dict["param_groups"] for key in group["params"]]
            state = state_dict["state"]
            recut = {key: part.loadable(state[key]) for key, part in zip(keys, parts, strict=True) if key in state}
            self._inner.load_state_dict(state_dict | {"state": {**state, **recut}})
            self._consolidated.clear()
            for group, loaded in zip(self.param_groups, self._inner.param_groups, strict=True):
                group.update(loaded, params=group["params"])

    def __getstate__(self) -> dict[str, Any]:
        self._inner.param_groups = self.param_groups
        names = ("_inner", "_stage", "_ranks", "_reduce_dtype")
        return super().__getstate__() | {name: getattr(self, name) for name in names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._start()
        self._hook_up()
