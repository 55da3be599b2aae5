"""Which buffers a parameter's state has, and in which other formats the same values may be found."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache, lru_cache
from typing import Any

import torch

from fusestep.formats import LOADED_WEIGHT_FORMATS, STATE_FORMATS, WEIGHT_FORMATS
from fusestep.formats.base import COUNT, FP32, FP64, Format, Plain
from fusestep.formats.halves import Half
from fusestep.formats.rounded import Rounded
from fusestep.language.inputs import STEP, Buffer, Name, Role
from fusestep.language.kinds import PER_WORDS, Per
from fusestep.language.rule import Rule, State
from fusestep.options import OPTION_STATES
from fusestep.options.transform import Transform
from fusestep.state.layout import PLAIN_FORMATS, Layout, stored_shape

Entry = dict[str, Any]
"""One parameter's state: `optimizer.state[p]`."""

HIDDEN_FORMATS = tuple(filter(None, (make(Half.BF16).hidden for make in LOADED_WEIGHT_FORMATS)))


@cache
def buffers_by_key(name: Name, stored_as: Format) -> dict[str, Buffer]:
    return {buffer.key: buffer for buffer in stored_as.buffers(name) if isinstance(buffer.key, str)}


HIDDEN_KEYS = {key for each in HIDDEN_FORMATS for key in buffers_by_key(Role.WEIGHT, each)}


def is_encoded(stored_as: Format) -> bool:
    return bool(stored_as.buffers("")[0].suffix)


def uses_blocks(stored_as: Format) -> bool:
    return any(buffer.per is Per.BLOCK for buffer in stored_as.buffers(""))


def encodings(nonnegative: bool) -> list[Format]:
    return [each for choices in STATE_FORMATS.values() for each in choices(nonnegative) if is_encoded(each)]


def plain_format(rule: Rule, state: State, numbers: Plain = FP32) -> Plain:
    per = PER_WORDS[state.per]
    return Plain(numbers.storage, per, rule.keepdim or per is Per.ELEMENT)


@lru_cache(maxsize=256)
def known_formats(rule: Rule) -> dict[Name, tuple[Format, ...]]:
    """Lists the formats of each value that a state can hold. fp32 is first, and stands for any plain numbers."""
    known: dict[Name, tuple[Format, ...]] = {STEP: (COUNT,)}
    for state in rule.own_states:
        encoded = encodings(state.nonnegative) if state.per == "element" else []
        known[state.name] = (plain_format(rule, state), *encoded)
    known[Role.WEIGHT] = HIDDEN_FORMATS
    return known | {name: (plain_format(rule, state),) for name, state in OPTION_STATES.items()}


@lru_cache(maxsize=256)
def known_buffers(rule: Rule) -> dict[str, Buffer]:
    """Lists our buffers by key. Any other key in the state is someone else's."""
    pairs = ((name, each) for name, formats in known_formats(rule).items() for each in formats)
    return {key: buffer for pair in pairs for key, buffer in buffers_by_key(*pair).items()}


def weight_copies(rule: Rule) -> set[str]:
    """Returns the keys of the states, the rule's and the options', that start as a copy of the weights."""
    return {state.name for state in (*rule.own_states, *OPTION_STATES.values()) if state.weights}


def find_format(entry: Mapping[str, Any], rule: Rule, name: Name) -> Format | None:
    """Returns the format in which the entry holds a value. Plain numbers win, so that a user can assign them."""
    if entry:
        for stored_as in known_formats(rule)[name]:
            if all(entry.get(key) is not None for key in buffers_by_key(name, stored_as)):
                return stored_as
    return None


def without_outdated(entry: Mapping[str, Any], rule: Rule, shape: tuple[int, ...]) -> Entry:
    """Leaves out what code that was written for torch.optim does not know to edit along with the rest.

    That is the codes of a state to which plain numbers were assigned, and the hidden bits and the options' state of a
    parameter that was resized.
    """

    def is_outdated(key: str, value: Any) -> bool:
        if (buffer := known_buffers(rule).get(key)) is None:
            return False
        if buffer.name is Role.WEIGHT or buffer.name in OPTION_STATES:
            return isinstance(value, torch.Tensor) and value.shape != stored_shape(buffer, shape) and value.dim() > 0
        return bool(buffer.suffix) and entry.get(str(buffer.name)) is not None

    return {key: value for key, value in entry.items() if not is_outdated(key, value)}


class Schema:
    """The format of the weights and of each value in use."""

    def __init__(self, rule: Rule, formats: tuple[tuple[Name, Format], ...]) -> None:
        self.rule, self.formats = rule, dict(formats)
        self.plain = FP64 if self.formats[Role.WEIGHT] == FP64 else FP32
        self.noisy = any(each.noisy for each in self.formats.values())
        self.buffers = {key: buffer for pair in formats for key, buffer in buffers_by_key(*pair).items()}
        states = (state for state in (*rule.own_states, *OPTION_STATES.values()) if state.name in self.formats)
        self.may_start_nonzero = [state for state in states if state.weights or state.init != 0]
        # If the state has one of these too, the kernel's own buffers may be out of date.
        known = known_buffers(rule).items()
        self.other_format_keys = tuple(key for key, b in known if b.name in self.formats and key not in self.buffers)

    def describes(self, entry: Mapping[str, Any], layout: Layout) -> bool:
        """Tells whether kernels can use the entry as it is."""
        if not all(layout.holds(entry.get(key), buffer) for key, buffer in self.buffers.items()):
            return False
        return len(entry) == len(self.buffers) or entry.keys().isdisjoint(self.other_format_keys)


schema_of = lru_cache(maxsize=1024)(Schema)


@lru_cache(maxsize=1024)
def choose_schema(
    rule: Rule,
    in_use: tuple[bool, ...],
    wide: tuple[str, ...],
    counted: bool,
    transforms: tuple[Transform, ...],
    weight_format: str,
    state_format: str,
    dtype: torch.dtype,
    has_blocks: bool,
) -> Schema:
    """Returns the formats that the options give a parameter. fp64 and complex ones keep all their bits."""
    weights = PLAIN_FORMATS[dtype]
    plain = FP64 if weights == FP64 else FP32
    formats: dict[Name, Format] = {}
    for state, used in zip(rule.states, in_use, strict=True):
        if not used or state.per == "all":
            continue
        is_wide = plain is FP64 or dtype.is_complex or state.name in wide or state.weights or state.per != "element"
        choices = (plain_format(rule, state, plain),) if is_wide else STATE_FORMATS[state_format](state.nonnegative)
        takes_blocks = has_blocks and state.name not in rule.needs_16_bits
        formats[state.name] = next(each for each in choices if takes_blocks or not uses_blocks(each))
    formats[Role.WEIGHT] = WEIGHT_FORMATS[weight_format](weights.half) if isinstance(weights, Rounded) else weights
    for transform in transforms:
        formats |= {state.name: plain_format(rule, state, plain) for state in transform.states}
    if counted or any(each.noisy for each in formats.values()):
        formats = {STEP: COUNT, **formats}
    return schema_of(rule, tuple(formats.items()))
