"""The algorithms as functions that update lists of tensors or DTensors in place, with the same kernels.

A list that the options leave unused may be empty. `step` is an int or one tensor, which is t itself for every
parameter, or a list of count tensors, which are advanced first. Gradients count as divided by `grad_scale`.
If `found_inf` is not zero, nothing changes. Narrow tensors are rounded to nearest. A gradient that is None leaves its
parameter out.
"""

from __future__ import annotations

from collections.abc import Sequence as _Sequence

from torch import Tensor

from fusestep.algorithms import adagrad as _adagrad
from fusestep.algorithms import adam as _adam
from fusestep.algorithms import adamw_tf as _adamw_tf
from fusestep.algorithms import adan as _adan
from fusestep.algorithms import lion as _lion
from fusestep.algorithms import rmsprop as _rmsprop
from fusestep.algorithms import sgd as _sgd
from fusestep.backends import Backend as _Backend
from fusestep.functional.call import FunctionalStep as _FunctionalStep

__all__ = ["adagrad", "adam", "adamw", "adamw_tf", "adan", "lion", "rmsprop", "sgd"]

_Tensors = _Sequence[Tensor]
_Gradients = _Sequence[Tensor | None]
_Number = float | Tensor
_Step = int | Tensor | _Sequence[Tensor]


def sgd(
    params: _Tensors,
    grads: _Gradients,
    momentum_buffer_list: list[Tensor | None],
    *,
    lr: _Number,
    weight_decay: _Number = 0.0,
    momentum: _Number = 0.0,
    dampening: _Number = 0.0,
    nesterov: bool = False,
    maximize: bool = False,
    grad_scale: _Number | None = None,
    found_inf: _Number | None = None,
    backend: _Backend = "auto",
) -> None:
    """See `fusestep.SGD`. A momentum buffer that is None is created in fp32 and written into the list."""
    values = dict(lr=lr, weight_decay=weight_decay, momentum=momentum, dampening=dampening, nesterov=nesterov)
    call = _FunctionalStep(_sgd.sgd, values, maximize, grad_scale, found_inf, backend)
    call.run_with_momentum(params, grads, "momentum_buffer_list", momentum_buffer_list)


def adam(
    params: _Tensors,
    grads: _Gradients,
    exp_avgs: _Tensors,
    exp_avg_sqs: _Tensors,
    max_exp_avg_sqs: _Tensors,
    step: _Step,
    *,
    lr: _Number,
    beta1: _Number,
    beta2: _Number,
    eps: _Number,
    weight_decay: _Number,
    amsgrad: bool = False,
    maximize: bool = False,
    grad_scale: _Number | None = None,
    found_inf: _Number | None = None,
    backend: _Backend = "auto",
) -> None:
    """See `fusestep.Adam`."""
    values = dict(lr=lr, betas=(beta1, beta2), eps=eps, weight_decay=weight_decay, amsgrad=amsgrad)
    values["decoupled_weight_decay"] = False
    call = _FunctionalStep(_adam.adam, values, maximize, grad_scale, found_inf, backend)
    call.run(params, grads, dict(exp_avgs=exp_avgs, exp_avg_sqs=exp_avg_sqs, max_exp_avg_sqs=max_exp_avg_sqs), step)


def adamw(
    params: _Tensors,
    grads: _Gradients,
    exp_avgs: _Tensors,
    exp_avg_sqs: _Tensors,
    max_exp_avg_sqs: _Tensors,
    step: _Step,
    *,
    lr: _Number,
    beta1: _Number,
    beta2: _Number,
    eps: _Number,
    weight_decay: _Number,
    amsgrad: bool = False,
    cautious_weight_decay: bool = False,
    maximize: bool = False,
    grad_scale: _Number | None = None,
    found_inf: _Number | None = None,
    backend: _Backend = "auto",
) -> None:
    """See `fusestep.AdamW`."""
    values = dict(lr=lr, betas=(beta1, beta2), eps=eps, weight_decay=weight_decay, amsgrad=amsgrad)
    values["cautious_weight_decay"] = cautious_weight_decay
    call = _FunctionalStep(_adam.adam, values, maximize, grad_scale, found_inf, backend)
    call.run(params, grads, dict(exp_avgs=exp_avgs, exp_avg_sqs=exp_avg_sqs, max_exp_avg_sqs=max_exp_avg_sqs), step)


def adamw_tf(
    params: _Tensors,
    grads: _Gradients,
    exp_avgs: _Tensors,
    exp_avg_sqs: _Tensors,
    step: _Step,
    *,
    lr: _Number,
    beta1: _Number,
    beta2: _Number,
    eps: _Number,
    weight_decay: _Number,
    use_nesterov: bool = False,
    maximize: bool = False,
    grad_scale: _Number | None = None,
    found_inf: _Number | None = None,
    backend: _Backend = "auto",
) -> None:
    """See `fusestep.AdamWTF`."""
    values = dict(lr=lr, betas=(beta1, beta2), eps=eps, weight_decay=weight_decay, use_nesterov=use_nesterov)
    call = _FunctionalStep(_adamw_tf.adamw_tf, values, maximize, grad_scale, found_inf, backend)
    call.run(params, grads, dict(exp_avgs=exp_avgs, exp_avg_sqs=exp_avg_sqs), step)


def adagrad(
    params: _Tensors,
    grads: _Gradients,
    state_sums: _Tensors,
    step: _Step,
    *,
    lr: _Number,
    lr_decay: _Number = 0.0,
    eps: _Number = 1e-10,
    weight_decay: _Number = 0.0,
    maximize: bool = False,
    grad_scale: _Number | None = None,
    found_inf: _Number | None = None,
    backend: _Backend = "auto",
) -> None:
    """See `fusestep.Adagrad`."""
    values = dict(lr=lr, lr_decay=lr_decay, eps=eps, weight_decay=weight_decay)
    call = _FunctionalStep(_adagrad.adagrad, values, maximize, grad_scale, found_inf, backend)
    call.run(params, grads, dict(state_sums=state_sums), step)


def rmsprop(
    params: _Tensors,
    grads: _Gradients,
    square_avgs: _Tensors,
    grad_avgs: _Tensors,
    momentum_buffer_list: _Tensors,
    step: _Step | None = None,
    *,
    lr: _Number,
    alpha: _Number = 0.99,
    eps: _Number = 1e-8,
    weight_decay: _Number = 0.0,
    momentum: _Number = 0.0,
    centered: bool = False,
    maximize: bool = False,
    grad_scale: _Number | None = None,
    found_inf: _Number | None = None,
    backend: _Backend = "auto",
) -> None:
    """See `fusestep.RMSprop`."""
    values = dict(lr=lr, alpha=alpha, eps=eps, weight_decay=weight_decay, momentum=momentum, centered=centered)
    call = _FunctionalStep(_rmsprop.rmsprop, values, maximize, grad_scale, found_inf, backend)
    lists = dict(square_avgs=square_avgs, momentum_buffer_list=momentum_buffer_list, grad_avgs=grad_avgs)
    call.run(params, grads, lists, step)


def adan(
    params: _Tensors,
    grads: _Gradients,
    exp_avgs: _Tensors,
    exp_avg_diffs: _Tensors,
    exp_avg_sqs: _Tensors,
    neg_pre_grads: _Tensors,
    step: _Step,
    *,
    lr: _Number,
    beta1: _Number,
    beta2: _Number,
    beta3: _Number,
    eps: _Number,
    weight_decay: _Number,
    no_prox: bool = False,
    maximize: bool = False,
    grad_scale: _Number | None = None,
    found_inf: _Number | None = None,
    backend: _Backend = "auto",
) -> None:
    """See `fusestep.Adan`."""
    values = dict(lr=lr, betas=(beta1, beta2, beta3), eps=eps, weight_decay=weight_decay, no_prox=no_prox)
    call = _FunctionalStep(_adan.adan, values, maximize, grad_scale, found_inf, backend)
    lists = dict(exp_avgs=exp_avgs, exp_avg_diffs=exp_avg_diffs, exp_avg_sqs=exp_avg_sqs, neg_pre_grads=neg_pre_grads)
    call.run(params, grads, lists, step)


def lion(
    params: _Tensors,
    grads: _Gradients,
    exp_avgs: _Tensors,
    *,
    lr: _Number,
    beta1: _Number,
    beta2: _Number,
    weight_decay: _Number = 0.0,
    maximize: bool = False,
    grad_scale: _Number | None = None,
    found_inf: _Number | None = None,
    backend: _Backend = "auto",
) -> None:
    """See `fusestep.Lion`."""
    values = dict(lr=lr, betas=(beta1, beta2), weight_decay=weight_decay)
    call = _FunctionalStep(_lion.lion, values, maximize, grad_scale, found_inf, backend)
    call.run(params, grads, dict(exp_avgs=exp_avgs))
