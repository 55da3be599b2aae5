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
def _build(backend: str, program: Program, device: _torch.device) -> Kernel | Exception:
    """Failures are remembered too, so that a back end that cannot work is tried once."""
    try:
        if backend == "triton":
            from fusestep.backends.triton.kernel import TritonKernel

            return TritonKernel(program, device)
        if backend == "cpu" and device.type == "cpu":
            from fusestep.backends.cpu.kernel import CpuKernel

            return CpuKernel(program)
        if backend == "metal" and device.type != "cuda":
            from fusestep.backends.metal.kernel import MetalKernel

            return MetalKernel(program, device)
        if backend == "torch":
            return TorchKernel(program)
        return UnavailableError(f"it has no kernels for {device.type} tensors")
    except _torch.OutOfMemoryError:
        raise
    except Exception as error:  # compilers and drivers fail in too many ways to list
        return error


class Selector:
    """Gives each program the kernel that the `backend` option asks for."""

    def __init__(self, backend: str) -> None:
        self._backend = backend
        self._warned = False

    def kernel(self, program: Program, device: _torch.device, obstacle: str | None = None) -> tuple[str, Kernel]:
        """`obstacle` says why the tensors can only be reached through torch, if that is so."""
        name = NATIVE_BACKEND.get(device.type, "cpu") if self._backend == "auto" else self._backend
        result = UnavailableError(obstacle) if obstacle and name != "torch" else _build(name, program, device)
        if not isinstance(result, Exception):
            return name, result
        reason = str(result) if isinstance(result, UnavailableError) else f"{type(result).__name__}: {result}"
        if self._backend != "auto":
            raise RuntimeError(
                f"fusestep: backend={name!r} cannot update the parameters on {device}: {reason}. "
                "Pass backend='auto' to use what works here"
            ) from result
        if not self._warned:
            warnings.warn(
                f"fusestep: using the slow 'torch' back end on {device}, because the {name!r} one cannot run: "
                f"{reason}. Pass backend='torch' to accept this",
                stacklevel=2,
            )
            self._warned = True
        return "torch", TorchKernel(program)
