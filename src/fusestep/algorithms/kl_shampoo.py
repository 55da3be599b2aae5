from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache, partial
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
from fusestep.linalg.algebra import SMALLEST_NORM, Algebra
from fusestep.linalg.blocks import Blocks, Split, near_equal
from fusestep.linalg.roots import LEAST_DAMPING, inverse_root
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
    """Of each block in a batch. The first of two is for the left side, which goes with the rows."""

    sides: Tensor  # (2, blocks)
    rms_factor: Tensor  # (blocks,): from a scale to an rms
    first_scale: Tensor  # (2, blocks): of a root, over the rms
    unpadded: tuple[Tensor, ...]  # two of (blocks, padded side), with ones and then zeros


@lru_cache(maxsize=256)
@torch.inference_mode(False)
def _sizes(blocks: Blocks, matrices: int, damping: float, device: torch.device, dtype: torch.dtype) -> _Sizes:
    def tensor(values: Any) -> Tensor:
        return upload(np.ascontiguousarray(values, np.float64 if dtype is torch.float64 else np.float32), device)

    sides = np.array([(block.rows, block.columns) for block in blocks.each()] * matrices).T
    unpadded = (np.arange(padded) < side[:, None] for padded, side in zip(blocks.padded, sides, strict=True))
    factors = _NORM / np.sqrt(sides.prod(0)), 1 + damping * np.sqrt(sides)
    return _Sizes(tensor(sides), *map(tensor, factors), tuple(map(tensor, unpadded)))  # type: ignore[call-arg,arg-type]


def whiten_blocks(
    g: Tensor,
    direction: Tensor,
    left: Tensor,
    right: Tensor,
    left_root: Tensor,
    right_root: Tensor,
    left_scale: Tensor,
    right_scale: Tensor,
    *,
    beta2: Tensor,
    refresh: Callable[..., Any],
    blocking: Blocking,
    damping: float,
    algebra: Algebra,
    shape: tuple[int, ...],
) -> tuple[Tensor, ...]:
    """Returns A·N·B for each block, and the new state, whose tensors have the dimensions (matrices, blocks, ...).

    A is `left_root` / √`left_scale`, which keeps it within half precision. The scale is the mean of L's diagonal when
    the root was taken, and 0 until the block's first gradient.
    """
    blocks = blocking.of(shape)
    sizes = _sizes(blocks, len(g), damping, g.device, g.dtype)
    gradient, nesterov = algebra.cut(g, blocks, _NORM), algebra.cut(direction, blocks, _NORM)
    beta2 = beta2.expand(-1, blocks.number, 1).reshape(-1)
    scales = torch.stack([left_scale, right_scale]).flatten(1)

    rms = gradient.scale * sizes.rms_factor
    starts = rms > _LARGEST_JUMP * scales.sqrt().prod(0)
    scales = torch.where(starts, rms * sizes.first_scale, scales)
    at_start = starts * beta2
    kept, added = beta2 - at_start, (at_start * rms)[:, None]
    weights = gradient.scale / (scales.clamp_min(SMALLEST_NORM) * sizes.sides).flip(0) * (gradient.scale * (1 - beta2))
    factors = (
        algebra.multiply(gradient.values, right_root.flatten(0, 1).mT),
        algebra.multiply(left_root.flatten(0, 1), gradient.values).mT,
    )
    covariances = [torch.empty_like(left), torch.empty_like(right)]
    sums = []
    for x, old, new, weight, unpadded in zip(factors, (left, right), covariances, weights, sizes.unpadded, strict=True):
        terms: Any = dict(scale=weight, addend=(kept, old.flatten(0, 1)), diagonal=added * unpadded)
        sums.append(algebra.multiply(x, x.mT, **terms, symmetric=True, out=new.flatten(0, 1)).diagonal(0, 1, 2).sum(1))
    del gradient, factors
    means = torch.stack(sums) / sizes.sides

    def new_roots() -> list[Tensor]:
        roots = (
            inverse_root(algebra, new.flatten(0, 1), damping, mean)
            for new, mean in zip(covariances, means, strict=True)
        )
        new_scales = torch.where(means == 0, scales, means.clamp_min(_SMALLEST_SCALE))
        return [
            *(root.view(new.shape).to(left_root.dtype) for root, new in zip(roots, covariances, strict=True)),
            *new_scales.view(2, len(g), -1),
        ]

    grown = torch.maximum(scales, means / _MOST_GROWTH).view(2, len(g), -1)
    left_root, right_root, left_scale, right_scale = refresh(new_roots, [left_root, right_root, *grown])
    scale = nesterov.scale / (left_scale.sqrt() * right_scale.sqrt()).view(-1).clamp_min(SMALLEST_NORM)
    half_way = algebra.multiply(left_root.flatten(0, 1), nesterov.values)
    algebra.multiply_into(g, blocks, half_way, right_root.flatten(0, 1).mT, scale)
    return g, *covariances, left_root, right_root, left_scale, right_scale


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
