"""How an option changes the step of any rule."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from fusestep.language.inputs import option
from fusestep.language.rule import Range, State
from fusestep.language.update import GRADIENT, Update
from fusestep.options.arguments import check_range

UNSCALE = 1 / (option("grad_scale") * option("amp_scale"))


@dataclass(frozen=True, kw_only=True)
class OptionState(State):
    """A state that an option keeps for each parameter. It is never narrowed.

    Where a checkpoint lacks it, or it no longer has its parameter's shape, it starts afresh at the next step.
    """

    option: str  # that switches it on
    meaning: str  # for messages, such as "average"
    of: str  # such as "the weights"


@dataclass(frozen=True)
class Transform:
    """A function from an update to an update. It declares its state and its numbers, as a rule does."""

    states: ClassVar[tuple[OptionState, ...]] = ()
    numbers: ClassVar[Mapping[str, Range]] = {}  # the options that it reads on every step
    zero_is_off: ClassVar[bool] = False  # for those numbers
    visits_all_rows: ClassVar[bool] = False  # even those that a sparse gradient leaves out

    @classmethod
    def chosen_by(cls, options: Mapping[str, Any]) -> Transform | None:
        """Makes the transform that these options ask for, if they ask for one."""
        raise NotImplementedError

    @classmethod
    def check_number(cls, name: str, value: Any) -> None:
        check_range(name, value, cls.numbers[name])

    def __call__(self, update: Update) -> Update:
        raise NotImplementedError


class Maximize(Transform):
    def __call__(self, update: Update) -> Update:
        return update.with_gradient(-GRADIENT)
