"""Sums, the stages that they cut an update into, and buckets that run alone."""

import math

import pytest
import torch

import fusestep
from fusestep.language.reductions import tensor_sum, total
from tests.table import FORMATS, assert_close, give_gradients, make_params, train, twins

SHAPES = [(5,), (133,), (7, 37), (35, 32), (0, 3), (70_001,)]


@fusestep.rule(["m"])
def every_sum(p, g, m, *, lr):
    m = m + g
    direction = m / tensor_sum(m + 1, squares=True) ** 0.5
    everywhere = total("product", p * g + 2) + total("sizes", tensor_sum(abs(direction)))
    return p - lr * direction * tensor_sum(p * 0 + 1) / everywhere, m


def test_sums_of_any_values_count_each_element_once(target):
    params = make_params(SHAPES, target.device)
    exact, momenta = twins(params, torch.float64), [0] * len(params)
    ours = fusestep.Fused(params, every_sum, lr=1e4, backend=target.backend)
    for step in range(3):
        give_gradients(step, params, exact)
        if step == 1:
            params[1].grad = exact[1].grad = None
        ours.step()
        stepped = {index: p for index, p in enumerate(exact) if p.grad is not None}
        momenta = [m + stepped[index].grad if index in stepped else m for index, m in enumerate(momenta)]
        directions = {index: momenta[index] / (momenta[index] + 1).norm() for index in stepped}
        everywhere = sum((p * p.grad + 2).sum() + directions[index].abs().sum() for index, p in stepped.items())
        for index, p in stepped.items():
            p.data -= 1e4 * directions[index] * p.numel() / everywhere.detach()
    assert_close(params, exact, 2e-5)


@fusestep.rule(["m"])
def stores_and_sums(p, g, m, *, lr):
    m = m / 2 + g
    return p - lr * tensor_sum(m + 1, squares=True), m


@pytest.mark.parametrize("formats", [FORMATS[0], FORMATS[2]], ids=str)
def test_padding_adds_nothing_to_a_sum(formats, target):
    params = [torch.nn.Parameter(torch.zeros(s, dtype=formats.dtype, device=target.device)) for s in [(5,), (3, 17)]]
    for param in params:
        param.grad = torch.zeros_like(param)
    fusestep.Fused(params, stores_and_sums, lr=1, backend=target.backend, **formats.options).step()
    assert [param.unique().tolist() for param in params] == [[-5], [-51]]


@pytest.mark.parametrize(("backend", "moved"), [("cpu", 20), ("torch", 28)])
def test_state_is_written_early_only_where_nothing_can_interrupt(backend, moved):
    assert f" {moved} moved" in fusestep.Fused(make_params(), stores_and_sums, lr=1, backend=backend).explain()


def test_groups_whose_totals_come_in_different_rounds_meet():
    @fusestep.rule()
    def uneven(p, g, *, lr, late):
        return p + total("shared", g / total("first", g * 0 + 1) if late else g)

    params = [torch.nn.Parameter(torch.zeros(size)) for size in (3, 4)]
    for param in params:
        param.grad = torch.ones_like(param)
    fusestep.Fused([{"params": params[:1], "late": True}, {"params": params[1:]}], uneven, lr=1, late=False).step()
    assert_close(params, [torch.full((size,), 5.0) for size in (3, 4)])


def test_one_new_gradient_leaves_the_other_params_and_buckets_as_they_are():
    params = make_params([(5,)] * 4) + make_params([(5,)], dtype=torch.bfloat16)
    params[3].requires_grad_(False)
    ours = fusestep.AdamW(params, max_grad_norm=1)

    def step(*indices):
        ours.zero_grad()
        give_gradients(0, [params[index] for index in indices])
        ours.step()
        return dict(ours._stepper.plan.params), list(ours._stepper.plan.buckets)

    (before, buckets), (after, same_buckets) = step(0, 4), step(0, 1, 4)
    assert [index for index in after if after[index] is not before[index]] == [1] and same_buckets == buckets
    unfrozen, new_buckets = step(0, 3)
    assert all(unfrozen[index] is after[index] for index in after) and new_buckets[1] is buckets[1]
    assert ours.grad_norm.item() == pytest.approx(math.hypot(*params[0].grad.tolist(), *params[3].grad.tolist()))


@pytest.mark.usefixtures("either_guard")
def test_only_declared_buffers_are_watched():
    params = make_params()
    ours = fusestep.AdamW(params)
    train(ours, steps=1)
    planned = dict(ours._stepper.plan.params)
    for step in range(3):
        ours.state[params[0]].update({"seen": 1000 + step, f"copy {step}": params[0].detach().clone()})
        ours.state["epoch"] = step
        train(ours, steps=1)
    assert ours._stepper.plan.params == planned


def test_a_bucket_runs_alone_and_looks_at_no_other_tensor(native):
    params = make_params([(133,)] * 3, native.device) + make_params([(133,)], native.device, torch.bfloat16)
    exact = twins(params[3:], torch.float64)
    ours, oracle = fusestep.AdamW(params), torch.optim.AdamW(exact)
    give_gradients(0, params)
    exact[0].grad = params[3].grad.cpu().double()
    ours.step(), oracle.step()
    bucket = ours._stepper.plan.buckets[1]
    _, hyperparameters = ours._stepper.reader.read(ours.param_groups, ours._rules())
    tensors = ours._tensors()._replace(weights=[None] * 3 + params[3:], grads=[None] * 3 + [params[3].grad])
    assert bucket.check(tensors) == []
    bucket.run(0, tensors, hyperparameters, capturing=False), oracle.step()
    assert_close([ours.master_weight(params[3])], exact)
