"""The one pipeline: decode, unscale, clip, rule, average, encode."""

from __future__ import annotations

import itertools
from enum import Enum
from functools import lru_cache
from typing import Any, NamedTuple

from fusestep.formats.noise import Noise, global_position
from fusestep.language import ops
from fusestep.language.clipping import Clipping, Shared
from fusestep.language.expr import Expr, Kind, Level
from fusestep.language.formats import FP64, Format, Plain
from fusestep.language.program import Buffer, Builder, Program, Source, Storage, number
from fusestep.language.rule import Rule

_HALF_A_STEP = Expr("const", Kind.INT, Level.ELEMENT, value=-(2**31))  # as noise, it rounds to nearest

EMA = "ema"
NUMBER = ...
"""Stands for a run-time input among a rule's keywords. The inputs are the group's numbers, in order."""


class Stage(Enum):
    """An update that needs whole tensors is two elementwise passes, with other work on scratch memory between."""

    WHOLE = "whole"
    EMIT = "emit"  # updates the state; the rule's first result goes to scratch, not to the parameter
    APPLY = "apply"  # updates the parameter; the rule gets scratch in place of the gradient


class Spec(NamedTuple):
    """Everything that specialises an update kernel."""

    rule: Rule
    keywords: tuple[tuple[str, Any], ...]  # NUMBER, a bool, None, or a tuple of these
    weight: Format
    gradient: Format
    states: tuple[Format | None, ...]
    clipping: Clipping = Clipping()
    maximize: bool = False
    ema: bool = False
    counted: bool = False  # if not, `step` is among the keywords when the rule wants it
    cuts: int = 0  # see `global_position`
    stage: Stage = Stage.WHOLE
    scratch: Format | None = None

    @property
    def work(self) -> Storage:
        return Storage.FLOAT64 if self.weight == FP64 else Storage.FLOAT32

    @property
    def noisy(self) -> bool:
        return self.weight.noisy or any(stored_as and stored_as.noisy for stored_as in self.states)


def state_key(value: Source | str, suffix: str) -> Source | str:
    if not suffix:
        return value
    return (value.value if isinstance(value, Source) else value) + suffix


class _Pass(Builder):
    def _buffers_of(self, value: Source | str, stored_as: Format) -> list[Buffer]:
        return [Buffer(state_key(value, part.suffix), part.storage, part.per_block) for part in stored_as.parts]

    def read(self, value: Source | str, stored_as: Format) -> Expr:
        return stored_as.decode(*map(self.load, self._buffers_of(value, stored_as)))

    def write(self, value: Source | str, stored_as: Format, x: Expr, noise: Expr = _HALF_A_STEP) -> None:
        for buffer, encoded in zip(self._buffers_of(value, stored_as), stored_as.encode(x, noise), strict=True):
            self.store(buffer, encoded)


def _bind(keywords: tuple[tuple[str, Any], ...]) -> dict[str, Any]:
    indices = itertools.count()

    def bind(shape: Any) -> Any:
        if isinstance(shape, tuple):
            return tuple(map(bind, shape))
        return number("group", next(indices)) if shape is NUMBER else shape

    return {name: bind(shape) for name, shape in keywords}


@lru_cache(maxsize=1024)
def update_program(spec: Spec) -> Program:
    kernel = _Pass(spec.work)
    g = spec.clipping.apply(kernel.read(Source.GRADIENT, spec.gradient))
    if spec.maximize:
        g = -g
    if spec.stage is Stage.APPLY:
        assert spec.scratch is not None
        g = kernel.read(Source.SCRATCH, spec.scratch)
    p = kernel.read(Source.WEIGHT, spec.weight)
    held = list(zip(spec.rule.states, spec.states, strict=True))
    states = [kernel.read(state.name, stored_as) if stored_as else None for state, stored_as in held]

    keywords = _bind(spec.keywords)
    step = number("step")
    if spec.rule.uses_step and spec.counted:
        keywords["step"] = step
    p, states = spec.rule.trace(p, g, states, keywords)

    noise = Noise((Shared.SEED_LOW.expr, Shared.SEED_HIGH.expr), step, global_position(spec.cuts))
    for index, ((state, stored_as), value) in enumerate(zip(held, states, strict=True), start=1):
        if stored_as is not None and value is not None:
            kernel.write(state.name, stored_as, value, noise.for_buffer(index))
    if spec.stage is Stage.EMIT:
        assert spec.scratch is not None
        kernel.write(Source.SCRATCH, spec.scratch, p)
        return kernel.finish(spec.clipping.keep())
    kernel.write(Source.WEIGHT, spec.weight, p, noise.for_buffer(0))
    if spec.ema:
        plain = Plain(spec.work)
        kernel.write(EMA, plain, ops.lerp(kernel.read(EMA, plain), p, 1 - Shared.EMA_DECAY.expr))
    return kernel.finish(spec.clipping.keep(), advances=spec.counted)


@lru_cache(maxsize=64)
def norm_program(gradient: Format, work: Storage, clipping: Clipping) -> Program:
    kernel = _Pass(work)
    g = kernel.read(Source.GRADIENT, gradient)
    for slot, value in clipping.squared(g, double=work is Storage.FLOAT64).items():
        kernel.sum_squares(slot, value)
    return kernel.finish()


@lru_cache(maxsize=64)
def conversion_program(source: Format, target: Format) -> Program:
    """Reads the parts of `source` and stores those of `target`, rounded to nearest."""
    kernel = _Pass(Storage.FLOAT32)
    kernel.write("target", target, kernel.read("source", source))
    return kernel.finish()
