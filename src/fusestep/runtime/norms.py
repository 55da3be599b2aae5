"""Turns each local tensor's sums of squares into those of the logical tensors and of the whole model."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from fusestep.backends.torch import evaluate
from fusestep.language.clipping import Shared
from fusestep.language.program import Graph, Node, linearise
from fusestep.runtime.table import Board, upload
from fusestep.runtime.work import Description
from fusestep.sharding.placements import Sharding, covering_groups, sum_over


class Norms:
    """Each board has two tables with a row for each parameter: what its kernels measured, and the combined sums."""

    def __init__(self, description: Description, params: Sequence[Tensor], boards: Sequence[Board]) -> None:
        self._clipping, self._norm_group = description.clipping, description.norm_group
        self._boards, self._home = boards, boards[0]
        shape = (2, len(params), self._clipping.sums)
        self._tables = [board.numbers[board.first_sum :].view(shape).unbind() for board in boards]
        self._totals = self._home.numbers[Shared.SUMS : Shared.SUMS + self._clipping.sums]
        groups = covering_groups(params) if self._clipping.measures else []
        # Summing over these groups meets each element several times. A weight, unlike a mask, lets any replica's
        # NaN through as it is.
        ranks = math.prod(map(dist.get_world_size, groups))
        shares = [(sharding.pieces() if (sharding := Sharding.of(param)) else 1) / ranks for param in params]
        self._shares = upload(np.array(shares, dtype=np.float64).reshape(-1, 1), self._home.device)
        # Unless each tensor's own norm is wanted, only the totals travel.
        self._tensor_groups, self._total_groups = (groups, []) if self._clipping.by_tensor else ([], groups)
        self._combines = bool(self._tensor_groups) or len(boards) > 1 or any(share != 1 for share in shares)
        self.combined_offset = math.prod(shape[1:]) if self._combines else 0

    def combine(self) -> None:
        sums, combined = self._tables[0]
        if self._combines:
            sums = torch.mul(sums, self._shares, out=combined)
            for measured, _ in self._tables[1:]:
                sums.addcmul_(measured.to(sums.device), self._shares)
            for group in self._tensor_groups:
                sum_over(group, sums)
        torch.sum(sums, 0, out=self._totals)
        for group in self._total_groups:
            sum_over(group, self._totals)
        numbers = self._home.numbers
        if self._clipping.by_tensor and self._clipping.by_norm:
            numbers[Shared.CLIPPED_SUM].copy_(self._evaluate(self._clipped_square, sums).sum())
        results = slice(Shared.SUMS, Shared.CLIPPED_SUM + 1)
        if self._norm_group is not None:
            sum_over(self._norm_group, numbers[results])
        for board, (_, combined) in zip(self._boards[1:], self._tables[1:], strict=True):
            board.numbers[results].copy_(numbers[results])
            combined.copy_(sums)

    @cached_property
    def _clipped_square(self) -> Graph:
        return linearise([self._clipping.clipped_square()])

    @cached_property
    def _grad_norm(self) -> Graph:
        return linearise([self._clipping.grad_norm()])

    @cached_property
    def _skip(self) -> Graph:
        return linearise([~self._clipping.keep()])

    def _evaluate(self, graph: Graph, own: Tensor | None = None) -> Tensor:
        def read(node: Node) -> Tensor:
            return own[:, int(node.value)] if own is not None and node.op == "own" else numbers[int(node.value)]

        numbers = self._home.numbers
        return evaluate(graph, read, self._home.device)[0]

    def grad_norm(self) -> Tensor:
        return self._evaluate(self._grad_norm)

    def skipped(self) -> Tensor:
        return self._evaluate(self._skip)
