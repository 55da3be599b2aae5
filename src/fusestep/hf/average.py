"""Puts the average of `ema_decay` in the model's weights, and takes it out again.

Unlike `ema_weights()`, this can last after `train()` has returned, and a callback can use `ema_weights()` meanwhile.
"""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.optimizer import FusedOptimizer
from fusestep.options.average import AVERAGE

_FILE = "training_weights.pt"


def _averaged_params(optimizer: FusedOptimizer) -> list[Tensor]:
    return [param for param in optimizer._params() if AVERAGE.name in optimizer.state.get(param, {})]


def _average_of(param: Tensor, optimizer: FusedOptimizer) -> Tensor:
    return torch_compat.local(optimizer._master_weight(param, averaged=True)).to(param.device, param.dtype)


def _holds_its_average(param: Tensor, optimizer: FusedOptimizer) -> bool:
    return torch.equal(torch_compat.local(param), _average_of(param, optimizer))


def _reshard(params: Iterable[Tensor]) -> None:
    """Frees FSDP2's gathered weights, which would not see a write to the shards."""
    torch_compat.reshard(torch_compat.fsdp_modules_of(list(params)))


class AverageSwap:
    """Swaps the model's training weights for their averages, and keeps them on the host meanwhile."""

    def __init__(self) -> None:
        self._training_weights: dict[Tensor, Tensor] = {}  # by parameter

    @property
    def is_applied(self) -> bool:
        return bool(self._training_weights)

    @torch.no_grad()
    def apply(self, optimizer: FusedOptimizer) -> None:
        """Puts the averages in the model."""
        params = _averaged_params(optimizer)
        _reshard(params)
        # All are copied first, since parameters may share memory.
        self._training_weights = {param: torch_compat.local(param).to("cpu", copy=True) for param in params}
        for param in params:
            torch_compat.local(param).copy_(_average_of(param, optimizer))

    @torch.no_grad()
    def undo(self) -> None:
        """Puts the training weights back."""
        _reshard(self._training_weights)
        for param, weight in self._training_weights.items():
            torch_compat.local(param).copy_(weight)
        self._training_weights = {}

    @torch.no_grad()
    def undo_where_unchanged(self, optimizer: FusedOptimizer | None) -> None:
        """Puts back those whose parameters still hold their averages. The user may have loaded other weights."""
        _reshard(self._training_weights)
        unchanged = {}
        if optimizer is not None and self.is_applied:
            for param in _averaged_params(optimizer):
                if param in self._training_weights and _holds_its_average(param, optimizer):
                    unchanged[param] = self._training_weights[param]
        self._training_weights = unchanged
        self.undo()

    def save_training_weights(self, optimizer: FusedOptimizer, folder: Path) -> None:
        """Writes them beside a model file that has the averages, by their indices in the optimizer's state dict."""
        averaged, weights = set(_averaged_params(optimizer)), {}
        for index, param in enumerate(optimizer._params()):
            if param in averaged:
                weights[index] = self._training_weights.get(param, param).detach()
        if weights:
            torch.save(weights, folder / _FILE)
        else:
            (folder / _FILE).unlink(missing_ok=True)  # an earlier run's


@torch.no_grad()
def load_training_weights(optimizer: FusedOptimizer, folder: Path) -> None:
    """Replaces the averages that the trainer has loaded from a checkpoint by the weights to go on from."""
    if (folder / _FILE).is_file() and optimizer.state:  # without the state, nothing has checked the indices
        params = optimizer._params()
        for index, weight in torch.load(folder / _FILE, "cpu", weights_only=True, mmap=True).items():
            params[index].copy_(weight)
