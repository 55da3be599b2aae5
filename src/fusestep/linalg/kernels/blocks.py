"""Cuts matrices into padded blocks, and scales each to a given norm."""

from functools import lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusestep.linalg.algebra import SMALLEST_NORM
from fusestep.linalg.blocks import ALIGNMENT, Blocks
from fusestep.linalg.kernels.launching import launch, power_of_2_above

_TILE_ELEMENTS, _MOST_COLUMNS = 8192, 256
_WARPS = 8
_SMALLEST_NORM = tl.constexpr(SMALLEST_NORM)


def parts_of(batch: Tensor) -> tuple[Tensor, Tensor | None]:
    """Returns its values in fp16 and, if it is precise, what their rounding left out."""
    return (batch, None) if batch.dim() == 3 else batch.unbind()  # type: ignore[return-value]


class Places(NamedTuple):
    """Where each block of a contiguous batch of matrices lies."""

    table: Tensor  # int64 (blocks, 3): the offset of its first element, its rows and its columns
    alignment: int  # of the offsets and the columns


@lru_cache(maxsize=256)
@torch.inference_mode(False)
def places(blocks: Blocks, matrices: int, device: torch.device) -> Places:
    rows, columns = sum(blocks.heights), sum(blocks.widths)
    one = [(block.top * columns + block.left, block.rows, block.columns) for block in blocks.each()]
    table = torch.tensor(one, device="cpu").repeat(matrices, 1, 1)
    table[:, :, 0] += rows * columns * torch.arange(matrices, device="cpu")[:, None]
    table = table.flatten(0, 1).pin_memory() if device.type == "cuda" else table.flatten(0, 1)
    is_aligned = all(width % ALIGNMENT == 0 for width in blocks.widths)
    return Places(table.to(device, non_blocking=True), ALIGNMENT if is_aligned else 1)


@triton.jit
def place_of(table, block, ALIGNMENT: tl.constexpr):  # type: ignore[no-untyped-def]
    offset = tl.multiple_of(tl.load(table + 3 * block), ALIGNMENT)
    columns = tl.multiple_of(tl.load(table + 3 * block + 2).to(tl.int32), ALIGNMENT)
    return offset, tl.load(table + 3 * block + 1).to(tl.int32), columns


@triton.jit
def _load_tile(  # type: ignore[no-untyped-def]
    matrices, table, stride, tiles, across, ALIGNMENT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    tile = tl.program_id(0) % tiles
    offset, height, width = place_of(table, tl.program_id(0) // tiles, ALIGNMENT)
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


@triton.jit
def _tile_norms(  # type: ignore[no-untyped-def]
    matrices, table, norms, stride, tiles, across, ALIGNMENT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    x, _, _ = _load_tile(matrices, table, stride, tiles, across, ALIGNMENT, ROWS, COLUMNS)
    tl.store(norms + tl.program_id(0), _norm(x))


@triton.jit
def _scale_tiles(  # type: ignore[no-untyped-def]
    matrices,
    table,
    norms,
    out,
    out_low,
    scales,
    wanted,
    diagonal,
    out_rows,
    out_columns,
    stride,
    tiles,
    across,
    ALIGNMENT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    MOST_TILES: tl.constexpr,
):
    x, rows, columns = _load_tile(matrices, table, stride, tiles, across, ALIGNMENT, ROWS, COLUMNS)
    block = (tl.program_id(0) // tiles).to(tl.int64)
    each = tl.arange(0, MOST_TILES)
    norm = _norm(tl.load(norms + block * tiles + each, mask=each < tiles, other=0))
    divisor = tl.where(norm < _SMALLEST_NORM, _SMALLEST_NORM, norm)  # which keeps a NaN
    if tl.program_id(0) % tiles == 0:
        tl.store(scales + block, tl.where(norm == 0, 0, divisor / wanted))
    offsets = (block * out_rows + rows) * out_columns + columns
    valid = (rows < out_rows) & (columns < out_columns)
    scaled = x * (1 / divisor) * wanted + tl.where(rows == columns, diagonal, 0)
    rounded = scaled.to(tl.float16)
    tl.store(out + offsets, rounded, mask=valid)
    if out_low is not None:
        tl.store(out_low + offsets, (scaled - rounded.to(tl.float32)).to(tl.float16), mask=valid)


def cut(matrices: Tensor, blocks: Blocks, out: Tensor, norm: float, diagonal: float) -> Tensor:
    """Fills `out` with the scaled blocks of a contiguous fp32 batch. Returns the factors that undo the scaling."""
    table, alignment = places(blocks, len(matrices), matrices.device)
    count, rows, columns = out.shape[-3:]
    tile_columns = min(power_of_2_above(columns), _MOST_COLUMNS)
    tile_rows = min(power_of_2_above(rows), _TILE_ELEMENTS // tile_columns)
    across = -(-columns // tile_columns)
    tiles = across * -(-rows // tile_rows)
    norms, scales = matrices.new_empty(count * tiles), matrices.new_empty(count)
    tiling = matrices.shape[2], tiles, across, alignment, tile_rows, tile_columns
    launch(_tile_norms, count * tiles, (matrices, table, norms), tiling, _WARPS)
    operands = matrices, table, norms, *parts_of(out), scales, float(norm), float(diagonal)
    launch(_scale_tiles, count * tiles, operands, (rows, columns, *tiling, max(power_of_2_above(tiles), 32)), _WARPS)
    return scales
