"""Brings a bucket's matrices together in batches of one shape, whole, and puts the results back."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

from torch import Tensor

from fusestep.language.matrix_ops import MatrixOp
from fusestep.runtime.params import ParamInfo
from fusestep.runtime.scratch import Integers
from fusestep.sharding.matrices import Exchange, ShardedMatrices

# Elements in a bucket that has scratch, unless one parameter has more. A CPU gains nothing from large batches.
MOST_ELEMENTS = {"cpu": 2**23}
MOST_ELEMENTS_ON_A_GPU = 2**27


def _by_shape(params: Iterable[ParamInfo]) -> Iterator[list[ParamInfo]]:
    return (list(alike) for _, alike in itertools.groupby(params, lambda param: param.batch_key))


def split_by_size(params: Sequence[ParamInfo]) -> Iterator[list[ParamInfo]]:
    """Splits them into buckets whose scratch is bounded, with as many matrices of one shape together as fit."""
    limit = MOST_ELEMENTS.get(params[0].layout.device.type, MOST_ELEMENTS_ON_A_GPU)

    def size(param: ParamInfo) -> float:
        # An op's temporaries go by its state. It is the average shard, not this rank's: all must make the same buckets.
        elements = max(math.prod(param.layout.shape), param.matrix_states.elements // 3)
        return elements / (param.layout.sharding.pieces() if param.layout.sharding else 1)

    bucket: list[ParamInfo] = []
    room: float = limit
    for alike in _by_shape(sorted(params, key=lambda param: param.batch_key)):
        for param in alike:
            wanted = sum(map(size, alike)) if param is alike[0] else size(param)
            if bucket and room < wanted:
                yield bucket
                bucket, room = [], limit
            bucket.append(param)
            room -= size(param)
    yield bucket


class Batches(Protocol):
    rows: list[list[int]]
    """For each batch that this rank works on, the bucket's row of each matrix. A row's matrices are together."""

    def gather(self, scratch: Tensor) -> list[Tensor]:
        """Returns the batches, each contiguous and of shape (matrices, rows, columns)."""

    def scatter(self, batches: list[Tensor], scratch: Tensor) -> None:
        """Puts what those batches now hold in the place of the matrices."""


class LocalBatches:
    """Views of the scratch memory."""

    def __init__(self, params: Sequence[ParamInfo], offsets: Integers) -> None:
        self.rows: list[list[int]] = []
        self.places: list[tuple[int, tuple[int, int, int]]] = []  # each one's offset and shape
        row_of = {param: row for row, param in enumerate(params)}
        for alike in _by_shape(params):
            rows = [row_of[param] for param in alike for _ in range(param.layout.size(["matrices"], local=True))]
            if rows and all(alike[0].matrix_shape):
                self.rows.append(rows)
                self.places.append((int(offsets[rows[0]]), (len(rows), *alike[0].matrix_shape)))

    def gather(self, scratch: Tensor) -> list[Tensor]:
        return [scratch[offset : offset + math.prod(shape)].view(shape) for offset, shape in self.places]

    def scatter(self, batches: list[Tensor], scratch: Tensor) -> None:
        pass


def batches_for(op: MatrixOp, params: Sequence[ParamInfo], offsets: Integers) -> Batches:
    """Chooses how to batch them. Sharded matrices go to their state's owner, or else wherever the work is even."""
    layout = params[0].layout
    if layout.sharding is None or (op.states and layout.keeps_matrices_whole):
        return LocalBatches(params, offsets)
    matrices = [
        ShardedMatrices(
            p.layout.sharding,  # type: ignore[arg-type]
            p.layout.shape,
            p.matrix_shape,
            p.batch_key,
            max(p.layout.row_dim, 0),
            offset,
            p.matrix_states.owner if op.states else None,
        )
        for p, offset in zip(params, offsets.tolist(), strict=True)
    ]
    return Exchange(matrices)
