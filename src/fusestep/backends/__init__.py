"""Program -> kernel -> launch. Back ends know neither algorithms nor formats."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Literal, get_args

import torch as _torch

from fusestep.backends.interface import Kernel, UnavailableError
from fusestep.backends.tiles import Tile
from fusestep.backends.torch import TorchKernel
from fusestep.language.kinds import Op, Per
from fusestep.language.program import Program

Backend = Literal["auto", "triton", "cpu", "metal", "torch"]
BACKENDS: tuple[str, ...] = get_args(Backend)
NATIVE_BACKEND = {"cuda": "triton", "cpu": "cpu", "mps": "metal"}


@lru_cache(maxsize=512)
def _build(backend: str, program: Program, tile: Tile | None, device: _torch.device) -> Kernel | str:
    """Builds a kernel, or returns why it cannot, so that a back end that cannot work is tried once.

    A cached exception would keep its frames alive, and with them the model.
    """
    try:
        if backend == "triton":
            from fusestep.backends.triton.kernel import TritonKernel

            return TritonKernel(program, tile, device)
        if backend == "cpu" and device.type == "cpu":
            from fusestep.backends.cpu.kernel import CpuKernel

            return CpuKernel(program)
        if backend == "metal" and device.type != "cuda":
            from fusestep.backends.metal.kernel import MetalKernel

            return MetalKernel(program, device) if program.elements.outputs else TorchKernel(program)
        return f"it has no kernels for {device.type} tensors"
    except _torch.OutOfMemoryError:
        raise
    except Exception as error:  # compilers and drivers fail in too many ways to list
        return str(error) if isinstance(error, UnavailableError) else f"{type(error).__name__}: {error}"


def _suits_metal(program: Program) -> bool:
    return program.domain is Per.ELEMENT and not program.tiled and not program.elements.writes(Op.AMAX)


class Selector:
    """Gives each program the kernel that the `backend` option asks for."""

    def __init__(self, backend: str) -> None:
        self.backend = backend
        self.may_use_triton = backend in ("auto", "triton")  # for matrix ops, which choose their own kernels
        self._warned = False

    def first_choice(self, device: _torch.device) -> str:
        return NATIVE_BACKEND.get(device.type, "cpu") if self.backend == "auto" else self.backend

    def kernels(
        self, passes: Sequence[Program], tiles: Mapping[Per, Tile], device: _torch.device, obstacle: str | None = None
    ) -> list[tuple[str, Kernel]]:
        """Builds the passes' kernels on one back end. An `obstacle` says why only torch can reach the tensors."""
        name = self.first_choice(device)
        if name == "torch" or (name == "metal" and device.type != "cuda" and not all(map(_suits_metal, passes))):
            return [("torch", TorchKernel(program)) for program in passes]

        def build(program: Program) -> Kernel | str:
            tile = tiles[program.domain] if program.tiled and name == "triton" else None
            return obstacle or _build(name, program, tile, device)

        if device.type == "cuda" and len(passes) > 1:
            # Triton's compiler is slow, and mostly runs without the interpreter lock.
            with ThreadPoolExecutor() as pool:
                results = list(pool.map(build, passes))
        else:
            results = list(map(build, passes))
        problems = [each for each in results if isinstance(each, str)]
        if not problems:
            return [(name, kernel) for kernel in results if not isinstance(kernel, str)]
        if self.backend != "auto":
            raise RuntimeError(
                f"fusestep: backend={name!r} cannot update the parameters on {device}: {problems[0]}. "
                "Pass backend='auto' to use what works here"
            )
        if not self._warned:
            warnings.warn(
                f"fusestep: using the slow 'torch' back end on {device}, because the {name!r} one cannot run: "
                f"{problems[0]}. Pass backend='torch' to accept this",
                stacklevel=2,
            )
            self._warned = True
        return [("torch", TorchKernel(program)) for program in passes]
