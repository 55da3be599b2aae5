"""The kernels of Newton-Schulz, whose launches are bound once."""

from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusestep import torch_compat
from fusestep.backends.interface import Call
from fusestep.backends.triton.compiler import interpreting, native_launch, usable_cache
from fusestep.backends.triton.summing import add_squares, no_squares
from fusestep.linalg.kernels.launching import without_spills
from fusestep.linalg.kernels.product import lower_tile

_TILE, _DEPTH = 128, 64
_CHUNK = 4096  # elements that normalising takes at a time
_PARTS = 256  # the most partial sums of a matrix


def _launch(kernel: Any, grid: tuple[int, int], *arguments: Any) -> Call:
    """Binds a launch on the current stream of the first argument's device, which must be the current device."""
    if interpreting():
        return partial(kernel[grid], *arguments)
    with usable_cache():
        compiled = without_spills(partial(kernel.warmup, *arguments, grid=grid, num_stages=3))
    return native_launch(compiled, (*grid, 1), arguments, torch_compat.raw_stream_of(arguments[0]))


@triton.jit
def _combine(scales, totals):  # type: ignore[no-untyped-def]
    """Adds sums that each stand for total / scale², and returns another such."""
    scale = tl.min(scales)
    ratios = tl.maximum(tl.div_rn(tl.broadcast_to(scale, scales.shape), scales), 2.0**-63)  # so that inf stays inf
    return scale, tl.sum(totals * ratios * ratios)


@triton.jit
def _sum_squares(batch, partials, elements, span, CHUNK: tl.constexpr):  # type: ignore[no-untyped-def]
    matrix, part = tl.program_id(1).to(tl.int64), tl.program_id(0).to(tl.int64)
    scales, totals, unused = no_squares(128)
    for done in range(0, span, CHUNK):
        offsets = part * span + done + tl.arange(0, CHUNK)
        x = tl.load(batch + matrix * elements + offsets, mask=offsets < elements, other=0).to(tl.float32)
        scales, totals, unused = add_squares(scales, totals, unused, x, 8, None, False)
    scale, total = _combine(scales, totals)
    own = partials + 2 * (matrix * tl.num_programs(0) + part)
    tl.store(own, scale)
    tl.store(own + 1, total)


@triton.jit
def _divide(batch, out, partials, most, elements, span, CHUNK: tl.constexpr, PARTS: tl.constexpr):  # type: ignore[no-untyped-def]
    matrix, part = tl.program_id(1).to(tl.int64), tl.program_id(0).to(tl.int64)
    parts = tl.arange(0, PARTS)
    each, present = partials + 2 * (matrix * tl.num_programs(0) + parts), parts < tl.num_programs(0)
    scale, total = _combine(tl.load(each, mask=present, other=2.0**127), tl.load(each + 1, mask=present, other=0))
    factor = tl.minimum(tl.div_rn(scale, tl.sqrt_rn(total)), most)
    for done in range(0, span, CHUNK):
        offsets = part * span + done + tl.arange(0, CHUNK)
        x = tl.load(batch + matrix * elements + offsets, mask=offsets < elements).to(tl.float32)
        tl.store(out + matrix * elements + offsets, (x * factor).to(out.dtype.element_ty), mask=offsets < elements)


def normalise(batch: Tensor, out: Tensor, floor: float) -> list[Call]:
    """Normalises contiguous batches. torch's division into another dtype is not vectorised, and is 4 times slower."""
    count, rows, columns = batch.shape
    elements = rows * columns
    span = -(-elements // (_PARTS * _CHUNK)) * _CHUNK
    grid = (-(-elements // span), count)
    partials = batch.new_empty((*grid[::-1], 2), dtype=torch.float32)
    return [
        _launch(_sum_squares, grid, batch, partials, elements, span, _CHUNK),
        _launch(_divide, grid, batch, out, partials, 1 / floor, elements, span, _CHUNK, _PARTS),
    ]


@triton.jit
def _lower_triangle(  # type: ignore[no-untyped-def]
    a,
    b,
    addend,
    out,
    scale,
    weight,
    size,
    inner,
    a_row,
    a_inner,
    b_inner,
    b_column,
    HAS_ADDEND: tl.constexpr,
    WHOLE_TILES: tl.constexpr,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
):
    # Multiplies the tiles on and below the diagonal, and mirrors them.
    tile_row, tile_column = lower_tile(tl.program_id(0))
    matrix = tl.program_id(1).to(tl.int64)

    rows = tile_row * TILE + tl.arange(0, TILE)
    columns = tile_column * TILE + tl.arange(0, TILE)
    steps = tl.arange(0, DEPTH)
    left = a + matrix * size * inner + (rows[:, None] * a_row + steps[None, :] * a_inner)
    right = b + matrix * size * inner + (steps[:, None] * b_inner + columns[None, :] * b_column)
    first = matrix * size * size
    lower = rows[:, None] * size + columns[None, :]
    valid = (rows[:, None] < size) & (columns[None, :] < size)
    total = tl.zeros((TILE, TILE), tl.float32)
    if HAS_ADDEND:  # after the loop, there would be no registers for both it and the total
        total = weight * tl.load(addend + first + lower, mask=valid, other=0).to(tl.float32)
    for done in range(0, inner, DEPTH):
        if WHOLE_TILES:
            total = tl.dot(tl.load(left), tl.load(right), total)
        else:
            inside = steps < inner - done
            x = tl.load(left, mask=(rows[:, None] < size) & inside[None, :], other=0)
            y = tl.load(right, mask=inside[:, None] & (columns[None, :] < size), other=0)
            total = tl.dot(x, y, total)
        left += DEPTH * a_inner
        right += DEPTH * b_inner

    result = (total * scale).to(out.dtype.element_ty)
    if tile_row == tile_column:
        result = tl.where(rows[:, None] >= columns[None, :], result, tl.trans(result))
    tl.store(out + first + lower, result, mask=valid)
    if tile_row != tile_column:
        upper = columns[:, None] * size + rows[None, :]
        tl.store(out + first + upper, tl.trans(result), mask=(columns[:, None] < size) & (rows[None, :] < size))


def symmetric_product(a: Tensor, b: Tensor, out: Tensor, scale: float, addend: tuple[float, Tensor] | None) -> Call:
    """Binds the product of two contiguous batches, or their transposes. The other tensors are contiguous."""
    count, size, inner = a.shape
    weight, matrix = addend or (0.0, out)
    if addend and not scale:  # the kernel scales the addend too, so leave the product out instead
        scale, inner = 1.0, 0
    # Unless Triton knows that rows are aligned, each element needs its own address, and a whole tile's do not fit.
    tile = _TILE if size % 16 == inner % 16 == 0 else _TILE // 2
    tiles = -(-size // tile)
    whole_tiles = size % tile == inner % _DEPTH == 0
    shape = (size, inner, *a.stride()[1:], *b.stride()[1:], addend is not None, whole_tiles, tile, _DEPTH)
    grid = (tiles * (tiles + 1) // 2, count)
    return _launch(_lower_triangle, grid, a, b, matrix, out, float(scale), float(weight / (scale or 1)), *shape)
