"""Puts the moving averages in the weights' place for a while."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fusestep.backends import compat
from fusestep.language.pipeline import EMA


def _reshard(model: torch.nn.Module | None) -> None:
    """After a forward pass FSDP2 may still hold gathered weights, which it would go on using."""
    for module in model.modules() if model is not None else ():
        if hasattr(module, "reshard") and hasattr(module, "unshard"):
            module.reshard()  # type: ignore[operator]


@contextmanager
def averages_in_place(state: Mapping[Any, Any], model: torch.nn.Module | None) -> Iterator[dict[Tensor, Tensor]]:
    """Yields the parameters' own values, which are put back on the way out."""
    _reshard(model)
    averaged = [param for param, entry in state.items() if isinstance(param, Tensor) and EMA in entry]
    own = {param: param.detach().clone() for param in averaged}  # all first: parameters may share memory

    @torch.no_grad()
    def assign(values: Mapping[Tensor, Tensor]) -> None:
        for param, value in values.items():
            compat.local(param).copy_(compat.local(value))

    try:
        assign({param: state[param][EMA] for param in averaged})
        yield own
    finally:
        _reshard(model)
        assign(own)
