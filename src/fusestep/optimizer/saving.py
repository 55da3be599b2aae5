"""An optimizer's state dicts and pickles."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.checkpoints import dcp, loading, saving
from fusestep.checkpoints.groups import merged_groups
from fusestep.language.inputs import STEP
from fusestep.optimizer.base import BaseOptimizer
from fusestep.options import FLAGS
from fusestep.sharding.owners import lacks_peers, with_peers
from fusestep.state.schema import HIDDEN_KEYS, known_buffers, weight_copies
from fusestep.state.store import StoredEntry, each_tensor, tensors_in
from fusestep.step.groups import params_of


class Saving(BaseOptimizer):
    _never_loaded: ClassVar[tuple[str, ...]] = ()  # keywords that are what the class is

    @torch_compat.opaque_to_compile
    def state_dict(self) -> dict[str, Any]:
        """Returns the state as it is stored. As in torch, the tensors are the live ones, not copies."""
        return saving.save_with_hooks(self, self._save)

    def _bring_up_to_date(self) -> None:
        """Finishes what steps leave for later, so that the state and the groups can be read."""
        self._stepper.staging.wait()
        self._stepper.unstarted.refresh(self._stepper.unstarted.params, self.state)
        self._stepper.reader.unsaved.restore(self.param_groups)
        self._restore_peers()

    def _restore_peers(self) -> None:
        """Lets all ranks gather the state that lies on one, after a pickle or a user's code has replaced it."""
        for group in self.param_groups:
            buffers = known_buffers(self._rules.of(group))  # these are sharded like the weights
            for param in group["params"]:
                entry = self.state.get(param) or {}
                for key in entry.keys() - buffers.keys():
                    if any(map(lacks_peers, tensors_in(entry[key]))):
                        (weight,) = self._step_strategy.weights([param])
                        entry[key] = each_tensor(partial(with_peers, weight), entry[key])

    def _save(self) -> dict[str, Any]:
        self._bring_up_to_date()
        if (checkpoint := self._stepper.unfinished_load) is not None:  # the state is only partly loaded from it
            return {"state": dict(checkpoint["state"]), "param_groups": list(checkpoint["param_groups"])}
        return saving.pack(self.param_groups, self._rules.of, self.state, saving.stored_entry, self._unsaved)

    @torch.no_grad()
    def torch_state_dict(self) -> dict[str, Any]:
        """Returns decoded state under the plain keys, which the `torch.optim` class of the same name loads.

        What needs no decoding is shared, as in `state_dict()`.
        """
        self._stepper.check_loaded()
        self._bring_up_to_date()
        return saving.pack(self.param_groups, self._rules.of, self.state, saving.plain_entry, self._unsaved)

    @torch_compat.opaque_to_compile
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copies a checkpoint of this algorithm, in any format or from torch.optim, into this optimizer's formats."""
        saving.load_with_hooks(self, self._load, state_dict)

    @torch_compat.opaque_to_compile
    def load_dcp(self, model: torch.nn.Module, folder: str | os.PathLike[str], key: str = "optimizer") -> None:
        """Loads all that a torch.distributed.checkpoint folder has under `key`, as `load_state_dict` would.

        `model` gives the parameters their names. A nested key has dots, as in "app.optim". All ranks call it together.
        """
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"model must be a Module, but is a {type(model).__name__}: call load_dcp(model, folder)")
        self._in_backward.check_outside()
        tensors = self._tensors()
        with dcp.failing_on_all(model, tensors.weights, self._config.norm_group):
            self._bring_up_to_date()
            groups, rule_of = self.param_groups, self._rules.of
            packed = saving.pack(groups, rule_of, {}, saving.stored_entry, self._unsaved)["param_groups"]
            state_dict = dcp.read(model, folder, key, groups, packed, rule_of, self._stepper.describer(groups, tensors))
        self.load_state_dict(state_dict)

    def _load(self, state_dict: dict[str, Any]) -> None:
        self._in_backward.check_outside()
        if self._stepper.swapped_by is not None:
            raise RuntimeError(f"{self._stepper.swapped_by} restores the earlier weights when it ends: load outside it")
        self._stepper.staging.wait()
        self._stepper.reader.unsaved.restore(self.param_groups)
        state_dict, merged = merged_groups(
            state_dict, self.param_groups, self._rules.of, {*FLAGS, *self._unsaved}, self._never_loaded
        )
        if self._stepper.has_new_masters:
            state_dict = self._with_our_hidden_bits(state_dict)
        tensors = self._tensors()
        describer = self._stepper.describer(merged, tensors)
        loading.Loader(state_dict, self.param_groups, merged, describer, tensors).commit(self._rules.of, self._stepper)
        self._stepper.has_stepped = self._stepper.has_new_masters = False
        self._stepper.before_new_masters.clear()
        self._note_unstarted()

    def _with_our_hidden_bits(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Returns the checkpoint with the hidden bits of the master weights just loaded, where it has none."""
        state = dict(state_dict["state"])
        for key, param in zip(params_of(state_dict["param_groups"]), self._params(), strict=True):
            saved = state.get(key) or {}
            if isinstance(saved, Mapping) and HIDDEN_KEYS.isdisjoint(saved):
                hidden = {name: value for name, value in self.state[param].items() if name in HIDDEN_KEYS}
                state[key] = {**saved, **hidden}
        return state_dict | {"state": state}

    def _note_unstarted(self) -> None:
        """Finds the copies of the weights in state that was saved before its first step."""
        for group in self.param_groups:
            keys = weight_copies(self._rules.of(group))
            for param in group["params"]:
                entry = self.state.get(param, {})
                if (copies := keys & entry.keys()) and not param.is_meta and entry.get(STEP) == 0:
                    for key in copies:
                        self._stepper.unstarted.add(param, key, entry[key])

    def __getstate__(self) -> dict[str, Any]:
        self._stepper.check_loaded()
        self._stepper.check_own_weights("a copy made")
        self._bring_up_to_date()
        names = ("state", "param_groups", "_config", "_rule", "_given", "_step_supports_amp_scaling")
        own = {name: self.__dict__[name] for name in names if name in self.__dict__}
        stepper = self._stepper
        own |= {"skipped": stepper.skipped, "has_stepped": stepper.has_stepped}
        own["unstarted"] = stepper.unstarted.params_and_keys()
        return own | {"defaults": self._hyperparameters_in(self.defaults)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        skipped, has_stepped = state.pop("skipped", None), state.pop("has_stepped", False)
        unstarted = state.pop("unstarted", ())
        defaults = state.get("defaults") or self._hyperparameters_in(self.defaults)
        super().__setstate__(state | {"defaults": dict(defaults)})  # torch adds a flag of its own to them
        for key, entry in self.state.items():
            if isinstance(key, Tensor) and type(entry) is dict:
                self.state[key] = StoredEntry(entry)
        self._start(defaults)
        self._stepper.skipped = None if skipped is None else skipped.to(torch.float64, copy=True)
        self._follow_params()
        self._restore_peers()
        self._stepper.has_stepped = has_stepped
        self._note_unstarted()
        for param, key in unstarted:
            self._stepper.unstarted.add(param, key, self.state[param][key])
        for index, group in enumerate(self.param_groups):
            self._note_group(group, index)
