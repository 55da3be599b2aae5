"""Update rules: their declaration, and tracing them with errors that point at the author's line."""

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
from pathlib import Path
from typing import Any

from fusestep.language.expr import PER_WORDS, USE_OPS, VECTORS, Expr, Op, Per, RuleError, real, walk
from fusestep.language.inputs import STEP

_LANGUAGE = str(Path(__file__).parent), str(Path(__file__).parent.with_name("ops.py"))
_GROUP_KEYS = ("params", "param_names", "maximize", "initial_lr")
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
    """Reads a decorator's argument."""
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
    code = getattr(function, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else "unknown file"


def suits(state: State, shape: tuple[int, ...]) -> bool:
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
        if self.high == math.inf:
            floor = {ANY.low: "", POSITIVE.low: " and above 0"}.get(self.low, f" and at least {self.low}")
            return f"finite{floor}"
        return f"{'above 0' if self.low == POSITIVE.low else f'at least {self.low}'} and below {self.high}"


NONNEGATIVE, FRACTION, ANY = Range(), Range(high=1), Range(-sys.float_info.max)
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
        function, self.states = self.function, tuple(self.states)
        self.name: str = getattr(function, "__name__", type(function).__name__)
        self.__doc__ = function.__doc__
        parameters = list(inspect.signature(function).parameters.values())
        named = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}
        self.uses_step = "step" in named
        self.counted = self.counted or self.uses_step
        self.keywords = tuple(name for name in named if name != "step")
        self.defaults = {name: named[name] for name in self.keywords if named[name] is not inspect.Parameter.empty}
        self.switches = {
            p.name
            for p in parameters
            if p.name in named and (p.annotation in (bool, "bool") or type(p.default) is bool)
        }
        self._check_declaration(parameters, len(parameters) - len(named))
        self.own_states = [state for state in self.states if state.per != "all"]  # which each parameter has
        self.shared_states = [state for state in self.states if state.per == "all"]

    def _check_declaration(self, parameters: list[inspect.Parameter], positional: int) -> None:
        if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
            raise self._error("name every argument instead of using *args or **kwargs")
        if positional != 2 + len(self.states):
            raise self._error(
                f"it declares {len(self.states)} state tensor(s), so it must take {2 + len(self.states)} positional "
                f"arguments, not {positional}: the parameter, the gradient and the state, then `*` and the keywords"
            )
        if "lr" not in self.keywords:
            raise self._error("it must take the keyword `lr`, which schedulers set: write `*, lr`")
        if reserved := {*_GROUP_KEYS[:2]} & set(self.keywords):
            raise self._error(f"param_groups already uses the key {reserved.pop()!r}: rename that keyword")
        for state in self.states:
            self._check_state(state)

    def _check_state(self, state: State) -> None:
        if problem := name_problem(state, self.states):
            raise self._error(problem)
        if state.shape is not None:
            raise self._error(f"state {state.name!r} has a shape of its own: declare it in a @fusestep.matrix_op")
        init = None if isinstance(state.init, numbers.Real) else state.init
        for keyword in (None if callable(state.when) else state.when, init):
            if keyword is not None and keyword not in self.keywords:
                raise self._error(f"state {state.name!r} refers to {keyword!r}, which is not one of its keywords")
        if not isinstance(state.per, str) or state.per not in PER_WORDS:
            raise self._error(f"state {state.name!r} has per={state.per!r}: use one of {[*PER_WORDS]}")
        if state.weights and (state.per != "element" or state.init != 0):
            raise self._error(f"state {state.name!r} starts as a copy of the weights, so leave out `per` and `init`")
        if state.per == "all" and (state.when is not None or state.name in (*self.keywords, *_GROUP_KEYS)):
            raise self._error(
                f"state {state.name!r} is kept in every parameter group, so it can have no `when`, and its name must "
                "differ from the groups' other keys"
            )

    def inherited(self, given: Group) -> dict[str, Any]:
        """Returns its own defaults, with those of the given hyperparameters that it takes."""
        return self.defaults | {name: given[name] for name in (*self.keywords, "maximize") if name in given}

    def always_needed(self, shape: tuple[int, ...]) -> list[str]:
        """Returns the states that a parameter of this shape has whatever the keywords."""
        return [state.name for state in self.own_states if not isinstance(state.when, str) and suits(state, shape)]

    def first_value(self, group: Group, state: State) -> Any:
        """Returns a number, or a keyword's tensor."""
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

    def trace(
        self, p: Expr, g: Expr, states: Sequence[Expr | None], keywords: Mapping[str, Any]
    ) -> tuple[Expr, list[Expr | None]]:
        """Returns the new parameter and the new states."""
        try:
            result = self.function(p, g, *states, **keywords)
        except (TypeError, AttributeError, ValueError, NameError, IndexError) as error:
            hint = "" if isinstance(error, RuleError | AttributeError) else f". In a rule, {USE_OPS}"
            frames = [f for f in traceback.extract_tb(error.__traceback__) if not _is_library(f.filename)]
            raise self._error(f"{error}{hint}", frames[-1] if frames else None) from None
        results = list(result) if isinstance(result, tuple | list) else [result]
        wanted = ["the new parameter", *(repr(state.name) for state in self.states)]
        if len(results) != len(wanted):
            raise self._error(f"it returns {len(results)} value(s), but must return {len(wanted)}: {', '.join(wanted)}")
        for name, old, new in zip(wanted, [p, *states], results, strict=True):
            if old is not None and not isinstance(new, Expr | numbers.Real):
                raise self._error(f"it returns {type(new).__name__} for {name}: return the new value")
        kept = [None if old is None else real(new) for old, new in zip(states, results[1:], strict=True)]
        for state, new in zip(self.states, kept, strict=True):
            if new is not None and _varies_beyond(new, PER_WORDS[state.per]):
                raise self._error(
                    f"it returns a value for each {new.per.name.lower()} for {state.name!r}, which has "
                    f"per={state.per!r}: reduce it, as with ops.mean(x, per={state.per!r})"
                )
        return real(results[0]), kept

    @property
    def place(self) -> str:
        return place_of(self.function)

    def _error(self, cause: str, frame: traceback.FrameSummary | None = None) -> RuleError:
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


def _varies_beyond(x: Expr, per: Per) -> bool:
    if x.per.axes_beyond(per) or per is not Per.ALL:
        return bool(x.per.axes_beyond(per))
    # Keywords and the count may differ between parameters too, and then the first parameter's are used.
    parts = walk([x], lambda expr: expr.per <= Per.ALL)
    return any(expr.per > Per.ALL and expr.op in (Op.STORED, Op.FIELD) and expr.value != STEP for expr in parts)


def _is_library(filename: str) -> bool:
    return filename.startswith(_LANGUAGE) or not {"torch", "numpy"}.isdisjoint(Path(filename).parts[-4:-1])


def _find(module: str, qualified_name: str) -> Any:
    found: Any = import_module(module)
    for name in qualified_name.split("."):
        found = getattr(found, name)
    return found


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
        return Rule(
            function,
            plain.states,
            ranges={**dict.fromkeys(inputs, NONNEGATIVE), **(ranges or {})},
            built_in=True,
            **fields,
        )

    return declare
