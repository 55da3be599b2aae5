"""Training in the narrow formats, against training in fp32."""

import functools

import pytest
import torch

import fusestep
from tests.support.table import (
    BY_NAME,
    FORMATS,
    WEIGHT_FORMATS,
    assert_close,
    every_algorithm,
    every_format,
    make_params,
    sample,
    train,
)

halves = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])


@pytest.mark.turn(2)
@every_algorithm
def test_master_weights_are_bit_identical_to_fp32_copies(algorithm, native):
    params = make_params(device=native.device, dtype=torch.bfloat16)
    copies = [torch.nn.Parameter(param.detach().float()) for param in params]
    ours = algorithm.build(params, native, lr=1e-4)
    train(ours, algorithm.build(copies, native, lr=1e-4), steps=30)
    # Triton adds up a row in an order that follows the width of its loads.
    sums_rows = native.backend == "triton" and algorithm.name in ("adafactor", "adafactor_hf", "came")
    assert_close(map(ours.master_weight, params), copies, 3e-7 if sums_rows else 0)


@halves
@pytest.mark.parametrize("weight_format", WEIGHT_FORMATS)
def test_only_nearest_loses_small_updates(dtype, weight_format, native):
    param = torch.nn.Parameter(torch.full((2**16,), 1.5, dtype=dtype, device=native.device))
    param.grad = torch.ones_like(param)
    optimizer = fusestep.SGD([param], lr=2**-20, weight_format=weight_format)
    for _ in range(512):
        optimizer.step()
    moved = 1.5 - optimizer.master_weight(param).double().mean().item()
    assert moved == pytest.approx(0 if weight_format == "nearest" else 2**-11, rel=0.05)


def test_fp16_gradients_that_square_to_nothing_move_a_weight_the_right_amount():
    param = torch.nn.Parameter(torch.zeros(133, dtype=torch.float16))
    param.grad = torch.full_like(param, 1e-4)
    optimizer = fusestep.Adam([param])
    for _ in range(28):
        optimizer.step()
    assert param[0].item() == pytest.approx(-0.028, rel=1e-2)


@pytest.mark.parametrize("state_format", ["bf16", "int8"])
def test_a_slow_moment_does_not_stall(state_format, native):
    (param,) = make_params([(64, 64)], native.device)
    optimizer = fusestep.Adam([param], betas=(0.999, 0.999), state_format=state_format)
    first = param.grad = torch.rand_like(param) + 0.1
    optimizer.step()
    param.grad = torch.zeros_like(param)
    for _ in range(1000):
        optimizer.step()
    state = optimizer.torch_state_dict()["state"][0]
    for key, start in (("exp_avg", first), ("exp_avg_sq", first**2)):
        assert (state[key] / (1e-3 * start)).mean().item() == pytest.approx(0.999**1000, rel=0.04)


@pytest.mark.parametrize("mixed", [False, True])
def test_int8_updates_stay_bounded_for_gradients_from_1e_minus_12_to_1e6(mixed, native):
    sizes = torch.logspace(-12, 6, 64).view(64, 1).repeat(1, 64)
    sizes = sizes.flatten()[torch.randperm(4096)].view(64, 64) if mixed else sizes
    param, exact = (torch.nn.Parameter(torch.zeros(64, 64, device=device)) for device in (native.device, "cpu"))
    ours, oracle = fusestep.Adam([param], eps=1e-20, state_format="int8"), torch.optim.Adam([exact], eps=1e-20)
    for _ in range(200):
        exact.grad = sizes * (torch.randn(64, 64) + 0.5)
        param.grad, before = exact.grad.to(native.device), param.detach().clone()
        ours.step()
        oracle.step()
        assert (param - before).abs().max() < 3e-3
    near_the_largest = sizes > 1e-3 * sizes.view(-1, 16).amax(1, keepdim=True).expand(-1, 16).reshape(64, 64)
    assert (param.cpu() - exact)[near_the_largest].norm() < 0.15 * exact[near_the_largest].norm()


def test_int8_follows_fp32_on_an_embedding_whose_rows_are_rarely_touched(native):
    param, exact = (torch.nn.Parameter(torch.zeros(200, 24, device=device)) for device in (native.device, "cpu"))
    ours, oracle = fusestep.Adam([param], state_format="int8"), torch.optim.Adam([exact])
    for step in range(600):
        exact.grad = torch.zeros(200, 24)
        exact.grad[0], exact.grad[1 + step % 190] = 100 * torch.randn(24), 1e-3 * torch.randn(24)
        param.grad = exact.grad.to(native.device)
        ours.step()
        oracle.step()
    assert (param.cpu() - exact)[1:].norm() < 0.15 * exact[1:].norm()
    assert not param[191:].any()


def steady(step, generator):
    return 1 + 0.1 * torch.randn(4, 64, generator=generator)


def rare(step, generator):
    return torch.randn(4, 64, generator=generator) * (torch.rand(4, 64, generator=generator) < 0.01)


def spiking(step, generator):
    spikes = torch.rand(4, 64, generator=generator) < 0.001
    return torch.randn(4, 64, generator=generator) * torch.where(spikes, 100.0, 0.01)


@functools.cache
def largest_step(name, formats, gradients):
    """Each step starts from zero weights, so that their own rounding is a small share of it."""
    param, generator = torch.nn.Parameter(torch.zeros(4, 64, dtype=formats.dtype)), torch.Generator().manual_seed(0)
    ours, largest = BY_NAME[name].build([param], **formats.options), 0
    for step in range(1000):
        param.grad = gradients(step, generator).to(formats.dtype)
        ours.step()
        largest = max(largest, param.detach().abs().max().item())
        param.data.zero_()
        for key in [key for key in ours.state[param] if key.startswith("weight_")]:
            ours.state[param][key].zero_()
    return largest


@pytest.mark.turn(3)
@every_algorithm
@pytest.mark.parametrize("gradients", [steady, rare, spiking])
def test_the_largest_single_step_stays_near_that_of_fp32(algorithm, gradients):
    exact = largest_step(algorithm.name, FORMATS[0], gradients)
    ratios = {str(each): largest_step(algorithm.name, each, gradients) / exact for each in sample(FORMATS[1:], 4, 1)}
    # Between rare gradients, AdEMAMix's v fades before its slow average and its steps blow up. int8 has a floor.
    least = 0 if (algorithm.name, gradients) == ("ademamix", rare) else 0.6
    assert {name: ratio for name, ratio in ratios.items() if not least < ratio < 1.6} == {}


@every_format
def test_ademamixs_slow_average_does_not_stall(formats):
    (param,) = make_params([(4, 32)], dtype=formats.dtype)
    ours = fusestep.AdEMAMix([param], lr=0, **formats.options)
    ours.init_state()
    ours.state[param]["exp_avg_slow"].fill_(1.0)
    param.grad = torch.full_like(param, 2.0)
    for _ in range(300):
        ours.step()
    assert_close([ours.state[param]["exp_avg_slow"]], [torch.full((4, 32), 2 - 0.9999**300)], 1e-4)
