"""Puts the moving averages in the weights' place for a while."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.backends.interface import Call, run_calls


def _copies(values: Mapping[Tensor, Tensor]) -> list[Call]:
    local = torch_compat.local
    pairs = [(local(weight).detach(), local(value)) for weight, value in values.items()]
    wrappers = [weight for weight in values if torch_compat.is_dtensor(weight)]
    torch.autograd.graph.increment_version(wrappers)
    return [partial(weight.copy_, value) for weight, value in pairs]


class Averages:
    """An object of its own, so that wrappers which copy an optimizer's attributes, such as Lightning's, share it."""

    def __init__(self) -> None:
        self.in_place = False

    def swapped_in(
        self, averages: Mapping[Tensor, Tensor], model: torch.nn.Module | None, after_each_swap: Callable[[], None]
    ) -> Iterator[None]:
        """The body of a context manager. Each swap is of all the weights or of none."""
        if self.in_place:
            raise RuntimeError("the parameters already hold their averages: ema_weights() cannot be nested")
        modules = torch_compat.fsdp_modules_of(list(averages)) if model is None else list(model.modules())
        # All are copied first, since parameters may share memory; and to the host, if the averages are there.
        local = torch_compat.local
        own = {weight: local(weight).detach().to(local(mean).device, copy=True) for weight, mean in averages.items()}

        def swap(values: Mapping[Tensor, Tensor]) -> None:
            torch_compat.reshard(modules)
            run_calls([*_copies(values), partial(setattr, self, "in_place", values is averages)])
            after_each_swap()

        # Unlike `finally`, this also restores the weights if the exception comes while they are being restored.
        try:
            swap(averages)
            yield
            swap(own)
        except BaseException:
            swap(own)
            raise
