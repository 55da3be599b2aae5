"""Puts the moving averages in the weights' place for a while."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fusestep import torch_compat


def _reshard(modules: Iterable[Any]) -> None:
    """After a forward pass FSDP2 may still hold gathered weights, which it would go on using."""
    for module in modules:
        if hasattr(module, "reshard") and hasattr(module, "unshard"):
            module.reshard()


@torch.no_grad()
def _assign(values: Mapping[Tensor, Tensor]) -> None:
    for param, value in values.items():
        torch_compat.local(param).copy_(torch_compat.local(value))


class Averages:
    """An object of its own, so that wrappers which copy an optimizer's attributes, such as Lightning's, share it."""

    def __init__(self) -> None:
        self.own_weights: dict[Tensor, Tensor] | None = None  # while the parameters hold their averages

    @contextmanager
    def in_place(self, averages: Mapping[Tensor, Tensor], model: torch.nn.Module | None) -> Iterator[None]:
        if self.own_weights is not None:
            raise RuntimeError("the parameters already hold their averages: ema_weights() cannot be nested")
        modules = torch_compat.fsdp_modules_of(list(averages)) if model is None else list(model.modules())
        _reshard(modules)
        # All are copied first: parameters may share memory.
        self.own_weights = own = {param: param.detach().clone() for param in averages}
        try:
            _assign(averages)
            yield
        finally:
            self.own_weights = None
            _reshard(modules)
            _assign(own)
