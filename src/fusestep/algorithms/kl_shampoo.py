from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any, ClassVar, Literal, NamedTuple, Unpack

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusestep.algorithms.adamw_groups import WithAdamWGroups
from fusestep.algorithms.muon import adamw_beside_muon, check_hidden_matrices, checked_matrices, decayed, muon
from fusestep.algorithms.muon_groups import muon_groups
from fusestep.algorithms.parts import checked_split
from fusestep.language import ops
from fusestep.language.expr import Expr
from fusestep.language.inputs import Constant
from fusestep.language.matrix_ops import MatrixFunction, due
from fusestep.language.rule import FRACTION, State, algorithm
from fusestep.linalg.algebra import SMALLEST_NORM, Algebra, Scaled
from fusestep.linalg.blocks import Blocks, Split, near_equal
from fusestep.linalg.roots import LEAST_DAMPING, inverse_roots
from fusestep.optimizer.trainers import InPlaceOfAdamW
from fusestep.options import OptionsAndFlags
from fusestep.options.arguments import as_flag, checked_count, checked_number
from fusestep.runtime.table import upload

_FIRST_ROOTS = 30  # steps on which a root is always taken
_NORM = 32.0  # of a block in half precision, which a root multiplies by at most 1 / √LEAST_DAMPING
# A root is scaled down once its covariance has grown by more than this. Otherwise nothing would limit the step that a
# sudden large gradient gives before the next root is taken.
_MOST_GROWTH = 32.0
# A block starts afresh if its gradient is this much larger than its covariances expect, as after a long run of zeros.
# Otherwise they would grow by the square of that, which could overflow.
_LARGEST_JUMP = 1e12
_SMALLEST_SCALE = 1e-30  # of a root, so that a block whose gradients have stopped comes to rest


class Blocking(NamedTuple):
    block_size: int
    parts: Split

    def of(self, shape: tuple[int, ...]) -> Blocks:
        rows, columns = shape[0], math.prod(shape[1:])
        if problem := self.parts.problem(rows, columns):
            raise ValueError(f"KLShampoo cannot cut a matrix of shape {shape}: {problem}")
        return _blocks(self, rows, columns)


@lru_cache(maxsize=1024)
def _blocks(blocking: Blocking, rows: int, columns: int) -> Blocks:
    return Blocks(*(near_equal(sides, blocking.block_size) for sides in blocking.parts.sizes(rows, columns)))


class _Sizes(NamedTuple):
    """Of the blocks of all batches, one after another. Of two rows, the first is for L, and the second for R."""

    counts: list[int]  # of each batch's blocks
    matrices: Tensor  # (blocks,): which one each is in
    sides: Tensor  # (2, blocks)
    rms_factor: Tensor  # (blocks,): from a scale to an rms
    first_scale: Tensor  # (2, blocks): of a root, over the rms

    def by_batch(self, values: Tensor) -> Sequence[Tensor]:
        """Splits a value for each block. Two rows give the parts for each L, and then those for each R."""
        return values.view(-1).split_with_sizes(self.counts * values.dim())


@lru_cache(maxsize=256)
@torch.inference_mode(False)
def _sizes(batches: tuple[tuple[Blocks, int], ...], damping: float, device: torch.device, dtype: torch.dtype) -> _Sizes:
    def tensor(values: Any) -> Tensor:
        return upload(np.ascontiguousarray(values, np.float64 if dtype is torch.float64 else np.float32), device)

    matrices = [blocks for blocks, count in batches for _ in range(count)]
    indices = np.repeat(np.arange(len(matrices)), [blocks.number for blocks in matrices])
    sides = np.array([(block.rows, block.columns) for blocks in matrices for block in blocks.each()]).T
    numbers = sides, _NORM / np.sqrt(sides.prod(0)), 1 + damping * np.sqrt(sides)
    return _Sizes([blocks.number * count for blocks, count in batches], upload(indices, device), *map(tensor, numbers))


def _new_covariances(
    algebra: Algebra,
    sizes: _Sizes,
    gradients: list[Scaled],
    old: list[Tensor],
    roots: list[Tensor],
    scales: Tensor,
    beta2: Tensor,
) -> tuple[list[Tensor], Tensor]:
    """Returns each batch's L and then each one's R, like `old` and `roots`, and the scales once new blocks have one."""
    size = torch.cat([gradient.scale for gradient in gradients])
    rms = size * sizes.rms_factor
    starts = rms > _LARGEST_JUMP * scales.sqrt().prod(0)
    scales = torch.where(starts, rms * sizes.first_scale, scales)
    at_start = starts * beta2  # the weight of rms·I, in the place of the old covariance
    kept, added = sizes.by_batch(beta2 - at_start), sizes.by_batch(at_start * rms)
    weights = sizes.by_batch(size / (scales.clamp_min(SMALLEST_NORM) * sizes.sides).flip(0) * (size * (1 - beta2)))

    batches, new = len(gradients), list(map(torch.empty_like, old))
    for index, sides in enumerate(sizes.by_batch(sizes.sides)):
        batch, g = index % batches, gradients[index % batches].values
        x = algebra.multiply(g, roots[batches + batch].mT) if index < batches else algebra.multiply(roots[batch], g).mT
        terms: Any = dict(scale=weights[index], addend=(kept[batch], old[index]), diagonal=added[batch], sides=sides)
        algebra.multiply(x, x.mT, **terms, symmetric=True, out=new[index])
    return new, scales


def whiten_blocks(
    g: list[Tensor],
    direction: list[Tensor],
    left: list[Tensor],
    right: list[Tensor],
    left_root: list[Tensor],
    right_root: list[Tensor],
    left_scale: list[Tensor],
    right_scale: list[Tensor],
    *,
    beta2: list[Tensor],
    refresh: list[Callable[..., Any]],
    blocking: list[Blocking],
    damping: list[float],
    shape: list[tuple[int, ...]],
    algebra: Algebra,
) -> list[Sequence[Tensor]]:
    """Returns A·N·B for each block, and the new state, whose tensors have the dimensions (matrices, blocks, ...).

    Each list has an item for each batch, so that all share the small operations, and the iteration for their roots.
    A is `left_root` / √`left_scale`, which keeps it within half precision. The scale is the mean of L's diagonal when
    the root was taken, and 0 until the block's first gradient.
    """
    batches, blocks = len(g), list(map(blocking[0].of, shape))
    sizes = _sizes(tuple(zip(blocks, (each.shape[0] for each in g), strict=True)), damping[0], g[0].device, g[0].dtype)
    roots, old_scales = left_root + right_root, left_scale + right_scale
    covariances, scales = _new_covariances(
        algebra,
        sizes,
        [algebra.cut(*pair, _NORM) for pair in zip(g, blocks, strict=True)],
        [each.flatten(0, 1) for each in left + right],
        [each.flatten(0, 1) for each in roots],
        torch.cat([each.view(-1) for each in old_scales]).view(2, -1),
        torch.cat(beta2).take(sizes.matrices),
    )
    means = torch.cat([each.diagonal(0, 1, 2).sum(1) for each in covariances]).view(2, -1) / sizes.sides

    @cache
    def new_roots() -> tuple[list[Tensor], Sequence[Tensor]]:
        new_scales = torch.where(means == 0, scales, means.clamp_min(_SMALLEST_SCALE))
        return inverse_roots(algebra, covariances, damping[0], sizes.by_batch(means)), sizes.by_batch(new_scales)

    def new_root(index: int) -> tuple[Tensor, Tensor]:
        root, scale = (each[index] for each in new_roots())
        return root.view_as(roots[index]).to(roots[index].dtype), scale.view_as(old_scales[index])

    grown = sizes.by_batch(torch.maximum(scales, means / _MOST_GROWTH))
    chosen = [
        refresh[index % batches](partial(new_root, index), (root, grown[index].view_as(old_scales[index])))
        for index, root in enumerate(roots)
    ]
    a, b = ([root for root, _ in side] for side in (chosen[:batches], chosen[batches:]))
    new_scales = [scale for _, scale in chosen]

    directions = [algebra.cut(*pair, _NORM) for pair in zip(direction, blocks, strict=True)]
    divisors = torch.cat([each.view(-1) for each in new_scales]).view(2, -1).sqrt().prod(0).clamp_min(SMALLEST_NORM)
    factors = sizes.by_batch(torch.cat([each.scale for each in directions]) / divisors)
    for batch in range(batches):
        half_way = algebra.multiply(a[batch].flatten(0, 1), directions[batch].values)
        algebra.multiply_into(g[batch], blocks[batch], half_way, b[batch].flatten(0, 1).mT, factors[batch])
    stored = [new.view_as(old) for new, old in zip(covariances, left + right, strict=True)]
    return [g, stored[:batches], stored[batches:], a, b, new_scales[:batches], new_scales[batches:]]


def _squares(side: int, shape: tuple[int, ...], *, blocking: Blocking, **_: Any) -> tuple[int, ...]:
    blocks = blocking.of(shape)
    return blocks.number, blocks.padded[side], blocks.padded[side]


def _numbers(shape: tuple[int, ...], *, blocking: Blocking, **_: Any) -> tuple[int, ...]:
    return (blocking.of(shape).number,)


def _identity(blocks: int, rows: int, columns: int) -> Tensor:
    return torch.eye(rows, columns)


whitened = MatrixFunction(
    whiten_blocks,
    [
        State("left", shape=partial(_squares, 0)),
        State("right", shape=partial(_squares, 1)),
        State("left_root", _identity, shape=partial(_squares, 0)),
        State("right_root", _identity, shape=partial(_squares, 1)),
        State("left_scale", shape=_numbers),
        State("right_scale", shape=_numbers),
    ],
    built_in=True,
    takes_all_batches=True,
    in_half=("left_root", "right_root"),
)


@algorithm(
    ["momentum_buffer"],
    {"momentum": FRACTION, "beta2": FRACTION},
    constants={
        "block_size": partial(checked_count, "block_size"),
        "root_every": partial(checked_count, "root_every"),
        "damping": partial(checked_number, "damping"),
        "matrices": checked_matrices,
        "split": checked_split,
    },
    check_new_group=partial(check_hidden_matrices, "KLShampoo"),
    flattens=muon.flattens,
)
def kl_shampoo(
    p: Expr,
    g: Expr,
    buffer: Expr,
    *,
    lr: Expr,
    weight_decay: Expr,
    momentum: Expr,
    beta2: Expr,
    block_size: int,
    root_every: int,
    damping: float,
    step: Expr,
    matrices: str | None = None,
    split: int | tuple[int, ...] = 1,
    transposed: bool = False,
    cautious_weight_decay: bool = False,
) -> tuple[Expr, Expr]:
    buffer = ops.lerp(buffer, g, 1 - momentum)
    update = whitened(
        g,
        ops.lerp(g, buffer, momentum),
        beta2=beta2,
        refresh=due((step <= _FIRST_ROOTS) | (step % root_every == 0)),
        blocking=Constant(Blocking(block_size, Split(split, transposed))),
        damping=Constant(max(damping, LEAST_DAMPING)),
    )
    variance = (1 - momentum) * (1 + 2 * momentum - 2 * momentum**3) / (1 + momentum)  # of N, for noise of variance 1
    return decayed(p, update, lr * weight_decay, cautious_weight_decay) - 0.2 * lr / ops.sqrt(variance) * update, buffer


class KLShampoo(WithAdamWGroups):
    """KL-Shampoo (arXiv 2509.03378) in blocks, with roots from matrix products, and AdamW for the rest of the model.

    Each matrix is cut into the fewest near-equal blocks with no side over `block_size`. For a block G of m × n, with
    root(S) = (S + damping·‖S‖_F·I)^(−½):

        at its first gradient that is not zero:  L = R = rms(G)·I,  A = root(L),  B = root(R)
        L ← β₂·L + (1 − β₂)·(G·B)(G·B)ᵀ / n,     R ← β₂·R + (1 − β₂)·(A·G)ᵀ(A·G) / m
        on the first 30 steps, and every `root_every`:  A ← root(L),  B ← root(R)
        M ← μ·M + (1 − μ)·G,                     N = μ·M + (1 − μ)·G
        p ← p·(1 − lr·λ) − 0.2·lr·A·N·B / √v,    v = (1 − μ)(1 + 2μ − 2μ³) / (1 + μ)

    Its learning rates are those of `Muon` with "match_rms_adamw", and it has `Muon`'s groups and keywords for them.
    A `damping` below 1e-6 counts as that.

    It also takes the keyword options that all fusestep optimizers share.
    """

    _rule = kl_shampoo
    _algorithms: ClassVar = {"kl_shampoo": kl_shampoo, "adamw": adamw_beside_muon}
    _in_trainers = InPlaceOfAdamW(ignores=("eps",), groups=muon_groups)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        beta2: float = 0.95,
        *,
        block_size: int = 512,
        root_every: int = 2,
        damping: float = 3e-5,
        betas: tuple[float, float] | None = None,
        adamw_lr: float | Tensor | None = None,
        assign: Literal["auto"] | None = None,
        cautious_weight_decay: bool = False,
        **options: Unpack[OptionsAndFlags],
    ) -> None:
        defaults: dict[str, Any] = dict(lr=lr, weight_decay=weight_decay, momentum=momentum, beta2=beta2)
        defaults |= dict(block_size=block_size, root_every=root_every, damping=damping)
        if as_flag("cautious_weight_decay", cautious_weight_decay):
            defaults["cautious_weight_decay"] = True
        self._init_with(params, defaults, options, betas=betas, adamw_lr=adamw_lr, assign=assign)
