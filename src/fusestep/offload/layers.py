"""Notices a block's layers being called from outside it, as diffusers' DiT calls its first block's embedding."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn


class WatchedLayers:
    """Layers that have a `forward` of ours. That is only while the model runs and their block does not."""

    def __init__(self) -> None:
        self._forwards: dict[nn.Module, Any] = {}

    def add(self, layers: Iterable[nn.Module], forward_for: Callable[[nn.Module], Any]) -> None:
        for layer in layers:
            if "forward" not in vars(layer):
                self._forwards[layer] = forward_for(layer)
                vars(layer)["forward"] = self._forwards[layer]

    def remove(self, layers: Iterable[nn.Module]) -> None:
        for layer in layers:
            if layer in self._forwards:
                if vars(layer).get("forward") is self._forwards[layer]:
                    del vars(layer)["forward"]
                del self._forwards[layer]

    def clear(self) -> None:
        self.remove(list(self._forwards))
