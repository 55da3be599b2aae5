"""The members that give an optimizer's values at full precision: master weights, averages and decoded state."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.backends.interface import run_calls
from fusestep.language.rule import Rule
from fusestep.optimizer import masters
from fusestep.optimizer.base import BaseOptimizer
from fusestep.options.average import AVERAGE
from fusestep.runtime.signals import with_signals_deferred
from fusestep.state.decoding import decoded_entry, master_weight
from fusestep.state.schema import without_outdated
from fusestep.state.store import each_tensor

_EMA_WEIGHTS = "ema_weights()"


def _shard(weight: Tensor) -> Tensor:
    return torch_compat.local(weight).detach()


class MasterWeights(BaseOptimizer):
    def _rule_of(self, p: Tensor) -> Rule:
        for group in self.param_groups:
            if any(param is p for param in group["params"]):
                return self._rules.of(group)
        raise ValueError("p must be one of this optimizer's parameters: pass the Parameter itself")

    def _entry_of(self, p: Tensor, rule: Rule) -> dict[str, Any]:
        self._stepper.staging.wait()
        self._stepper.unstarted.refresh([p], self.state)
        return without_outdated(self.state.get(p) or {}, rule, tuple(p.shape))

    @torch.no_grad()
    def decoded_state(self, p: Tensor) -> dict[str, Any]:
        """Returns a copy of the state of `p` under the plain keys, in fp32 or wider, whatever its format."""
        self._stepper.check_loaded()
        rule = self._rule_of(p)
        entry = decoded_entry(self._entry_of(p, rule), rule)
        return {key: each_tensor(self._step_strategy.gathered, value) for key, value in entry.items()}

    def master_weight(self, p: Tensor) -> Tensor:
        """Returns a copy of the value that the optimizer holds for `p`, with any hidden bits, in fp32 or wider."""
        if p not in self.state:
            self._rule_of(p)  # raises if it is not ours
        return self._master_weight(p, averaged=False)

    @torch.no_grad()
    def _master_weight(self, p: Tensor, averaged: bool) -> Tensor:
        entry = self._entry_of(p, self._rule)  # all rules keep the weights' part alike
        if AVERAGE.name in entry and (averaged or self._stepper.swapped_by == _EMA_WEIGHTS):
            return self._step_strategy.gathered(master_weight(entry[AVERAGE.name], {}))
        (weight,) = self._step_strategy.weights([p])
        return self._step_strategy.gathered(master_weight(weight, entry, self._weights_and_entries()))

    def _weights_and_entries(self) -> Iterator[tuple[Tensor, Mapping[str, Any]]]:
        for param in self._params():
            yield self._step_strategy.weights([param])[0], self.state.get(param, {})

    def master_state_dict(self, model: torch.nn.Module, *, ema: bool = False) -> dict[str, Any]:
        """Returns the model's state dict, with copies of these parameters' master weights, or of their averages.

        With `offload`, the copies are on the host. Frozen parameters and buffers are the model's own, not copies.
        """
        if ema and self._config.ema_decay is None:
            raise RuntimeError("ema=True needs an average: pass ema_decay to the optimizer's constructor")

        def value_of(p: Tensor) -> Tensor:
            if not (p.is_floating_point() or p.is_complex()) or not (p.requires_grad or p in self.state):
                return p.detach()
            value = self._master_weight(p, ema)
            return value.cpu() if self._config.offload else value

        return masters.state_dict_with(model, self._params(), value_of)

    def load_master_state_dict(self, model: torch.nn.Module, state_dict: Mapping[str, Any]) -> None:
        """Loads the model, and keeps as hidden bits what its bf16 or fp16 weights cannot hold.

        A checkpoint's own hidden bits replace these, if it is loaded later and has any.
        """
        whole, values = masters.checked_state_dict(model, self._params(), state_dict)

        def load() -> None:
            stepper, tensors = self._stepper, self._tensors()
            pairs = enumerate(zip(tensors.keys, tensors.weights, strict=True))
            shards = {index: masters.local_part(values[p], weight) for index, (p, weight) in pairs if p in values}
            if stepper.has_stepped:  # otherwise the state goes with the weights that are being loaded
                rules = [self._rules.of(group) for group in self.param_groups for _ in group["params"]]
                for index, shard in shards.items():
                    before = stepper.before_new_masters.setdefault(index, {})
                    masters.restart_copies(tensors.weights[index], tensors.entry(index), rules[index], shard, before)
            model.load_state_dict(whole)
            if masters.set_weights(stepper.describer(self.param_groups, tensors), tensors, shards):
                # torch.distributed.checkpoint assumes that state which is not empty is complete.
                stepper.init_state(self.param_groups, tensors)
            stepper.unstarted.refresh(tensors.keys, self.state)
            stepper.has_new_masters = True

        self._change_weights(load)

    @contextmanager
    def ema_weights(self, model: torch.nn.Module | None = None) -> Iterator[None]:
        """Inside, the parameters hold their averages; afterwards, their own values again, bit for bit.

        FSDP2 modules are resharded on the way in and out: those of `model`, or else those that hold the parameters.
        """
        if self._config.ema_decay is None:
            raise RuntimeError("ema_weights() needs an average: pass ema_decay to the optimizer's constructor")
        if self._stepper.swapped_by is not None:
            raise RuntimeError("the parameters already hold their averages: ema_weights() cannot be nested")
        tensors = self._tensors()
        self._stepper.unstarted.refresh(tensors.keys, self.state)
        averages = {}
        for param, weight in zip(tensors.keys, tensors.weights, strict=True):
            average = self.state[param].get(AVERAGE.name)
            if average is not None and average.shape == param.shape:
                averages[weight] = torch_compat.local(average)
        modules = torch_compat.fsdp_modules_of(tensors.keys) if model is None else list(model.modules())
        # All are copied first, since parameters may share memory; and to the host, if the averages are there.
        own = {weight: _shard(weight).to(average.device, copy=True) for weight, average in averages.items()}

        def swap(values: Mapping[Tensor, Tensor], swapped_by: str | None) -> None:
            torch_compat.reshard(modules)
            torch.autograd.graph.increment_version(list(values))
            # A parameter may have other memory by now: a forward pins an offloaded one, and cuDNN packs an RNN's.
            copies = [partial(_shard(weight).copy_, value) for weight, value in values.items()]
            run_calls([*copies, partial(setattr, self._stepper, "swapped_by", swapped_by)])
            self._gather()

        # Unlike `finally`, this also restores the weights if the exception comes while they are being restored.
        try:
            swap(averages, _EMA_WEIGHTS)
            yield
            swap(own, None)
        except BaseException:
            swap(own, None)
            raise

    def _gather(self) -> None:
        self._step_strategy.gather(param for param in self._params() if param.requires_grad or param in self.state)

    @torch.no_grad()
    def _change_weights(self, change: Callable[[], None]) -> None:
        """Changes the weights outside a step. A signal handler never sees that half done."""
        self._in_backward.check_outside()
        self._stepper.check_own_weights("changing the weights")
        self._stepper.staging.wait()

        def change_and_gather() -> None:
            change()
            self._gather()

        self._step_strategy.run_update(partial(with_signals_deferred, change_and_gather))
