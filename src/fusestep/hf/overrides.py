"""The methods of a configured trainer. `configure` puts them in front of the trainer's own class."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fusestep.hf.average import AverageSwap, load_training_weights
from fusestep.hf.callbacks import OnTrainEnd, callbacks_with, package_of
from fusestep.hf.own_rate import OwnRate
from fusestep.hf.settings import Settings, max_grad_norm_of
from fusestep.optimizer import FusedOptimizer
from fusestep.zero.optimizer import Zero

if TYPE_CHECKING:
    _Trainer = Any
else:
    _Trainer = object


def is_the_trainers_own(method: object) -> bool:
    return package_of(method) == "transformers"


@cache
def configured_class(own: type) -> type:
    """Returns a subclass of the trainer's class, of the same name, with our methods in front."""
    members = {"__module__": own.__module__, "_fusestep_own_class": own}
    return type(own.__name__, (TrainerOverrides, own), members)


def _new_trainer(own: type) -> Any:
    return object.__new__(configured_class(own))


class TrainerOverrides(_Trainer):  # type: ignore[misc,valid-type]
    PRIVATE = ("_clip_grad_norm", "_get_grad_norm", "_load_optimizer_and_scheduler", "_save_optimizer_and_scheduler")
    optimizer: Any
    lr_scheduler: Any

    def _start_fusestep(self, settings: Settings) -> None:
        # Neither refers to the trainer, so deleting it frees the state at once.
        self._fusestep = settings
        self._average_swap = AverageSwap()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _new_trainer, (self._fusestep_own_class,), self.__getstate__()  # pickle cannot find a made class

    def _our_optimizer(self) -> FusedOptimizer | None:
        """Returns the unwrapped optimizer, or None before training and if other code has put its own in the trainer."""
        optimizer = self.optimizer
        while hasattr(optimizer, "optimizer"):  # accelerate's wrapper
            optimizer = optimizer.optimizer
        return optimizer if isinstance(optimizer, FusedOptimizer) else None

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        before = self._our_optimizer()
        with self._fusestep.in_arguments(self.args):
            super().create_optimizer(*args, **kwargs)
        if before is not None and self._our_optimizer() is before:
            return self.optimizer
        model = args[0] if args else kwargs.get("model")
        try:
            ours = self._fusestep.convert(self.optimizer, self.args, self.model if model is None else model)
        except BaseException:
            self.optimizer = None  # or another train() could take it for one that has been converted
            raise
        self.optimizer = ours
        if self.lr_scheduler is None and ours.defaults["lr"] is None:
            self.lr_scheduler = OwnRate(ours)
        return ours

    # The step

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        optimizer = self._our_optimizer()
        self._set_mode("train")
        with ExitStack() as contexts:
            if optimizer and self._fusestep.in_backward and self.accelerator.sync_gradients:
                self._fusestep.check_in_backward(self, optimizer)  # callbacks and arguments may have changed
                contexts.enter_context(optimizer.step_in_backward(grad_scale=1))
            if isinstance(optimizer, Zero) and optimizer.defaults["stage"] == 2:  # which averages in DDP's place
                contexts.enter_context(self.accelerator.no_sync(self.model_wrapped))
            return super().training_step(*args, **kwargs)

    def _step_can_clip(self) -> bool:
        """Tells whether the clip and the norm can wait for the step, with the same result for all other code."""
        optimizer, settings = self._our_optimizer(), self._fusestep
        if optimizer is None:
            return False
        if settings.in_backward:
            return True
        if callbacks_with(self, "on_pre_optimizer_step") or callbacks_with(self, "on_optimizer_step"):
            return False
        if not (is_the_trainers_own(super()._clip_grad_norm) and is_the_trainers_own(super()._get_grad_norm)):
            return False
        if "max_grad_norm" in settings.kwargs:
            return True
        limit = optimizer.defaults.get("max_grad_norm")
        if isinstance(limit, Tensor):
            return limit is settings.limit
        return limit == math.inf and settings.limit is not None and max_grad_norm_of(self.args) in (0, math.inf)

    def _clip_grad_norm(self, *args: Any, **kwargs: Any) -> Any:
        if self._step_can_clip() or "max_grad_norm" in self._fusestep.kwargs:
            return None
        return super()._clip_grad_norm(*args, **kwargs)

    def _get_grad_norm(self, model: torch.nn.Module, grad_norm: Any = None) -> Any:
        """Returns None if the step measures the norm, and `log` then adds it. The Trainer calls this on every step."""
        settings, step_clips = self._fusestep, self._step_can_clip()
        if isinstance(settings.limit, Tensor):
            settings.limit.fill_(max_grad_norm_of(self.args) if step_clips else 0)
        if step_clips:
            return None
        if limit := settings.kwargs.get("max_grad_norm"):
            grad_norm = self.accelerator.clip_grad_norm_(model.parameters(), float(limit))
        return super()._get_grad_norm(model, grad_norm=grad_norm)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and "learning_rate" in logs and (optimizer := self._our_optimizer()):
            rate = logs.pop("learning_rate")  # which comes last in the Trainer's own logs
            if "grad_norm" not in logs and (norm := optimizer.grad_norm) is not None:
                logs["grad_norm"] = math.inf if self.accelerator.optimizer_step_was_skipped else norm.item()
            logs["learning_rate"] = rate
            logs |= {key: float(optimizer.param_groups[0][key]) for key in optimizer._in_trainers.logs}
        super().log(logs, *args, **kwargs)

    # The weights to evaluate and to export: schedule-free's in eval mode, and the average of `ema_decay`

    def _set_mode(self, mode: str) -> None:
        """Calls a schedule-free optimizer's `train()` or `eval()`. Others have neither."""
        if switch := getattr(self._our_optimizer(), mode, None):
            switch()

    @contextmanager
    def _weights_to_export(self) -> Iterator[None]:
        """Gives the model those weights for a while, unless it has them or the user has swapped in others."""
        optimizer = self._our_optimizer()
        if optimizer is None or self._average_swap.is_applied or optimizer._stepper.swapped_by is not None:
            yield
            return
        self._set_mode("eval")
        try:
            self._average_swap.apply(optimizer)
            yield
        finally:
            self._average_swap.undo()

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with self._weights_to_export():
            return super().evaluate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        with self._weights_to_export():
            return super().predict(*args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        with self._weights_to_export():
            super().save_model(*args, **kwargs)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._average_swap.undo_where_unchanged(self._our_optimizer())
        first = OnTrainEnd(self._end_training)  # other callbacks export the model on that event
        self.callback_handler.callbacks.insert(0, first)
        try:
            return super().train(*args, **kwargs)
        finally:
            self.callback_handler.callbacks[:] = [each for each in self.callback_handler.callbacks if each is not first]

    def _end_training(self) -> None:
        """Leaves the weights to export in the model."""
        if (optimizer := self._our_optimizer()) is None:
            return
        has_average = optimizer._config.ema_decay is not None
        # The model has the best checkpoint's weights, but the state has the last step's averages.
        if self.args.load_best_model_at_end and (best := self.state.best_model_checkpoint) is not None:
            if has_average and not self.args.save_only_model:
                self._load_optimizer_and_scheduler(best)
            elif has_average or hasattr(optimizer, "eval"):
                optimizer.state.clear()
        self._set_mode("eval")
        self._average_swap.apply(optimizer)

    # Checkpoints

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        """Adds the weights that resuming needs. All ranks call this, and those that `should_save` write the files."""
        optimizer = self._our_optimizer()
        if isinstance(optimizer, Zero):
            optimizer._consolidate(receives=self.args.should_save)
        if optimizer and self.args.should_save and not self.is_fsdp_enabled:  # FSDP's weights are saved here anyway
            self._average_swap.save_training_weights(optimizer, Path(output_dir))
        super()._save_optimizer_and_scheduler(output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """Maps the optimizer's file on the host. On several ranks, the Trainer would load all of it onto each GPU."""
        optimizer, load = self._our_optimizer(), super()._load_optimizer_and_scheduler
        if optimizer is None or checkpoint is None or self.is_fsdp_enabled:
            load(checkpoint)
            return
        optimizer_file, scheduler_file = Path(checkpoint, "optimizer.pt"), Path(checkpoint, "scheduler.pt")
        if is_the_trainers_own(load) and optimizer_file.is_file() and scheduler_file.is_file():
            self.optimizer.load_state_dict(torch.load(optimizer_file, "cpu", weights_only=True, mmap=True))
            self.lr_scheduler.load_state_dict(torch.load(scheduler_file, "cpu", weights_only=True, mmap=False))
        else:
            load(checkpoint)
        load_training_weights(optimizer, Path(checkpoint))
