"""Compares a kernel with the torch back end on made-up tensors, before it is given anybody's weights."""

from __future__ import annotations

import torch
from torch import Tensor

from fusestep.backends.interface import Operands, TensorKernel, UnavailableError, run_calls
from fusestep.backends.torch import TorchKernel, dtype_of
from fusestep.language.inputs import BLOCK, Storage
from fusestep.language.kinds import Kind, Op, Per
from fusestep.language.program import Program

_SEGMENT, _SEGMENTS = 2 * BLOCK + 5, 7
_MARGIN = 3  # elements on each side, which also makes the storage offset odd
# Ordinary magnitudes, whichever kind of number the integers stand for.
_RANGES = {Storage.INT16: (0x3C00, 0x4000), Storage.INT8: (-128, 128), Storage.UINT8: (120, 128)}


def _random(storage: Storage, size: int, generator: torch.Generator) -> Tensor:
    if storage in _RANGES:
        return torch.randint(*_RANGES[storage], (size,), generator=generator, dtype=dtype_of(storage), device="cpu")
    return torch.rand(size, generator=generator, dtype=dtype_of(storage), device="cpu") / 2 + 0.25


def _agree(found: Tensor, wanted: Tensor) -> bool:
    if wanted.is_floating_point():
        return torch.allclose(found, wanted, rtol=1e-4, atol=1e-5, equal_nan=True)
    # A last-place difference in the arithmetic may tip a rounding.
    return bool(((found - wanted).ne(0).double().mean() <= 0.02) and torch.equal(found[:_MARGIN], wanted[:_MARGIN]))


def check_against_torch(kernel: TensorKernel, program: Program, device: torch.device) -> None:
    generator = torch.Generator().manual_seed(0)
    tensors = kernel.tensors_per_launch + 1
    sizes = {Per.BLOCK: _SEGMENTS * -(-_SEGMENT // BLOCK), Per.ELEMENT: _SEGMENTS * _SEGMENT}
    buffers = {which: program.buffers[which] for which in program.streamed}
    memory = [
        {which: _random(b.storage, sizes[b.per] + 2 * _MARGIN, generator) for which, b in buffers.items()}
        for _ in range(tensors)
    ]
    gradient = memory[-1][0]
    gradient[_MARGIN + 1] = float("nan") if gradient.is_floating_point() else 0x7FFF
    # Integer uniforms are switches, keys and divisors. The first says whether the pass applies to a tensor.
    uniforms = []
    for slot, output in enumerate(program.scalars.writes(Op.UNIFORM)):
        kind = program.scalars.nodes[output.node].kind
        if kind is Kind.REAL:
            uniforms.append(_random(program.work, tensors, generator))
        else:
            values = (torch.arange(tensors, device="cpu") + 1 + slot) % 3
            uniforms.append(values if kind is Kind.BOOL else values + 1)
    if uniforms:
        uniforms[0][-1] = 1

    def outcome(candidate: TensorKernel, on: torch.device) -> list[Tensor]:
        copies = [{which: tensor.to(on, copy=True) for which, tensor in row.items()} for row in memory]
        rows = [Operands({which: t[_MARGIN:-_MARGIN] for which, t in row.items()}, _SEGMENT) for row in copies]
        all_sums: list[Tensor] = []
        for first in range(0, tensors, candidate.tensors_per_launch):
            launch = slice(first, first + candidate.tensors_per_launch)
            calls, sums = candidate.prepare(rows[launch], [uniform[launch] for uniform in uniforms])
            run_calls(calls)
            if program.sums:
                all_sums += sums().unbind()
        return [tensor.cpu() for row in copies for tensor in row.values()] + all_sums

    if not all(map(_agree, outcome(kernel, device), outcome(TorchKernel(program), torch.device("cpu")))):
        raise UnavailableError("its kernel disagrees with the torch back end on test data")
