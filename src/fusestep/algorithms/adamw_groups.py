"""The groups and keywords of an optimizer that has a rule for hidden matrices, and runs AdamW on the rest."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusestep.algorithms.adam import adam
from fusestep.algorithms.treatments import NamedShape, Treatment, treatments
from fusestep.language.rule import Group
from fusestep.optimizer import FusedOptimizer
from fusestep.optimizer.groups import listed_with_options
from fusestep.options.arguments import check_choice, check_range, plain
from fusestep.sharding.flat import has_flat_shards, is_being_partitioned
from fusestep.step.groups import RATE_KEYS, names_of, param_name, params_of

_ONLY_ADAMWS = ("betas", "amsgrad", "decoupled_weight_decay")


def adamw_defaults(defaults: Group) -> dict[str, Any]:
    """Returns the defaults of an AdamW group, from those of its optimizer."""
    lr, betas = defaults.get("adamw_lr", defaults["lr"]), defaults.get("adamw_betas", (0.9, 0.999))
    found = dict(lr=lr, weight_decay=defaults["weight_decay"], betas=betas, eps=1e-8, amsgrad=False)
    if defaults.get("cautious_weight_decay"):
        found["cautious_weight_decay"] = True
    return found


adamw_for_the_rest = replace(adam, inherits=adamw_defaults)


def _keys_asking_for_adamw(group: Group) -> list[str]:
    """Returns those of its keys with which Keller Jordan's Muon, or timm's, would run AdamW."""
    asks = {"use_muon": not group.get("use_muon", True), "use_fallback": group.get("use_fallback")}
    return [key for key in asks if asks[key]]


def check_no_adamw_keys(owner: str, group: Group, index: int, own: Collection[str] = ()) -> None:
    """Refuses what was meant for AdamW in a group that would run `owner`'s rule, which has the keywords `own` too."""
    if keys := _keys_asking_for_adamw(group) + [key for key in _ONLY_ADAMWS if key in group and key not in own]:
        key = keys[0]
        raise ValueError(
            f"group {index} has {key}={group[key]!r}, but would run {owner}: set algorithm='adamw', or drop {key}"
        )


def _list_params(group: Any) -> bool:
    """Gives a group a list of tensors and any `param_names`, as torch will. Returns False if torch will refuse it."""
    given = group.get("params") if isinstance(group, dict) else None
    if isinstance(given, set) or not isinstance(given, Iterable):
        return False
    if not isinstance(given, list):
        given = group["params"] = [given] if isinstance(given, Tensor) else list(given)
    if given and all(isinstance(item, tuple) and len(item) == 2 for item in given):
        group["param_names"], group["params"] = map(list, zip(*given, strict=True))
    return all(isinstance(param, Tensor) for param in group["params"])


def _named_shapes(group: Group) -> list[NamedShape]:
    params = group["params"]
    names = names_of(group) or [""] * len(params)
    return [NamedShape(name, tuple(param.shape)) for name, param in zip(names, params, strict=True)]


class WithAdamWGroups(FusedOptimizer):
    """A subclass has its `_rule` and `adamw_for_the_rest` in `_algorithms`, and constructs with `_init_with`."""

    _other_keys = ("algorithm", *_ONLY_ADAMWS)
    _adamw_betas: Any = None
    _adamw_lr: float | Tensor | None = None
    _assign: str | None = None

    def _init_with(
        self,
        params: ParamsT,
        defaults: dict[str, Any],
        options: Mapping[str, Any],
        *,
        betas: Any,
        adamw_lr: float | Tensor | None,
        assign: str | None,
    ) -> None:
        options = dict(options)
        from_defaults = options.pop("adamw_betas", None)
        self._adamw_betas, self._adamw_lr = plain(from_defaults if betas is None else betas), plain(adamw_lr)
        if self._adamw_betas is not None:
            check_range("betas", self._adamw_betas, adam.ranges["betas"])
        if self._adamw_lr is not None:
            check_range("adamw_lr", self._adamw_lr)
        if isinstance(assign, Mapping):
            raise TypeError("assign is 'auto' or None here: pass a dict to fusestep.muon_groups(model, assign=...)")
        self._assign = check_choice("assign", assign, (None, "auto"))
        for key, usual in (("amsgrad", False), ("decoupled_weight_decay", True)):
            if options.pop(key, usual) != usual:
                raise TypeError(
                    f"{self._algorithm_name}() does not take {key}, which is AdamW's: set it in the group with "
                    "algorithm='adamw'"
                )

        listed, inherited = listed_with_options(params, self, given={*options, "rule"})
        if self._assign and isinstance(listed, list) and listed:
            check_range("lr", plain(defaults["lr"]))
            groups = listed if isinstance(listed[0], dict) else [{"params": listed}]
            listed = self._sorted(groups, [], defaults["lr"])
        super().__init__(listed, defaults, inherited | options)
        if self._assign and all(group.get("algorithm") == "adamw" for group in self.param_groups):
            warnings.warn(
                f"fusestep: assign='auto' found no hidden matrix, so {self._algorithm_name} runs only AdamW. Pass "
                "muon_groups(model) instead. If FSDP has flattened the parameters, use FSDP2's fully_shard",
                stacklevel=3,
            )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group. With `assign="auto"`, one that names no algorithm may become several."""
        before = len(self.param_groups)
        is_sorted = not self._assign or self._listed is not None  # the constructor sorts all its groups together
        parts = [param_group] if is_sorted else self._sorted([param_group], self.param_groups, self.defaults["lr"])
        try:
            for part in parts:
                super().add_param_group(part)
        except Exception:
            if len(self.param_groups) > before:
                del self.param_groups[before:]
                self._follow_params()
            raise

    def _sorted(self, groups: list[Any], earlier: Sequence[Group], lr: Any) -> list[Any]:
        """Returns groups that each name an algorithm. A divided one keeps its place, and its other parts go last."""
        if not all(map(_list_params, groups)):
            return groups
        unsorted = {index: group for index, group in enumerate(groups) if not group.keys() & {"algorithm", "rule"}}
        if has_flat_shards(params_of(list(unsorted.values()))):
            raise ValueError(
                "FSDP1 has flattened the parameters, so assign='auto' would give them all to AdamW. Use FSDP2's "
                "fully_shard (strategy=fsdp2 in verl, fsdp_version=2 in accelerate)"
            )
        if unsorted and is_being_partitioned():
            raise ValueError(
                "this wrapper gives each rank only some of the parameters, and would not schedule the groups that "
                "assign='auto' adds. Give it fusestep.muon_groups(model) without assign, or use fusestep.Zero"
            )
        settled = [*earlier, *(group for index, group in enumerate(groups) if index not in unsorted)]
        named = [each for group in unsorted.values() for each in _named_shapes(group)]
        others = [tuple(param.shape) for param in params_of(settled)]
        hidden = [tuple(p.shape) for group in settled if group.get("algorithm") != "adamw" for p in group["params"]]
        found = iter(treatments(named, others, hidden))
        result = list(groups)
        for index, group in unsorted.items():
            result[index], *rest = self._divided(group, list(islice(found, len(group["params"]))), lr)
            result += rest
        return result

    def _divided(self, group: Group, found: Sequence[Treatment], lr: Any) -> list[dict[str, Any]]:
        """Divides a group by its parameters' treatments. AdamW's part comes last."""
        own_name = next(name for name, rule in self._algorithms.items() if rule is self._rule)
        only_own = {*self._rule.keywords, "use_muon"} - {*adam.keywords}
        only_adamws = {*_ONLY_ADAMWS, "eps"} - {*self._rule.keywords}
        own_keys = {key: value for key, value in group.items() if key not in only_adamws} | {"algorithm": own_name}
        adamw_keys = {key: value for key, value in group.items() if key not in only_own} | {"algorithm": "adamw"}
        if _keys_asking_for_adamw(group):
            return [adamw_keys]
        if group.get("use_muon") or not found:
            return [own_keys]

        members: dict[str | None, list[int]] = {None: [], "flatten": [], "stack": [], "adamw": []}
        for place, (param, treatment) in enumerate(zip(group["params"], found, strict=True)):
            needs_key = treatment == "adamw" or (param.dim() == 3 and not group.get("matrices"))
            members[treatment if needs_key else None].append(place)
        parts = []
        for kind, places in members.items():
            if not places:
                continue
            part = adamw_keys | self._adamw_rates(group, lr) if kind == "adamw" else dict(own_keys)
            if kind in ("flatten", "stack"):
                part["matrices"] = kind
            part["params"] = [group["params"][place] for place in places]
            if names := names_of(group):
                part["param_names"] = [names[place] for place in places]
            parts.append(part)
        return parts

    def _adamw_rates(self, group: Group, lr: Any) -> dict[str, Any]:
        """Returns rates that are to the group's own as `adamw_lr` is to the constructor's `lr`."""
        if self._adamw_lr is None:
            return {}
        rates = {key: plain(group[key]) for key in RATE_KEYS if key in group}
        for key, rate in rates.items():
            check_range(key, rate, strict=False)
        if rates and lr == 0:
            raise ValueError(
                "a group's own lr scales adamw_lr by its ratio to the constructor's lr, which is 0: pass another lr, "
                "or leave out adamw_lr"
            )
        return {key: self._adamw_lr * (rate / plain(lr)) for key, rate in rates.items()}

    def explain(self) -> str:
        lines = [super().explain()]
        for index, group in enumerate(self.param_groups):
            if group.get("algorithm") == "adamw" and group["params"]:
                lines.append(f"group {index} runs AdamW, at lr {float(group['lr']):g}, on:")
                lines += [f"  {param_name(group, index, place)}" for place in range(len(group["params"]))]
        return "\n".join(lines)

    def _other_arguments(self) -> dict[str, Any]:
        # Under "betas", OneCycleLR would look for them in every group.
        own = {"adamw_betas": self._adamw_betas, "adamw_lr": self._adamw_lr, "assign": self._assign}
        return super()._other_arguments() | {name: value for name, value in own.items() if value is not None}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {name: getattr(self, name) for name in ("_adamw_betas", "_adamw_lr", "_assign")}
