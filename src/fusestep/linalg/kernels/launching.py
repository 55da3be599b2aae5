"""Launches a hand-written kernel with little work on the host."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fusestep import torch_compat
from fusestep.backends.interface import Call
from fusestep.backends.triton.compiler import interpreting, spills, usable_cache

_spills = cache(spills)


def without_spills(compile_with: Callable[..., Any], warps: int = 4) -> Any:
    """Spreads a tile over twice the warps if it does not fit in their registers."""
    compiled = compile_with(num_warps=warps)
    return compile_with(num_warps=2 * warps) if _spills(compiled) else compiled


class Launch:
    """A kernel whose arguments are operands, then the program that starts, then `sizes`, which include its constants.

    Each operand is a tensor, a float or None. Those of one place must be of one kind and dtype in every call.
    """

    def __init__(self, kernel: Any, programs: int, sizes: tuple[int, ...], warps: int, stages: int = 3) -> None:
        self._kernel, self._programs, self._sizes, self._warps, self._stages = kernel, programs, sizes, warps, stages
        self._compiled: dict[tuple[int, ...], Any] = {}

    def bind(self, operands: tuple[Any, ...], backwards: bool) -> Call:
        """Returns its launch on the current stream of the first operand's device, which must be the current device."""
        start = self._programs - 1 if backwards else 0
        arguments = start, *self._sizes
        if interpreting():
            return partial(self._kernel[self._programs,], *operands, *arguments)
        values = [each.data_ptr() if type(each) is Tensor else each for each in operands]
        device = operands[0].get_device()
        key = device, *[value % 16 for value in values if type(value) is int]  # Triton specialises for alignment
        if (compiled := self._compiled.get(key)) is None:
            with usable_cache():
                compile_with = partial(self._kernel.warmup, *operands, *arguments, grid=(1,), num_stages=self._stages)
                compiled = self._compiled[key] = without_spills(compile_with, self._warps)
        run, stream = compiled.run, torch_compat.raw_stream(device)  # `run` loads `function`
        launch = self._programs, 1, 1, stream, compiled.function, compiled.packed_metadata, None, None, None
        return partial(run, *launch, *values, *arguments)


@triton.jit
def program_id(start):  # type: ignore[no-untyped-def]
    """Counts from the program that starts, which is the first or the last."""
    return tl.abs(tl.program_id(0) - start)
