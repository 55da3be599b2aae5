"""Launches a hand-written kernel with little work on the host."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from torch import Tensor

from fusestep import torch_compat
from fusestep.backends.triton.compiler import interpreting, spills, usable_cache

_compiled: dict[tuple[Any, ...], Any] = {}
_spills = cache(spills)


def without_spills(compile_with: Callable[..., Any], warps: int = 4) -> Any:
    """Spreads a tile over twice the warps if it does not fit in their registers."""
    compiled = compile_with(num_warps=warps)
    return compile_with(num_warps=2 * warps) if _spills(compiled) else compiled


def launch(
    kernel: Any, programs: int, operands: tuple[Any, ...], sizes: tuple[int, ...], warps: int, stages: int = 3
) -> None:
    """Launches it on the current stream of the first operand's device, which must be the current device.

    Its arguments are the `operands`, each a tensor, a float or None, and then the `sizes`, which include its constants.
    """
    if interpreting():
        kernel[programs,](*operands, *sizes)
        return
    values = [each.data_ptr() if type(each) is Tensor else each for each in operands]
    # All that Triton may specialise a kernel for.
    kinds = [(each.dtype, at % 16) if at is not each else type(each) for each, at in zip(operands, values, strict=True)]
    device = operands[0].get_device()
    key = id(kernel), device, warps, stages, sizes, *kinds
    if (compiled := _compiled.get(key)) is None:
        with usable_cache():
            compile_with = partial(kernel.warmup, *operands, *sizes, grid=(1,), num_stages=stages)
            compiled = _compiled[key] = without_spills(compile_with, warps)
    run = compiled.run  # which loads `function`
    stream = torch_compat.raw_stream(device)
    run(programs, 1, 1, stream, compiled.function, compiled.packed_metadata, None, None, None, *values, *sizes)


def power_of_2_above(size: int) -> int:
    """Returns the least that is not below it. Triton's own function for this is slow."""
    return 1 << (size - 1).bit_length()
