"""Declares update rules: their function, their state, and the ranges of their hyperparameters."""

from __future__ import annotations

import inspect
import math
import numbers
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from importlib import import_module
from operator import attrgetter
from typing import Any

from fusestep.language.expr import RuleError
from fusestep.language.inputs import STEP
from fusestep.language.kinds import PER_WORDS, VECTORS

_PARAM_KEYS = ("params", "param_names")
_GROUP_KEYS = (*_PARAM_KEYS, "maximize", "initial_lr")
ENCODED_KEY = re.compile(r"_v\d+$")  # in any version of the formats


@dataclass(frozen=True)
class State:
    """A tensor that a rule keeps for each parameter, or that a matrix op keeps for each matrix.

    Args:
        name: its key in the optimizer's state.
        init: its first value, or the name of the keyword that holds it.
        when: the name of a keyword, or a function of the parameter's shape. The state exists only if that is true or
            not zero; otherwise the rule gets `None`.
        nonnegative: promises that it is never negative, so that a narrow format can spend the sign bit.
        per: what it has one value for: "element", "row", "column", "matrix", "tensor" or "all". Only the first is
            ever narrowed. A state for "all" is kept in each group that has the rule, under its name.
        weights: it starts as a copy of the parameter, and is never narrowed.
        shape: only for a matrix op: a function of a matrix's rows and columns. By default it has the matrix's shape.
            Such a state has no `when`, `per` or `weights`, and its `init` may also be a function of its shape.
    """

    name: str
    init: float | str | Callable[..., Any] = 0.0
    when: str | Callable[[tuple[int, ...]], bool] | None = None
    nonnegative: bool = False
    _: KW_ONLY
    per: str = "element"
    weights: bool = False
    shape: Callable[..., Any] | None = None


def states_of(declared: Iterable[str | State], decorator: str) -> list[State]:
    """Returns the states that the decorator of this name was given, as names or as `State`s."""
    if callable(declared):
        raise RuleError(f"write @fusestep.{decorator}() with brackets, or @fusestep.{decorator}(state=[...])")
    if isinstance(declared, str | State):
        raise RuleError(f"state is a list: write state=[{declared!r}]")
    return [item if isinstance(item, State) else State(item) for item in declared]


def name_problem(state: State, states: Sequence[State]) -> str | None:
    if not isinstance(state.name, str) or not state.name:
        return f"a state is a name or a fusestep.State, not {state.name!r}"
    if state.name == STEP or ENCODED_KEY.search(state.name) or [each.name for each in states].count(state.name) > 1:
        return (
            f"the state name {state.name!r} is taken: names must differ from each other, from 'step', "
            "and from encoded keys, which end like '_v1'"
        )
    return None


def place_of(function: Callable[..., Any]) -> str:
    """Returns the file and line where it is defined."""
    code = getattr(function, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else "unknown file"


def shape_has_state(state: State, shape: tuple[int, ...]) -> bool:
    """Tells whether a parameter of this shape has the state, unless a keyword switches it off."""
    if len(shape) < 2 and PER_WORDS[state.per] in VECTORS:
        return False
    try:
        return not callable(state.when) or bool(state.when(shape))
    except (IndexError, TypeError, ValueError) as error:
        raise RuleError(
            f"the `when` of state {state.name!r} must take any shape, but fails on {shape}: {error}"
        ) from error


def is_vector(shape: tuple[int, ...]) -> bool:
    return len(shape) < 2


@dataclass(frozen=True)
class Range:
    """The values that a hyperparameter may have: from `low` up to, but not including, `high`."""

    low: float = 0
    high: float = math.inf
    closed: bool = False  # `high` will do too
    optional: bool = False  # and so will None

    def __contains__(self, value: float) -> bool:
        return self.low <= value < self.high or (self.closed and value == self.high)

    def __str__(self) -> str:
        if self.closed:
            return f"from {self.low} to {self.high}"
        if self.low == ANY.low and self.high == math.inf:
            return "finite"
        lower = "above 0" if self.low == POSITIVE.low else f"at least {self.low}"
        return f"finite and {lower}" if self.high == math.inf else f"{lower} and below {self.high}"


NONNEGATIVE = Range()
FRACTION = Range(high=1)
ANY = Range(-sys.float_info.max)
POSITIVE = Range(sys.float_info.min)
Group = Mapping[str, Any]


@dataclass(eq=False, repr=False)
class Rule:
    """An update rule, as `fusestep.rule` returns it. Only built-in algorithms set the keyword fields."""

    function: Callable[..., Any]
    states: Sequence[State]
    _: KW_ONLY
    ranges: Mapping[str, Range | tuple[Range, ...]] = field(default_factory=lambda: {"lr": NONNEGATIVE})
    constants: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict)
    """Keywords that specialise the kernel, each with a function that checks a value and makes it hashable."""
    check: Callable[[Group], None] = lambda group: None
    """Refuses hyperparameters that are valid alone but not together."""
    check_new_group: Callable[[Group, int], None] = lambda group, index: None
    """Refuses parameters that it cannot update."""
    variant: Callable[[Group], Rule | None] = lambda group: None
    """Another rule, if the group's keys call for one."""
    inherits: Callable[[Group], dict[str, Any]] | None = None
    """The defaults of a group that names it, from those of an optimizer that has another rule."""
    check_step: Callable[[Group], None] | None = None
    """Refuses a step that this group is not ready for."""
    counted: bool | Callable[[Group], bool] = False
    """Whether the state has a `step`. With a function, the rule uses it only to tell the first step from the rest."""
    ignores_zeros: Callable[[Group], bool] | None = None
    """Whether a zero gradient leaves an element as it is. Without this, sparse gradients are refused."""
    needs_sparse: bool = False
    flattens: Callable[[Group], bool] = lambda group: False
    """Whether a tensor is one matrix of its first dimension by the rest, and not a matrix in each last two."""
    keepdim: bool = True
    """Whether row and column states have a dimension of size 1 in the place of the other."""
    keeps_wide: Callable[[Group], tuple[str, ...]] = lambda group: ()
    """The states that stay in fp32 whatever `state_format` is."""
    needs_16_bits: tuple[str, ...] = ()
    """The states that are kept in bf16 in the place of int8, whose rounding noise would add up to a bias."""
    lacks: Mapping[str, Any] = field(default_factory=dict)
    """Keywords of the original implementation that are left out, each with the value at which it does nothing."""
    imports_group: Callable[[Group], Group] = lambda group: group
    imports_entry: Callable[[dict[str, Any], tuple[int, ...]], dict[str, Any]] = lambda entry, shape: entry
    """These two bring the original implementation's checkpoint into our form, and leave ours as it is."""
    built_in: bool = False

    def __post_init__(self) -> None:
        self.states = tuple(self.states)
        self.name: str = getattr(self.function, "__name__", type(self.function).__name__)
        self.place = place_of(self.function)
        self.__doc__ = self.function.__doc__
        parameters = list(inspect.signature(self.function).parameters.values())
        named = {p.name: p for p in parameters if p.kind is p.KEYWORD_ONLY}
        self.uses_step = STEP in named
        self.counted = self.counted or self.uses_step
        self.keywords = tuple(name for name in named if name != STEP)
        self.defaults = {name: p.default for name, p in named.items() if name != STEP and p.default is not p.empty}
        self.switches = {name for name, p in named.items() if p.annotation in (bool, "bool") or type(p.default) is bool}
        self._check_declaration(parameters, len(parameters) - len(named))
        self.own_states = [state for state in self.states if state.per != "all"]  # which each parameter has
        self.shared_states = [state for state in self.states if state.per == "all"]

    def _check_declaration(self, parameters: list[inspect.Parameter], positional: int) -> None:
        if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
            raise self.error("name every argument instead of using *args or **kwargs")
        if positional != 2 + len(self.states):
            raise self.error(
                f"it declares {len(self.states)} state tensor(s), so it must take {2 + len(self.states)} positional "
                f"arguments, not {positional}: the parameter, the gradient and the state, then `*` and the keywords"
            )
        if "lr" not in self.keywords:
            raise self.error("it must take the keyword `lr`, which schedulers set: write `*, lr`")
        if reserved := set(self.keywords).intersection(_PARAM_KEYS):
            raise self.error(f"param_groups already uses the key {reserved.pop()!r}: rename that keyword")
        for state in self.states:
            self._check_state(state)

    def _check_state(self, state: State) -> None:
        if problem := name_problem(state, self.states):
            raise self.error(problem)
        if state.shape is not None:
            raise self.error(f"state {state.name!r} has a shape of its own: declare it in a @fusestep.matrix_op")
        when = None if callable(state.when) else state.when
        init = None if isinstance(state.init, numbers.Real) else state.init
        for keyword in (when, init):
            if keyword is not None and keyword not in self.keywords:
                raise self.error(f"state {state.name!r} refers to {keyword!r}, which is not one of its keywords")
        if not isinstance(state.per, str) or state.per not in PER_WORDS:
            raise self.error(f"state {state.name!r} has per={state.per!r}: use one of {[*PER_WORDS]}")
        if state.weights and (state.per != "element" or state.init != 0):
            raise self.error(f"state {state.name!r} starts as a copy of the weights, so leave out `per` and `init`")
        if state.per == "all" and (state.when is not None or state.name in (*self.keywords, *_GROUP_KEYS)):
            raise self.error(
                f"state {state.name!r} is kept in every parameter group, so it can have no `when`, and its name must "
                "differ from the groups' other keys"
            )

    def inherited(self, given: Group) -> dict[str, Any]:
        """Returns its own defaults, with those of the given hyperparameters that it takes."""
        return self.defaults | {name: given[name] for name in (*self.keywords, "maximize") if name in given}

    def always_needed(self, shape: tuple[int, ...]) -> list[str]:
        """Returns the states that a parameter of this shape has whatever the keywords."""
        return [
            state.name for state in self.own_states if not isinstance(state.when, str) and shape_has_state(state, shape)
        ]

    def first_value(self, group: Group, state: State) -> Any:
        """Returns the number that a state starts at, which is a tensor if it comes from a keyword that is one."""
        return self.keyword(group, state.init) if isinstance(state.init, str) else state.init

    @property
    def keeps_count(self) -> bool:
        """Whether `step` is part of the algorithm's state whatever the options."""
        return self.counted is True

    def keyword(self, group: Group, name: str) -> Any:
        if name in group:
            return group[name]
        if name in self.defaults:
            return self.defaults[name]
        raise TypeError(f"rule {self.name} ({self.place}) needs the hyperparameter {name!r}: pass {name}=...")

    def error(self, cause: str, frame: traceback.FrameSummary | None = None) -> RuleError:
        if frame is None:
            return RuleError(f"rule {self.name} ({self.place}): {cause}")
        return RuleError(f"rule {self.name} ({frame.filename}:{frame.lineno}): {cause}\n    {frame.line}")

    def __reduce__(self) -> tuple[Any, ...]:
        # Used as a decorator, the rule takes its function's name, and pickle could not find the function.
        address = (self.function.__module__, getattr(self.function, "__qualname__", ""))
        try:
            if _find(*address) is self:
                return _find, address
        except (AttributeError, ImportError):
            pass
        return Rule, (self.function, self.states)

    def __deepcopy__(self, _: object) -> Rule:
        return self

    def __repr__(self) -> str:
        return f"<fusestep rule {self.name}>"


def _find(module: str, qualified_name: str) -> Any:
    return attrgetter(qualified_name)(import_module(module))


def rule(state: Iterable[str | State] = ()) -> Callable[[Callable[..., Any]], Rule]:
    """Declares an update, for `fusestep.Fused`.

    The function takes the parameter, the gradient and the state in order, then keywords, of which `lr` must be one.
    It returns the new parameter, then the new state. A keyword `step` gets the parameter's count, starting at 1.
    Numbers are run-time inputs. Bools and strings specialise the kernel, so the function may branch on them.
    """
    states = states_of(state, "rule")
    return lambda function: Rule(function, states)


def algorithm(
    state: Iterable[str | State], ranges: Mapping[str, Any] | None = None, **fields: Any
) -> Callable[[Callable[..., Any]], Rule]:
    """`rule` for a built-in algorithm, with `Rule`'s other fields. A number that `ranges` leaves out is at least 0."""

    def declare(function: Callable[..., Any]) -> Rule:
        plain = rule(state)(function)
        inputs = [name for name in plain.keywords if name not in {*plain.switches, *fields.get("constants", ())}]
        all_ranges = {**dict.fromkeys(inputs, NONNEGATIVE), **(ranges or {})}
        return Rule(function, plain.states, ranges=all_ranges, built_in=True, **fields)

    return declare
