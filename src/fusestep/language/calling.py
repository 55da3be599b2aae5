"""Calls a rule's function on symbolic values, and reports its mistakes at the author's line."""

from __future__ import annotations

import numbers
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fusestep.language.expr import USE_OPS, Expr, RuleError, real, walk
from fusestep.language.inputs import STEP
from fusestep.language.kinds import PER_WORDS, Op, Per
from fusestep.language.rule import Rule

_LANGUAGE = str(Path(__file__).parent), str(Path(__file__).parent.with_name("ops.py"))


def call_rule(
    rule: Rule, p: Expr, g: Expr, states: Sequence[Expr | None], keywords: Mapping[str, Any]
) -> tuple[Expr, list[Expr | None]]:
    """Returns the new parameter and the new states. A state that is None stays None."""
    try:
        result = rule.function(p, g, *states, **keywords)
    except (TypeError, AttributeError, ValueError, NameError, IndexError) as error:
        hint = "" if isinstance(error, RuleError | AttributeError) else f". In a rule, {USE_OPS}"
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not _is_library(frame.filename)]
        raise rule.error(f"{error}{hint}", frames[-1] if frames else None) from None
    results = list(result) if isinstance(result, tuple | list) else [result]
    wanted = ["the new parameter", *(repr(state.name) for state in rule.states)]
    if len(results) != len(wanted):
        raise rule.error(f"it returns {len(results)} value(s), but must return {len(wanted)}: {', '.join(wanted)}")
    for name, old, new in zip(wanted, [p, *states], results, strict=True):
        if old is not None and not isinstance(new, Expr | numbers.Real):
            raise rule.error(f"it returns {type(new).__name__} for {name}: return the new value")
    new_states = [None if old is None else real(new) for old, new in zip(states, results[1:], strict=True)]
    for state, new in zip(rule.states, new_states, strict=True):
        if new is not None and _varies_beyond(new, PER_WORDS[state.per]):
            raise rule.error(
                f"it returns a value for each {new.per.name.lower()} for {state.name!r}, which has "
                f"per={state.per!r}: reduce it, as with ops.mean(x, per={state.per!r})"
            )
    return real(results[0]), new_states


def _varies_beyond(x: Expr, per: Per) -> bool:
    """Tells whether `x` has more values than a state with this `per` can hold."""
    if x.per.axes_beyond(per):
        return True
    if per is not Per.ALL:
        return False
    # Keywords and the count may differ between parameters too, and then the first parameter's are used.
    parts = walk([x], lambda expr: expr.per <= Per.ALL)
    return any(expr.per > Per.ALL and expr.op in (Op.STORED, Op.FIELD) and expr.value != STEP for expr in parts)


def _is_library(filename: str) -> bool:
    nearest_folders = Path(filename).parts[-4:-1]
    return filename.startswith(_LANGUAGE) or "torch" in nearest_folders or "numpy" in nearest_folders
