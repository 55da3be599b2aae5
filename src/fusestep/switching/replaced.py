"""What becomes of an optimizer whose state has moved. It must not silently start afresh."""

from __future__ import annotations

from collections import ChainMap
from typing import Any, NoReturn

import torch

from fusestep import torch_compat
from fusestep.optimizer import FusedOptimizer
from fusestep.switching.recipe import known_class


class _Refusal:
    """Replaces a method of the old optimizer, and raises when it is called."""

    def __init__(self, state_is_gone: bool) -> None:
        self.state_is_gone = state_is_gone

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        if self.state_is_gone:
            raise RuntimeError("fusestep.from_optimizer has moved this optimizer's state: use the one that it returned")
        raise RuntimeError("fusestep.from_optimizer did not finish moving this optimizer's state: call it again")


class _DetachedGroup(dict[str, Any]):
    """Refuses a new rate, which would no longer reach the optimizer that steps."""

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "lr":
            raise RuntimeError(
                "fusestep.from_optimizer has changed this optimizer's groups or their rates, so its scheduler cannot "
                "go on: make a scheduler for the optimizer that it returned"
            )
        super().__setitem__(key, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)


def is_replaced(old: torch.optim.Optimizer) -> bool:
    return isinstance(old.step, _Refusal) and old.step.state_is_gone


def disable(old: torch.optim.Optimizer, state_is_gone: bool) -> None:
    """Makes the methods that need the state raise."""
    names = ("step", "state_dict", "load_state_dict", "add_param_group", "train", "eval", "step_in_backward")
    vars(old).update({name: _Refusal(state_is_gone) for name in names if hasattr(old, name)})
    torch_compat.satisfy_schedulers(old)


def hand_over(old: torch.optim.Optimizer, new: FusedOptimizer) -> None:
    """Lets the old optimizer's hooks and schedulers act on the new one."""
    known, _ = known_class(old)  # hooks that it registers itself are about its own form of the state
    torch_compat.share_hooks(old, new, but_not_from=known.__module__ if known else "")
    vars(old)["zero_grad"] = new.zero_grad  # one of ours with offload="all" would take the gradients back
    # AdafactorSchedule reads the state. Clearing this view of it leaves the new optimizer's alone.
    old.state = ChainMap({}, new.state)  # type: ignore[assignment]
    # The list stays the same object, as an optimizer that `old` itself replaced has it too.
    groups = old.param_groups
    if _outline(old) == _outline(new):
        groups[:] = new.param_groups
        new.param_groups = groups
        new._follow_params()
    else:  # a scheduler would fill a tensor in place, unnoticed
        groups[:] = [_DetachedGroup(group, lr=float(group.get("lr") or 0)) for group in groups]


def _outline(optimizer: torch.optim.Optimizer) -> list[tuple[int, float]]:
    """Returns what a scheduler counts on: each group's size, and the rate that it started from."""
    return [(len(group["params"]), float(group.get("initial_lr") or 0)) for group in optimizer.param_groups]
