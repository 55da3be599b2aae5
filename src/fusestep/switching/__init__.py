"""Goes on from another optimizer, in the middle of a run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from fusestep.language.rule import Group
from fusestep.optimizer import FusedOptimizer
from fusestep.switching import replaced
from fusestep.switching.keywords import with_keywords
from fusestep.switching.other_class import for_class
from fusestep.switching.recipe import Recipe, full_name, read_recipe
from fusestep.switching.state import loader_for
from fusestep.zero.optimizer import Zero


def from_optimizer(
    optimizer: torch.optim.Optimizer, optimizer_class: type[FusedOptimizer] | None = None, **kwargs: Any
) -> FusedOptimizer:
    """Returns a fusestep optimizer that goes on where this one is, with its groups, hyperparameters and state.

    The state is moved, a tensor at a time, so the old optimizer can no longer step or be saved. Its schedulers and
    its step hooks act on the new one. Quantised state becomes int8, and an optimizer that was chosen to save memory
    gets stochastic weights, unless it has hidden bits of its own.

    Args:
        optimizer_class: by default, the one with the same maths. Any other gets the groups, and whatever means the
            same in both.
        kwargs: go to the class, and win. A group keeps a value of its own, such as a weight decay of 0.
    """
    recipe = recipe_for(optimizer, optimizer_class, kwargs)
    assert recipe.optimizer_class is not None
    new = recipe.optimizer_class(recipe.groups, **recipe.arguments, **recipe.options)
    take_over(optimizer, new)
    return new


def take_over(optimizer: torch.optim.Optimizer, new: FusedOptimizer) -> None:
    """Gives `new` the optimizer's state, step hooks and schedulers."""
    loader = loader_for(optimizer, new)
    replaced.disable(optimizer, state_is_gone=False)
    try:
        loader.move(optimizer.state, new._stepper)
    except BaseException as error:
        error.add_note("fusestep: no state is lost, but the optimizer cannot step. Call from_optimizer on it again")
        raise
    replaced.disable(optimizer, state_is_gone=True)
    optimizer.state.clear()
    new._note_unstarted()
    replaced.hand_over(optimizer, new)


def recipe_for(
    optimizer: torch.optim.Optimizer,
    optimizer_class: Any,
    kwargs: dict[str, Any],
    kinds: Sequence[Group] = (),
    adamw_defaults: Group | None = None,
) -> Recipe:
    """Returns the class, groups and arguments to build with, and changes nothing. `for_class` explains the rest."""
    check_class(optimizer_class)
    _check_optimizer(optimizer)
    recipe = read_recipe(optimizer)
    if optimizer_class is None and recipe.optimizer_class is None:
        raise ValueError(
            f"cannot go on from {full_name(type(optimizer))}: {recipe.lacking}. Keep it, or accept a change of "
            "algorithm by passing an optimizer_class, such as fusestep.AdamW"
        )
    if optimizer_class not in (None, recipe.optimizer_class):
        return for_class(recipe, optimizer_class, kwargs, kinds, adamw_defaults or {})
    return with_keywords(recipe, kwargs)


def check_class(optimizer_class: object) -> None:
    if optimizer_class is None:
        return
    is_ours = isinstance(optimizer_class, type) and issubclass(optimizer_class, FusedOptimizer)
    if not is_ours or issubclass(optimizer_class, Zero):  # type: ignore[arg-type]
        raise TypeError(
            f"optimizer_class must be one of fusestep's algorithms, such as fusestep.AdamW, not {optimizer_class!r}. "
            "Pass its arguments as keywords, and fusestep.Fused with rule=... for a rule"
        )


def _check_optimizer(optimizer: object) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"optimizer must be an instance of a torch.optim.Optimizer, not {optimizer!r:.80}")
    name = full_name(type(optimizer))
    if isinstance(optimizer, Zero) or hasattr(optimizer, "consolidate_state_dict"):
        raise ValueError(f"{name} has only this rank's state: consolidate it, and load that into a fusestep.Zero")
    if any(isinstance(value, torch.optim.Optimizer) for value in vars(optimizer).values()):
        raise ValueError(f"{name} wraps another optimizer: pass that one before it is wrapped, and wrap the result")
    if replaced.is_replaced(optimizer):
        raise ValueError(f"an earlier call has moved the state of this {name}: pass the optimizer that it returned")
