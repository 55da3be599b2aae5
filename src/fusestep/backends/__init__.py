"""Program -> kernel -> launch. Back ends know neither algorithms nor formats."""

from __future__ import annotations

import warnings
from functools import lru_cache
from typing import Literal, get_args

import torch as _torch

from fusestep.backends.interface import Kernel, UnavailableError
from fusestep.backends.torch import TorchKernel
from fusestep.language.program import Program

Backend = Literal["auto", "triton", "cpu", "metal", "torch"]
BACKENDS: tuple[str, ...] = get_args(Backend)
NATIVE_BACKEND = {"cuda": "triton", "cpu": "cpu", "mps": "metal"}


@lru_cache(maxsize=512)
def _build(backend: str, program: Program, device: _torch.device) -> Kernel | str:
    """A failure's message is remembered too, so that a back end that cannot work is tried once.

    The exception itself would keep its frames alive, and with them the model.
    """
    try:
        if backend == "triton":
            from fusestep.backends.triton.kernel import TritonKernel

            return TritonKernel(program, device)
        if backend == "cpu" and device.type == "cpu":
            from fusestep.backends.cpu.kernel import CpuKernel

            return CpuKernel(program)
        if backend == "metal" and device.type != "cuda" and not program.elements.outputs:
            return TorchKernel(program)
        if backend == "metal" and device.type != "cuda":
            from fusestep.backends.metal.kernel import MetalKernel

            return MetalKernel(program, device)
        if backend == "torch":
            return TorchKernel(program)
        return f"it has no kernels for {device.type} tensors"
    except _torch.OutOfMemoryError:
        raise
    except Exception as error:  # compilers and drivers fail in too many ways to list
        return str(error) if isinstance(error, UnavailableError) else f"{type(error).__name__}: {error}"


class Selector:
    """Gives each program the kernel that the `backend` option asks for."""

    def __init__(self, backend: str) -> None:
        self.backend = backend
        self._warned = False

    def first_choice(self, device: _torch.device) -> str:
        return NATIVE_BACKEND.get(device.type, "cpu") if self.backend == "auto" else self.backend

    def kernel(self, program: Program, device: _torch.device, obstacle: str | None = None) -> tuple[str, Kernel]:
        """`obstacle` says why the tensors can only be reached through torch, if that is so."""
        name = self.first_choice(device)
        result = obstacle if obstacle and name != "torch" else _build(name, program, device)
        if not isinstance(result, str):
            return name, result
        if self.backend != "auto":
            raise RuntimeError(
                f"fusestep: backend={name!r} cannot update the parameters on {device}: {result}. "
                "Pass backend='auto' to use what works here"
            )
        if not self._warned:
            warnings.warn(
                f"fusestep: using the slow 'torch' back end on {device}, because the {name!r} one cannot run: "
                f"{result}. Pass backend='torch' to accept this",
                stacklevel=2,
            )
            self._warned = True
        return "torch", TorchKernel(program)
