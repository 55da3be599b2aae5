"""A batched product of fp16 matrices, with the passes round it fused in."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusestep.linalg.algebra import Factor
from fusestep.linalg.kernels.blocks import Places, place_of
from fusestep.linalg.kernels.launching import launch


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


def tiling(a: Tensor, out: Tensor, symmetric: bool) -> Tiling:
    depth = 32 if a.dtype is torch.float32 else 64  # which fits a GeForce card's shared memory
    return Tiling(128, 128, depth, 8, 3)


@triton.jit
def lower_tile(index):  # type: ignore[no-untyped-def]
    """Returns the row and the column of a tile on or below the diagonal. They are numbered row by row."""
    row = ((tl.sqrt(8.0 * index + 1.0) - 1.0) * 0.5).to(tl.int32)
    row -= (row * (row + 1) // 2 > index).to(tl.int32)
    row += ((row + 1) * (row + 2) // 2 <= index).to(tl.int32)
    return row, index - row * (row + 1) // 2


@triton.jit
def _product(  # type: ignore[no-untyped-def]
    a,
    b,
    out,
    scale,
    weight,
    addend,
    diagonal,
    table,
    height,
    width,
    inner,
    a_row,
    a_inner,
    b_inner,
    b_column,
    out_row,
    tiles,
    FOR_EACH: tl.constexpr,
    SYMMETRIC: tl.constexpr,
    WHOLE_TILES: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    matrix, tile = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    if SYMMETRIC:
        tile_row, tile_column = lower_tile(tile)
    else:
        tile_row, tile_column = tile // tl.cdiv(width, COLUMNS), tile % tl.cdiv(width, COLUMNS)
    rows = tile_row * ROWS + tl.arange(0, ROWS)
    columns = tile_column * COLUMNS + tl.arange(0, COLUMNS)
    steps = tl.arange(0, DEPTH)
    left = a + matrix * height * inner + (rows[:, None] * a_row + steps[None, :] * a_inner)
    right = b + matrix * inner * width + (steps[:, None] * b_inner + columns[None, :] * b_column)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for done in range(0, inner, DEPTH):
        if WHOLE_TILES:
            x, y = tl.load(left), tl.load(right)
        else:
            inside = steps < inner - done
            x = tl.load(left, mask=(rows[:, None] < height) & inside[None, :], other=0)
            y = tl.load(right, mask=inside[:, None] & (columns[None, :] < width), other=0)
        if a.dtype.element_ty == tl.float32:  # its rounded value, and then what the rounding left out
            rounded = x.to(tl.float16)
            total = tl.dot(rounded, y, total)
            x = (x - rounded.to(tl.float32)).to(tl.float16)
        total = tl.dot(x, y, total)
        left += DEPTH * a_inner
        right += DEPTH * b_inner

    first, out_height, out_width = matrix * height * width, height, width
    if table is not None:
        first, out_height, out_width = place_of(table, matrix, ALIGNMENT)
    offsets = rows[:, None] * out_row + columns[None, :]
    valid = (rows[:, None] < out_height) & (columns[None, :] < out_width)
    total *= tl.load(scale + matrix) if FOR_EACH else scale
    if addend is not None:
        added = tl.load(addend + first + offsets, mask=valid, other=0).to(tl.float32)
        total += (tl.load(weight + matrix) if FOR_EACH else weight) * added
    if diagonal is not None:
        on_it = tl.load(diagonal + matrix * height + rows, mask=rows < height)[:, None] if FOR_EACH else diagonal
        total += tl.where(rows[:, None] == columns[None, :], on_it, 0)

    result = total.to(out.dtype.element_ty)
    if SYMMETRIC:  # each element below the diagonal is stored twice
        mirrored = columns[:, None] * out_row + rows[None, :]
        if tile_row == tile_column:
            result = tl.where(rows[:, None] >= columns[None, :], result, tl.trans(result))
        else:
            tl.store(out + first + mirrored, tl.trans(result), mask=(rows[None, :] < height))
    tl.store(out + first + offsets, result, mask=valid)


def product(
    a: Tensor,
    b: Tensor,
    out: Tensor,
    scale: Factor,
    addend: tuple[Factor, Tensor] | None = None,
    diagonal: Factor | None = None,
    symmetric: bool = False,
    places: Places | None = None,
) -> None:
    """Does `Algebra.multiply`. All factors are numbers, or all are tensors. With `places`, results are blocks of `out`.

    `a` and `b` are contiguous batches or their transposes, and the other tensors are contiguous.
    """
    count, height, inner = a.shape
    width = b.shape[2]
    rows, columns, depth, warps, stages = tiling(a, out, symmetric)
    rows, columns = min(rows, triton.next_power_of_2(height)), min(columns, triton.next_power_of_2(width))
    depth = min(depth, triton.next_power_of_2(inner))
    down, across = -(-height // rows), -(-width // columns)
    tiles = down * (down + 1) // 2 if symmetric else down * across
    whole_tiles = height % rows == width % columns == inner % depth == 0
    table, alignment = places or (None, 1)
    tensors = a, b, out, scale, *(addend or (None, None)), diagonal, table
    sizes = height, width, inner, *a.stride()[1:], *b.stride()[1:], out.shape[2], tiles
    constants = isinstance(scale, Tensor), symmetric, whole_tiles, alignment, rows, columns, depth
    launch(_product, count * tiles, *tensors, *sizes, *constants, warps=warps, stages=stages)
