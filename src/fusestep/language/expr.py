"""Symbolic values. Arithmetic on an `Expr` records the operation instead of doing it."""

from __future__ import annotations

import functools
import numbers
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn, TypeAlias
from weakref import WeakValueDictionary

from fusestep.language import tracing
from fusestep.language.kinds import AXES, Field, FieldKind, Kind, Op, Per


class RuleError(TypeError):
    """A rule does something that the language cannot express."""


USE_OPS = (
    "use arithmetic and fusestep.ops (abs, sign, floor, sqrt, rsqrt, exp, log, tanh, atan2, minimum, maximum, clamp, "
    "lerp, where, sum, mean, norm, amax, orthogonalize), or put torch code in a @fusestep.matrix_op"
)
_ELEMENTWISE = "a rule sees one element at a time, so it cannot index or iterate, and reduces only with fusestep.ops"
_MAX_UNROLLED_POWER = 64


class Expr:
    """One element of a tensor, or one number, while a rule is being traced.

    Equal expressions are one object, so they can be the keys of a dict, and nothing is computed twice.
    """

    __slots__ = ("__weakref__", "args", "kind", "op", "per", "value")
    __array_ufunc__ = None  # makes `numpy_scalar * expr` come here
    __hash__ = object.__hash__

    op: Op
    kind: Kind
    per: Per
    args: tuple[Expr, ...]
    value: Any  # of a constant; or which input it is; or the operation's own settings

    def __new__(cls, op: Op, kind: Kind, per: Per, args: tuple[Expr, ...] = (), value: Any = None) -> Expr:
        expr = super().__new__(cls)
        expr.op, expr.kind, expr.per, expr.args, expr.value = op, kind, per, args, value
        # repr keeps 0.0 and -0.0 apart, and NaN equal to itself.
        return _existing.setdefault((op, kind, per, *map(id, args), repr(value)), expr)

    @property
    def ndim(self) -> int:
        """The number of dimensions of the whole parameter."""
        trace = tracing.current()
        trace.asked_ndim = True
        return trace.ndim

    def numel(self) -> Expr:
        """Returns the number of elements of the whole parameter."""
        return count_along(AXES)

    def __add__(self, other: Value) -> Expr:
        return arithmetic(Op.ADD, self, other)

    def __radd__(self, other: Value) -> Expr:
        return arithmetic(Op.ADD, other, self)

    def __sub__(self, other: Value) -> Expr:
        return arithmetic(Op.SUB, self, other)

    def __rsub__(self, other: Value) -> Expr:
        return arithmetic(Op.SUB, other, self)

    def __mul__(self, other: Value) -> Expr:
        return arithmetic(Op.MUL, self, other)

    def __rmul__(self, other: Value) -> Expr:
        return arithmetic(Op.MUL, other, self)

    def __truediv__(self, other: Value) -> Expr:
        return arithmetic(Op.DIV, self, other)

    def __rtruediv__(self, other: Value) -> Expr:
        return arithmetic(Op.DIV, other, self)

    def __mod__(self, other: Value) -> Expr:
        return self - other * apply(Op.FLOOR, Kind.REAL, self / other)

    def __rmod__(self, other: Value) -> Expr:
        return real(other) % self

    def __pow__(self, other: Value) -> Expr:
        return _power(real(self), other)

    def __rpow__(self, other: Value) -> Expr:
        return _power(real(other), self)

    def __neg__(self) -> Expr:
        return self * -1

    def __pos__(self) -> Expr:
        return self

    def __abs__(self) -> Expr:
        return apply(Op.ABS, Kind.REAL, real(self))

    def __lt__(self, other: Value) -> Expr:
        return apply(Op.LT, Kind.BOOL, *_alike(self, other))

    def __le__(self, other: Value) -> Expr:
        return apply(Op.LE, Kind.BOOL, *_alike(self, other))

    def __gt__(self, other: Value) -> Expr:
        return apply(Op.LT, Kind.BOOL, *_alike(other, self))

    def __ge__(self, other: Value) -> Expr:
        return apply(Op.LE, Kind.BOOL, *_alike(other, self))

    def __eq__(self, other: Value) -> Expr:  # type: ignore[override]
        return apply(Op.EQ, Kind.BOOL, *_alike(self, other))

    def __ne__(self, other: Value) -> Expr:  # type: ignore[override]
        return ~(self == other)

    def __and__(self, other: Value) -> Expr:
        return self._bitwise(Op.AND, other)

    def __or__(self, other: Value) -> Expr:
        return self._bitwise(Op.OR, other)

    def __xor__(self, other: Value) -> Expr:
        return self._bitwise(Op.XOR, other)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __invert__(self) -> Expr:
        return self ^ (True if self.kind is Kind.BOOL else -1)

    def __lshift__(self, count: int) -> Expr:
        return self._bitwise(Op.SHL, count)

    def __rshift__(self, count: int) -> Expr:
        """Shifts zeros in, whatever the sign."""
        return self._bitwise(Op.SHR, count)

    def _bitwise(self, op: Op, other: Value) -> Expr:
        operand = other if isinstance(other, Expr) else constant(other, self.kind)
        if self.kind is Kind.REAL or operand.kind is not self.kind:
            raise RuleError("&, |, ^ and ~ combine comparisons: put each in brackets, as in (a > 0) & (b > 0)")
        return apply(op, self.kind, self, operand)

    def __bool__(self) -> NoReturn:
        raise RuleError(
            "a rule cannot branch on a tensor or a number (if, and, or, not, min, max), because their values are "
            "not known when the kernel is built. Write fusestep.ops.where(condition, a, b), or pass a bool keyword"
        )

    def __float__(self) -> NoReturn:
        raise RuleError(f"this value is not known when the kernel is built, so float() and math.* fail: {USE_OPS}")

    __int__ = __index__ = __float__

    def __getitem__(self, _: object) -> NoReturn:
        raise RuleError(_ELEMENTWISE)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"values in a rule have no .{name}: {USE_OPS}; {_ELEMENTWISE}")

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        raise RuleError(f"torch.{getattr(function, '__name__', function)} cannot run inside a rule: {USE_OPS}")


Value: TypeAlias = Expr | float
_existing: WeakValueDictionary[tuple[Any, ...], Expr] = WeakValueDictionary()


def walk(outputs: Iterable[Expr], stop_at: Callable[[Expr], bool] = lambda _: False) -> list[Expr]:
    """Lists all that the outputs depend on, arguments first. It does not recurse: a rule may be any length."""
    ordered: dict[Expr, None] = {}
    stack = [(output, False) for output in outputs][::-1]
    while stack:
        expr, arguments_done = stack.pop()
        if arguments_done or stop_at(expr):
            ordered[expr] = None
        elif expr not in ordered:
            stack += [(expr, True), *((arg, False) for arg in reversed(expr.args))]
    return list(ordered)


def rewrite(
    outputs: Iterable[Expr], replace: Callable[[Expr], Expr] = lambda expr: expr, known: Mapping[Expr, Expr] = {}
) -> list[Expr]:
    """Rebuilds the outputs, with `known` values in place of its keys. `replace` sees every other rebuilt expression."""
    outputs = list(outputs)
    new = dict(known)
    for expr in walk(outputs, known.__contains__):
        if expr not in known:
            new[expr] = replace(Expr(expr.op, expr.kind, expr.per, tuple(new[arg] for arg in expr.args), expr.value))
    return [new[output] for output in outputs]


def constant(value: object, kind: Kind) -> Expr:
    if value is None:
        raise RuleError(
            "a value is None. A state is None when its `when` is off, or when it is per row, column or matrix and the "
            "parameter has fewer than two dimensions. A keyword may also be None. Guard it with `is not None`"
        )
    if isinstance(value, str):
        raise RuleError(f"expected a number, got the string {value!r}. YAML reads 1e-4 as one: write 1.0e-4 there")
    if not isinstance(value, numbers.Real):
        raise RuleError(
            f"expected a number or one of the rule's arguments, got {type(value).__name__}. "
            "A rule cannot use outside tensors: pass numbers as keywords and keep tensors as state"
        )
    number = float(value)
    if kind is Kind.INT:
        number = (int(number) + 2**31) % 2**32 - 2**31
    elif kind is Kind.BOOL:
        number = bool(number)
    return Expr(Op.CONST, kind, Per.CONSTANT, value=number)


def apply(op: Op, kind: Kind, *args: Expr) -> Expr:
    """Records an operation. Its result varies along every axis that an argument does."""
    pers = {Per.ALL, *(arg.per for arg in args)}
    return Expr(op, kind, Per.ELEMENT if {Per.ROW, Per.COLUMN} <= pers else max(pers), args)


def read_field(field: Field, kind: Kind = Kind.INT) -> Expr:
    """Returns the field's value. As an INT it has only its low 32 bits."""
    return Expr(Op.FIELD, kind, Per.TENSOR, value=field)


def count_along(axes: Iterable[str]) -> Expr:
    """Returns the product of the whole parameter's sizes along these axes."""
    return functools.reduce(operator.mul, (read_field(Field(FieldKind.SIZE, axis), Kind.REAL) for axis in axes))


def real(value: Value) -> Expr:
    """Makes a constant of a number, and 1 or 0 of a comparison."""
    if not isinstance(value, Expr):
        return constant(value, Kind.REAL)
    return select(value, 1.0, 0.0) if value.kind is Kind.BOOL else value


def arithmetic(op: Op, a: Value, b: Value) -> Expr:
    a, b = _alike(a, b)
    return apply(op, a.kind, a, b)


def select(condition: Expr, a: Value, b: Value) -> Expr:
    a, b = _alike(a, b)
    return apply(Op.WHERE, a.kind, condition, a, b)


def _alike(a: Value, b: Value) -> tuple[Expr, Expr]:
    """Returns both as integers if either is one, and otherwise as reals."""
    if any(isinstance(x, Expr) and x.kind is Kind.INT for x in (a, b)):
        a, b = (x if isinstance(x, Expr) else constant(x, Kind.INT) for x in (a, b))
        assert a.kind is b.kind
        return a, b
    return real(a), real(b)


def _power(base: Expr, exponent: Value) -> Expr:
    if isinstance(exponent, numbers.Real):
        if exponent < 0:
            return 1 / _power(base, -float(exponent))
        if exponent == 0.5:
            return apply(Op.SQRT, Kind.REAL, base)
        if exponent in range(1, _MAX_UNROLLED_POWER):
            half, odd = divmod(int(float(exponent)), 2)
            if half == 0:
                return base
            factor = _power(base, half)
            return factor * factor * base if odd else factor * factor
    power = real(exponent)
    size = apply(Op.EXP, Kind.REAL, power * apply(Op.LOG, Kind.REAL, abs(base)))
    parity = power - 2 * apply(Op.FLOOR, Kind.REAL, power / 2)
    sign = select(parity == 0, 1, select(parity == 1, -1, float("nan")))
    return select(power == 0, 1, select(base < 0, sign * size, size))
