"""Makes a Hugging Face or TRL trainer use fusestep. Nothing here imports transformers."""

from __future__ import annotations

from typing import Any

import torch

from fusestep.hf.overrides import TrainerOverrides, configured_class, is_the_trainers_own
from fusestep.hf.settings import Settings
from fusestep.options.arguments import as_flag

__all__ = ["configure"]


def configure(
    trainer: Any,
    optimizer_class: type[torch.optim.Optimizer] | None = None,
    *,
    zero: bool = False,
    step_in_backward: bool = False,
    **kwargs: Any,
) -> None:
    """Makes this trainer convert the optimizer that it builds, as `from_optimizer` does. Call it before `train()`.

    fusestep clips by `args.max_grad_norm`, and the logged `grad_norm` is the one that it measured. With `ema_decay`,
    the trainer evaluates and saves the average, and the model holds it once training has ended.

    Args:
        optimizer_class: by default, the one with the maths of `args.optim`.
        zero: shard the state among DDP's ranks, with `fusestep.Zero`. With one process there is nothing to shard.
        step_in_backward: update during each step's last backward pass, and skip tensors whose gradients are not
            finite. It cannot go with a global clip: `max_grad_spike` takes the place of the Trainer's.
        kwargs: win over `trainer.args`. They go to the class or, where they are theirs, to `Zero` or `muon_groups`.
            Muon's `eps` is its iteration's; that of its AdamW groups is `adam_epsilon`.
    """
    _check_trainer(trainer)
    settings = Settings(optimizer_class, as_flag("zero", zero), as_flag("step_in_backward", step_in_backward), kwargs)
    settings.check(trainer)
    # Other ways to build an optimizer may not bear being run twice, so their mistakes show in train().
    if is_the_trainers_own(trainer.create_optimizer) and trainer.optimizer_cls_and_kwargs is None:
        settings.try_out(trainer)
    trainer.__class__ = configured_class(trainer.__class__)
    trainer._start_fusestep(settings)


def _check_trainer(trainer: Any) -> None:
    if not hasattr(trainer, "create_optimizer") or isinstance(trainer, type):
        raise TypeError(f"configure() takes a transformers.Trainer, or one of TRL's, not {type(trainer).__name__}")
    if trainer.is_deepspeed_enabled:
        raise ValueError(
            "fusestep cannot work with DeepSpeed, which flattens the parameters and steps them itself. "
            "Leave out deepspeed, and shard with zero=True or FSDP2"
        )
    if isinstance(trainer, TrainerOverrides):
        raise ValueError("this trainer already has an optimizer from configure(): make a new trainer to change it")
    if trainer.optimizer is not None or trainer.lr_scheduler is not None:
        raise ValueError(
            "this trainer already has an optimizer or a scheduler. Make it without optimizers=, and call configure() "
            "before train(); or give it fusestep.from_optimizer(optimizer), without configure()"
        )
    if missing := [name for name in TrainerOverrides.PRIVATE if not hasattr(trainer, name)]:
        raise RuntimeError(
            f"this version of transformers has no Trainer.{missing[0]}, which fusestep overrides: "
            "install transformers 5.3 or a later one, and the newest fusestep"
        )
