"""Clipping, against torch's own functions."""

import itertools
import math

import pytest
import torch

import fusestep
from tests.support import oracles
from tests.support.table import (
    BY_NAME,
    assert_close,
    assert_same_bits,
    every_algorithm,
    give_gradients,
    make_params,
    snapshot,
    train,
    twins,
)

LIMITS = {"max_grad_value": 1.5, "max_tensor_grad_norm": 12.0, "max_grad_norm": 15.0}
SUBSETS = [keys for size in (1, 2, 3) for keys in itertools.combinations(LIMITS, size)]


def assert_clips_as_torch(algorithm, target, limits):
    params = make_params(device=target.device)
    exact = twins(params, torch.float64)
    ours = algorithm.build([{"params": params[:2]}, {"params": params[2:]}], target, **limits)
    oracle = algorithm.build_oracle(exact)
    for step, size in enumerate((1, 0.01, 3)):
        give_gradients(step, params, exact, scale=size)
        if step == 2:
            params[1].grad = exact[1].grad = None
        norm = torch.nn.utils.get_total_norm([p.grad for p in exact if p.grad is not None])
        for param in params:
            if param.grad is not None:
                param.grad *= 8
        oracles.clip(exact, **limits)
        ours.step(grad_scale=torch.tensor(8, device=target.device) if step else 8)
        oracle.step()
        assert ours.grad_norm is None if "max_grad_norm" not in limits else torch.isclose(ours.grad_norm.cpu(), norm)
    assert_close(params, exact, 3e-6)


@pytest.mark.parametrize("keys", SUBSETS, ids="+".join)
def test_each_mix_of_clips(keys, target):
    assert_clips_as_torch(BY_NAME["sgd"], target, {key: LIMITS[key] for key in keys})


@pytest.mark.turn(0)
@every_algorithm
def test_every_algorithm_clips(algorithm, native):
    assert_clips_as_torch(algorithm, native, LIMITS)


def test_zero_is_off_and_infinity_only_measures():
    off = fusestep.AdamW(make_params(), max_grad_norm=0, max_tensor_grad_norm=0, max_grad_value=0)
    measuring, plain = fusestep.AdamW(make_params(), max_grad_norm=math.inf), fusestep.AdamW(make_params())
    train(off, measuring, plain)
    assert_same_bits(snapshot(off), snapshot(plain))
    assert_same_bits(snapshot(measuring), snapshot(plain))
    assert off.grad_norm is None and "28 moved" in off.explain() and measuring.grad_norm > 1
