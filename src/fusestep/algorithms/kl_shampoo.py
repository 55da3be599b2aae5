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
from fusestep.backends.uploads import upload
from fusestep.language import ops
from fusestep.language.expr import Expr
from fusestep.language.inputs import Constant
from fusestep.language.matrix_ops import MatrixFunction, due
from fusestep.language.rule import FRACTION, State, algorithm
from fusestep.linalg.algebra import SMALLEST_NORM, Algebra
from fusestep.linalg.blocks import Blocks, Split, near_equal
from fusestep.linalg.roots import LEAST_DAMPING, inverse_roots
from fusestep.optimizer.trainers import InPlaceOfAdamW
from fusestep.options import OptionsAndFlags
from fusestep.options.arguments import checked_count, checked_number, flags_that_are_on

_FIRST_ROOTS = 30  # steps on which a root is always taken
# After so many zero gradients in a row, a block's covariances stop decaying. Otherwise they would fall as fast as its
# momentum, so that it never came to rest, and they would be far too small when its gradients returned.
_MOST_ZEROS = 30
_NORM = 32.0  # of a block in half precision, which a root multiplies by at most 1 / √LEAST_DAMPING
# A root is scaled down once its covariance has grown by more than this. Otherwise nothing would limit the step that a
# sudden large gradient gives before the next root is taken.
_MOST_GROWTH = 32.0
# A block starts afresh if its gradient is this much larger than its covariances expect. Otherwise they would grow by
# the square of that, which could overflow.
_LARGEST_JUMP = 1e12
_SMALLEST_SCALE = 1e-30  # of a root, so that it does not vanish in fp32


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
    """Describes the blocks of all batches, one after another. Where there are two rows, they are for L and R."""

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
    gradients: list[Tensor],
    magnitude: Tensor,
    old: list[Tensor],
    roots: list[Tensor],
    scales: Tensor,
    beta2: Tensor,
) -> tuple[list[Tensor], Tensor]:
    """Returns the new covariances, in the order of `old` and `roots`, and the scales, set for blocks that start now.

    A block's gradient is its `magnitude` times its part of `gradients`.
    """
    rms = magnitude * sizes.rms_factor
    starts = rms > _LARGEST_JUMP * scales.sqrt().prod(0)
    scales = torch.where(starts, rms * sizes.first_scale, scales)
    at_start = starts * beta2  # the weight of rms·I, in the place of the old covariance
    kept, added = sizes.by_batch(beta2 - at_start), sizes.by_batch(at_start * rms)
    divisors = (scales.clamp_min(SMALLEST_NORM) * sizes.sides).flip(0)  # each covariance uses the other side's root
    weights = sizes.by_batch(magnitude / divisors * (magnitude * (1 - beta2)))

    batches, new = len(gradients), list(map(torch.empty_like, old))
    for index, sides in enumerate(sizes.by_batch(sizes.sides)):
        batch = index % batches
        if index < batches:  # L takes G·B
            x = algebra.multiply(gradients[batch], roots[batches + batch].mT)
        else:  # R takes (A·G)ᵀ
            x = algebra.multiply(roots[batch], gradients[batch]).mT
        terms: Any = dict(scale=weights[index], addend=(kept[batch], old[index]), diagonal=added[batch], sides=sides)
        algebra.multiply(x, x.mT, **terms, symmetric=True, out=new[index])
    return new, scales


def _chosen_roots(
    algebra: Algebra,
    sizes: _Sizes,
    covariances: list[Tensor],
    roots: list[Tensor],
    scales: Tensor,
    refresh: list[Callable[..., Any]],
    damping: float,
) -> tuple[list[Tensor], list[Tensor]]:
    """Returns the roots and their scales: new ones for the matrices that are due, and for the others the old ones."""
    means = torch.cat([each.diagonal(0, 1, 2).sum(1) for each in covariances]).view(2, -1) / sizes.sides

    @cache  # all batches share one iteration, which runs only if one of them is due
    def new_roots() -> tuple[list[Tensor], Sequence[Tensor]]:
        new_scales = torch.where(means == 0, scales, means.clamp_min(_SMALLEST_SCALE))
        return inverse_roots(algebra, covariances, damping, sizes.by_batch(means)), sizes.by_batch(new_scales)

    def new_root(index: int) -> tuple[Tensor, Tensor]:
        all_roots, all_scales = new_roots()
        old = roots[index]
        return all_roots[index].view_as(old).to(old.dtype), all_scales[index].view(old.shape[:2])

    grown = sizes.by_batch(torch.maximum(scales, means / _MOST_GROWTH))
    chosen = [
        when_due(partial(new_root, index), (root, grown[index].view(root.shape[:2])))
        for index, (root, when_due) in enumerate(zip(roots, refresh * 2, strict=True))
    ]
    return [root for root, _ in chosen], [scale for _, scale in chosen]


def _joined(values: list[Tensor]) -> Tensor:
    return torch.cat([each.view(-1) for each in values])


def _as_batches(values: list[Tensor]) -> list[Tensor]:
    return [each.flatten(0, 1) for each in values]


def _shaped_like(values: Sequence[Tensor], others: list[Tensor]) -> list[Tensor]:
    return [value.view_as(other) for value, other in zip(values, others, strict=True)]


def whiten_blocks(
    g: list[Tensor],
    direction: list[Tensor],
    left: list[Tensor],
    right: list[Tensor],
    left_root: list[Tensor],
    right_root: list[Tensor],
    left_scale: list[Tensor],
    right_scale: list[Tensor],
    zero_steps: list[Tensor],
    *,
    beta2: list[Tensor],
    refresh: list[Callable[..., Any]],
    blocking: list[Blocking],
    damping: list[float],
    shape: list[tuple[int, ...]],
    algebra: Algebra,
) -> list[Sequence[Tensor]]:
    """Returns A·N·B for each block, and the new state, whose tensors have the dimensions (matrices, blocks, ...).

    Each list has an item for each batch, so that all share the small operations. A list for both sides has every
    batch's left, and then every batch's right. A is `left_root` / √`left_scale`, which keeps it within half precision.
    The scale is the mean of L's diagonal when the root was taken, and 0 until the block's first gradient.
    """
    batches, blocks = len(g), list(map(blocking[0].of, shape))
    sizes = _sizes(tuple(zip(blocks, map(len, g), strict=True)), damping[0], g[0].device, g[0].dtype)
    gradients = [algebra.cut(*pair, _NORM) for pair in zip(g, blocks, strict=True)]
    magnitude = torch.cat([each.scale for each in gradients])
    new_zero_steps = (_joined(zero_steps) + 1).masked_fill(magnitude != 0, 0)
    covariances, scales = _new_covariances(
        algebra,
        sizes,
        [each.values for each in gradients],
        magnitude,
        _as_batches(left + right),
        _as_batches(left_root + right_root),
        _joined(left_scale + right_scale).view(2, -1),
        torch.cat(beta2).take(sizes.matrices).masked_fill(new_zero_steps > _MOST_ZEROS, 1),
    )
    del gradients  # frees their memory for the roots
    roots, new_scales = _chosen_roots(algebra, sizes, covariances, left_root + right_root, scales, refresh, damping[0])
    a, b = roots[:batches], roots[batches:]

    directions = [algebra.cut(*pair, _NORM) for pair in zip(direction, blocks, strict=True)]
    divisors = _joined(new_scales).view(2, -1).sqrt().prod(0).clamp_min(SMALLEST_NORM)
    factors = sizes.by_batch(torch.cat([each.scale for each in directions]) / divisors)
    for batch in range(batches):
        half_way = algebra.multiply(a[batch].flatten(0, 1), directions[batch].values)
        algebra.multiply_into(g[batch], blocks[batch], half_way, b[batch].flatten(0, 1).mT, factors[batch])
    return [
        g,
        _shaped_like(covariances[:batches], left),
        _shaped_like(covariances[batches:], right),
        a,
        b,
        new_scales[:batches],
        new_scales[batches:],
        _shaped_like(sizes.by_batch(new_zero_steps), zero_steps),
    ]


def _shape_of_squares(side: int, shape: tuple[int, ...], *, blocking: Blocking, **_: Any) -> tuple[int, ...]:
    blocks = blocking.of(shape)
    return blocks.number, blocks.padded[side], blocks.padded[side]


def _shape_of_numbers(shape: tuple[int, ...], *, blocking: Blocking, **_: Any) -> tuple[int, ...]:
    return (blocking.of(shape).number,)


def _identity(blocks: int, rows: int, columns: int) -> Tensor:
    return torch.eye(rows, columns)


whitened = MatrixFunction(
    whiten_blocks,
    [
        State("left", shape=partial(_shape_of_squares, 0)),
        State("right", shape=partial(_shape_of_squares, 1)),
        State("left_root", _identity, shape=partial(_shape_of_squares, 0)),
        State("right_root", _identity, shape=partial(_shape_of_squares, 1)),
        State("left_scale", shape=_shape_of_numbers),
        State("right_scale", shape=_shape_of_numbers),
        State("zero_steps", shape=_shape_of_numbers),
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
    A `damping` below 1e-6 counts as that. After 30 zero gradients in a row, L and R wait for one that is not zero.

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
        block_size: int = 768,
        root_every: int = 3,
        damping: float = 3e-5,
        betas: tuple[float, float] | None = None,
        adamw_lr: float | Tensor | None = None,
        assign: Literal["auto"] | None = None,
        cautious_weight_decay: bool = False,
        **options: Unpack[OptionsAndFlags],
    ) -> None:
        defaults: dict[str, Any] = dict(lr=lr, weight_decay=weight_decay, momentum=momentum, beta2=beta2)
        defaults |= dict(block_size=block_size, root_every=root_every, damping=damping)
        defaults |= flags_that_are_on(cautious_weight_decay=cautious_weight_decay)
        self._init_with(params, defaults, options, betas=betas, adamw_lr=adamw_lr, assign=assign)
