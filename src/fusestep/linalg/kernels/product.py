"""A batched product of fp16 matrices, with the passes round it fused in."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusestep.linalg.algebra import Factor
from fusestep.linalg.kernels.blocks import Places, parts_of, place_of
from fusestep.linalg.kernels.launching import launch, power_of_2_above


class Tiling(NamedTuple):
    side: int
    depth: int
    stages: int


# Measured on an H100 with matrices of 512². Each fits the shared memory of a GeForce card.
_USUAL, _WITH_LOW_PART = Tiling(128, 64, 3), Tiling(128, 32, 4)
_SMALL = Tiling(64, 64, 3)  # a larger tile has no registers left for an fp32 addend, or for two mirrored results
_WARPS = 4


@triton.jit
def lower_tile(index):  # type: ignore[no-untyped-def]
    """Returns the row and the column of a tile on or below the diagonal. They are numbered row by row."""
    row = ((tl.sqrt(8.0 * index + 1.0) - 1.0) * 0.5).to(tl.int32)
    row -= (row * (row + 1) // 2 > index).to(tl.int32)
    row += ((row + 1) * (row + 2) // 2 <= index).to(tl.int32)
    return row, index - row * (row + 1) // 2


@triton.jit
def _load(addresses, mask):  # type: ignore[no-untyped-def]
    return tl.load(addresses) if mask is None else tl.load(addresses, mask=mask, other=0)


@triton.jit
def _store(out, offsets, result, rows, columns, valid, height, mirrored, is_on_diagonal):  # type: ignore[no-untyped-def]
    """With `mirrored` offsets, it stores each element below the diagonal above it too."""
    if mirrored is not None:
        if is_on_diagonal:
            result = tl.where(rows[:, None] >= columns[None, :], result, tl.trans(result))
        else:
            tl.store(out + mirrored, tl.trans(result), mask=rows[None, :] < height)
    tl.store(out + offsets, result, mask=valid)


@triton.jit
def _product(  # type: ignore[no-untyped-def]
    a,
    a_low,
    b,
    out,
    out_low,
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
    left = rows[:, None] * a_row + steps[None, :] * a_inner
    a += matrix * height * inner
    if a_low is not None:
        a_low += matrix * height * inner
    right = b + matrix * inner * width + (steps[:, None] * b_inner + columns[None, :] * b_column)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for done in range(0, inner, DEPTH):
        in_left, in_right = None, None
        if not WHOLE_TILES:
            inside = steps < inner - done
            in_left = (rows[:, None] < height) & inside[None, :]
            in_right = inside[:, None] & (columns[None, :] < width)
        y = _load(right, in_right)
        total = tl.dot(_load(a + left, in_left), y, total)
        if a_low is not None:
            total = tl.dot(_load(a_low + left, in_left), y, total)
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

    mirrored = columns[:, None] * out_row + rows[None, :] if SYMMETRIC else None
    result = total.to(out.dtype.element_ty)
    _store(out + first, offsets, result, rows, columns, valid, height, mirrored, tile_row == tile_column)
    if out_low is not None:
        low = (total - result.to(tl.float32)).to(tl.float16)
        _store(out_low + first, offsets, low, rows, columns, valid, height, mirrored, tile_row == tile_column)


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

    `a` and `b` are contiguous batches or their transposes, and the other tensors are contiguous. `a` and `out` may be
    precise, as `HalfAlgebra` keeps that.
    """
    (a, a_low), (out, out_low) = parts_of(a), parts_of(out)
    count, height, inner = a.shape
    width = b.shape[2]
    weight, matrix = addend or (None, None)
    tiling = _USUAL if a_low is None else _WITH_LOW_PART
    if (matrix is not None and matrix.dtype is torch.float32) or (symmetric and out_low is not None):
        tiling = _SMALL
    rows, columns = min(tiling.side, power_of_2_above(height)), min(tiling.side, power_of_2_above(width))
    depth = min(tiling.depth, power_of_2_above(inner))
    down, across = -(-height // rows), -(-width // columns)
    tiles = down * (down + 1) // 2 if symmetric else down * across
    whole_tiles = height % rows == width % columns == inner % depth == 0
    table, alignment = places or (None, 1)
    operands = a, a_low, b, out, out_low, scale, weight, matrix, diagonal, table
    sizes = height, width, inner, *a.stride()[1:], *b.stride()[1:], out.shape[2], tiles
    constants = isinstance(scale, Tensor), symmetric, whole_tiles, alignment, rows, columns, depth
    launch(_product, count * tiles, operands, (*sizes, *constants), _WARPS, tiling.stages)
