"""What `configure` was given, and how that turns the trainer's optimizer into ours."""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusestep.checkpoints.origin import without
from fusestep.hf.callbacks import callbacks_with
from fusestep.optimizer import FusedOptimizer
from fusestep.options.clipping import may_clip
from fusestep.switching import check_class, recipe_for, take_over
from fusestep.switching.recipe import Recipe
from fusestep.zero.optimizer import Zero

# Values of `args.optim`, by how they start. These are AdamW for some device, whose package need not be installed.
_PLAIN_ADAMW = ("adamw_torch_fused", "adamw_torch_xla", "adamw_torch_npu", "adamw_apex", "adamw_anyprecision")
# These we lack. They must not even be built, as some put hooks on the parameters that step by themselves.
_LACKING = ("galore", "apollo", "lomo", "adalomo", "grokadamw", "schedule_free_radam", "schedule_free_sgd")


def _keyword_only_of(function: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Returns those of `kwargs` that the function has as keyword-only arguments."""
    own = inspect.signature(function).parameters
    return {name: value for name, value in kwargs.items() if name in own and own[name].kind is own[name].KEYWORD_ONLY}


def _optim(args: Any) -> str:
    return getattr(args.optim, "value", args.optim)


def max_grad_norm_of(args: Any) -> float:
    """Returns the Trainer's clip, which is off at 0."""
    return max(args.max_grad_norm or 0, 0)


@dataclass
class Settings:
    """The arguments of `configure`. `trainer.args` are read only when needed: searches and callbacks change them."""

    optimizer_class: Any
    zero: bool
    in_backward: bool
    kwargs: dict[str, Any]
    limit: Tensor | float | None = None
    """The `max_grad_norm` that stands in for the Trainer's clip: a tensor to fill, or inf, which only measures."""

    def check(self, trainer: Any) -> None:
        """Refuses what cannot work, whatever optimizer the trainer builds."""
        if self.optimizer_class is Zero:
            raise TypeError("optimizer_class is the algorithm that Zero is to shard: pass zero=True beside it")
        check_class(self.optimizer_class)
        optim = _optim(trainer.args)
        if self.optimizer_class is None and trainer.optimizer_cls_and_kwargs is None and optim.startswith(_LACKING):
            raise ValueError(
                f"fusestep has no class with the maths of optim={optim!r}. Leave out configure() to keep it, or accept "
                "a change of algorithm by passing an optimizer_class, such as fusestep.AdamW"
            )
        if self._sorter_kwargs.get("head") and trainer.model_init:
            raise ValueError("model_init makes a new model, so head= cannot name its layer: use assign={name: 'adamw'}")
        if self.zero and trainer.is_fsdp_enabled:
            raise ValueError("zero=True goes with DDP. FSDP shards the state already: leave out zero")
        if self.zero and (self.in_backward or self.kwargs.get("offload") == "all"):
            raise ValueError(
                "zero=True needs the gradients in .grad, so it cannot go with step_in_backward=True or offload='all': "
                "leave one out"
            )
        if self.in_backward:
            self.check_in_backward(trainer)

    def _trainers_limit(self, args: Any) -> float:
        """Returns the Trainer's clip, or 0 if `max_grad_spike` takes its place."""
        return 0 if self.in_backward and may_clip(self.kwargs.get("max_grad_spike")) else max_grad_norm_of(args)

    def check_in_backward(self, trainer: Any, optimizer: FusedOptimizer | None = None) -> None:
        """Refuses what cannot go with a step in backward, in the trainer and, once there is one, in the optimizer."""
        trainer_clips = may_clip(self._trainers_limit(trainer.args)) and "max_grad_norm" not in self.kwargs
        if trainer_clips or (optimizer and optimizer._config.clips_globally):
            raise ValueError(
                "step_in_backward=True updates some parameters before the other gradients exist, so it cannot clip by "
                "their global norm, as the Trainer does by default. Pass max_grad_spike=2.0 here, and no "
                "max_grad_norm, to clip each gradient by its own earlier norms in that clip's place. Or set "
                "max_grad_norm=0 in the training arguments for no clip, or pass offload='all' instead"
            )
        if optimizer and optimizer._config.skip_nonfinite is True:
            raise ValueError(
                "step_in_backward=True cannot go with skip_nonfinite=True, which needs all gradients before any "
                "update. Leave it out, and each tensor that is not finite is skipped; or pass offload='all' instead"
            )
        if optimizer and optimizer._rule.shared_states:
            raise ValueError(
                f"step_in_backward=True cannot go with {type(optimizer).__name__}, whose sums need all gradients "
                "before any update: pass offload='all' instead"
            )
        if trainer.accelerator.scaler is not None:
            raise ValueError(
                "step_in_backward=True cannot go with fp16=True, whose GradScaler needs all gradients: use bf16"
            )
        if late := callbacks_with(trainer, "on_pre_optimizer_step"):
            raise ValueError(
                f"step_in_backward=True cannot go with {type(late[0]).__name__}.on_pre_optimizer_step, which would run "
                "after the update and find no gradients. Edit gradients in a hook from Parameter.register_hook, and "
                "move other work to on_step_begin or on_step_end; or leave out step_in_backward"
            )

    def try_out(self, trainer: Any) -> None:
        """Builds a trial optimizer, so that mistakes show before the data is loaded and the model wrapped."""
        try:
            with self.in_arguments(trainer.args):
                theirs = trainer.create_optimizer()
        finally:
            trainer.optimizer = None
        recipe = self._recipe(theirs, trainer.args, trainer.model)
        assert recipe.optimizer_class is not None
        params: Any = [torch.nn.Parameter(torch.zeros(2, 2, device="cpu"))]
        example = recipe.optimizer_class(params, **recipe.arguments, **recipe.options)
        if self.in_backward:
            self.check_in_backward(trainer, example)

    @contextmanager
    def in_arguments(self, args: Any) -> Iterator[None]:
        """Lets the trainer build with our rate and decay, from which a subclass may derive its groups' own."""
        names = {"learning_rate": "lr", "weight_decay": "weight_decay"}
        values = {name: self.kwargs.get(keyword) for name, keyword in names.items()}
        values = {name: value for name, value in values.items() if isinstance(value, int | float) and value >= 0}
        if _optim(args).startswith(_PLAIN_ADAMW) or (self.optimizer_class and _optim(args).startswith(_LACKING)):
            values["optim"] = type(args.optim)("adamw_torch")
        before = {name: getattr(args, name) for name in values}
        try:
            vars(args).update(values)
            yield
        finally:
            vars(args).update(before)

    def convert(self, theirs: torch.optim.Optimizer, args: Any, model: torch.nn.Module) -> FusedOptimizer:
        """Returns our optimizer, which has taken over from the one that the trainer built."""
        recipe = self._recipe(theirs, args, model)
        assert recipe.optimizer_class is not None
        self.limit = None
        trained = {id(param) for group in recipe.groups for param in group["params"] if param.requires_grad}
        # The Trainer takes the norm over the model, and a loss may have parameters outside it.
        has_same_norm = trained == {id(param) for param in model.parameters() if param.requires_grad}
        if "max_grad_norm" not in recipe.options and (has_same_norm or self.in_backward):
            limit = self._trainers_limit(args)
            self.limit = math.inf if limit in (0, math.inf) else torch.tensor(limit, dtype=torch.float64, device="cpu")
        arguments: dict[str, Any] = recipe.arguments | {"max_grad_norm": self.limit} | recipe.options
        if self.zero and args.world_size > 1:
            ours: FusedOptimizer = Zero(recipe.groups, recipe.optimizer_class, **self._zero_kwargs, **arguments)
        else:
            ours = recipe.optimizer_class(recipe.groups, **arguments)
        if all(entry.get("step") == 0 for entry in theirs.state.values()):  # torch's Adagrad makes its state at once
            theirs.state.clear()
        take_over(theirs, ours)
        return ours

    @property
    def _zero_kwargs(self) -> dict[str, Any]:
        return _keyword_only_of(Zero, self.kwargs) if self.zero else {}

    @property
    def _sorter(self) -> Any:
        """Returns the function that sorts the model for the class, unless there is none or the class is to do that."""
        if self.optimizer_class is None or self.kwargs.get("assign") == "auto":
            return None
        return self.optimizer_class._in_trainers.groups

    @property
    def _sorter_kwargs(self) -> dict[str, Any]:
        return _keyword_only_of(self._sorter, self.kwargs) if self._sorter else {}

    def _recipe(self, theirs: torch.optim.Optimizer, args: Any, model: torch.nn.Module) -> Recipe:
        kinds = self._sorter(model, **self._sorter_kwargs) if self._sorter else ()
        adamw_defaults = {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
        kwargs = without(self.kwargs, *self._zero_kwargs, *self._sorter_kwargs)
        if kwargs.get("relative_step"):
            kwargs.setdefault("lr", None)
        if self.in_backward and not kwargs.get("skip_nonfinite"):  # no code of the user's can drop a batch in time
            kwargs["skip_nonfinite"] = "tensor"
        return recipe_for(theirs, self.optimizer_class, kwargs, kinds, adamw_defaults)
