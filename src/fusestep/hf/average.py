"""Puts the average of `ema_decay` in the model's weights, and takes it out again.

Unlike `ema_weights()`, this can last after `train()` has returned, and a callback can use `ema_weights()` meanwhile.
"""

from __future__ import annotations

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


class OwnWeights:
    """The weights that training goes on from. They wait on the host while the model holds their averages."""

    def __init__(self) -> None:
        self.waiting: dict[Tensor, Tensor] = {}

    @torch.no_grad()
    def swap_out(self, optimizer: FusedOptimizer) -> None:
        params = _averaged_params(optimizer)
        torch_compat.reshard(torch_compat.fsdp_modules_of(params))
        # All are copied first, since parameters may share memory.
        self.waiting = {param: torch_compat.local(param).to("cpu", copy=True) for param in params}
        for param in params:
            torch_compat.local(param).copy_(_average_of(param, optimizer))

    @torch.no_grad()
    def swap_in(self) -> None:
        torch_compat.reshard(torch_compat.fsdp_modules_of(list(self.waiting)))
        for param, own in self.waiting.items():
            torch_compat.local(param).copy_(own)
        self.waiting = {}

    @torch.no_grad()
    def swap_in_unless_replaced(self, optimizer: FusedOptimizer | None) -> None:
        """Leaves alone the parameters that no longer hold their averages, as when the user has loaded others."""
        torch_compat.reshard(torch_compat.fsdp_modules_of(list(self.waiting)))
        unchanged = {}
        if optimizer is not None and self.waiting:
            for param in _averaged_params(optimizer):
                if param in self.waiting and torch.equal(torch_compat.local(param), _average_of(param, optimizer)):
                    unchanged[param] = self.waiting[param]
        self.waiting = unchanged
        self.swap_in()


def save_own_weights(optimizer: FusedOptimizer, own: OwnWeights, folder: Path) -> None:
    """Writes them beside a model file that has the averages, by their indices in the optimizer's state dict."""
    averaged = set(_averaged_params(optimizer))
    weights = {index: own.waiting.get(p, p).detach() for index, p in enumerate(optimizer._params()) if p in averaged}
    if weights:
        torch.save(weights, folder / _FILE)
    else:
        (folder / _FILE).unlink(missing_ok=True)  # an earlier run's


@torch.no_grad()
def load_own_weights(optimizer: FusedOptimizer, folder: Path) -> None:
    if (folder / _FILE).is_file() and optimizer.state:  # without the state, nothing has checked the indices
        params = optimizer._params()
        for index, weight in torch.load(folder / _FILE, "cpu", weights_only=True, mmap=True).items():
            params[index].copy_(weight)
