from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Literal, NamedTuple, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from fusestep.algorithms.adamw_groups import WithAdamWGroups, adamw_defaults, adamw_for_the_rest, check_no_adamw_keys
from fusestep.algorithms.muon import checked_matrices, muon
from fusestep.algorithms.muon_groups import muon_groups
from fusestep.language import ops
from fusestep.language.expr import Expr
from fusestep.language.inputs import Constant
from fusestep.language.matrix_ops import MatrixFunction, due
from fusestep.language.rule import FRACTION, Group, Range, State, algorithm
from fusestep.linalg.algebra import Algebra
from fusestep.linalg.bases import eigenbasis, refreshed_basis
from fusestep.optimizer.trainers import InPlaceOfAdamW
from fusestep.options import OptionsAndFlags
from fusestep.options.arguments import check_choice, checked_count
from fusestep.sharding.placements import Shape


class Dimensions(NamedTuple):
    """Which dimensions of a tensor have a basis."""

    largest: int
    merges: bool
    channels_last: bool

    def order(self, shape: Shape) -> Shape:
        """Returns the order in which a batch's dimensions are merged."""
        if self.merges and self.channels_last and len(shape) == 4:
            return 0, 1, 4, 2, 3
        return tuple(range(len(shape) + 1))

    def sizes(self, shape: Shape) -> Shape:
        """Returns a tensor's shape once neighbouring dimensions are merged, up to a size of `largest`."""
        if not self.merges or len(shape) < 2:
            return shape
        merged = [1]
        for size in (shape[dim - 1] for dim in self.order(shape)[1:]):
            if merged[-1] * size > self.largest:
                merged.append(1)
            merged[-1] *= size
        return tuple(merged)

    def merged(self, batch: Tensor, shape: Shape) -> Tensor:
        return batch.view(-1, *shape).permute(self.order(shape)).reshape(-1, *self.sizes(shape))

    def restore(self, merged: Tensor, batch: Tensor, shape: Shape) -> Tensor:
        """Undoes `merged`, into a batch."""
        target = batch.view(-1, *shape).permute(self.order(shape))
        target.copy_(merged.reshape(target.shape))
        return batch


def _rotated(algebra: Algebra, x: Tensor, bases: Sequence[Tensor], back: bool = False) -> Tensor:
    """Multiplies each dimension by its basis, or by the transpose. Each in turn comes first, and is then moved last."""
    shape = x.shape
    for size, basis in zip(shape[1:], bases, strict=True):
        x = x.reshape(len(x), size, -1).mT
        if basis.numel():
            x = algebra.matmul(x, basis.mT if back else basis)
    return x.reshape(shape)


def adam_in_eigenbases(
    m: Tensor,
    v: Tensor,
    g: Tensor,
    covariances: list[Tensor],
    bases: list[Tensor],
    *,
    weight: Tensor,
    covariance_weight: Tensor,
    eps: Tensor,
    first: Callable[..., Any],
    refresh: Callable[..., Any],
    dimensions: Dimensions,
    algebra: Algebra,
    shape: Shape,
) -> tuple[Any, ...]:
    """Returns the update, the new `exp_avg_sq`, which is in the bases, and the new state. Bases start at zero."""
    average, squares, gradient = (dimensions.merged(each, shape) for each in (m, v, g))
    weight, eps = (each.view(-1, *[1] * (gradient.dim() - 1)) for each in (weight, eps))
    squares = torch.lerp(squares, _rotated(algebra, gradient, bases).square(), weight)
    update = _rotated(algebra, _rotated(algebra, average, bases) / (squares.sqrt() + eps), bases, back=True)

    covariances, bases = list(covariances), list(bases)
    for index in range(len(bases)):
        if not bases[index].numel():  # the dimension is too large to have one
            continue
        rows = gradient.movedim(1 + index, 1).reshape(len(g), bases[index].shape[1], -1)
        covariances[index] = algebra.averaged_gram(covariances[index], rows, covariance_weight.view(-1))
        bases[index] = first(partial(_first_basis, covariances[index], bases[index]), bases[index])
        work = partial(_next_basis, covariances[index], bases[index], squares, 1 + index)
        bases[index], squares = refresh(work, (bases[index], squares))
    return dimensions.restore(update, m, shape), dimensions.restore(squares, v, shape), covariances, bases


def _first_basis(covariances: Tensor, bases: Tensor) -> Tensor:
    # The host may only suspect that this is a first step. To ask the GPU is far quicker than to do the work.
    return bases if bases[:, 0].any(1).all() else eigenbasis(covariances)


def _next_basis(covariances: Tensor, bases: Tensor, squares: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    bases, order = refreshed_basis(covariances, bases)
    along = [len(order), *(-1 if each == dim else 1 for each in range(1, squares.dim()))]
    return bases, squares.take_along_dim(order.view(along), dim)


def _square_shapes(shape: Shape, *, dimensions: Dimensions) -> list[Shape]:
    return [(size, size) if size <= dimensions.largest else (0,) for size in dimensions.sizes(shape)]


rotated_adam = MatrixFunction(
    adam_in_eigenbases,
    [State("GG", shape=_square_shapes), State("Q", shape=_square_shapes)],
    built_in=True,
    results=2,
    takes_vectors=True,
)


@algorithm(
    ["exp_avg", State("exp_avg_sq", nonnegative=True)],
    {"betas": (FRACTION, FRACTION), "shampoo_beta": Range(high=1, closed=True, optional=True)},
    constants={
        "precondition_frequency": partial(checked_count, "precondition_frequency"),
        "max_precondition_dim": partial(checked_count, "max_precondition_dim"),
        "data_format": partial(check_choice, "data_format", choices=("channels_first", "channels_last")),
        "matrices": checked_matrices,
    },
    check_new_group=partial(check_no_adamw_keys, "SOAP", own=("betas",)),
    flattens=muon.flattens,
    lacks={"split": 1},
)
def soap(
    p: Expr,
    g: Expr,
    m: Expr,
    v: Expr,
    *,
    lr: Expr,
    betas: tuple[Expr, Expr],
    shampoo_beta: Expr | None,
    weight_decay: Expr,
    precondition_frequency: int,
    max_precondition_dim: int,
    merge_dims: bool,
    precondition_1d: bool,
    correct_bias: bool,
    normalize_gradient: bool,
    eps: Expr,
    step: Expr,
    data_format: str = "channels_first",
    matrices: str | None = None,
) -> tuple[Expr, ...]:
    beta1, beta2 = betas
    is_first, updates = step == 1, step - 1  # the first step only finds the bases
    m = ops.where(is_first, m, ops.lerp(m, g, 1 - beta1))
    if p.ndim >= 2 or (p.ndim == 1 and precondition_1d):
        update, new_v = rotated_adam(
            m,
            v,
            g,
            weight=1 - beta2,
            covariance_weight=1 - (beta2 if shampoo_beta is None else shampoo_beta),
            eps=eps,
            first=due(is_first),
            refresh=due(~is_first & (updates % precondition_frequency == 0)),
            dimensions=Constant(Dimensions(max_precondition_dim, merge_dims, data_format == "channels_last")),
        )
    else:
        new_v = ops.lerp(v, g * g, 1 - beta2)
        update = m / (ops.sqrt(new_v) + eps)
    size = lr * ops.sqrt(1 - beta2**updates) / (1 - beta1**updates) if correct_bias else lr
    if normalize_gradient:
        size = size / (ops.rms(update) + eps)
    return ops.where(is_first, p, (p - size * update) * (1 - lr * weight_decay)), m, ops.where(is_first, v, new_v)


def _adamw_defaults(defaults: Group) -> dict[str, Any]:
    own = {name: defaults[name] for name in ("betas", "eps", "maximize") if name in defaults}
    return adamw_defaults(defaults) | own


class SOAP(WithAdamWGroups):
    """SOAP (arXiv 2409.11321), as `pytorch_optimizer.SOAP` has it: Adam in the eigenbases of Shampoo's covariances.

    Each dimension of up to `max_precondition_dim` has a covariance in `GG`, and its eigenbasis in `Q`. A parameter's
    first step only finds those. After that, with x′ for x in the bases:

        m ← β₁·m + (1 − β₁)·g,    v ← β₂·v + (1 − β₂)·g′²
        p ← (p − lr·c·u)·(1 − lr·λ),    u′ = m′ / (√v + ε),    c corrects the bias

    Every `precondition_frequency` steps, each basis takes a step of power iteration. Vectors have none, and so run
    Adam, unless `precondition_1d`.

    A group with `algorithm="adamw"` runs AdamW, and inherits `adamw_lr` (or else `lr`), `betas`, `eps` and
    `weight_decay`. `assign="auto"` and `fusestep.muon_groups` make such groups, as for `Muon`. In a group with
    `matrices="stack"`, each last two dimensions are a matrix of their own.

    It also takes the keyword options that all fusestep optimizers share.
    """

    _rule = soap
    _algorithms: ClassVar = {"soap": soap, "adamw": replace(adamw_for_the_rest, inherits=_adamw_defaults)}
    _in_trainers = InPlaceOfAdamW(groups=muon_groups)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 3e-3,
        betas: tuple[float, float] = (0.95, 0.95),
        shampoo_beta: float | None = None,
        weight_decay: float = 1e-2,
        precondition_frequency: int = 10,
        max_precondition_dim: int = 10000,
        merge_dims: bool = False,
        precondition_1d: bool = False,
        correct_bias: bool = True,
        normalize_gradient: bool = False,
        data_format: Literal["channels_first", "channels_last"] = "channels_first",
        eps: float = 1e-8,
        maximize: bool = False,
        *,
        adamw_lr: float | Tensor | None = None,
        assign: Literal["auto"] | None = None,
        **options: Unpack[OptionsAndFlags],
    ) -> None:
        defaults: dict[str, Any] = dict(lr=lr, betas=betas, shampoo_beta=shampoo_beta, weight_decay=weight_decay)
        defaults |= dict(precondition_frequency=precondition_frequency, max_precondition_dim=max_precondition_dim)
        defaults |= dict(merge_dims=merge_dims, precondition_1d=precondition_1d, correct_bias=correct_bias)
        defaults |= dict(normalize_gradient=normalize_gradient, data_format=data_format, eps=eps, maximize=maximize)
        self._init_with(params, defaults, options, betas=None, adamw_lr=adamw_lr, assign=assign)
