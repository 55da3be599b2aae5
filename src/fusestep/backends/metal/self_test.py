"""Tries a kernel on scratch tensors against the torch back end, so that users' weights are never the experiment."""

from __future__ import annotations

import torch
from torch import Tensor

from fusestep.backends.interface import Operands, TensorKernel, UnavailableError
from fusestep.backends.torch import TorchKernel, dtype_of
from fusestep.language.program import BLOCK, Program, Storage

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


def check_against_torch(kernel: TensorKernel, program: Program, device: torch.device, tensors: int) -> None:
    generator = torch.Generator().manual_seed(0)
    blocks = _SEGMENTS * -(-_SEGMENT // BLOCK)
    sizes = [blocks if buffer.per_block else _SEGMENTS * _SEGMENT for buffer in program.buffers]
    memory = [
        [
            _random(buffer.storage, size + 2 * _MARGIN, generator)
            for buffer, size in zip(program.buffers, sizes, strict=True)
        ]
        for _ in range(tensors)
    ]
    gradient = memory[-1][0]
    gradient[_MARGIN + 1] = float("nan") if gradient.is_floating_point() else 0x7FFF
    # Integer uniforms are switches and keys. Each switch is tried both ways, and the first leaves a tensor out.
    uniforms = [
        (torch.arange(tensors, device="cpu") + 1 + slot) % 3
        if storage is Storage.INT32
        else _random(storage, tensors, generator)
        for slot, storage in enumerate(program.uniforms)
    ]
    if uniforms:
        uniforms[0][0 if program.sums else -1 :] = 1
    position = (5, *[_SEGMENT, 11] * len(program.elements.reads("position")))

    def outcome(candidate: TensorKernel, on: torch.device) -> list[Tensor]:
        copies = [[tensor.to(on, copy=True) for tensor in row] for row in memory]
        rows = [Operands([t[_MARGIN:-_MARGIN] for t in row], _SEGMENT, position, k) for k, row in enumerate(copies)]
        sums = candidate.run(rows, uniforms)
        return [tensor.cpu() for row in copies for tensor in row] + ([] if sums is None else [sums])

    if not all(map(_agree, outcome(kernel, device), outcome(TorchKernel(program), torch.device("cpu")))):
        raise UnavailableError("its kernel disagrees with the torch back end on trial data")
