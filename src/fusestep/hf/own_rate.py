"""The scheduler for an optimizer with `lr=None`, which chooses its own rate."""

from __future__ import annotations

from typing import Any


class OwnRate:
    """Gives the Trainer that rate to log, and changes nothing. The Trainer's schedulers need a number in `lr`."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer

    def get_last_lr(self) -> list[float]:
        """Returns the rate of each group's first parameter."""
        optimizer = self.optimizer
        groups = [group for group in optimizer.param_groups if group["params"]]
        return [optimizer._get_lr(group, optimizer.state.get(group["params"][0], {})) for group in groups]

    def step(self) -> None:
        """Does nothing, because the optimizer counts the steps."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Does nothing, because it has no state."""
