"""An optimizer's construction, and its groups."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusestep.language.rule import Group, Rule
from fusestep.offload.weights import any_on_host
from fusestep.optimizer.groups import (
    ParamsWithOptions,
    append_group,
    check_keys,
    check_users_rule,
    listed_with_options,
    shared_values,
)
from fusestep.optimizer.trainers import InPlaceOfAdamW
from fusestep.options import FLAGS, Config, Options, check_flags
from fusestep.runtime.params import Tensors
from fusestep.runtime.resources import Resources
from fusestep.sharding.flat import is_being_partitioned
from fusestep.state.schema import Schema
from fusestep.state.store import StateStore
from fusestep.step.backward import InBackward
from fusestep.step.groups import GroupRules, is_left_out, normalised, params_of
from fusestep.step.stepper import Stepper
from fusestep.step.strategy import Strategy


def _keywords_of(optimizer_class: type) -> list[str]:
    """Lists the constructor's keywords. Some are in `defaults` only when they are on."""
    parameters = inspect.signature(optimizer_class).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]


class BaseOptimizer(torch.optim.Optimizer):
    _rule: Rule
    _algorithms: ClassVar[Mapping[str, Rule]] = {}  # that a group may name under "algorithm"
    _other_keys: ClassVar[tuple[str, ...]] = ()  # that a group may have, beyond its rule's keywords
    _default_options: ClassVar[Mapping[str, Any]] = {}  # where they are not `Config`'s
    _in_trainers: ClassVar = InPlaceOfAdamW()
    _given: Mapping[str, Any] | None = None  # the hyperparameters that were passed, if `defaults` has others too
    _listed: set[int] | None = None  # the ids of the parameters, while the constructor is adding groups

    def __init__(self, params: ParamsT, defaults: dict[str, Any], options: Mapping[str, Any]) -> None:
        params, inherited = listed_with_options(params, self, given={*options, "rule"})
        options = {**self._default_options, **inherited, **options}
        self._config = Config.parse(self._algorithm_name, options, {*defaults, *_keywords_of(type(self))})
        flags = {name: value for name, value in (*defaults.items(), *options.items()) if name in FLAGS}
        check_flags(flags)
        if flags.get("fused"):
            self._step_supports_amp_scaling = True
        sums_over_all = self._config.reports_norm or self._rule.shared_states
        if sums_over_all and self._config.norm_group is None and is_being_partitioned():
            raise ValueError(
                "this wrapper gives each rank only some of the parameters, so gradient norms would differ between "
                "ranks. Give it functools.partial(optimizer_class, norm_group=process_group), or use fusestep.Zero"
            )
        defaults = normalised(self._rule, defaults)
        self._rule.check(defaults)
        self._start(defaults)
        self._listed = set()
        super().__init__(params, self.defaults)
        self._listed = None
        self.state = StateStore()  # type: ignore[assignment]
        self._follow_params()

    def _start(self, defaults: dict[str, Any]) -> None:
        """Makes all that a pickle leaves out."""
        resources = Resources(self._config.backend)
        self._rules = GroupRules(self._rule, self._algorithms)
        self._step_strategy = self._make_strategy(resources)
        self._stepper = Stepper(self._algorithm_name, self._config, self._rules, resources, self._step_strategy)
        self._in_backward = InBackward(self._stepper, self._has_own_step())
        # They are in `defaults`, from which launchers make a second optimizer, but not in the groups.
        self._arguments = {name: value for name, value in self._other_arguments().items() if name not in defaults}
        self.defaults = defaults | self._arguments

    @property
    def _algorithm_name(self) -> str:
        return type(self).__name__

    @classmethod
    def _has_own_step(cls) -> bool:
        """Tells whether a user's subclass has overridden `step()`."""
        return not inspect.unwrap(cls.step).__module__.startswith("fusestep.")

    def _make_strategy(self, resources: Resources) -> Strategy:
        return Strategy(self._config, resources)

    def _other_arguments(self) -> dict[str, Any]:
        """Returns what the constructor was given beside hyperparameters."""
        options = {name: getattr(self._config, name) for name in self._default_options} | self._config.given
        return options | ({"fused": True} if hasattr(self, "_step_supports_amp_scaling") else {})

    def _hyperparameters_in(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in defaults.items() if key not in self._arguments}

    @property
    def _unsaved(self) -> set[str]:
        """The keys that belong to the constructor call, even where a group has them."""
        return {*Options.__annotations__, *self._arguments} - {*FLAGS}

    def _params(self) -> list[Tensor]:
        return params_of(self.param_groups)

    def _follow_params(self) -> None:
        self._step_strategy.set_params(self.param_groups, self._params())
        if self._config.offload and isinstance(self.state, StateStore):
            self.state.wait = self._stepper.staging.wait

    def _tensors(self) -> Tensors:
        """Lists the weights and the state as they are now. A step fills in the gradients."""
        if not isinstance(self.state, dict):
            self.state = StateStore(self.state)
        if self._config.offload or self._step_strategy.follows_params or any_on_host():
            self._follow_params()
        params = self._params()
        return Tensors(self._step_strategy.weights(params), [None] * len(params), self.state, params)

    def _defaults_for(self, group: Group) -> dict[str, Any]:
        """Returns what a new group has unless it says otherwise."""
        rule = self._rules.named_by(group)
        if rule is self._rule:
            return self._hyperparameters_in(self.defaults)
        if rule.inherits is not None:
            return rule.inherits(self.defaults)
        return rule.inherited(self.defaults if self._given is None else self._given)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if not isinstance(param_group, dict):
            raise TypeError(f"param_group must be a dict, but got {type(param_group)}")
        for key in self._unsaved:
            if is_left_out(param_group.get(key)):
                del param_group[key]
        rule, defaults = self._rules.of(param_group), self._defaults_for(param_group)
        shared_names = (state.name for state in rule.shared_states)
        check_keys(param_group, {*self.defaults, *defaults, *self._other_keys, *rule.keywords, *shared_names})
        self._config.check_copies(param_group, rule.keywords)
        checked = normalised(rule, defaults | param_group, unchecked=["lr"])  # torch lets a group's be negative
        rule.check(checked)
        checked |= shared_values(rule, checked, self.param_groups, map(self._rules.of, self.param_groups))
        listed = set(map(id, self._params())) if self._listed is None else self._listed
        append_group(self.param_groups, param_group, defaults, checked, listed)
        try:
            self._check_new_group(param_group, len(self.param_groups) - 1)
        except Exception:
            self.param_groups.pop()
            raise
        self._note_group(param_group, len(self.param_groups) - 1)
        if self._listed is None:
            self._follow_params()

    def _note_group(self, group: dict[str, Any], index: int) -> None:
        self._stepper.reader.unsaved.restore([group], index)
        if names := self._arguments.keys() & {*Options.__annotations__, "rule"}:
            params = group["params"] = ParamsWithOptions(group["params"])
            params.options = {name: self._arguments[name] for name in names}
            params.optimizer_class = type(self)
            params.hyperparameters = group.keys() & self._rules.of(group).keywords

    def _check_new_group(self, group: dict[str, Any], index: int) -> None:
        """Checks a group that is complete. It is taken out again if this raises."""
        rule = self._rules.of(group)
        if not rule.built_in:
            check_users_rule(rule, group)
        rule.check_new_group(group, index)


def schemas_of(optimizer: BaseOptimizer) -> list[Schema]:
    """Returns the formats that a step would give each of its parameters."""
    tensors = optimizer._tensors()
    describer = optimizer._stepper.describer(optimizer.param_groups, tensors)
    return [describer.param(index).schema for index in range(len(tensors.keys))]
