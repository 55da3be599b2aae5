"""The back end for Apple GPUs. It has not yet run on one, so each kernel must pass a trial before it is trusted."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fusestep.backends import cache
from fusestep.backends.interface import Operands, TensorKernel, UnavailableError
from fusestep.backends.metal import source as metal_source
from fusestep.backends.metal.self_test import check_against_torch
from fusestep.backends.torch import dtype_of
from fusestep.language.program import Program, Storage

_MOST_THREADS = 2**32 - 1  # a thread's position is a uint


class MetalKernel(TensorKernel):
    def __init__(self, program: Program, device: torch.device) -> None:
        if any(storage is Storage.FLOAT64 for storage in (program.work, *(b.storage for b in program.buffers))):
            raise UnavailableError("Metal has no float64")
        self._program, self._device = program, device
        self._capacity = metal_source.tensors_per_dispatch(program)
        if not self._capacity:
            raise UnavailableError(f"the rule needs more than Metal's {metal_source.TENSOR_SLOTS} buffers")
        source = metal_source.generate(program)
        self.path = cache.publish(source, ".metal")
        self._library = torch.mps.compile_shader(source)
        self._dispatch = self._library.elements
        # Every slot must be bound, and an empty tensor has no buffer.
        self._spare = [torch.zeros(1, dtype=dtype_of(buffer.storage), device=device) for buffer in program.buffers]
        check_against_torch(self, program, device, tensors=self._capacity + 1)

    def _threads(self, row: Operands) -> int:
        numel = row.tensors[0].numel()
        if self._program.sums:
            return -(-numel // (metal_source.SUM_TILE_THREADS * metal_source.SUM_LANES)) * metal_source.SUM_TILE_THREADS
        return numel // row.segment * -(-row.segment // metal_source.lanes(self._program))

    def run(self, rows: Sequence[Operands], uniforms: Sequence[Tensor]) -> Tensor | None:
        program = self._program
        # The scalars were computed on the host, in float64. They travel as bits, in the one list of ints.
        typed = zip(uniforms, program.uniforms, strict=True)
        words = [uniform.to(dtype_of(storage)).contiguous().view(torch.int32).tolist() for uniform, storage in typed]
        positions = len(program.elements.reads("position"))
        partials: list[Tensor] = []
        table: list[int] = []
        bound: list[Tensor] = []
        threads = 0
        for row in rows:
            if not (needed := self._threads(row)):
                continue
            if len(bound) == self._capacity * len(program.buffers) or threads + needed > _MOST_THREADS:
                partials += self._launch(table, bound, threads)
                table, bound, threads = [], [], 0
            threads += needed
            table += [threads, row.tensors[0].numel(), row.segment, *(word[row.row] for word in words)]
            table += row.position[:positions]
            bound += row.tensors  # torch binds each at its storage offset, and ignores strides: these are flat
        partials += self._launch(table, bound, threads)
        return self._fold(rows, partials) if program.sums else None

    def _launch(self, table: list[int], bound: list[Tensor], threads: int) -> list[Tensor]:
        if not threads:
            return []
        missing = self._capacity - len(bound) // len(self._spare)
        padding = [threads] + [0] * (metal_source.row_words(self._program) - 1)
        sums = len(self._program.sums)
        partials = [torch.zeros(threads, sums, 3, dtype=torch.float32, device=self._device)] if sums else []
        self._dispatch(table + padding * missing, *bound, *self._spare * missing, *partials, threads=threads)
        return partials

    def _fold(self, rows: Sequence[Operands], partials: list[Tensor]) -> Tensor:
        """On the host, which has float64. This waits for the device."""
        values = torch.cat(partials).cpu() if partials else torch.zeros(0, len(self._program.sums), 3, device="cpu")
        scales = torch.tensor(metal_source.SUM_SCALES, dtype=torch.float64, device="cpu")
        squares = (values.double() / scales**2).sum(2)
        return torch.stack([part.sum(0) for part in squares.split([self._threads(row) for row in rows])])
