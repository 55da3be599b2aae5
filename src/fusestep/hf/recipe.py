"""Builds the optimizer that a trainer's arguments describe."""

from __future__ import annotations

import inspect
import math
import warnings
from dataclasses import dataclass
from typing import Any

import torch

from fusestep.algorithms.adafactor_hf import AdafactorHF
from fusestep.algorithms.adamw_tf import AdamWTF
from fusestep.algorithms.adan import Adan
from fusestep.algorithms.muon import Muon
from fusestep.algorithms.muon_groups import muon_groups
from fusestep.algorithms.prodigy import Prodigy
from fusestep.optimizer import FusedOptimizer
from fusestep.zero.optimizer import Zero

_LOWEST_PRODIGY_LR = 0.1  # a lower one was meant for AdamW


def _keywords_for(function: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    own = inspect.signature(function).parameters
    return {name: value for name, value in kwargs.items() if name in own and own[name].kind is own[name].KEYWORD_ONLY}


def _hyperparameters(optimizer_class: type, rule: Any) -> dict[str, Any]:
    """Those that the constructor takes, with their defaults. A subclass may pass its **kwargs on."""
    found = dict.fromkeys(getattr(rule, "keywords", ())) | getattr(rule, "defaults", {})
    for each in (each for each in optimizer_class.__mro__ if "__init__" in vars(each)):
        parameters = inspect.signature(each).parameters.values()
        found = {p.name: p.default for p in parameters} | found
        if each.__module__.startswith("fusestep.") or all(p.kind is not p.VAR_KEYWORD for p in parameters):
            break
    return found


@dataclass
class Recipe:
    """It reads `trainer.args` when the optimizer is made, because a hyperparameter search changes them."""

    trainer: Any
    optimizer_class: Any
    zero: bool
    in_backward: bool
    kwargs: dict[str, Any]
    built: Any = None

    def _is(self, base: type) -> bool:
        return issubclass(self.optimizer_class, base)

    @property
    def _for_zero(self) -> dict[str, Any]:
        return _keywords_for(Zero, self.kwargs) if self.zero else {}

    @property
    def _for_muon_groups(self) -> dict[str, Any]:
        return _keywords_for(muon_groups, self.kwargs) if self._is(Muon) else {}

    def _arguments(self) -> dict[str, Any]:
        args, own = self.trainer.args, _hyperparameters(self.optimizer_class, self.kwargs.get("rule"))
        found = {"lr": args.learning_rate, "max_grad_norm": max(args.max_grad_norm or 0, 0) or math.inf}
        if "weight_decay" in own:
            found["weight_decay"] = args.weight_decay
        if "betas" in own and not self._is(Adan):  # its second is for differences, not squares
            found["betas"] = (
                args.adam_beta1,
                args.adam_beta2,
                *(own["betas"][2:] if type(own["betas"]) is tuple else ()),
            )
        # Adafactor's and CAME's pairs, and Muon's own eps, are not Adam's epsilon.
        if "eps" in own and not isinstance(own["eps"], tuple) and not self._is(Muon):
            found["eps"] = args.adam_epsilon
        if self._is(AdafactorHF):
            found |= {"relative_step": False, "scale_parameter": False}  # as with optim="adafactor"
        if self._is(Prodigy) and args.learning_rate < _LOWEST_PRODIGY_LR:
            found["lr"] = 1.0
        others = self._for_zero | self._for_muon_groups
        return found | {name: value for name, value in self.kwargs.items() if name not in others}

    def _groups(self, model: torch.nn.Module, has_decay: bool) -> list[dict[str, Any]]:
        """Without Muon, they are the Trainer's own two, so that checkpoints go both ways."""
        names = set(self.trainer.get_decay_parameter_names(model))
        trained = {param: name in names for name, param in model.named_parameters() if param.requires_grad}
        groups = []
        for kind in muon_groups(model, **self._for_muon_groups) if self._is(Muon) else [{"params": [*trained]}]:
            if kind.get("algorithm") == "adamw":
                kind["eps"] = self.trainer.args.adam_epsilon
            for decays in (True, False):
                params = [param for param in kind["params"] if trained[param] == decays]
                if params or not self._is(Muon):
                    groups.append(
                        kind | {"params": params} | ({"weight_decay": 0.0} if has_decay and not decays else {})
                    )
        return groups

    def build(self, model: torch.nn.Module) -> FusedOptimizer:
        arguments = self._arguments()
        groups = self._groups(model, has_decay="weight_decay" in arguments)
        if self.zero and self.trainer.args.world_size > 1:
            self.built = Zero(groups, self.optimizer_class, **self._for_zero, **arguments)
        else:
            self.built = self.optimizer_class(groups, **arguments)
        return self.built

    def check(self) -> None:
        """Finds now what would otherwise be found after the data has been loaded and the model wrapped."""
        given = self.optimizer_class
        if not isinstance(given, type) or not issubclass(given, FusedOptimizer) or issubclass(given, Zero):
            raise TypeError(
                f"optimizer_class must be one of fusestep's algorithms, such as fusestep.AdamW, not {given!r}. "
                "Pass its arguments as keywords, zero=True for Zero, and fusestep.Fused with rule=... for a rule"
            )
        arguments = self._arguments()
        example = given([torch.nn.Parameter(torch.zeros(2, 2, device="cpu"))], **arguments)  # type: ignore[call-arg]
        if self._for_muon_groups.get("head") and self.trainer.model_init:
            raise ValueError("model_init makes a new model, so head= cannot name its layer: use assign={name: 'adamw'}")
        if self._is(Muon):
            self._groups(self.trainer.model, has_decay=True)
        if self.zero and self.trainer.is_fsdp_enabled:
            raise ValueError("zero=True goes with DDP. FSDP shards the state already: leave out zero")
        if self.zero and (self.in_backward or arguments.get("offload") == "all"):
            raise ValueError(
                "zero=True needs the gradients in .grad, so it cannot go with step_in_backward=True or offload='all': "
                "leave one out"
            )
        if self.in_backward:
            self._check_in_backward(example)
        self._warn_of_other_meanings(arguments)

    def _check_in_backward(self, example: FusedOptimizer) -> None:
        if example._config.clips_globally:
            raise ValueError(
                "step_in_backward=True updates some parameters before the other gradients exist, so it cannot clip by "
                "their global norm, as the Trainer does by default. Set max_grad_norm=0 in the training arguments, and "
                "pass max_tensor_grad_norm=1.0 here to clip each gradient by its own; or pass offload='all' instead"
            )
        if example._config.skip_nonfinite or example._rule.shared_states:
            raise ValueError(
                "step_in_backward=True cannot go with skip_nonfinite or Prodigy, which need all gradients before any "
                "update: pass offload='all' instead"
            )
        if self.trainer.accelerator.scaler is not None:
            raise ValueError(
                "step_in_backward=True cannot go with fp16=True, whose GradScaler needs all gradients: use bf16"
            )

    def _warn_of_other_meanings(self, arguments: dict[str, Any]) -> None:
        args = self.trainer.args
        if "lr" not in self.kwargs and args.learning_rate not in (arguments["lr"], type(args).learning_rate):
            warnings.warn(
                f"fusestep: Prodigy's lr multiplies its own estimate, so it is 1 and not learning_rate="
                f"{args.learning_rate}. Pass lr= to configure() to choose another",
                stacklevel=4,
            )
        if self._is(AdamWTF) and args.weight_decay and "weight_decay" not in self.kwargs:
            warnings.warn(
                f"fusestep: AdamWTF does not multiply its decay by the learning rate, so each step takes "
                f"{args.weight_decay:.2%} off the weights. Pass weight_decay= to configure() to confirm or change that",
                stacklevel=4,
            )
