"""A bucket's scratch memory, and the matrix operations on it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fusestep import torch_compat
from fusestep.backends.interface import Call
from fusestep.backends.newton_schulz import aligned, orthogonalise, workspace_size
from fusestep.language.inputs import Buffer
from fusestep.language.schedule import MatrixOp
from fusestep.runtime.params import Param, Tensors
from fusestep.sharding.matrices import Exchange, ShardedMatrices

# Elements in a bucket that has scratch, unless one parameter has more. A CPU gains nothing from large batches.
MOST_ELEMENTS = {"cpu": 2**23}
MOST_ELEMENTS_ON_A_GPU = 2**27


def _by_shape(params: Iterable[Param]) -> Iterator[list[Param]]:
    return (list(alike) for _, alike in itertools.groupby(params, lambda param: param.matrix_shape))


def split_by_size(params: Sequence[Param]) -> Iterator[list[Param]]:
    """Into buckets whose scratch is bounded, with as many matrices of one shape together as fit."""
    limit = MOST_ELEMENTS.get(params[0].layout.device.type, MOST_ELEMENTS_ON_A_GPU)

    def size(param: Param) -> float:
        # The average shard, not this rank's: all ranks must make the same buckets.
        return math.prod(param.layout.shape) / (param.layout.sharding.pieces() if param.layout.sharding else 1)

    bucket, room = list[Param](), float(limit)
    for alike in _by_shape(sorted(params, key=lambda param: param.matrix_shape)):
        for param in alike:
            if bucket and room < (sum(map(size, alike)) if param is alike[0] else size(param)):
                yield bucket
                bucket, room = [], limit
            bucket.append(param)
            room -= size(param)
    yield bucket


def check_matrices(param: Param) -> None:
    layout, owner = param.layout, param.settings.owner
    if layout.dtype.is_complex or layout.opaque or len(layout.shape) < 2:
        kind = "complex parameters" if layout.dtype.is_complex else "tensors that are no plain matrices"
        raise RuntimeError(f"{owner} does not support {kind}: put {param.name} in a group with another algorithm")
    if layout.sharding is not None and not layout.sharding.is_boxes():
        raise RuntimeError(f"{owner} cannot reassemble {param.name} from {layout.sharding}: use plain shards")


class Scratch:
    """Its tensors have memory only while the bucket runs, so buckets reuse one another's.

    Resizing a storage leaves its views valid. The calls that use them are therefore made once.
    """

    def __init__(self, params: Sequence[Param], ops: Sequence[MatrixOp]) -> None:
        self._params, self._device = params, params[0].layout.device
        self._sizes: list[tuple[torch.UntypedStorage, int]] = []
        self.offsets = np.zeros(len(params) + 1, dtype=np.int64)
        for row, param in enumerate(params if ops else ()):
            if row and param.matrix_shape != params[row - 1].matrix_shape:
                self.offsets[row] = aligned(int(self.offsets[row]))
            self.offsets[row + 1] = self.offsets[row] + param.layout.numel
        self.tensors = {op.scratch: self.allocate(int(self.offsets[-1]), op.scratch.dtype) for op in ops}
        self._held = False

    def allocate(self, numel: int, dtype: str) -> Tensor:
        tensor = torch.empty(numel, dtype=getattr(torch, dtype), device=self._device)
        self._sizes.append((tensor.untyped_storage(), tensor.nbytes))
        tensor.untyped_storage().resize_(0)
        return tensor

    def acquire(self, zeroed: bool) -> None:
        if not self._held:
            self._held = True
            for storage, size in self._sizes:
                storage.resize_(size)
            for tensor in self.tensors.values() if zeroed else ():
                tensor.zero_()

    def release(self) -> None:
        self._held = False
        for storage, _ in self._sizes:
            storage.resize_(0)

    def addresses(self, buffer: Buffer) -> NDArray[np.int64]:
        return self.tensors[buffer].data_ptr() + buffer.storage.size * self.offsets[:-1]

    def of(self, buffer: Buffer, row: int) -> Tensor:
        return self.tensors[buffer][self.offsets[row] :][: self._params[row].layout.numel]


class MatrixStage:
    """Orthogonalises a bucket's matrices in batches of one shape, or has other ranks do some."""

    def __init__(self, op: MatrixOp, params: Sequence[Param], scratch: Scratch, use_triton: bool) -> None:
        self._op, self._memory, self._use_triton = op, scratch.tensors[op.scratch], use_triton
        self._calls: dict[int, list[Call]] = {}  # by stream
        offsets, work = dict(zip(params, scratch.offsets.tolist(), strict=False)), getattr(torch, op.result_dtype)
        self._exchange = None
        if params[0].layout.sharding is not None:
            matrices = [
                ShardedMatrices(p.layout.sharding, p.layout.shape, p.matrix_shape, p.stack_dims, offsets[p])  # type: ignore[arg-type]
                for p in params
            ]
            self._exchange = partial(Exchange(matrices, op.iteration, work, use_triton), self._memory)
            return
        self._batches = [
            (offsets[alike[0]], (sum(math.prod(p.layout.shape[: p.stack_dims]) for p in alike), *alike[0].matrix_shape))
            for alike in _by_shape(params)
        ]
        size = max(workspace_size(shape, work) for _, shape in self._batches)
        self._workspace = scratch.allocate(size, op.result_dtype)

    def calls(self, tensors: Tensors) -> Iterable[Sequence[Call]]:
        if self._exchange is not None:
            return [[self._exchange]]
        stream = torch_compat.raw_stream(self._memory.get_device()) if self._memory.is_cuda else 0
        if stream not in self._calls:
            batches = (self._memory[offset:][: math.prod(shape)].view(shape) for offset, shape in self._batches)
            work = partial(orthogonalise, iteration=self._op.iteration, workspace=self._workspace)
            self._calls[stream] = [call for batch in batches for call in work(batch, use_triton=self._use_triton)]
        return [self._calls[stream]]
