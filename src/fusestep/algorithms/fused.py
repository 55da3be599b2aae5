from __future__ import annotations

from typing import Any

from torch.optim.optimizer import ParamsT

from fusestep.groups import normalised
from fusestep.language.inputs import Storage
from fusestep.language.rule import Rule
from fusestep.language.update import trace
from fusestep.optimizer import FusedOptimizer
from fusestep.options import FLAGS, Config
from fusestep.runtime.hyperparameters import Hyperparameters


class Fused(FusedOptimizer):
    """An optimizer for your own `fusestep.rule`, with the same kernels as the built-in ones.

    Keywords that the rule names are its hyperparameters, and become the keys of `param_groups`. The others are
    `maximize` and the options that all fusestep optimizers share.
    """

    def __init__(self, params: ParamsT, rule: Rule, **kwargs: Any) -> None:
        if not isinstance(rule, Rule):
            raise TypeError(f"Fused needs a rule, not {rule!r}: decorate the function with @fusestep.rule(state=[...])")
        self._rule = rule
        defaults = rule.defaults | {name: kwargs.pop(name) for name in (*rule.keywords, "maximize") if name in kwargs}
        Config.parse("Fused", kwargs, rule.keywords)  # first: a misspelt hyperparameter would also look missing
        if taken := {*rule.keywords} & {*FLAGS}:
            raise TypeError(f"rule {rule.name} ({rule.place}): torch.optim gives {taken.pop()!r} a meaning: rename it")
        super().__init__(params, defaults, kwargs)

    def _other_arguments(self) -> dict[str, Any]:
        return super()._other_arguments() | {"rule": self._rule}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            # Tracing now shows a rule's mistakes at the constructor, not at the first step.
            group = normalised(self._rule, self.defaults | param_group, unchecked=["lr"])
            settings = Hyperparameters({}).read_group(self._rule, group, "Fused")
            keywords = dict(zip(self._rule.keywords, settings.keywords, strict=True))
            trace(self._rule, keywords, settings.in_use, counted=True, work=Storage.FLOAT32)
        super().add_param_group(param_group)
