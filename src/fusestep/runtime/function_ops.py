"""Runs a matrix op that is a Python function. Its new state waits until the bucket writes its weights."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.backends.interface import Call
from fusestep.language.inputs import STEP
from fusestep.language.matrix_ops import FunctionOp, Operand
from fusestep.language.schedule import MatrixStage
from fusestep.linalg.algebra import algebra_for
from fusestep.runtime.batched_state import BatchedState
from fusestep.runtime.batches import batches_for
from fusestep.runtime.conditions import holds
from fusestep.runtime.hyperparameters import Hyperparameters
from fusestep.runtime.params import ParamInfo, Tensors
from fusestep.runtime.resources import Resources
from fusestep.runtime.scratch import Integers, Scratch
from fusestep.runtime.table import Table, pinned
from fusestep.sharding.matrices import Exchange

Outcomes = dict[int, bool | None]  # of a comparison, by row. None if the host cannot tell


def is_on_the_host(numbers: Tensor) -> bool:
    return numbers.is_cpu


def _choose(op: FunctionOp, outcomes: Collection[bool | None], mask: Tensor, work: Any, otherwise: Any) -> Any:
    """Is what an `ops.due` arrives as, once its first three arguments are bound."""
    if not callable(work):
        raise op.declared.error(
            "the first argument of a keyword from ops.due is a function, as in due(lambda: new, old)"
        )
    if set(outcomes) == {False}:
        return otherwise
    results = work()
    new, old = torch_compat.leaves(results), torch_compat.leaves(otherwise)
    if [getattr(each, "shape", None) for each in new] != [each.shape for each in old]:
        raise op.declared.error("the work of a keyword from ops.due must return tensors like its second argument")
    if set(outcomes) == {True}:
        return results
    chosen = (torch.where(mask.view(-1, *[1] * (a.dim() - 1)), a, b) for a, b in zip(new, old, strict=True))
    return torch_compat.mapped(lambda _: next(chosen), results)


class FunctionLaunch:
    def __init__(
        self,
        stage: MatrixStage,
        params: list[ParamInfo],
        table: Table,
        places: Sequence[int],
        scratch: Scratch,
        resources: Resources,
    ) -> None:
        """`places` are where the table has each of the op's numbers for the first row."""
        assert isinstance(stage.op, FunctionOp)
        self._op, self._conditions, self._params, self._table = stage.op, dict(stage.conditions), params, table
        self._places, self._resources = np.array(places), resources
        self._memories = [scratch.areas[buffer].tensor for buffer in stage.scratch]
        self._batches = batches_for(stage.op, params, scratch.areas[stage.scratch[0]].offsets)
        self._indices: dict[tuple[int, ...], Tensor] = {}  # of the numbers of each whole batch
        self._captured: list[Tensor] = []
        self._waiting: list[BatchedState] = []
        self._note_counts: Call | None = None
        if stage.op.states and (link := params[0].layout.link) is not None:
            resources.staging.ring(link)  # so that whoever reads the state waits for its copies

    def prepare(self, hyperparameters: Hyperparameters, capturing: bool) -> None:
        self._hyperparameters, self._capturing = hyperparameters, capturing

    def calls(self, tensors: Tensors) -> Iterable[Sequence[Call]]:
        return [[partial(self._run, tensors)]]

    @torch.no_grad()
    def _run(self, tensors: Tensors) -> None:
        self._waiting = []
        outcomes = self._outcomes(tensors, np.flatnonzero(self._table.gradients).tolist())
        arguments = [self._batches.gather(memory) for memory in self._memories]
        if isinstance(self._batches, Exchange) and not self._op.declared.built_in:
            with self._batches.failing_together(self._op):
                self._run_batches(tensors, arguments, outcomes)
        else:
            self._run_batches(tensors, arguments, outcomes)
        for batches, memory in zip(arguments[: self._op.results], self._memories, strict=False):
            self._batches.scatter(batches, memory)

    def _run_batches(self, tensors: Tensors, arguments: list[list[Tensor]], outcomes: dict[int, Outcomes]) -> None:
        applies = outcomes[len(self._places) - 1]
        for rows, *matrices in zip(self._batches.rows, *arguments, strict=True):
            places = [place for place, row in enumerate(rows) if applies.get(row, False) is not False]
            if not places:
                continue
            with torch.autocast(matrices[0].device.type, enabled=False):
                if len(places) == len(rows):
                    self._run_batch(tensors, rows, matrices, outcomes, is_whole=True)
                    continue
                chosen = self._upload(np.array(places), matrices[0].device)
                some = [batch[chosen] for batch in matrices]
                self._run_batch(tensors, [rows[place] for place in places], some, outcomes, is_whole=False)
                for batch, result in zip(matrices[: self._op.results], some, strict=False):
                    batch[chosen] = result

    def _outcomes(self, tensors: Tensors, present: list[int]) -> dict[int, Outcomes]:
        """Finds out what it can about the comparisons that decide what to run, by their place among the numbers."""
        numbers = self._table.numbers
        if is_on_the_host(numbers):
            found = {index: numbers[self._places[index] :][present].tolist() for index in self._conditions}
            return {index: dict(zip(present, map(bool, values), strict=True)) for index, values in found.items()}
        if self._capturing:  # a replay may have other numbers
            return {index: dict.fromkeys(present) for index in self._conditions}
        params, known_counts = [self._params[row] for row in present], self._resources.counts
        is_counted = self._op.due_operands and STEP in self._params[0].schema.formats
        steps = [tensors.stored(param.index, STEP) for param in params] if is_counted else []
        known = known_counts.of(steps)
        cases = [(param.group, known[place].counts if steps else None) for place, param in enumerate(params)]
        outcomes = {}
        for index, condition in self._conditions.items():
            by_case = {case: holds(condition, *case, self._hyperparameters) for case in set(cases)}
            outcomes[index] = dict(zip(present, map(by_case.get, cases), strict=True))
        if steps:
            applies = list(outcomes[len(self._places) - 1].values())
            self._note_counts = partial(known_counts.note_step, steps, known, applies)
        return outcomes

    def _upload(self, values: Integers, device: torch.device) -> Tensor:
        source = pinned(values, device)
        if self._capturing:
            self._captured.append(source)  # each replay copies from it
        return source.to(device, non_blocking=True)

    def _numbers(self, rows: list[int], is_whole: bool, like: Tensor) -> Sequence[Tensor]:
        """Returns each of the op's numbers for these matrices, in shape (batch, 1, 1)."""
        if (indices := self._indices.get(tuple(rows))) is None:
            with torch.inference_mode(False):
                places = self._places[:, None, None, None] + np.array(rows)[:, None, None]
                indices = self._upload(places, self._table.device)
            if is_whole and not self._capturing:  # a captured copy has not run
                self._indices[tuple(rows)] = indices
        return self._table.numbers.take(indices).to(like.dtype).to(like.device).unbind()

    def _run_batch(
        self, tensors: Tensors, rows: list[int], matrices: list[Tensor], outcomes: dict[int, Outcomes], is_whole: bool
    ) -> None:
        """Overwrites the first of the matrices with the results."""
        op, declared, first = self._op, self._op.declared, matrices[0]
        params = {row: self._params[row] for row in rows}
        numbers = self._numbers(rows, is_whole, first)

        def value_of(operand: Operand) -> Any:
            index = operand.index_in_numbers
            if operand.is_due:
                found = {outcomes[index][row] for row in params}
                return partial(
                    _choose, op, found, numbers[index] if found in ({True}, {False}) else numbers[index] != 0
                )
            return numbers[index] != 0 if operand.is_comparison else numbers[index]

        keywords = op.keyword_values(value_of)
        state = BatchedState(op, params, tensors, first, is_whole)
        if declared.built_in:
            algebra = algebra_for(first.device, first.dtype, self._resources.selector.may_use_triton)
            keywords |= dict(algebra=algebra, shape=self._params[rows[0]].layout.matrix_dims)
        # The scratch memory is freed after the step, so a user's function must not be able to keep it.
        given = matrices if declared.built_in else [batch.clone() for batch in matrices]
        results = self._checked(partial(declared.function, *given, *state.values(), **keywords), first, state, rows)
        for batch, result in zip(matrices[: op.results], results, strict=False):
            if result is not batch:
                batch.copy_(result)
        may_be_skipped = any(outcomes[len(numbers) - 1][row] is None for row in params)
        state.take(results[op.results :], numbers[-1] != 0 if may_be_skipped else None)
        self._waiting.append(state)

    def _checked(self, run: Callable[[], Any], first: Tensor, state: BatchedState, rows: list[int]) -> list[Any]:
        declared, name = self._op.declared, self._params[rows[0]].name
        try:
            returned = run()
        except Exception as error:
            error.add_note(f"fusestep: {self._op} was given a batch of shape {tuple(first.shape)}, with {name} first")
            raise
        results = list(returned) if isinstance(returned, tuple | list) else [returned]
        if declared.built_in:
            return results
        wanted = {"its result": first.shape, **state.shapes()}
        if len(results) != len(wanted):
            raise declared.error(
                f"it returns {len(results)} value(s), but must return {len(wanted)}: {', '.join(wanted)}"
            )
        for (label, shape), result in zip(wanted.items(), results, strict=True):
            if not isinstance(result, Tensor) or not result.is_floating_point():
                kind = result.dtype if isinstance(result, Tensor) else type(result).__name__
                raise declared.error(f"it returns {kind} for {label}: return a floating-point tensor")
            if result.shape != shape:
                raise declared.error(
                    f"it returns shape {tuple(result.shape)} for {label}, which must have shape {tuple(shape)} in a "
                    f"batch of {len(first)} with {name}"
                )
        return results

    def state_writes(self, rows: Collection[int]) -> list[Call]:
        """Returns the calls that store the new state of these rows."""
        return [call for state in self._waiting for call in state.writes(rows)]

    def finish(self) -> Call | None:
        """Drops the new state. Returns the call that notes a finished step in the counts, if it follows them."""
        note_counts, self._note_counts, self._waiting = self._note_counts, None, []
        return note_counts
