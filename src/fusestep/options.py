"""The options that every optimizer takes, and the checks of what users pass in."""

from __future__ import annotations

import difflib
import math
import numbers
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, TypedDict, get_args

import numpy as np
from torch import Tensor

from fusestep.backends import BACKENDS, Backend
from fusestep.language.clipping import Clipping, Shared
from fusestep.runtime.hyperparameters import not_a_number, shared_numbers
from fusestep.runtime.slots import StateFormat, WeightFormat


class Options(TypedDict, total=False):
    """Keyword options of every optimizer. They belong to the constructor call: a checkpoint does not carry them."""

    backend: Backend
    """A named back end runs or raises. "auto" picks one for each device, and warns if it has to use "torch"."""
    max_grad_norm: float | None
    """Clip by the L2 norm over all groups and shards. inf only measures it. For all three clips, 0 means off."""
    max_tensor_grad_norm: float | None
    """Clip each gradient by the norm of its whole logical tensor."""
    max_grad_value: float | None
    """Clamp each element of the gradients."""
    norm_group: Any
    """A process group whose ranks hold other parameters of the same model, such as pipeline stages."""
    skip_nonfinite: bool
    """An inf or NaN in any gradient, on any rank, makes the step change nothing."""
    ema_decay: float | None
    """Keep a moving average of the weights, for `ema_weights()`."""
    weight_format: WeightFormat
    """How bf16 and fp16 weights are updated. A group may override it."""
    state_format: StateFormat
    """How the state is stored. A group may override it."""
    seed: int
    """Of the rounding noise."""


class OptionsAndFlags(Options, total=False):
    """With torch's flags, for the classes whose signatures do not spell them out. None of them picks a kernel."""

    foreach: bool | None
    fused: bool | None
    """True opts in to GradScaler's path with no synchronisation."""
    capturable: bool
    differentiable: bool


FLAGS = ("foreach", "fused", "capturable", "differentiable")
_CHOICES = {"backend": BACKENDS, "weight_format": get_args(WeightFormat), "state_format": get_args(StateFormat)}
GROUP_OPTIONS = ("weight_format", "state_format")
_CLIPS = ("max_grad_norm", "max_tensor_grad_norm", "max_grad_value")
# torch's wording, which its users search for.
_NOUNS = {"lr": "learning rate", "eps": "epsilon value"}


def suggest(name: object, valid: Iterable[str], cutoff: float = 0.6) -> str:
    close = difflib.get_close_matches(str(name), list(valid), n=1, cutoff=cutoff)
    return f" Did you mean {close[0]!r}?" if close else ""


def check_choice(name: str, value: object, choices: Sequence[object] | None = None) -> None:
    choices = _CHOICES[name] if choices is None else choices
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"Invalid {name}: {value!r}. Use one of {', '.join(map(repr, choices))}")


def plain(value: Any) -> Any:
    """A value from a config file or numpy as the Python value that checkpoints can hold."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return tuple(map(plain, value))
    return value


def as_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | int | np.bool_ | None):
        raise TypeError(f"{name} must be True or False, but it is the {type(value).__name__} {value!r}")
    return bool(value)


def check_range(name: str, value: Any, below: float = math.inf, noun: str | None = None) -> None:
    """Requires a number from 0 up to, but not including, `below`."""
    number = value
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
        number = 0.0 if value.is_meta else value.item()
    if not isinstance(number, numbers.Real):
        raise not_a_number(name, value)
    if not 0 <= float(number) < below:
        if below < math.inf:
            valid = f"at least 0 and below {below}"
        else:
            valid = "at least 0" if name in _CLIPS else "finite and at least 0"
        raise ValueError(f"Invalid {noun or _NOUNS.get(name, name + ' value')}: {value}. {name} must be {valid}")


def check_betas(betas: Any, count: int) -> None:
    if not isinstance(betas, tuple) or len(betas) != count:
        raise ValueError(f"Invalid betas: {betas!r}. Pass a tuple of {count} numbers")
    for index, beta in enumerate(betas):
        check_range(f"betas[{index}]", beta, below=1, noun=f"beta parameter at index {index}")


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


def check_group_keys(group: Mapping[str, Any], hyperparameters: Iterable[str]) -> None:
    known = {*hyperparameters, *GROUP_OPTIONS, *FLAGS, "params", "param_names"}
    for key in group.keys() - known:
        if key in Options.__annotations__:
            raise ValueError(f"a parameter group cannot set {key}: pass it to the optimizer's constructor")
        # Trainers and schedulers keep keys of their own in groups, so only a near miss is worth a word.
        if hint := suggest(key, known, cutoff=0.85):
            warnings.warn(f"fusestep: a parameter group has the key {key!r}, which is not used.{hint}", stacklevel=4)


@dataclass(frozen=True)
class Config:
    """`Options`, checked and with their defaults."""

    backend: str = "auto"
    max_grad_norm: float | None = None
    max_tensor_grad_norm: float | None = None
    max_grad_value: float | None = None
    norm_group: Any = None
    skip_nonfinite: bool = False
    ema_decay: float | None = None
    weight_format: str = "master"
    state_format: str = "fp32"
    seed: int = 0

    @staticmethod
    def parse(owner: str, options: Mapping[str, Any], hyperparameters: Iterable[str]) -> Config:
        names = [field.name for field in fields(Config)]
        for name in options.keys() - {*names, *FLAGS}:
            valid = sorted({*hyperparameters, *names, *FLAGS} - {name})
            raise TypeError(
                f"{owner}() got an unexpected keyword argument {name!r}.{suggest(name, valid)} "
                f"It takes: {', '.join(valid)}"
            )
        values = {name: plain(options[name]) for name in names if name in options}
        for name in values.keys() & _CHOICES:
            check_choice(name, values[name])
        for name in (*_CLIPS, "ema_decay"):
            if (value := values.get(name)) is not None:
                if isinstance(value, bool):
                    raise not_a_number(name, value)
                if name == "ema_decay" or value != math.inf:
                    check_range(name, value, below=1 if name == "ema_decay" else math.inf)
                values[name] = None if name in _CLIPS and value == 0 else float(value)
        values["skip_nonfinite"] = as_flag("skip_nonfinite", values.get("skip_nonfinite"))
        if type(seed := values.get("seed", 0)) is not int or not -(2**63) <= seed < 2**64:
            raise ValueError(f"Invalid seed: {seed!r}. It must be an int that fits in 64 bits")
        if (group := values.get("norm_group")) is not None and not hasattr(group, "allreduce"):
            raise TypeError(
                f"norm_group must be a process group that this rank is in, such as mesh.get_group('pp'), not {group!r}"
            )
        return Config(**values)

    def clipping(self, wide: bool) -> Clipping:
        by_norm, by_tensor, by_value = (getattr(self, name) not in (None, math.inf) for name in _CLIPS)
        reports = self.skip_nonfinite or self.max_grad_norm is not None
        # Other ranks of a norm_group may hold float64 parameters, and all must send the same sums.
        wide = (wide or self.norm_group is not None) and (reports or by_tensor)
        return Clipping(by_value, by_tensor, by_norm, self.skip_nonfinite, reports, wide)

    def numbers(self) -> list[float]:
        low, high = ((word + 2**31) % 2**32 - 2**31 for word in (self.seed, self.seed >> 32))
        return shared_numbers({
            Shared.MAX_VALUE: self.max_grad_value or 0.0,
            Shared.MAX_TENSOR_NORM: self.max_tensor_grad_norm or 0.0,
            Shared.MAX_NORM: self.max_grad_norm or 0.0,
            Shared.EMA_DECAY: self.ema_decay or 0.0,
            Shared.SEED_LOW: low,
            Shared.SEED_HIGH: high,
        })  # fmt: skip

    def __deepcopy__(self, _: object) -> Config:
        return self  # a process group cannot be copied
