"""How the ranks share an optimizer's work."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from fusestep.gradients.host import OnHost
from fusestep.gradients.source import Gradients
from fusestep.language.rule import Group
from fusestep.offload.weights import host_weight
from fusestep.options import Config
from fusestep.runtime.resources import Resources


class Strategy:
    """Each rank updates the parameters that it was given, be they whole tensors or DTensors. `Zero` has another."""

    follows_params = False  # whether it must hear of them before every step

    def __init__(self, config: Config, resources: Resources) -> None:
        self._config, self._resources = config, resources
        self.gradients = OnHost(config, resources) if config.offload == "all" else Gradients()

    def set_params(self, groups: Sequence[Group], params: list[Tensor]) -> None:
        """Tells the source of gradients which parameters there are now. Offloaded weights need the one on the host."""
        if not self.gradients.moves_gradients and any(map(host_weight, params)):
            self.gradients = OnHost(self._config, self._resources)
        self.gradients.set_params(params)

    def weights(self, params: list[Tensor]) -> list[Tensor]:
        """Returns the tensors that this rank updates."""
        return params

    def gather(self, params: Iterable[Tensor]) -> None:
        """Makes these parameters whole again, after their `weights` have changed."""

    def gathered(self, value: Any) -> Any:
        """Turns a value that is laid out like `weights` into one that is laid out like the parameter."""
        return value

    def run_update(self, work: Callable[[], None]) -> None:
        """Runs work that changes the weights or the state."""
        work()
