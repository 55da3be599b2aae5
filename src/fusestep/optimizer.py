"""The one optimizer that every class is: a rule, its hyperparameters, and the engine."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, ClassVar, TypeVar, overload

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusestep import torch_compat
from fusestep.language.formats import FP64, Rounded
from fusestep.language.rule import Rule
from fusestep.options import (
    FLAGS,
    GROUP_OPTIONS,
    Config,
    Options,
    as_flag,
    check_betas,
    check_choice,
    check_flags,
    check_group_keys,
    check_range,
    plain,
)
from fusestep.runtime.describe import Describer, Member, make_ready, members
from fusestep.runtime.engine import Engine, check_capturable, is_capturing
from fusestep.runtime.explain import explain
from fusestep.runtime.hyperparameters import Numbers, states_in_use
from fusestep.runtime.plan import home_device
from fusestep.runtime.slots import Setting
from fusestep.runtime.work import Description, Work
from fusestep.state import checkpoints
from fusestep.state.averages import Averages
from fusestep.state.conversion import is_ready, master_weight
from fusestep.state.dcp import is_state_probe
from fusestep.state.layout import PLAIN_FORMATS
from fusestep.state.store import StateStore

Group = dict[str, Any]
_Loss = TypeVar("_Loss")


class FusedOptimizer(torch.optim.Optimizer):
    """A subclass names its rule and passes its defaults. It may override the hooks below to say more."""

    _rule: Rule
    _keeps_count: ClassVar[bool] = True
    _beta_count: ClassVar[int] = 2
    _optional_keys: ClassVar[tuple[str, ...]] = ()  # of a group, beyond the defaults

    def __init__(self, params: ParamsT, defaults: Group, options: Mapping[str, Any]) -> None:
        self._config = Config.parse(type(self).__name__, options, defaults)
        flags = {name: value for name, value in (*defaults.items(), *options.items()) if name in FLAGS}
        check_flags(flags)
        if flags.get("fused"):
            self._step_supports_amp_scaling = True
        self._start()
        super().__init__(params, self._normalised(defaults))
        self.state = StateStore()  # type: ignore[assignment]

    def _start(self) -> None:
        self._engine = Engine(self._config.backend)
        self._shared = self._config.numbers()
        self._averages = Averages()
        self._warned_of_no_gradients = False

    # Hooks.

    def _rule_for(self, group: Group) -> Rule:
        return self._rule

    def _check_group(self, group: Group) -> None:
        """Refuses bad hyperparameters. Unless a subclass knows better, numbers are at least 0."""
        for name in self._rule_for(group).keywords:
            if name == "betas":
                check_betas(group[name], self._beta_count)
            elif name in group and name not in self._rule_for(group).switches:
                check_range(name, group[name])

    def _has_count(self, group: Group) -> bool:
        """Whether `step` is part of the algorithm's state whatever the options."""
        return self._keeps_count

    def _needs_count(self, group: Group) -> bool:
        return self._has_count(group)

    def _ignores_zero_gradients(self, group: Group) -> bool | None:
        """May the rows that a sparse gradient leaves out be left alone? None refuses such gradients."""
        return None

    def _setting(self, group: Group, numbers: Numbers) -> Setting:
        rule, config = self._rule_for(group), self._config
        formats = {name: group[name] for name in GROUP_OPTIONS if name in group and name not in rule.keywords}
        return Setting(
            rule,
            numbers.read(rule, group),
            states_in_use(rule, group),
            bool(group.get("maximize")) and "maximize" not in rule.keywords,
            formats.get("weight_format", config.weight_format),
            formats.get("state_format", config.state_format),
            self._needs_count(group),
            self._has_count(group),
            self._ignores_zero_gradients(group),
        )

    def _arrange(self, description: Description, listed: Sequence[Member]) -> None:
        """May split slots into phases."""

    # Groups.

    def _normalised(self, group: Group) -> Group:
        """A checked copy, with plain Python values."""
        rule, group = self._rule_for(group), dict(group)
        for name in group.keys() & {*rule.keywords, "maximize"}:
            is_switch = name in rule.switches or name not in rule.keywords
            group[name] = as_flag(name, group[name]) if is_switch else plain(group[name])
        for name in (group.keys() & GROUP_OPTIONS) - {*rule.keywords}:
            check_choice(name, group[name])
        check_flags({name: group.get(name) for name in FLAGS if name not in rule.keywords})
        self._check_group(group)
        return group

    def _defaults_for(self, group: Group) -> Group:
        return self.defaults

    def add_param_group(self, param_group: Group) -> None:
        if not isinstance(param_group, dict):
            raise TypeError(f"param_group must be a dict, but got {type(param_group)}")
        defaults = self._defaults_for(param_group)
        check_group_keys(param_group, {*defaults, *self._optional_keys, *self._rule_for(param_group).keywords})
        checked = self._normalised(defaults | param_group)
        general, self.defaults = self.defaults, defaults
        try:
            super().add_param_group(param_group)
        finally:
            self.defaults = general
        param_group.update(checked, params=param_group["params"])

    def _params(self) -> list[Tensor]:
        return list(chain.from_iterable([group["params"] for group in self.param_groups]))

    def _read(self, groups: Sequence[Group]) -> tuple[Numbers, list[Setting], list[int]]:
        numbers, settings, offsets = Numbers(self._shared), [], []
        for group in groups:
            offsets.append(len(numbers.values))
            settings.append(self._setting(group, numbers))
        return numbers, settings, offsets

    def _describer(self, groups: Sequence[Group]) -> Describer:
        _, settings, offsets = self._read(groups)
        for setting in settings:
            for name in GROUP_OPTIONS:
                check_choice(name, getattr(setting, name))
        wide = any(PLAIN_FORMATS.get(member.param.dtype) is FP64 for member in members(groups))
        return Describer(settings, offsets, self._config.clipping(wide), self._config.ema_decay is not None)

    # The step.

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
        self._update(grad_scale, getattr(self, "grad_scale", None), getattr(self, "found_inf", None))
        return loss

    @torch_compat.opaque_to_compile
    def _update(
        self, grad_scale: object, amp_scale: object, found_inf: object, grads: list[Tensor | None] | None = None
    ) -> None:
        if self._averages.own_weights is not None:
            raise RuntimeError("step() inside ema_weights() would train the averages: leave the `with` block first")
        groups, params = self.param_groups, self._params()
        grads = torch_compat.gradients_of(params) if grads is None else grads
        numbers, settings, _ = self._read(groups)
        numbers.set_scales(grad_scale, amp_scale, found_inf)
        if capturing := is_capturing():
            check_capturable(groups, [setting.rule for setting in settings], grad_scale)
        if not isinstance(self.state, dict):
            self.state = StateStore(self.state)
        if not self.state and is_state_probe(groups, params, grads, self._config.norm_group):
            self.init_state()
            if self.state:  # an algorithm with no state has nothing to protect
                return

        created: list[Tensor] = []
        key = (settings, [len(group["params"]) for group in groups])
        work = Work(
            params,
            grads,
            self.state,
            key,
            numbers,
            entry=lambda index: self.state[params[index]],
            name=lambda index: list(members(groups))[index].name,
            describe=lambda grads: self._describe(grads, created),
        )
        try:
            with torch.no_grad():
                had_gradients = self._engine.step(work, capturing)
        except Exception:
            for param in created:
                self.state.pop(param, None)
            raise
        if not had_gradients and not self._warned_of_no_gradients:
            self._warned_of_no_gradients = True
            warnings.warn(
                "fusestep: step() found no parameter with a gradient. Either backward() has not run, or the model's "
                "parameters were replaced after the optimizer was made (by fully_shard, say): make it afterwards",
                stacklevel=2,
            )

    def _describe(self, grads: Sequence[Tensor | None], created: list[Tensor]) -> Description:
        listed = list(members(self.param_groups))
        describer = self._describer(self.param_groups)
        description, unready = describer.describe(listed, grads, self.state, type(self).__name__)
        description.norm_group = self._config.norm_group
        for slot in description.slots:
            slot.gathers &= self._config.backend in ("auto", "torch")
        self._arrange(description, listed)
        for member, slot in unready:
            if member.param not in self.state:
                created.append(member.param)
            make_ready(member, slot, self.state)
        return description

    def init_state(self) -> None:
        """Creates all state now, at step 0. Otherwise a parameter's state appears with its first gradient."""
        describer = self._describer(self.param_groups)
        trained = [member for member in members(self.param_groups) if member.is_trained]
        slots = [describer.checked_slot(member, self.state.get(member.param) or {}) for member in trained]
        with torch.inference_mode(False), torch.no_grad():
            for member, slot in zip(trained, slots, strict=True):
                if not is_ready(self.state.get(member.param) or {}, slot.spec, slot.layout):
                    make_ready(member, slot, self.state)

    def share_memory(self) -> None:
        """Creates all state and moves it to shared memory, for training in several processes."""
        self.init_state()
        for param in self._params():
            for tensor in self.state[param].values():
                if isinstance(tensor, Tensor):
                    tensor.share_memory_()

    # What users can look at.

    @property
    def grad_norm(self) -> Tensor | None:
        """The last global norm, unscaled and before any clip: a float64 scalar on the device.

        None unless `max_grad_norm` or `skip_nonfinite` is set.
        """
        if not self._config.clipping(wide=False).reports:
            return None
        if (plan := self._engine.plan) is None:
            return torch.zeros((), dtype=torch.float64, device=home_device(self._params()))
        return plan.norms.grad_norm()

    @property
    def skipped_steps(self) -> Tensor:
        """How many steps have been skipped since construction: an int64 scalar on the device."""
        if (skipped := self._engine.skipped) is None:
            return torch.zeros((), dtype=torch.int64, device=home_device(self._params()))
        return skipped.clone()

    @torch.no_grad()
    def master_weight(self, p: Tensor) -> Tensor:
        """A copy of the value that the optimizer holds for `p`, with any hidden bits, in fp32 or wider."""
        if p not in self.state and not any(p is param for param in self._params()):
            raise ValueError("master_weight() needs one of this optimizer's parameters: pass the Parameter itself")
        return master_weight((self._averages.own_weights or {}).get(p, p), self.state.get(p) or {})

    @contextmanager
    def ema_weights(self, model: torch.nn.Module | None = None) -> Iterator[None]:
        """Inside, the parameters hold their averages; afterwards, their own values again, bit for bit.

        FSDP2 modules are resharded on the way in and out: those of `model`, or else those that hold the parameters.
        """
        if self._config.ema_decay is None:
            raise RuntimeError("ema_weights() needs an average: pass ema_decay to the optimizer's constructor")
        with self._averages.in_place(self.state, model):
            yield

    def explain(self) -> str:
        """The back ends, buckets, launches, bytes held and moved for each parameter, and the generated kernels."""
        listed, describer = list(members(self.param_groups)), self._describer(self.param_groups)
        trained = {id(member.param): member for member in reversed(listed) if member.is_trained}
        slots = [describer.checked_slot(member, {}, member.param.grad) for member in reversed(trained.values())]
        wider = [
            listed[slot.index].name
            for slot in slots
            if listed[slot.index].group.get("state_format", self._config.state_format) == "int8"
            and any(isinstance(stored_as, Rounded) for stored_as in slot.spec.states)
        ]
        description = Description(slots, describer.clipping)
        self._arrange(description, listed)
        return explain(type(self).__name__, description, self._engine.selector, self._engine.plan, wider)

    # Checkpoints.

    def _pack(self, convert: Callable[[Member, Mapping[str, Any]], dict[str, Any]]) -> dict[str, Any]:
        unsaved = [{*GROUP_OPTIONS} - {*self._rule_for(group).keywords} for group in self.param_groups]
        return checkpoints.pack(self.param_groups, self.state, convert, unsaved)

    @torch_compat.opaque_to_compile
    def state_dict(self) -> dict[str, Any]:
        """The state as it is stored. As in torch, the tensors are the live ones, not copies."""
        return checkpoints.save_with_hooks(self, self._save)

    def _save(self) -> dict[str, Any]:
        return self._pack(lambda _, entry: dict(entry))

    @torch.no_grad()
    def torch_state_dict(self) -> dict[str, Any]:
        """Decoded state under the plain keys, which the `torch.optim` class of the same name loads.

        What needs no decoding is shared, as in `state_dict()`.
        """
        return self._pack(
            lambda member, entry: checkpoints.plain_entry(
                entry, self._rule_for(member.group), self._has_count(member.group)
            )
        )

    @torch_compat.opaque_to_compile
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies a checkpoint of this algorithm, in any format or from torch.optim, into this optimizer's formats."""
        checkpoints.load_with_hooks(self, self._load, state_dict)

    def _load(self, state_dict: dict[str, Any]) -> None:
        checkpoints.check_outline(state_dict, self.param_groups)
        pairs = zip(self.param_groups, state_dict["param_groups"], strict=True)
        merged = [self._normalised(self._merged_group(ours, saved)) for ours, saved in pairs]
        loader = checkpoints.Loader(state_dict, merged, self._describer(merged))
        in_place = bool(self._engine.captured)
        if in_place and not loader.covers(self.state):
            raise checkpoints.refusal("it lacks state that a captured CUDA graph uses: load it into a new optimizer")
        with torch.inference_mode(False), torch.no_grad():
            rules = list(map(self._rule_for, merged))
            fills = checkpoints.plan_hyperparameters(self.param_groups, merged, rules, in_place)
            loader.commit(self.state, in_place)
            for tensor, value in fills:
                tensor.fill_(value)
        for group, values in zip(self.param_groups, merged, strict=True):
            group.update(values)

    def _merged_group(self, ours: Group, saved: Group) -> Group:
        return checkpoints.merged_group(ours, saved, self._rule_for(ours), {*FLAGS, *Options.__annotations__})

    def __getstate__(self) -> dict[str, Any]:
        if self._averages.own_weights is not None:
            raise RuntimeError("a copy made inside ema_weights() would train the averages: make it outside")
        names = ("defaults", "state", "param_groups", "_config", "_rule", "_step_supports_amp_scaling")
        return {name: self.__dict__[name] for name in names if name in self.__dict__} | {
            "skipped": self._engine.skipped
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        skipped, defaults = state.pop("skipped", None), dict(state.get("defaults") or self.defaults)
        super().__setstate__(state)
        self.defaults = defaults  # torch adds a flag of its own
        self._start()
        self._engine.skipped = None if skipped is None else skipped.clone()
