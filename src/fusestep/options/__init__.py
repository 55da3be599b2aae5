"""The options that every optimizer takes."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Literal, TypedDict

from torch import Tensor

from fusestep.backends import BACKENDS, Backend
from fusestep.formats import STATE_FORMATS, WEIGHT_FORMATS
from fusestep.options.arguments import as_flag, check_choice, not_a_number, plain, suggest
from fusestep.options.average import Average
from fusestep.options.clipping import Clip, ReportNorm, may_clip
from fusestep.options.skipping import Skip, SkipTensors, checked_skip
from fusestep.options.spikes import ClipSpikes
from fusestep.options.tracking import TrackNorms
from fusestep.options.transform import Transform

# Each is applied to the result of the one before, so a later one sees the gradient earlier.
_TRANSFORMS = (Average, Clip, ClipSpikes, SkipTensors, ReportNorm, Skip, TrackNorms)
_TRANSFORM_OF = {name: transform for transform in _TRANSFORMS for name in transform.numbers}
OPTION_STATES = {state.name: state for transform in _TRANSFORMS for state in transform.states}


class Options(TypedDict, total=False):
    """Keyword options of every optimizer. They belong to the constructor call: a checkpoint does not carry them."""

    backend: Backend
    """A named back end runs or raises. "auto" picks one for each device, and warns if it has to use "torch"."""
    max_grad_norm: float | Tensor | None
    """Clip by the L2 norm over all groups and shards. inf only measures it. For every clip, 0 means off."""
    max_tensor_grad_norm: float | Tensor | None
    """Clip each gradient by the norm of its whole logical tensor."""
    max_grad_spike: float | Tensor | None
    """Clip each gradient to this many times the running mean of its own norms."""
    max_grad_value: float | Tensor | None
    """Clamp each element of the gradients."""
    norm_group: Any
    """A process group whose ranks hold other parameters of the same model, such as pipeline stages."""
    skip_nonfinite: bool | Literal["tensor"]
    """An inf or NaN in any gradient, on any rank, skips the whole step. With "tensor", it skips that parameter."""
    ema_decay: float | Tensor | None
    """Keep a moving average of the weights, for `ema_weights()`."""
    track_norms: bool
    """Measure each parameter's gradient, update and weights, for `tensor_norms`."""
    weight_format: str
    """How bf16 and fp16 weights are updated. A group may override it."""
    state_format: str
    """How the state is stored. A group may override it."""
    seed: int
    """Of the rounding noise."""
    offload: Literal["state", "all"] | None
    """Keep the state of parameters on a GPU in host memory, or their gradients too."""
    independent_ranks: bool
    """Nothing combines this rank's gradients with other ranks' after backward, so they may be taken during it."""


class OptionsAndFlags(Options, total=False):
    """With torch's flags, for the classes whose signatures do not spell them out. None of them picks a kernel."""

    foreach: bool | None
    fused: bool | None
    """True opts in to GradScaler's path with no synchronisation."""
    capturable: bool
    differentiable: bool


FLAGS = ("foreach", "fused", "capturable", "differentiable")
GROUP_OPTIONS: dict[str, Collection[str]] = {"weight_format": WEIGHT_FORMATS, "state_format": STATE_FORMATS}
OPTIMIZER_OPTIONS = frozenset(Options.__annotations__.keys() - GROUP_OPTIONS.keys())
_CHOICES = {"backend": BACKENDS, "offload": (None, "state", "all"), **GROUP_OPTIONS}
_OF_OTHER_ALGORITHMS = ("weight_decay", "lr_decay", "momentum_decay", "beta1", "beta2", "beta3")


def check_flags(flags: Mapping[str, Any]) -> None:
    if flags.get("differentiable"):
        cause = (
            "`fused` does not support `differentiable`"
            if flags.get("fused")
            else "differentiable=True is not supported"
        )
        raise RuntimeError(f"{cause}: fusestep updates memory in place, outside autograd. Use torch.optim for that")
    if flags.get("fused") and flags.get("foreach"):
        raise RuntimeError("`fused` and `foreach` cannot be `True` together. Drop one: neither picks a kernel here")


def _unknown_keyword(owner: str, name: str, valid: Collection[str]) -> TypeError:
    valid = sorted({*valid} - {name})
    # These are no misspellings, and what is spelt most like them means something else.
    alike = {"betas"}.intersection(valid) if name in _OF_OTHER_ALGORITHMS else valid
    return TypeError(
        f"{owner}() got an unexpected keyword argument {name!r}.{suggest(name, alike)} It takes: {', '.join(valid)}"
    )


def _parsed_number(name: str, value: Any) -> float | Tensor | None:
    """Checks an option that a transform reads on every step, and returns None if it is off."""
    if value is None:
        return None
    if isinstance(value, bool):
        raise not_a_number(name, value)
    _TRANSFORM_OF[name].check_number(name, value)
    if isinstance(value, Tensor):  # which is read on every step
        return value
    return None if value == 0 and _TRANSFORM_OF[name].zero_is_off else float(value)


@dataclass(frozen=True)
class Config:
    """`Options`, checked and with their defaults."""

    backend: str = "auto"
    max_grad_norm: float | Tensor | None = None
    max_tensor_grad_norm: float | Tensor | None = None
    max_grad_value: float | Tensor | None = None
    norm_group: Any = None
    skip_nonfinite: bool | Literal["tensor"] = False
    ema_decay: float | Tensor | None = None
    weight_format: str = "master"
    state_format: str = "fp32"
    seed: int = 0
    offload: str | None = None
    track_norms: bool = False
    independent_ranks: bool = False
    max_grad_spike: float | Tensor | None = None

    @staticmethod
    def parse(owner: str, options: Mapping[str, Any], hyperparameters: Iterable[str]) -> Config:
        """Checks the options of the class or function `owner`. Its `hyperparameters` are only for messages."""
        names = [field.name for field in fields(Config)]
        if unknown := options.keys() - {*names, *FLAGS}:
            raise _unknown_keyword(owner, min(unknown), {*hyperparameters, *names, *FLAGS})
        values = {name: plain(options[name]) for name in names if name in options}
        for name in values.keys() & _CHOICES:
            check_choice(name, values[name], _CHOICES[name])
        values |= {name: _parsed_number(name, values.get(name)) for name in _TRANSFORM_OF}
        flags = [field.name for field in fields(Config) if field.type == "bool"]
        values |= {name: as_flag(name, values.get(name)) for name in flags}
        values["skip_nonfinite"] = checked_skip(values.get("skip_nonfinite"))
        if type(seed := values.get("seed", 0)) is not int or not -(2**63) <= seed < 2**64:
            raise ValueError(f"Invalid seed: {seed!r}. It must be an int that fits in 64 bits")
        if (group := values.get("norm_group")) is not None and not hasattr(group, "allreduce"):
            raise TypeError(
                f"norm_group must be a process group that this rank is in, such as mesh.get_group('pp'), not {group!r}"
            )
        return Config(**values)

    @property
    def given(self) -> dict[str, Any]:
        """The options that are not at their defaults."""
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return {field.name: value for field, value in values if isinstance(value, Tensor) or value != field.default}

    def check_copies(self, group: Mapping[str, Any], keywords: Collection[str]) -> None:
        """Refuses a group that sets an option to another value. Equal values pass, as wrappers copy them in."""
        for name in OPTIMIZER_OPTIONS.intersection(group).difference(keywords):
            own, copied = getattr(self, name), group[name]
            if copied is own or (type(copied) is float and not isinstance(own, Tensor) and copied == own):
                continue
            if isinstance(own, Tensor) or getattr(Config.parse("a group", {name: copied}, ()), name) != own:
                remedy = "pass it to the constructor"
                if name in self.numbers:
                    remedy += ". To change it during training, pass a tensor there and fill it"
                raise ValueError(
                    f"a parameter group cannot set {name}={copied!r}, because it is {own!r} for the whole optimizer: "
                    f"{remedy}"
                )

    @cached_property
    def _cpu_tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in self.numbers.items() if isinstance(value, Tensor) and value.is_cpu}

    def check_tensors(self) -> None:
        """Checks the CPU tensors again, as they may have been filled. Looking at a GPU's would wait for it."""
        for name, value in self._cpu_tensors.items():
            _TRANSFORM_OF[name].check_number(name, value)

    @property
    def reports_norm(self) -> bool:
        return ReportNorm() in self.transforms

    @property
    def clips_globally(self) -> bool:
        return may_clip(self.max_grad_norm)

    @cached_property
    def transforms(self) -> tuple[Transform, ...]:
        chosen = (transform.chosen_by(self.__getstate__()) for transform in _TRANSFORMS)
        return tuple(transform for transform in chosen if transform is not None)

    @cached_property
    def numbers(self) -> dict[str, Any]:
        """What the transforms and the rounding noise read."""
        low, high = ((word + 2**31) % 2**32 - 2**31 for word in (self.seed, self.seed >> 32))
        given = {name: value for name in _TRANSFORM_OF if (value := getattr(self, name)) is not None}
        return {**given, "seed_low": low, "seed_high": high}

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def __deepcopy__(self, memo: dict[int, Any]) -> Config:
        # A process group cannot be copied.
        tensors = {name: value for name, value in self.numbers.items() if isinstance(value, Tensor)}
        return replace(self, **copy.deepcopy(tensors, memo))  # type: ignore[arg-type]
