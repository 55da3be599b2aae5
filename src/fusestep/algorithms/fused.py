from __future__ import annotations

from typing import Any

from torch.optim.optimizer import ParamsT

from fusestep.language.formats import FP32
from fusestep.language.pipeline import Spec, update_program
from fusestep.language.rule import Rule
from fusestep.optimizer import FusedOptimizer, Group
from fusestep.options import FLAGS, Config, check_range
from fusestep.runtime.hyperparameters import Numbers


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

    def _has_count(self, group: Group) -> bool:
        return self._rule.uses_step

    def _check_group(self, group: Group) -> None:
        if "lr" in group:
            check_range("lr", group["lr"])
        if "params" in group:  # the defaults alone may lack what every group gives
            # Tracing now puts a rule's mistakes at the constructor, not at the first step.
            setting = self._setting(group, Numbers([]))
            keywords = tuple(zip(self._rule.keywords, setting.shapes, strict=True))
            states = tuple(FP32 if in_use else None for in_use in setting.states)
            update_program(Spec(self._rule, keywords, FP32, FP32, states, counted=True))
