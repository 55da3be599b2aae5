"""The Triton kernel behind `symmetric_product`: it multiplies the tiles on and below the diagonal, and mirrors them."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusestep.backends import compat
from fusestep.backends.triton import usable_cache

TILE, DEPTH, WARPS, STAGES = 128, 64, 4, 3

_compiled: dict[object, Any] = {}


@triton.jit
def _kernel(  # type: ignore[no-untyped-def]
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
    # The triangle's tiles are numbered row by row.
    index = tl.program_id(0)
    tile_row = ((tl.sqrt(8.0 * index + 1.0) - 1.0) * 0.5).to(tl.int32)
    tile_row -= (tile_row * (tile_row + 1) // 2 > index).to(tl.int32)
    tile_row += ((tile_row + 1) * (tile_row + 2) // 2 <= index).to(tl.int32)
    tile_column = index - tile_row * (tile_row + 1) // 2
    matrix = tl.program_id(1).to(tl.int64)

    rows = tile_row * TILE + tl.arange(0, TILE)
    columns = tile_column * TILE + tl.arange(0, TILE)
    steps = tl.arange(0, DEPTH)
    left = a + matrix * size * inner + (rows[:, None] * a_row + steps[None, :] * a_inner)
    right = b + matrix * size * inner + (steps[:, None] * b_inner + columns[None, :] * b_column)
    total = tl.zeros((TILE, TILE), tl.float32)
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

    first = matrix * size * size
    lower = rows[:, None] * size + columns[None, :]
    valid = (rows[:, None] < size) & (columns[None, :] < size)
    total *= scale
    if HAS_ADDEND:
        total += weight * tl.load(addend + first + lower, mask=valid, other=0).to(tl.float32)
    result = total.to(out.dtype.element_ty)
    if tile_row == tile_column:
        result = tl.where(rows[:, None] >= columns[None, :], result, tl.trans(result))
    tl.store(out + first + lower, result, mask=valid)
    if tile_row != tile_column:
        upper = columns[:, None] * size + rows[None, :]
        tl.store(out + first + upper, tl.trans(result), mask=(columns[:, None] < size) & (rows[None, :] < size))


def tiled_product(a: Tensor, b: Tensor, scale: float, addend: tuple[float, Tensor] | None) -> Tensor:
    """`a` and `b` are contiguous batches, or their transposes, and the addend is contiguous."""
    count, size, inner = a.shape
    out = torch.empty(count, size, size, dtype=a.dtype, device=a.device)
    weight, matrix = addend or (0.0, out)
    tiles = triton.cdiv(size, TILE)
    grid = (tiles * (tiles + 1) // 2, count, 1)
    shape = (size, inner, *a.stride()[1:], *b.stride()[1:], addend is not None, size % TILE == inner % DEPTH == 0)
    arguments = (a, b, matrix, out, float(scale), float(weight), *shape, TILE, DEPTH)
    # Triton's own dispatch takes longer than a small product does.
    key = (shape, a.dtype, a.device, a.data_ptr() % 16, b.data_ptr() % 16, matrix.data_ptr() % 16)
    if (kernel := _compiled.get(key)) is None:
        with usable_cache():
            _compiled[key] = _kernel[grid](*arguments, num_warps=WARPS, num_stages=STAGES)
    else:
        kernel[grid](*arguments, stream=compat.raw_stream(a.device.index))
    return out
