"""Operations on whole matrices, which a rule calls between its passes over elements."""

from __future__ import annotations

import inspect
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, NamedTuple

from fusestep.language import tracing
from fusestep.language.expr import Expr, RuleError, real
from fusestep.language.inputs import Constant
from fusestep.language.kinds import Kind, Op, Per
from fusestep.language.rule import State, name_problem, place_of, states_of


class MatrixOp:
    """One call of an operation, with all that is known of it before the step. Calls that are equal share a bucket."""

    matrices = 1  # arguments
    results = 1  # each takes the place of an argument
    takes_vectors = False  # as one row

    @property
    def states(self) -> Sequence[State]:
        return ()

    def dtypes(self, device_type: str, work: str) -> tuple[str, str]:
        """Returns the dtype of its arguments, and the equally wide one of its results."""
        return work, work

    def problem(self, rows: int, columns: int) -> str | None:
        """Returns the cause and the remedy if it cannot take such matrices."""
        return None

    def __call__(self, *arguments: Expr) -> Any:
        """Records it in the rule's graph. The arguments are its matrices, and then its numbers."""
        first = Expr(Op.MATRIX_OP, Kind.REAL, Per.ELEMENT, arguments, self)
        if self.results == 1:
            return first
        return first, *(later_result(first, index) for index in range(1, self.results))


def later_result(first: Expr, index: int) -> Expr:
    return Expr(Op.MATRIX_RESULT, Kind.REAL, Per.ELEMENT, (first,), index)


@dataclass(frozen=True, eq=False)
class Due:
    """A comparison under which some of an op's work is needed."""

    condition: Expr


def due(condition: Expr) -> Due:
    """Marks a comparison, such as `step % 10 == 1`, under which some of a matrix op's work is needed.

    Passed as a keyword, it arrives as a function `f(work, otherwise)`. That gives `work()` for the matrices where the
    comparison holds and `otherwise` for the rest, and does not call `work` where the host can tell that there are none.
    """
    if not isinstance(condition, Expr) or condition.kind is not Kind.BOOL:
        raise RuleError("ops.due takes a comparison, such as step % 10 == 1")
    return Due(condition)


class Operand(NamedTuple):
    """A keyword's value that each step computes."""

    index_in_numbers: int
    is_comparison: bool
    is_due: bool


@dataclass(frozen=True)
class FunctionOp(MatrixOp):
    """A call of a `MatrixFunction`."""

    declared: MatrixFunction
    keywords: tuple[tuple[str, Any], ...]  # each value is a Constant, an Operand, or a plain tuple of these

    def __post_init__(self) -> None:
        for name in ("matrices", "results", "takes_vectors"):
            object.__setattr__(self, name, getattr(self.declared, name))

    @property
    def states(self) -> Sequence[State]:
        return self.declared.states

    @cached_property
    def due_operands(self) -> tuple[int, ...]:
        operands = (value for _, value in self.keywords if isinstance(value, Operand))
        return tuple(operand.index_in_numbers for operand in operands if operand.is_due)

    @property
    def constants(self) -> dict[str, Any]:
        return {name: value.value for name, value in self.keywords if isinstance(value, Constant)}

    def keyword_values(self, value_of: Callable[[Operand], Any]) -> dict[str, Any]:
        """Returns the keywords as the function gets them, with `value_of` each operand in its place."""

        def bound(value: Any) -> Any:
            if isinstance(value, Constant):
                return value.value
            return value_of(value) if isinstance(value, Operand) else tuple(map(bound, value))

        return {name: bound(value) for name, value in self.keywords}

    def __str__(self) -> str:
        return f"the matrix op {self.declared.name}"


@dataclass(eq=False)
class MatrixFunction:
    """A matrix op, as `fusestep.matrix_op` returns it. Only built-in algorithms set the keyword fields.

    A built-in function takes the keywords `algebra` and `shape` from the runtime: see `linalg/algebra.py`. Its states'
    shapes are functions of that `shape` and of its constant keywords. It never writes to its state, and returns
    new state that has memory of its own. In return it is given no copies.
    """

    function: Callable[..., Any]
    states: Sequence[State]
    _: KW_ONLY
    built_in: bool = False
    results: int = 1
    takes_vectors: bool = False
    takes_all_batches: bool = False  # of a bucket: each argument but `algebra` is then a list, and so is each result
    in_half: tuple[str, ...] = ()  # the states that are kept in fp16, unless the parameter is fp64

    def __post_init__(self) -> None:
        self.name: str = getattr(self.function, "__name__", type(self.function).__name__)
        self.__doc__ = self.function.__doc__
        parameters = inspect.signature(self.function).parameters.values()
        if any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
            raise self.error("name every argument instead of using *args or **kwargs")
        self._defaults = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}
        self.matrices = len(parameters) - len(self._defaults) - len(self.states)
        if self.built_in:
            del self._defaults["algebra"], self._defaults["shape"]
        if self.matrices < 1:
            raise self.error(
                f"it declares {len(self.states)} state tensor(s), so it must take at least {1 + len(self.states)} "
                "positional arguments: the matrices and the state, then `*` and the keywords"
            )
        for state in self.states:
            self._check_state(state)

    def _check_state(self, state: State) -> None:
        if problem := name_problem(state, self.states):
            raise self.error(problem)
        if state.when is not None or state.per != "element" or state.weights:
            raise self.error(f"state {state.name!r} can have `shape` and `init`, but no `when`, `per` or `weights`")
        if state.shape is not None and not callable(state.shape):
            raise self.error(f"the shape of state {state.name!r} must be a function: shape=lambda rows, columns: ...")

    def error(self, cause: str) -> RuleError:
        return RuleError(f"matrix op {self.name} ({place_of(self.function)}): {cause}")

    def __call__(self, *matrices: Any, **keywords: Any) -> Any:
        if not tracing.is_active():
            raise self.error(f"it works only inside a rule. To run it on tensors, call {self.name}.function")
        if len(matrices) != self.matrices:
            raise self.error(
                f"it takes {self.matrices} positional argument(s), not {len(matrices)}. Pass its matrices, and give "
                "numbers as keywords. The optimizer passes its state"
            )
        if unknown := keywords.keys() - self._defaults.keys():
            raise self.error(f"it has no keyword {min(unknown)!r}: put its keywords after a `*`")
        computed: list[Expr] = []
        given = self._defaults | keywords
        op = FunctionOp(self, tuple((name, self._as_keyword(name, value, computed)) for name, value in given.items()))
        return op(*map(real, matrices), *computed)

    def _as_keyword(self, name: str, value: Any, computed: list[Expr]) -> Any:
        """Returns a Constant, an Operand or a tuple of these, and appends each operand's expression to `computed`."""
        if value is inspect.Parameter.empty:
            raise self.error(f"it needs the keyword {name!r}")
        if isinstance(value, Constant):
            return value
        if value is None or isinstance(value, bool | str):
            return Constant(value)
        if isinstance(value, tuple | list) and not any(isinstance(item, Due) for item in value):
            return tuple(self._as_keyword(name, item, computed) for item in value)
        number: Any = value.condition if isinstance(value, Due) else value
        if not isinstance(number, Expr | numbers.Real):
            raise self.error(f"{name} is a {type(value).__name__}: pass a number, a bool, a string or None")
        if isinstance(number, Expr) and number.per > Per.TENSOR:
            raise self.error(
                f"{name} has a value for each {number.per.name.lower()}, but a keyword has one for the parameter: "
                "make it a positional argument"
            )
        computed.append(real(number))  # type: ignore[arg-type]
        is_comparison = isinstance(number, Expr) and number.kind is Kind.BOOL
        return Operand(len(computed) - 1, is_comparison, is_due=isinstance(value, Due))

    def __repr__(self) -> str:
        return f"<fusestep matrix op {self.name} at {id(self):#x}>"  # graphs tell their nodes apart by this text


def matrix_op(state: Iterable[str | State] = ()) -> Callable[[Callable[..., Any]], MatrixFunction]:
    """Declares a function of whole matrices, in plain torch, that a rule can call.

    It takes batches of shape (batch, rows, columns), then its state in order, then keywords. It returns a result of
    the first argument's shape, then the new state. The rule passes the matrices and the keywords, and gets the result.
    A number arrives as a tensor of shape (batch, 1, 1), and a bool, a string or None as itself.
    """
    states = states_of(state, "matrix_op")
    return lambda function: MatrixFunction(function, states)


def state_problem(ops: Sequence[MatrixOp], taken: Iterable[str], keywords: Mapping[str, Any]) -> str | None:
    """Finds what is wrong with the states of one rule's ops. `taken` are the names of its other states."""
    names = set(taken)
    for op in ops:
        for state in op.states:
            if state.name in names:
                return (
                    f"{op} keeps the state {state.name!r}, and so does the rule, an option or another call. Give "
                    "each state a name of its own, and call an op that has state once"
                )
            if isinstance(state.init, str) and state.init not in keywords:
                return f"state {state.name!r} of {op} refers to {state.init!r}, which is not one of the rule's keywords"
            names.add(state.name)
    return None
