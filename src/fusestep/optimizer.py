"""The `torch.optim.Optimizer` that every class is. It hands each job to the module that does it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, TypeVar, overload

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusestep import loading, torch_compat
from fusestep.groups import check_keys, normalised, params_of
from fusestep.language.inputs import EMA
from fusestep.language.rule import Group, Rule
from fusestep.options import FLAGS, GROUP_OPTIONS, Config, Options, check_flags
from fusestep.runtime.params import Tensors
from fusestep.runtime.plan import home_device
from fusestep.state import checkpoints
from fusestep.state.averages import Averages
from fusestep.state.decoding import master_weight
from fusestep.state.store import StateStore
from fusestep.stepper import Stepper

_Loss = TypeVar("_Loss")


class FusedOptimizer(torch.optim.Optimizer):
    """A subclass names its rule and passes its defaults."""

    _rule: Rule
    _other_keys: ClassVar[tuple[str, ...]] = ()  # that a group may have, beyond its rule's keywords
    _never_loaded: ClassVar[tuple[str, ...]] = ()  # keywords that are what the class is

    def __init__(self, params: ParamsT, defaults: dict[str, Any], options: Mapping[str, Any]) -> None:
        self._config = Config.parse(type(self).__name__, options, defaults)
        flags = {name: value for name, value in (*defaults.items(), *options.items()) if name in FLAGS}
        check_flags(flags)
        if flags.get("fused"):
            self._step_supports_amp_scaling = True
        self._start()
        super().__init__(params, normalised(self._rule, defaults))
        self.state = StateStore()  # type: ignore[assignment]

    def _start(self) -> None:
        self._stepper = Stepper(type(self).__name__, self._config)
        self._averages = Averages()

    # Muon, which has two kinds of group, overrides these two.

    def _rule_for(self, group: Group) -> Rule:
        return self._rule

    def _defaults_for(self, group: Group) -> dict[str, Any]:
        return self.defaults

    def _weights(self, params: list[Tensor]) -> list[Tensor]:
        """The tensors that this process updates. For `Zero` they are its shards of the parameters."""
        return params

    def _rules(self) -> list[Rule]:
        return list(map(self._rule_for, self.param_groups))

    def _params(self) -> list[Tensor]:
        return params_of(self.param_groups)

    def _tensors(self) -> Tensors:
        """With no gradients."""
        if not isinstance(self.state, dict):
            self.state = StateStore(self.state)
        params = self._params()
        return Tensors(self._weights(params), [None] * len(params), self.state, params)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not isinstance(param_group, dict):
            raise TypeError(f"param_group must be a dict, but got {type(param_group)}")
        defaults, rule = self._defaults_for(param_group), self._rule_for(param_group)
        check_keys(param_group, {*defaults, *self._other_keys, *rule.keywords})
        checked = normalised(rule, defaults | param_group)
        general, self.defaults = self.defaults, defaults
        try:
            super().add_param_group(param_group)
        finally:
            self.defaults = general
        param_group.update(checked, params=param_group["params"])

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        return torch_compat.unless_unobserved(torch.optim.Optimizer.profile_hook_step(func), func)

    @overload
    def step(self, closure: None = None, *, grad_scale: float | Tensor | None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], _Loss], *, grad_scale: float | Tensor | None = None) -> _Loss: ...

    def step(self, closure: Callable[[], Any] | None = None, *, grad_scale: float | Tensor | None = None) -> Any:
        """Updates every parameter that has a gradient, and returns what `closure` returned.

        Gradients count as divided by `grad_scale`, a number or a device scalar. They are never written to.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if self._averages.own_weights is not None:
            raise RuntimeError("step() inside ema_weights() would train the averages: leave the `with` block first")
        self._update(grad_scale, getattr(self, "grad_scale", None), getattr(self, "found_inf", None))
        return loss

    @torch_compat.opaque_to_compile
    def _update(self, *scales: object) -> None:
        tensors = self._tensors()
        tensors.grads[:] = torch_compat.gradients_of(tensors.weights)
        with torch.no_grad():
            self._stepper.step(self.param_groups, self._rules(), tensors, *scales)

    def init_state(self) -> None:
        """Creates all state now, at step 0. Otherwise a parameter's state appears with its first gradient."""
        self._stepper.init_state(self.param_groups, self._rules(), self._tensors())

    def share_memory(self) -> None:
        """Creates all state and moves it to shared memory, for training in several processes."""
        self.init_state()
        for param in self._params():
            for tensor in self.state[param].values():
                if isinstance(tensor, Tensor):
                    tensor.share_memory_()

    @property
    def grad_norm(self) -> Tensor | None:
        """The last global norm, unscaled and before any clip: a float64 scalar on the device.

        None unless `max_grad_norm` or `skip_nonfinite` is set.
        """
        if not self._config.reports_norm:
            return None
        if (plan := self._stepper.plan) is None or not plan.reports:
            return torch.zeros((), dtype=torch.float64, device=home_device(self._params()))
        return plan.reports["grad_norm"].clone()

    @property
    def skipped_steps(self) -> Tensor:
        """How many steps have been skipped since construction: an int64 scalar on the device."""
        if (skipped := self._stepper.skipped) is None:
            return torch.zeros((), dtype=torch.int64, device=home_device(self._params()))
        return skipped.to(torch.int64, copy=True)

    @torch.no_grad()
    def master_weight(self, p: Tensor) -> Tensor:
        """A copy of the value that the optimizer holds for `p`, with any hidden bits, in fp32 or wider."""
        if p not in self.state and not any(p is param for param in self._params()):
            raise ValueError("master_weight() needs one of this optimizer's parameters: pass the Parameter itself")
        (weight,) = self._weights([p])
        return master_weight((self._averages.own_weights or {}).get(weight, weight), self.state.get(p) or {})

    @contextmanager
    def ema_weights(self, model: torch.nn.Module | None = None) -> Iterator[None]:
        """Inside, the parameters hold their averages; afterwards, their own values again, bit for bit.

        FSDP2 modules are resharded on the way in and out: those of `model`, or else those that hold the parameters.
        """
        if self._config.ema_decay is None:
            raise RuntimeError("ema_weights() needs an average: pass ema_decay to the optimizer's constructor")
        params = [key for key, entry in self.state.items() if isinstance(key, Tensor) and EMA in entry]
        averages = dict(zip(self._weights(params), (self.state[param][EMA] for param in params), strict=True))
        with self._averages.in_place(averages, model):
            yield

    def explain(self) -> str:
        """The buckets, their stages and back ends, the bytes held and moved, and the generated kernels."""
        return self._stepper.explain(self.param_groups, self._rules(), self._tensors())

    @torch_compat.opaque_to_compile
    def state_dict(self) -> dict[str, Any]:
        """The state as it is stored. As in torch, the tensors are the live ones, not copies."""
        return checkpoints.save_with_hooks(self, self._save)

    def _save(self) -> dict[str, Any]:
        return checkpoints.pack(self.param_groups, self._rules(), self.state, checkpoints.stored_entry, GROUP_OPTIONS)

    @torch.no_grad()
    def torch_state_dict(self) -> dict[str, Any]:
        """Decoded state under the plain keys, which the `torch.optim` class of the same name loads.

        What needs no decoding is shared, as in `state_dict()`.
        """
        return checkpoints.pack(self.param_groups, self._rules(), self.state, checkpoints.plain_entry, GROUP_OPTIONS)

    @torch_compat.opaque_to_compile
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies a checkpoint of this algorithm, in any format or from torch.optim, into this optimizer's formats."""
        checkpoints.load_with_hooks(self, self._load, state_dict)

    def _load(self, state_dict: dict[str, Any]) -> None:
        loading.check_outline(state_dict, self.param_groups)
        merged = []
        for ours, rule, saved in zip(self.param_groups, self._rules(), state_dict["param_groups"], strict=True):
            not_loaded = {*FLAGS, *Options.__annotations__}.difference(rule.keywords).union(self._never_loaded)
            group = loading.merged_group(ours, saved, rule, not_loaded)
            merged.append(normalised(self._rule_for(group), group))
        rules, tensors = list(map(self._rule_for, merged)), self._tensors()
        loader = loading.Loader(state_dict, merged, self._stepper.describer(merged, rules, tensors), tensors)
        loader.commit(self.param_groups, rules, in_place=bool(self._stepper.captured))

    def __getstate__(self) -> dict[str, Any]:
        if self._averages.own_weights is not None:
            raise RuntimeError("a copy made inside ema_weights() would train the averages: make it outside")
        names = ("defaults", "state", "param_groups", "_config", "_rule", "_step_supports_amp_scaling")
        own = {name: self.__dict__[name] for name in names if name in self.__dict__}
        return own | {"skipped": self._stepper.skipped}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        skipped, defaults = state.pop("skipped", None), dict(state.get("defaults") or self.defaults)
        super().__setstate__(state)
        self.defaults = defaults  # torch adds a flag of its own
        self._start()
        self._stepper.skipped = None if skipped is None else skipped.clone()
