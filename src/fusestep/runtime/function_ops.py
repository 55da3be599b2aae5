"""Runs a matrix op that is a Python function. Its new state waits until the bucket writes its weights."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fusestep import torch_compat
from fusestep.backends.interface import Call
from fusestep.backends.uploads import pinned
from fusestep.language.inputs import STEP
from fusestep.language.matrix_ops import FunctionOp, Operand
from fusestep.language.schedule import MatrixStage
from fusestep.linalg.algebra import algebra_for
from fusestep.runtime.batched_state import BatchedState, where_by_matrix
from fusestep.runtime.batches import batches_for
from fusestep.runtime.conditions import holds
from fusestep.runtime.hyperparameters import Hyperparameters
from fusestep.runtime.params import ParamInfo, Tensors
from fusestep.runtime.resources import Resources
from fusestep.runtime.scratch import Integers, Scratch
from fusestep.runtime.table import Table
from fusestep.sharding.matrices import Exchange

Outcomes = dict[int, bool | None]  # of a comparison, by row. None if the host cannot tell


def is_on_the_host(numbers: Tensor) -> bool:
    return numbers.is_cpu


def _when_due(op: FunctionOp, outcomes: set[bool | None], values: Tensor, work: Any, otherwise: Any) -> Any:
    """Returns `work()` for the matrices that are due, and `otherwise` for the rest.

    A keyword from `ops.due` arrives as this function, with the first three arguments bound.
    """
    if not callable(work):
        raise op.declared.error(
            "the first argument of a keyword from ops.due is a function, as in due(lambda: new, old)"
        )
    if outcomes == {False}:
        return otherwise
    results = work()
    if outcomes == {True} and op.declared.built_in:
        return results
    new, old = torch_compat.leaves(results), torch_compat.leaves(otherwise)
    if [getattr(each, "shape", None) for each in new] != [each.shape for each in old]:
        raise op.declared.error("the work of a keyword from ops.due must return tensors like its second argument")
    if outcomes == {True}:
        return results
    mask = values != 0
    chosen = (where_by_matrix(mask, a, b) for a, b in zip(new, old, strict=True))
    return torch_compat.mapped(lambda _: next(chosen), results)


class _Batch(NamedTuple):
    """What the op is given for the matrices of one shape."""

    name: str  # of the first parameter
    matrices: list[Tensor]  # for each argument, with those that the step leaves out
    chosen: Tensor | None  # the places of the others, unless that is all
    arguments: list[Any]  # the chosen matrices, then the state
    keywords: dict[str, Any]
    state: BatchedState
    applies: Tensor | None  # for each matrix, unless the host knows that it does for all

    def take(self, values: Sequence[Any], results: int) -> None:
        """Overwrites the matrices with the first of the values, and keeps the rest as the new state."""
        for batch, result in zip(self.matrices[:results], values, strict=False):
            if self.chosen is not None:
                batch[self.chosen] = result.to(batch)
            elif result is not batch:
                batch.copy_(result)
        self.state.take(values[results:], self.applies)


def _check_results(op: FunctionOp, results: list[Any], batch: _Batch) -> None:
    error, first = op.declared.error, batch.matrices[0]
    count = len(first if batch.chosen is None else batch.chosen)
    wanted = {"its result": (count, *first.shape[1:]), **batch.state.shapes()}
    if len(results) != len(wanted):
        raise error(f"it returns {len(results)} value(s), but must return {len(wanted)}: {', '.join(wanted)}")
    for (label, shape), result in zip(wanted.items(), results, strict=True):
        if not isinstance(result, Tensor) or not result.is_floating_point():
            kind = result.dtype if isinstance(result, Tensor) else type(result).__name__
            raise error(f"it returns {kind} for {label}: return a floating-point tensor")
        if result.shape != shape:
            raise error(
                f"it returns shape {tuple(result.shape)} for {label}, which must have shape {shape} in a batch of "
                f"{count} with {batch.name}"
            )


class FunctionLaunch:
    """Calls one op on a bucket's batches. The last of the op's numbers says whether the step applies to a row."""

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
        self._number_places, self._resources = np.array(places), resources
        self._applies_index = len(places) - 1
        self._memories = [scratch.areas[buffer].tensor for buffer in stage.scratch]
        self._batches = batches_for(stage.op, params, scratch.areas[stage.scratch[0]].offsets)
        self._number_indices: dict[tuple[int, ...], Tensor] = {}  # in the table, for each whole batch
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
        outcomes = self._outcomes(tensors, self._table.present())
        arguments = [self._batches.gather(memory) for memory in self._memories]
        if isinstance(self._batches, Exchange) and not self._op.declared.built_in:
            with self._batches.failing_together(self._op):
                self._run_batches(tensors, arguments, outcomes)
        else:
            self._run_batches(tensors, arguments, outcomes)
        for batches, memory in zip(arguments[: self._op.results], self._memories, strict=False):
            self._batches.scatter(batches, memory)

    def _run_batches(self, tensors: Tensors, arguments: list[list[Tensor]], outcomes: dict[int, Outcomes]) -> None:
        each = zip(self._batches.rows, *arguments, strict=True)
        batches = filter(None, (self._batch(tensors, rows, matrices, outcomes) for rows, *matrices in each))
        if self._op.declared.takes_all_batches:
            self._run_together(list(batches))
        else:
            for batch in batches:
                self._run_together([batch])

    def _run_together(self, batches: list[_Batch]) -> None:
        """Calls the function once. There is one batch, unless it takes all."""
        if not batches:
            return
        declared, first = self._op.declared, batches[0].matrices[0]
        arguments, keywords = batches[0].arguments, batches[0].keywords
        if declared.takes_all_batches:
            arguments = list(map(list, zip(*(batch.arguments for batch in batches), strict=True)))
            keywords = {name: [batch.keywords[name] for batch in batches] for name in keywords}
        if declared.built_in:
            keywords["algebra"] = algebra_for(first.device, first.dtype, self._resources.selector.may_use_triton)
        try:
            with torch.autocast(first.device.type, enabled=False):
                returned = declared.function(*arguments, **keywords)
        except Exception as error:
            error.add_note(
                f"fusestep: {self._op} was given a batch of shape {tuple(first.shape)}, with {batches[0].name} first"
            )
            raise
        results = list(returned) if isinstance(returned, tuple | list) else [returned]
        if not declared.built_in:
            _check_results(self._op, results, batches[0])
        by_batch = zip(*results, strict=True) if declared.takes_all_batches else [results]
        for batch, own in zip(batches, by_batch, strict=True):
            batch.take(own, self._op.results)
            self._waiting.append(batch.state)

    def _outcomes(self, tensors: Tensors, present: list[int]) -> dict[int, Outcomes]:
        """Finds out what it can about the comparisons that decide what to run, by their place among the numbers."""
        numbers = self._table.numbers
        if is_on_the_host(numbers):
            found = {index: numbers[self._number_places[index] :][present].tolist() for index in self._conditions}
            return {index: dict(zip(present, map(bool, values), strict=True)) for index, values in found.items()}
        if self._capturing:  # a replay may have other numbers
            return {index: dict.fromkeys(present) for index in self._conditions}
        params, known_counts = [self._params[row] for row in present], self._resources.counts
        is_counted = self._op.due_operands and STEP in self._params[0].schema.formats
        steps = [tensors.stored(param.index, STEP) for param in params] if is_counted else []
        known = known_counts.of(steps)
        cases = [(param.group, known[place].bounds if steps else None) for place, param in enumerate(params)]
        outcomes = {}
        for index, condition in self._conditions.items():
            by_case = {case: holds(condition, *case, self._hyperparameters) for case in set(cases)}
            outcomes[index] = dict(zip(present, map(by_case.get, cases), strict=True))
        if steps:
            applies = list(outcomes[self._applies_index].values())
            self._note_counts = partial(known_counts.note_step, steps, known, applies)
        return outcomes

    def _upload(self, values: Integers, device: torch.device) -> Tensor:
        source = pinned(values, device)
        if self._capturing:
            self._captured.append(source)  # each replay copies from it
        return source.to(device, non_blocking=True)

    def _numbers(self, rows: list[int], is_whole: bool, like: Tensor) -> Sequence[Tensor]:
        """Returns each of the op's numbers for these matrices, in shape (batch, 1, 1)."""
        if (indices := self._number_indices.get(tuple(rows))) is None:
            with torch.inference_mode(False):
                places = self._number_places[:, None, None, None] + np.array(rows)[:, None, None]
                indices = self._upload(places, self._table.device)
            if is_whole and not self._capturing:  # a captured copy has not run
                self._number_indices[tuple(rows)] = indices
        return self._table.numbers.take(indices).to(like.dtype).to(like.device).unbind()

    def _batch(
        self, tensors: Tensors, rows: list[int], matrices: list[Tensor], outcomes: dict[int, Outcomes]
    ) -> _Batch | None:
        """Prepares a call for those of the matrices that this step may update, if there are any."""
        op, applies = self._op, outcomes[self._applies_index]
        places = [place for place, row in enumerate(rows) if applies.get(row, False) is not False]
        if not places:
            return None
        chosen = None if len(places) == len(rows) else self._upload(np.array(places), matrices[0].device)
        rows = [rows[place] for place in places]
        params = {row: self._params[row] for row in rows}
        numbers = self._numbers(rows, chosen is None, matrices[0])

        def value_of(operand: Operand) -> Any:
            index = operand.index_in_numbers
            if not operand.is_due:
                return numbers[index] != 0 if operand.is_comparison else numbers[index]
            return partial(_when_due, op, {outcomes[index][row] for row in params}, numbers[index])

        keywords = op.keyword_values(value_of)
        if op.declared.built_in:
            keywords["shape"] = params[rows[0]].layout.matrix_dims
        if chosen is not None:
            given = [batch[chosen] for batch in matrices]
        else:  # the scratch memory is freed after the step, so a user's function must not be able to keep it
            given = matrices if op.declared.built_in else [batch.clone() for batch in matrices]
        state = BatchedState(op, params, tensors, given[0], is_whole=chosen is None)
        mask = numbers[-1] != 0 if any(applies[row] is None for row in params) else None
        return _Batch(params[rows[0]].name, matrices, chosen, [*given, *state.values()], keywords, state, mask)

    def state_writes(self, rows: Collection[int]) -> list[Call]:
        """Returns the calls that store the new state of these rows."""
        return [call for state in self._waiting for call in state.writes(rows)]

    def finish(self) -> Call | None:
        """Drops the new state. Returns the call that notes a finished step in the counts, if it follows them."""
        note_counts, self._note_counts, self._waiting = self._note_counts, None, []
        return note_counts
