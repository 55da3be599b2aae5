"""KLShampoo against a float64 transcription with exact roots."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fusestep
from fusestep.runtime import function_ops
from tests.support import shampoo
from tests.support.half_precision import RoundedLikeAGpu, half_algebra
from tests.support.muon import DEVICE
from tests.support.table import assert_close, assert_moved_alike, make_params, needs_gpu, train, twins

# Sides that the block does not divide, LoRA's pair, a convolution and a single row.
SHAPES = [(70, 40), (4, 100), (100, 4), (8, 3, 3, 3), (1, 9)]
ALLOWED = 0.03
every_gradient = pytest.mark.parametrize("gradients", shampoo.GRADIENTS.values(), ids=shampoo.GRADIENTS)


def compare(shapes, gradients, steps, allowed=ALLOWED, group=None, dtype=torch.float32, backend="auto", **keywords):
    params = make_params(shapes, DEVICE, dtype)
    start, exact = twins(params, torch.float64), twins(params, torch.float64)
    keywords = dict(lr=0.01, weight_decay=0.0, root_every=5) | keywords
    ours = fusestep.KLShampoo([{"params": params, **(group or {})}], backend=backend, **keywords)
    shampoo.train_on(gradients, ours, shampoo.KLShampoo(exact, **keywords, **group or {}), steps=steps)
    assert_moved_alike(params, exact, start, allowed)
    return ours


@pytest.fixture
def rounded_like_a_gpu(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(function_ops, "algebra_for", lambda *_: RoundedLikeAGpu())


@every_gradient
def test_hard_gradients_in_half_precision(gradients, rounded_like_a_gpu):
    compare(SHAPES[:3], gradients, steps=37, block_size=48)


def test_a_jump_from_tiny_gradients_to_huge_ones(rounded_like_a_gpu):
    def gradients(shape, step):
        return shampoo.GRADIENTS["1e4" if step > 3 else "1e-7"](shape, step)

    compare([(24, 24)], gradients, steps=10)


def test_every_back_end(target):
    if target.device != DEVICE:
        pytest.skip("its matrix op is the same as another target's")
    steps = 2 if target == ("triton", "cpu") else 12
    compare(SHAPES[::2], shampoo.GRADIENTS["correlated"], steps, 0.005, backend=target.backend, block_size=32)


def test_the_kernels(monkeypatch):
    algebra = half_algebra(monkeypatch)
    monkeypatch.setattr(function_ops, "algebra_for", lambda *_: algebra)
    compare([(21, 12)], shampoo.GRADIENTS["correlated"], steps=2, allowed=0.005, block_size=16)


@needs_gpu
@pytest.mark.parametrize("name", ["1e-7", "1e4", "correlated", "rank one", "always the same of rank one"])
def test_whole_tiles_and_padded_ones_on_a_gpu(name):
    compare([(768, 768), (257, 900), (16, 1024)], shampoo.GRADIENTS[name], steps=8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_every_keyword_and_shape(dtype):
    keywords = dict(weight_decay=0.3, momentum=0.8, beta2=0.7, block_size=24, root_every=4, damping=0.1)
    compare(SHAPES[1:], shampoo.GRADIENTS["correlated"], 38, 0.005, dtype=dtype, **keywords)


def test_experts_of_which_one_gets_only_zeros():
    def gradients(shape, step):
        return shampoo.GRADIENTS["noise"](shape, step) * torch.tensor([1e-6, 0, 1e3]).view(3, 1, 1)

    compare([(3, 20, 40)] * 2, gradients, 5, 0.005, group={"matrices": "stack"}, block_size=32)


@settings(max_examples=8)
@given(rows=st.integers(1, 40), columns=st.integers(1, 40), block_size=st.integers(7, 40), power=st.integers(-20, 20))
def test_any_shape_and_size(rows, columns, block_size, power):
    def gradients(shape, step):
        return 10.0**power * shampoo.GRADIENTS["noise"](shape, step)

    compare([(rows, columns)], gradients, 3, 0.005, block_size=block_size)


@pytest.mark.parametrize("transposed", [False, True])
def test_the_parts_of_a_fused_matrix_train_as_separate_parameters(transposed):
    sizes, dim = (40, 10, 10), int(transposed)
    (fused,) = make_params([(24, 60) if transposed else (60, 24)], DEVICE)
    parts = [torch.nn.Parameter(part.clone()) for part in fused.detach().split(sizes, dim)]
    group = {"params": [fused], "split": sizes, "transposed": transposed}
    optimizers = [fusestep.KLShampoo(params, lr=0.01, block_size=32) for params in ([group], parts)]
    for _ in range(3):
        fused.grad = torch.randn_like(fused)
        for part, grad in zip(parts, fused.grad.split(sizes, dim), strict=True):
            part.grad = grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert_close([fused], [torch.cat(parts, dim)], 1e-4)


@pytest.mark.parametrize("history", ["a spike", "a long rest", "a rest beyond float32"])
def test_a_sudden_gradient_between_two_roots_gives_a_bounded_step(history, rounded_like_a_gpu):
    (param,) = params = make_params([(16, 16)], DEVICE)
    beta2, rest = {"a spike": (0.95, 0), "a long rest": (0.5, 20), "a rest beyond float32": (0.01, 25)}[history]
    optimizer = fusestep.KLShampoo(params, lr=1.0, weight_decay=0, momentum=0 if rest else 0.95, root_every=5)
    train(optimizer, steps=35 - rest)
    optimizer.param_groups[0]["beta2"] = beta2  # which makes a short rest as good as a long one
    train(optimizer, steps=rest, scale=0)
    optimizer.param_groups[0]["beta2"] = 0.95
    before = param.detach().clone()
    train(optimizer, steps=1, start=99, scale=1 if history == "a long rest" else 1e4)
    assert 0 < (param - before).square().mean().sqrt() < 0.2 * 15
    train(optimizer, steps=5)
    assert param.isfinite().all()


@pytest.mark.parametrize("beta2", [0.3, 0.01], ids=["a long rest", "a rest beyond float32"])
def test_a_block_trains_at_once_when_its_gradients_return(beta2, rounded_like_a_gpu):
    (param,) = params = make_params([(16, 16)], DEVICE)
    optimizer = fusestep.KLShampoo(params, lr=1.0, weight_decay=0, momentum=0)
    train(optimizer, steps=5)
    optimizer.param_groups[0]["beta2"] = beta2
    train(optimizer, steps=25, scale=0)
    optimizer.param_groups[0]["beta2"] = 0.95
    train(optimizer, steps=2, start=50)
    before = param.detach().clone()
    train(optimizer, steps=1, start=99)
    assert 0.1 < (param - before).square().mean().sqrt() < 0.4  # it is 0.2 in a steady run


def test_an_unused_expert_comes_to_rest_and_then_trains_as_before(rounded_like_a_gpu):
    (param,) = params = make_params([(2, 16, 16)], DEVICE)
    optimizer = fusestep.KLShampoo([{"params": params, "matrices": "stack"}], lr=1.0, weight_decay=0)

    def steps_of_each(count, start, second):
        def gradients(shape, step):
            return shampoo.GRADIENTS["noise"](shape, step) * torch.tensor([1, second]).view(2, 1, 1)

        shampoo.train_on(gradients, optimizer, steps=count - 1, start=start)
        before = param.detach().clone()
        shampoo.train_on(gradients, optimizer, steps=1, start=start + count - 1)
        return (param - before).square().mean((1, 2)).sqrt().tolist()

    steps_of_each(20, 0, second=1)
    used, unused = steps_of_each(130, 20, second=0)
    assert used > 0.1 and unused < 0.01 * used  # its momentum has decayed for 100 steps since its covariances stopped
    used, returned = steps_of_each(25, 150, second=1)
    assert returned == pytest.approx(used, rel=0.35)


@pytest.mark.parametrize(("root_every", "most"), [(3, 15), (1, 1.3)])
def test_a_spike_of_any_size_gives_at_most_the_step_that_the_manual_says(root_every, most):
    sizes = torch.tensor([1, 3, 10, 25, 30, 100, 1e4], device=DEVICE).view(-1, 1, 1)
    (param,) = params = make_params([(len(sizes), 32, 32)], DEVICE)
    optimizer = fusestep.KLShampoo([{"params": params, "matrices": "stack"}], 1.0, 0, root_every=root_every)
    train(optimizer, steps=36)
    before, param.grad = param.detach().clone(), sizes * torch.randn_like(param) * param.grad.std()
    optimizer.step()
    assert (param - before).square().mean((1, 2)).sqrt().max() < 0.2 * most


def test_a_gradient_that_is_not_finite_shows_in_the_weights():
    (param,) = params = make_params([(8, 8)], DEVICE)
    optimizer = fusestep.KLShampoo(params)
    train(optimizer, steps=1, scale=math.nan)
    assert param.isnan().all()


def test_it_has_muons_groups():
    model = torch.nn.Sequential(torch.nn.Embedding(50, 8), torch.nn.Linear(8, 12), torch.nn.Linear(12, 50)).to(DEVICE)
    optimizer = fusestep.KLShampoo(model.parameters(), lr=0.02, adamw_lr=0.003, betas=(0.8, 0.9), assign="auto")
    hidden, rest = optimizer.param_groups
    assert hidden["params"] == [model[1].weight]
    exact = twins(hidden["params"], torch.float64) + twins(rest["params"])
    oracles = shampoo.KLShampoo(exact[:1], lr=0.02), torch.optim.AdamW(exact[1:], 0.003, (0.8, 0.9), weight_decay=0.1)
    for _ in range(3):
        for param, twin in zip(hidden["params"] + rest["params"], exact, strict=True):
            param.grad = torch.randn_like(param)
            twin.grad = param.grad.to("cpu", twin.dtype)
        for each in (optimizer, *oracles):
            each.step()
    assert_close(hidden["params"] + rest["params"], exact, 1e-4)


def test_square_blocks_keep_16_bytes_for_each_weight():
    optimizer = fusestep.KLShampoo(params := make_params([(64, 128)], DEVICE), block_size=64)
    train(optimizer, steps=1)
    assert sum(tensor.nbytes for tensor in optimizer.state[params[0]].values()) == 16 * 64 * 128 + 2 * 12 + 4
    assert "24 held" in optimizer.explain() and "left_root" in optimizer.explain()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"block_size": 0}, "block_size: 0.*at least 1"),
        ({"block_size": "512"}, "block_size: '512'"),
        ({"root_every": 2.5}, "root_every: 2.5.*whole number"),
        ({"damping": -1}, "damping"),
        ({"damping": "3e-5"}, "YAML"),
        ({"beta2": 1}, "beta2.*below 1"),
        ({"momentum": 1}, "momentum.*below 1"),
    ],
)
def test_bad_keywords(keywords, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fusestep.KLShampoo(make_params([(4, 4)]), **keywords)


def test_values_from_a_config_file_and_an_empty_matrix():
    params = make_params([(4, 4), (0, 3)], DEVICE)
    train(fusestep.KLShampoo(params, lr=1, block_size=np.int64(2), root_every=2.0, damping=0))
    assert params[0].isfinite().all()


def test_a_vector_and_a_changed_block_size_are_refused():
    with pytest.raises(ValueError, match=r"KLShampoo only supports 2D.*assign='auto'"):
        fusestep.KLShampoo(make_params([(4,)]))
    optimizer = fusestep.KLShampoo(make_params([(40, 40)], DEVICE))
    train(optimizer, steps=1)
    optimizer.param_groups[0]["block_size"] = 20
    with pytest.raises(ValueError, match=r"parameter 0.*'left'.*other settings.*delete"):
        train(optimizer, steps=1)
