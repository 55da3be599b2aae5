"""Runs a matrix op that is native calls on a bucket's scratch memory."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

from fusestep import torch_compat
from fusestep.backends.interface import Call, run_calls
from fusestep.language.schedule import MatrixStage
from fusestep.linalg.in_place import InPlaceOp
from fusestep.runtime.batches import LocalBatches, batches_for
from fusestep.runtime.params import ParamInfo, Tensors
from fusestep.runtime.scratch import Scratch


class InPlaceLaunch:
    def __init__(self, stage: MatrixStage, params: Sequence[ParamInfo], scratch: Scratch, use_triton: bool) -> None:
        assert isinstance(stage.op, InPlaceOp)
        self._op, self._use_triton, self._dtype = stage.op, use_triton, getattr(torch, stage.result_dtype)
        self._memory, offsets = scratch.areas[stage.scratch[0]]
        self._batches = batches_for(stage.op, params, offsets)
        self._calls: dict[int, list[Call]] = {}  # by stream
        if isinstance(self._batches, LocalBatches):
            sizes = (self._op.workspace_size(shape, self._dtype) for _, shape in self._batches.places)
            self._workspace = scratch.allocate(max(sizes, default=0), stage.result_dtype)

    def calls(self, tensors: Tensors) -> Iterable[Sequence[Call]]:
        if not isinstance(self._batches, LocalBatches):
            return [[self._run_with_other_ranks]]
        stream = torch_compat.raw_stream_of(self._memory)
        if stream not in self._calls:
            calls = []
            for batch in self._batches.gather(self._memory):
                calls += self._op.calls(batch, self._workspace, self._use_triton)
            self._calls[stream] = calls
        return [self._calls[stream]]

    def _run_with_other_ranks(self) -> None:
        batches = self._batches.gather(self._memory)
        for batch in batches:
            workspace = batch.new_empty(self._op.workspace_size(batch.shape, self._dtype), dtype=self._dtype)
            run_calls(self._op.calls(batch, workspace, self._use_triton))
        self._batches.scatter(batches, self._memory)
