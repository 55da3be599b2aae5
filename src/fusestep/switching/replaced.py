"""What becomes of an optimizer whose state has moved. It must not silently start afresh."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NoReturn

import torch

from fusestep import torch_compat


class _Refusal:
    """Stands in the place of a method."""

    def __init__(self, state_is_gone: bool) -> None:
        self.state_is_gone = state_is_gone

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        if self.state_is_gone:
            raise RuntimeError("fusestep.from_optimizer has moved this optimizer's state: use the one that it returned")
        raise RuntimeError("fusestep.from_optimizer did not finish moving this optimizer's state: call it again")


class _GroupsOfNoEffect(list[dict[str, Any]]):
    def __iter__(self) -> Iterator[dict[str, Any]]:
        raise RuntimeError(
            "fusestep.from_optimizer has changed this optimizer's groups or their rates, so its scheduler cannot go "
            "on: make a scheduler for the optimizer that it returned"
        )


def is_replaced(old: torch.optim.Optimizer) -> bool:
    return isinstance(old.step, _Refusal) and old.step.state_is_gone


def disable(old: torch.optim.Optimizer, state_is_gone: bool) -> None:
    names = ("step", "state_dict", "load_state_dict", "add_param_group", "train", "eval", "step_in_backward")
    vars(old).update({name: _Refusal(state_is_gone) for name in names if hasattr(old, name)})
    torch_compat.satisfy_schedulers(old)


def hand_over(old: torch.optim.Optimizer, new: torch.optim.Optimizer) -> None:
    """Lets the old optimizer's step hooks and schedulers act on the new one."""
    torch_compat.share_step_hooks(old, new)
    if _rates(old) == _rates(new):
        old.param_groups = new.param_groups
    elif any("initial_lr" in group for group in old.param_groups):
        old.param_groups = _GroupsOfNoEffect(old.param_groups)


def _rates(optimizer: torch.optim.Optimizer) -> list[tuple[int, float]]:
    return [
        (len(group["params"]), float(group.get("initial_lr", group["lr"]) or 0)) for group in optimizer.param_groups
    ]
