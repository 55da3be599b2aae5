"""Unscaling the gradients in the step, with and without a GradScaler."""

import math

import pytest
import torch

import fusestep
from tests.support.table import (
    BY_NAME,
    assert_close,
    assert_same_bits,
    give_gradients,
    make_params,
    params_of,
    snapshot,
    train,
    twins,
)


@pytest.mark.parametrize("name", ["sgd", "adam"])
@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_on_both_paths_with_adam_and_sgd(name, fused, unscale, target):
    params = make_params([(133,)], target.device)
    exact = twins(params)
    lr = torch.tensor(0.01, device=target.device)
    ours, oracle = BY_NAME[name].build(params, target, fused=fused, lr=lr), BY_NAME[name].build_oracle(exact)
    scaler = torch.amp.GradScaler(target.device, init_scale=1024)
    for overflows in (True, False, True, False):
        ours.zero_grad()
        factor = torch.randn(133)
        scaler.scale((params[0] * factor.to(target.device)).sum() * (math.inf if overflows else 4)).backward()
        if unscale:
            scaler.unscale_(ours)
        scaler.step(ours, grad_scale=4)
        scaler.update()
        if not overflows:
            exact[0].grad = factor
            oracle.step()
    assert_close(params, exact)
    assert (scaler.get_scale(), ours.skipped_steps) == (256, 2 if fused else 0)


def test_found_inf_may_be_the_int_zero_and_come_without_a_scale():
    params = make_params()
    exact = twins(params)
    ours = fusestep.AdamW(params, fused=True)
    ours.grad_scale, ours.found_inf = None, 0
    train(ours, torch.optim.AdamW(exact))
    assert_close(params, exact)


@pytest.mark.parametrize("scale", [0, -1.0, math.nan, "2", torch.ones(2)])
def test_a_bad_grad_scale_is_refused(scale):
    ours = fusestep.AdamW(make_params())
    give_gradients(0, params_of(ours))
    with pytest.raises((TypeError, ValueError), match="grad_scale"):
        ours.step(grad_scale=scale)
    assert not ours.state


@pytest.mark.parametrize("scale", [0, -1, math.inf])
def test_an_unusable_grad_scale_tensor_skips_the_step(scale, target):
    ours = fusestep.AdamW(make_params(device=target.device), backend=target.backend)
    train(ours, steps=1)
    before = snapshot(ours)
    ours.step(grad_scale=torch.tensor(scale, device=target.device))
    assert_same_bits(snapshot(ours), before)
    assert ours.skipped_steps == 1
