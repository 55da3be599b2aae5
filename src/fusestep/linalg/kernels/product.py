"""A batched product of fp16 matrices, with the passes round it fused in."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusestep.backends.interface import Call
from fusestep.linalg.algebra import Factor
from fusestep.linalg.kernels.blocks import Places, place_of
from fusestep.linalg.kernels.launching import Launch, program_id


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


@triton.jit(do_not_specialize=["start"], do_not_specialize_on_alignment=["scale", "weight", "diagonal", "sides"])
def _product(  # type: ignore[no-untyped-def]
    a,
    b,
    out,
    scale,
    weight,
    addend,
    diagonal,
    sides,
    table,
    start,
    a_low,
    out_low,
    height,
    width,
    inner,
    a_row,
    a_inner,
    b_inner,
    b_column,
    out_row,
    tiles,
    A_IS_PRECISE: tl.constexpr,
    OUT_IS_PRECISE: tl.constexpr,
    FOR_EACH: tl.constexpr,
    SYMMETRIC: tl.constexpr,
    WHOLE_TILES: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    matrix, tile = (program_id(start) // tiles).to(tl.int64), program_id(start) % tiles
    if SYMMETRIC:
        tile_row, tile_column = lower_tile(tile)
    else:
        tile_row, tile_column = tile // tl.cdiv(width, COLUMNS), tile % tl.cdiv(width, COLUMNS)
    rows = tile_row * ROWS + tl.arange(0, ROWS)
    columns = tile_column * COLUMNS + tl.arange(0, COLUMNS)
    steps = tl.arange(0, DEPTH)
    left = rows[:, None] * a_row + steps[None, :] * a_inner
    a += matrix * height * inner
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
        if A_IS_PRECISE:
            total = tl.dot(_load(a + a_low + left, in_left), y, total)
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
        is_on_it = rows[:, None] == columns[None, :]
        if sides is not None:
            is_on_it &= rows[:, None] < tl.load(sides + matrix)
        total += tl.where(is_on_it, tl.load(diagonal + matrix) if FOR_EACH else diagonal, 0)

    mirrored = columns[:, None] * out_row + rows[None, :] if SYMMETRIC else None
    result = total.to(out.dtype.element_ty)
    _store(out + first, offsets, result, rows, columns, valid, height, mirrored, tile_row == tile_column)
    if OUT_IS_PRECISE:
        low = (total - result.to(tl.float32)).to(tl.float16)
        _store(out + out_low + first, offsets, low, rows, columns, valid, height, mirrored, tile_row == tile_column)


class _Form(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @property
    def low(self) -> int:
        """The offset of a precise batch's second part, or else 0."""
        return self.strides[0] if len(self.shape) == 4 else 0


@lru_cache(maxsize=1024)
def _launch(forms: tuple[Any, ...], kinds: tuple[Any, ...], symmetric: bool, alignment: int | None) -> Launch:
    """Chooses the tiles. All of `kinds` must be in the cache's key: a `Launch` takes one kind of each operand."""
    a, b, out = (_Form(*each) for each in forms)
    addend_dtype, for_each, *_ = kinds
    (count, height, inner), width = a.shape[-3:], b.shape[2]
    tiling = _WITH_LOW_PART if a.low else _USUAL
    if addend_dtype is torch.float32 or (symmetric and out.low):
        tiling = _SMALL
    rows, columns = (min(tiling.side, triton.next_power_of_2(side)) for side in (height, width))
    depth = min(tiling.depth, triton.next_power_of_2(inner))
    down, across = -(-height // rows), -(-width // columns)
    tiles = down * (down + 1) // 2 if symmetric else down * across
    whole_tiles = height % rows == width % columns == inner % depth == 0
    sizes = a.low, out.low, height, width, inner, *a.strides[-2:], *b.strides[-2:], out.shape[-1], tiles
    flags = bool(a.low), bool(out.low), for_each, symmetric, whole_tiles
    return Launch(
        _product, count * tiles, (*sizes, *flags, alignment or 1, rows, columns, depth), _WARPS, tiling.stages
    )


def product(
    a: Tensor,
    b: Tensor,
    out: Tensor,
    scale: Factor,
    addend: tuple[Factor, Tensor] | None,
    diagonal: Factor | None,
    sides: Tensor | None,
    symmetric: bool,
    places: Places | None,
    backwards: bool,
) -> Call:
    """Binds `Algebra.multiply`. With `places`, the results are blocks of `out`.

    `a` and `b` are contiguous batches or their transposes, and the other tensors are contiguous. `a` and `out` may be
    precise, as `HalfAlgebra` keeps that.
    """
    weight, matrix = addend or (None, None)
    table, alignment = places or (None, None)
    forms = (a.shape, a.stride(), a.dtype), (b.shape, b.stride(), b.dtype), (out.shape, out.stride(), out.dtype)
    kinds = None if matrix is None else matrix.dtype, type(scale) is Tensor, diagonal is None, sides is None
    launch = _launch(forms, kinds, symmetric, alignment)
    return launch.bind((a, b, out, scale, weight, matrix, diagonal, sides, table), backwards)
