"""Cuts matrices into padded blocks, and scales each to a given norm."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from fusestep.backends.uploads import upload
from fusestep.linalg.algebra import SMALLEST_NORM
from fusestep.linalg.blocks import ALIGNMENT, Blocks
from fusestep.linalg.kernels.launching import Launch, program_id

_TILE_ELEMENTS, _MOST_COLUMNS = 8192, 256
_WARPS = 8
_SMALLEST_NORM = tl.constexpr(SMALLEST_NORM)


class Places(NamedTuple):
    """Where each block of a contiguous batch of matrices lies."""

    table: Tensor  # int64 (blocks, 3): the offset of its first element, its rows and its columns
    alignment: int  # of the offsets and the columns


@lru_cache(maxsize=256)
@torch.inference_mode(False)
def places(blocks: Blocks, matrices: int, device: torch.device) -> Places:
    rows, columns = sum(blocks.heights), sum(blocks.widths)
    in_one_matrix = [(block.top * columns + block.left, block.rows, block.columns) for block in blocks.each()]
    table = np.tile(np.array(in_one_matrix, np.int64), (matrices, 1, 1))
    table[:, :, 0] += rows * columns * np.arange(matrices, dtype=np.int64)[:, None]
    is_aligned = all(width % ALIGNMENT == 0 for width in blocks.widths)
    return Places(upload(table.reshape(-1, 3), device), ALIGNMENT if is_aligned else 1)


@triton.jit
def place_of(table, block, ALIGNMENT: tl.constexpr):  # type: ignore[no-untyped-def]
    offset = tl.multiple_of(tl.load(table + 3 * block), ALIGNMENT)
    columns = tl.multiple_of(tl.load(table + 3 * block + 2).to(tl.int32), ALIGNMENT)
    return offset, tl.load(table + 3 * block + 1).to(tl.int32), columns


@triton.jit
def _load_tile(  # type: ignore[no-untyped-def]
    matrices, table, program, stride, tiles, across, ALIGNMENT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    tile = program % tiles
    offset, height, width = place_of(table, program // tiles, ALIGNMENT)
    rows = (tile // across * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tile % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (rows < height) & (columns < width)
    return tl.load(matrices + offset + rows.to(tl.int64) * stride + columns, mask=inside, other=0), rows, columns


@triton.jit
def _norm(x):  # type: ignore[no-untyped-def]
    # Squares would overflow or vanish, unless the largest element is made 1 first.
    largest = tl.maximum(tl.max(tl.abs(x)), _SMALLEST_NORM)
    x *= 1 / largest
    return largest * tl.sqrt_rn(tl.sum(x * x))


@triton.jit(do_not_specialize=["start"])
def _tile_norms(  # type: ignore[no-untyped-def]
    matrices,
    table,
    norms,
    start,
    stride,
    tiles,
    across,
    ALIGNMENT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    x, _, _ = _load_tile(matrices, table, program_id(start), stride, tiles, across, ALIGNMENT, ROWS, COLUMNS)
    tl.store(norms + program_id(start), _norm(x))


@triton.jit(do_not_specialize=["start"])
def _scale_tiles(  # type: ignore[no-untyped-def]
    matrices,
    table,
    norms,
    out,
    scales,
    wanted,
    diagonal,
    start,
    out_low,
    out_rows,
    out_columns,
    stride,
    tiles,
    across,
    ALIGNMENT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    MOST_TILES: tl.constexpr,
    IS_PRECISE: tl.constexpr,
):
    program = program_id(start)
    x, rows, columns = _load_tile(matrices, table, program, stride, tiles, across, ALIGNMENT, ROWS, COLUMNS)
    block = (program // tiles).to(tl.int64)
    each = tl.arange(0, MOST_TILES)
    norm = _norm(tl.load(norms + block * tiles + each, mask=each < tiles, other=0))
    divisor = tl.where(norm < _SMALLEST_NORM, _SMALLEST_NORM, norm)  # which keeps a NaN
    if program % tiles == 0:
        tl.store(scales + block, tl.where(norm == 0, 0, divisor / wanted))
    offsets = (block * out_rows + rows) * out_columns + columns
    valid = (rows < out_rows) & (columns < out_columns)
    scaled = x * (1 / divisor) * wanted + tl.where(rows == columns, diagonal, 0)
    rounded = scaled.to(tl.float16)
    tl.store(out + offsets, rounded, mask=valid)
    if IS_PRECISE:
        tl.store(out + out_low + offsets, (scaled - rounded.to(tl.float32)).to(tl.float16), mask=valid)


@lru_cache(maxsize=256)
def _launches(shape: tuple[int, ...], low: int, stride: int, alignment: int) -> tuple[int, Launch, Launch]:
    """Returns the number of tiles for a result of this shape, and the two kernels."""
    count, rows, columns = shape[-3:]
    tile_columns = min(triton.next_power_of_2(columns), _MOST_COLUMNS)
    tile_rows = min(triton.next_power_of_2(rows), _TILE_ELEMENTS // tile_columns)
    across = -(-columns // tile_columns)
    tiles = across * -(-rows // tile_rows)
    tiling = stride, tiles, across, alignment, tile_rows, tile_columns
    sizes = low, rows, columns, *tiling, max(triton.next_power_of_2(tiles), 32), len(shape) == 4
    programs = count * tiles
    return programs, Launch(_tile_norms, programs, tiling, _WARPS), Launch(_scale_tiles, programs, sizes, _WARPS)


def cut(matrices: Tensor, blocks: Blocks, out: Tensor, norm: float, diagonal: float) -> Tensor:
    """Fills `out` with the scaled blocks of a contiguous fp32 batch. Returns the factors that undo the scaling."""
    table, alignment = places(blocks, matrices.shape[0], matrices.device)
    tiles, measuring, scaling = _launches(out.shape, out.stride(0), matrices.shape[2], alignment)
    norms, scales = matrices.new_empty(tiles), matrices.new_empty(out.shape[-3])
    measuring.bind((matrices, table, norms), backwards=True)()
    scaling.bind((matrices, table, norms, out, scales, float(norm), float(diagonal)), backwards=False)()
    return scales
