"""Launches a hand-written kernel with little work on the host."""

from typing import Any

from torch import Tensor

from fusestep import torch_compat
from fusestep.backends.triton.compiler import interpreting, usable_cache

_compiled: dict[tuple[Any, ...], Any] = {}


def _kind(argument: Any) -> Any:
    """Returns all of an argument that Triton may specialise a kernel for."""
    if isinstance(argument, Tensor):
        return argument.dtype, argument.data_ptr() % 16
    return float if type(argument) is float else argument


def launch(kernel: Any, programs: int, *arguments: Any, warps: int, stages: int = 3) -> None:
    """Launches it on the current stream of the first argument's device, which must be the current device."""
    if interpreting():
        kernel[programs,](*arguments)
        return
    device = arguments[0].get_device()
    key = kernel.__name__, device, warps, stages, *map(_kind, arguments)
    if (compiled := _compiled.get(key)) is None:
        with usable_cache():
            compiled = _compiled[key] = kernel.warmup(*arguments, grid=(1,), num_warps=warps, num_stages=stages)
    run = compiled.run  # which loads `function`
    stream = torch_compat.raw_stream(device)
    run(programs, 1, 1, stream, compiled.function, compiled.packed_metadata, None, None, None, *arguments)
