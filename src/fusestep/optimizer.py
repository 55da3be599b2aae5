"""The `torch.optim.Optimizer` that every class is. It hands each job to the module that does it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar, TypeVar, overload

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusestep import loading, masters, torch_compat
from fusestep.backward import InBackward
from fusestep.gradients import Gradients, HostGradients
from fusestep.groups import append_group, check_keys, normalised, params_of
from fusestep.language.inputs import EMA
from fusestep.language.rule import Group, Rule
from fusestep.options import FLAGS, Config, Options, check_flags
from fusestep.runtime.params import Tensors
from fusestep.sharding.flat import is_being_partitioned
from fusestep.signals import with_signals_deferred
from fusestep.state import checkpoints, host, shared
from fusestep.state.averages import Averages
from fusestep.state.decoding import decoded_entry, master_weight
from fusestep.state.layout import home_device
from fusestep.state.schema import without_outdated
from fusestep.state.store import StateStore, StoredEntry
from fusestep.stepper import Stepper

_Loss = TypeVar("_Loss")


@torch.enable_grad()
def _with_gradients(closure: Callable[[], _Loss]) -> _Loss:
    return closure()


class FusedOptimizer(torch.optim.Optimizer):
    """A subclass names its rule and passes its defaults."""

    _rule: Rule
    _other_keys: ClassVar[tuple[str, ...]] = ()  # that a group may have, beyond its rule's keywords
    _never_loaded: ClassVar[tuple[str, ...]] = ()  # keywords that are what the class is

    def __init__(self, params: ParamsT, defaults: dict[str, Any], options: Mapping[str, Any]) -> None:
        self._config = Config.parse(type(self).__name__, options, defaults)
        flags = {name: value for name, value in (*defaults.items(), *options.items()) if name in FLAGS}
        check_flags(flags)
        if flags.get("fused") and self._config.offload != "all":  # where GradScaler would see no overflow
            self._step_supports_amp_scaling = True
        if (
            (self._config.reports_norm or self._rule.shared_states)
            and self._config.norm_group is None
            and is_being_partitioned()
        ):
            raise ValueError(
                "this wrapper gives each rank only some of the parameters, so gradient norms would differ between "
                "ranks. Give it functools.partial(optimizer_class, norm_group=process_group), or use fusestep.Zero"
            )
        defaults = normalised(self._rule, defaults)
        self._rule.check(defaults)
        self._start(defaults)
        self._construct(params)

    def _start(self, defaults: dict[str, Any]) -> None:
        self._stepper = Stepper(type(self).__name__, self._config)
        self._averages = Averages()
        self._gradients = HostGradients(self._stepper) if self._config.offload == "all" else Gradients()
        self._in_backward = InBackward(self._stepper, self._gradients)
        # They are in `defaults`, from which launchers make a second optimizer, but not in the groups.
        self._arguments = {name: value for name, value in self._other_arguments().items() if name not in defaults}
        self.defaults = defaults | self._arguments

    def _other_arguments(self) -> dict[str, Any]:
        """What the constructor was given beside hyperparameters."""
        return self._config.given | ({"fused": True} if hasattr(self, "_step_supports_amp_scaling") else {})

    def _construct(self, params: ParamsT) -> None:
        self._listed: set[int] = set()  # so that adding each group need not look through all the earlier ones
        torch.optim.Optimizer.__init__(self, params, self.defaults)
        del self._listed
        self.state = StateStore()  # type: ignore[assignment]
        self._refresh_offload()

    def _refresh_offload(self) -> None:
        """For offloading: the parameters or the state's dict may have been replaced."""
        self._gradients.set_params(self._params())
        if isinstance(self.state, StateStore):
            self.state.wait = self._stepper.staging.wait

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
        if self._config.offload:
            self._refresh_offload()
        params = self._params()
        return Tensors(self._weights(params), [None] * len(params), self.state, params)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not isinstance(param_group, dict):
            raise TypeError(f"param_group must be a dict, but got {type(param_group)}")
        for key in [key for key in self._unsaved if type(param_group.get(key)) is dict and not param_group[key]]:
            del param_group[key]  # a saved group has this in the place of an option
        rule = self._rule_for(param_group)
        defaults = {key: value for key, value in self._defaults_for(param_group).items() if key not in self._arguments}
        shared_names = (state.name for state in rule.shared_states)
        check_keys(param_group, {*self.defaults, *defaults, *self._other_keys, *rule.keywords, *shared_names})
        self._config.check_copies(param_group, rule.keywords)
        checked = normalised(rule, defaults | param_group, unchecked=["lr"])  # torch lets a group's be negative
        rule.check(checked)
        checked |= shared.first_values(rule, checked, self.param_groups)
        listed = self._listed if "_listed" in vars(self) else set(map(id, self._params()))
        append_group(self.param_groups, param_group, defaults, checked, listed)
        self._finish_group(param_group)

    def _finish_group(self, group: dict[str, Any]) -> None:
        try:
            self._check_new_group(group, len(self.param_groups) - 1)
        except Exception:
            self.param_groups.pop()
            raise
        if "_listed" not in vars(self):
            self._refresh_offload()

    def _check_new_group(self, group: dict[str, Any], index: int) -> None:
        """For a subclass's own checks. The group is complete, and is taken out again if this raises."""

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        return torch_compat.unless_unobserved(
            torch.optim.Optimizer.profile_hook_step(func), func, FusedOptimizer._is_done
        )

    def _is_done(self, closure: object = None, **_: object) -> bool:
        """Whether `step_in_backward()` has left a call of `step()` nothing to do."""
        return (
            closure is None
            and self._in_backward.has_stepped
            and all(grad is None for grad in self._gradients.of(self._params()))
        )

    @overload
    def step(self, closure: None = None, *, grad_scale: float | Tensor | None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], _Loss], *, grad_scale: float | Tensor | None = None) -> _Loss: ...

    def step(self, closure: Callable[[], Any] | None = None, *, grad_scale: float | Tensor | None = None) -> Any:
        """Updates every parameter that has a gradient, and returns what `closure` returned.

        Gradients count as divided by `grad_scale`, a number or a device scalar. They are never written to.
        """
        loss = None if closure is None else self._in_backward.within_step(partial(_with_gradients, closure))
        self._check_it_may_step()
        if not self._is_done():
            self._update(grad_scale, getattr(self, "grad_scale", None), getattr(self, "found_inf", None))
        self._in_backward.has_stepped = False
        return loss

    def _check_it_may_step(self) -> None:
        if self._averages.in_place:
            raise RuntimeError("a step inside ema_weights() would train the averages: leave the `with` block first")
        if self._in_backward.running is not None:
            raise RuntimeError("step_in_backward() takes the whole step itself: move this call out of its block")

    @torch_compat.opaque_to_compile
    def _update(self, *scales: object) -> None:
        tensors = self._tensors()
        if not self.state and self._gradients.is_asked_for_state(self.param_groups, tensors.weights):
            self.init_state()
            return
        tensors.grads[:] = self._gradients.of(tensors.weights)
        self._stepper.step(self.param_groups, self._rules(), tensors, *scales)
        self._gradients.forget(tensors.weights)

    @contextmanager
    def step_in_backward(self, *, grad_scale: float | Tensor | None = None) -> Iterator[None]:
        """A whole step. During a backward pass inside it, parameters are updated and their gradients freed.

        Whatever still has a gradient is updated on the way out. A backward pass outside it only accumulates.
        """
        self._check_it_may_step()
        self._in_backward.prepare(self.param_groups, self._rules(), self._tensors(), grad_scale)
        run_hooks = partial(torch_compat.run_step_hooks, self) if self._in_backward.runs_hooks else lambda _: None
        run_hooks("pre")
        yield from self._in_backward.run(self.param_groups, self._rules(), self._tensors(), grad_scale)
        run_hooks("post")

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        if self._config.offload:
            self._refresh_offload()
            self._gradients.zero(self._params())

    def init_state(self) -> None:
        """Creates all state now, at step 0. Otherwise a parameter's state appears with its first gradient."""
        self._stepper.init_state(self.param_groups, self._rules(), self._tensors())

    def share_memory(self) -> None:
        """Creates all state and moves it to shared memory, for training in several processes."""
        if self._config.offload and any(host.link_to(param.device) for param in self._params()):
            raise RuntimeError("pinned memory cannot be shared between processes: leave out offload")
        self._stepper.init_state(self.param_groups, self._rules(), self._tensors(), sharing=True)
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
        if not self._stepper.reports:
            return torch.zeros((), dtype=torch.float64, device=home_device(self._params()))
        return self._stepper.reports["grad_norm"].clone()

    @property
    def skipped_steps(self) -> Tensor:
        """How many steps have been skipped since construction: an int64 scalar on the device."""
        if (skipped := self._stepper.skipped) is None:
            return torch.zeros((), dtype=torch.int64, device=home_device(self._params()))
        return skipped.to(torch.int64, copy=True)

    @property
    def tensor_norms(self) -> dict[str, Tensor] | None:
        """The last step's L2 norms, as float64 vectors on the device in the order of the parameters.

        "grad" is unscaled and from before any clip. "update" and "weight" are of the master weights, the latter after
        the step and before it is rounded to the weight format. None unless `track_norms` is set.
        """
        return self._stepper.norms.read(self._params()) if self._stepper.norms else None

    def _rule_of(self, p: Tensor) -> Rule:
        for group in (group for group in self.param_groups if id(p) in map(id, group["params"])):
            return self._rule_for(group)
        raise ValueError("p must be one of this optimizer's parameters: pass the Parameter itself")

    def _entry_of(self, p: Tensor, rule: Rule) -> dict[str, Any]:
        self._stepper.staging.wait()
        return without_outdated(self.state.get(p) or {}, rule, tuple(p.shape))

    def _like_the_parameter(self, value: Any) -> Any:
        """`Zero`, whose parameters are whole, gathers its shards."""
        return value

    @torch.no_grad()
    def decoded_state(self, p: Tensor) -> dict[str, Any]:
        """A copy of the state of `p` under the plain keys, in fp32 or wider, whatever its format."""
        self._stepper.check_loaded()
        rule = self._rule_of(p)
        entry = decoded_entry(self._entry_of(p, rule), rule)
        return {key: self._like_the_parameter(value) for key, value in entry.items()}

    def master_weight(self, p: Tensor) -> Tensor:
        """A copy of the value that the optimizer holds for `p`, with any hidden bits, in fp32 or wider."""
        if p not in self.state:
            self._rule_of(p)
        return self._master_weight(p, self._weights([p])[0], self._averages.in_place)

    @torch.no_grad()
    def _master_weight(self, p: Tensor, weight: Tensor, averaged: bool) -> Tensor:
        entry = self._entry_of(p, self._rule_for(self.param_groups[0]))  # all rules keep the weights' part alike
        stored = (entry[EMA], {}) if averaged and EMA in entry else (weight, entry)
        return self._like_the_parameter(master_weight(*stored))

    def master_state_dict(self, model: torch.nn.Module, *, ema: bool = False) -> dict[str, Any]:
        """The model's state dict, with copies of the master weights, or of their averages, for these parameters.

        With `offload`, the copies are on the host. Frozen parameters and buffers are the model's own, not copies.
        """
        if ema and self._config.ema_decay is None:
            raise RuntimeError("ema=True needs an average: pass ema_decay to the optimizer's constructor")
        params = self._params()
        weights = dict(zip(params, self._weights(params), strict=True))

        def value_of(p: Tensor) -> Tensor:
            if not (p.is_floating_point() or p.is_complex()) or not (p.requires_grad or p in self.state):
                return p.detach()
            value = self._master_weight(p, weights[p], ema or self._averages.in_place)
            return value.cpu() if self._config.offload else value

        return masters.state_dict_with(model, params, value_of)

    def load_master_state_dict(self, model: torch.nn.Module, state_dict: Mapping[str, Any]) -> None:
        """Loads the model, and keeps as hidden bits what its bf16 or fp16 weights cannot hold.

        Call it after `load_state_dict()`, which replaces the hidden bits.
        """
        whole, values = masters.checked_for(model, self._params(), state_dict)

        def load() -> None:
            tensors = self._tensors()
            pairs = enumerate(zip(tensors.keys, tensors.weights, strict=True))
            shards = {index: masters.local_part(values[p], weight) for index, (p, weight) in pairs if p in values}
            model.load_state_dict(whole)
            self._stepper.set_master_weights(self.param_groups, self._rules(), tensors, shards)

        self._change_weights(load)

    @contextmanager
    def ema_weights(self, model: torch.nn.Module | None = None) -> Iterator[None]:
        """Inside, the parameters hold their averages; afterwards, their own values again, bit for bit.

        FSDP2 modules are resharded on the way in and out: those of `model`, or else those that hold the parameters.
        """
        yield from self._averages.swapped_in(self._averages_by_weight(), model, lambda: None)

    def _averages_by_weight(self) -> dict[Tensor, Tensor]:
        if self._config.ema_decay is None:
            raise RuntimeError("ema_weights() needs an average: pass ema_decay to the optimizer's constructor")
        averages = {p: entry[EMA] for p, entry in self.state.items() if isinstance(p, Tensor) and EMA in entry}
        params = [param for param, average in averages.items() if average.shape == param.shape]
        return dict(zip(self._weights(params), map(averages.__getitem__, params), strict=True))

    @torch.no_grad()
    def _change_weights(self, change: Callable[[], None]) -> None:
        """For a change to `_weights` outside a step, which a signal handler must not see half made."""
        self._check_it_may_step()
        self._stepper.staging.wait()
        with_signals_deferred(change)

    def explain(self) -> str:
        """The buckets, their stages and back ends, the bytes held and moved, and the generated kernels."""
        tensors = self._tensors()
        tensors.grads[:] = [
            grad if grad is not None and grad.is_sparse else None for grad in torch_compat.gradients_of(tensors.weights)
        ]
        return self._stepper.explain(self.param_groups, self._rules(), tensors)

    @torch_compat.opaque_to_compile
    def state_dict(self) -> dict[str, Any]:
        """The state as it is stored. As in torch, the tensors are the live ones, not copies."""
        return checkpoints.save_with_hooks(self, self._save)

    def _save(self) -> dict[str, Any]:
        self._stepper.staging.wait()
        if (loading := self._stepper.unfinished_load) is not None:  # the state is partly this checkpoint's
            return {"state": dict(loading["state"]), "param_groups": list(loading["param_groups"])}
        return checkpoints.pack(self.param_groups, self._rules(), self.state, checkpoints.stored_entry, self._unsaved)

    @property
    def _unsaved(self) -> set[str]:
        """They belong to the constructor call, even where a group has them."""
        return {*Options.__annotations__, *self._arguments} - {*FLAGS}

    @torch.no_grad()
    def torch_state_dict(self) -> dict[str, Any]:
        """Decoded state under the plain keys, which the `torch.optim` class of the same name loads.

        What needs no decoding is shared, as in `state_dict()`.
        """
        self._stepper.check_loaded()
        self._stepper.staging.wait()
        return checkpoints.pack(self.param_groups, self._rules(), self.state, checkpoints.plain_entry, self._unsaved)

    @torch_compat.opaque_to_compile
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies a checkpoint of this algorithm, in any format or from torch.optim, into this optimizer's formats."""
        checkpoints.load_with_hooks(self, self._load, state_dict)

    def _load(self, state_dict: dict[str, Any]) -> None:
        if self._averages.in_place:
            raise RuntimeError("ema_weights() restores the earlier weights when it ends: load outside it")
        self._stepper.staging.wait()
        state_dict, merged = loading.merged_groups(
            state_dict, self.param_groups, self._rule_for, {*FLAGS, *self._unsaved}, self._never_loaded
        )
        rules, tensors = list(map(self._rule_for, merged)), self._tensors()
        describer = self._stepper.describer(merged, rules, tensors)
        loading.Loader(state_dict, self.param_groups, merged, describer, tensors).commit(rules, self._stepper)

    def __getstate__(self) -> dict[str, Any]:
        self._stepper.check_loaded()
        if self._averages.in_place:
            raise RuntimeError("a copy made inside ema_weights() would train the averages: make it outside")
        names = ("state", "param_groups", "_config", "_rule", "_step_supports_amp_scaling")
        own = {name: self.__dict__[name] for name in names if name in self.__dict__}
        defaults = {key: value for key, value in self.defaults.items() if key not in self._arguments}
        return own | {"defaults": defaults, "skipped": self._stepper.skipped}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        skipped = state.pop("skipped", None)
        defaults = state.get("defaults") or {k: v for k, v in self.defaults.items() if k not in self._arguments}
        super().__setstate__(state | {"defaults": dict(defaults)})  # torch adds a flag of its own to them
        for key, entry in self.state.items():
            self.state[key] = StoredEntry(entry) if isinstance(key, Tensor) and type(entry) is dict else entry
        self._start(defaults)
        self._stepper.skipped = None if skipped is None else skipped.to(torch.float64, copy=True)
        self._refresh_offload()
