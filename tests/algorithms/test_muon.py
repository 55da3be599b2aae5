"""Muon and its AdamW groups, on one process."""

import math
import pickle

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import CyclicLR, OneCycleLR

import fusestep
from examples import gpt
from fusestep.runtime import batches as scratch
from tests.support import oracles
from tests.support.muon import DEVICE, MATRICES, mixed, needs_torchs_muon, tolerance
from tests.support.table import (
    assert_close,
    assert_moved_alike,
    assert_same_bits,
    give_gradients,
    make_params,
    snapshot,
    train,
    twins,
)


@pytest.mark.parametrize("options", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "momentum": 0.5}])
def test_muon_matches_the_equations_and_torch(options, target):
    params = make_params(MATRICES, target.device)
    start, exact, theirs = twins(params), twins(params, torch.float64), twins(params)
    ours = fusestep.Muon(params, lr=0.02, backend=target.backend, **options)
    train(ours, oracles.Muon(exact, lr=0.02, **options))
    assert_moved_alike(params, exact, start, tolerance(target.device))
    if hasattr(torch.optim, "Muon"):  # from 2.9
        train(torch.optim.Muon(theirs, lr=0.02, **options))
        assert_moved_alike(params, theirs, start, 0.07)  # torch works in bf16


def test_the_lr_adjustment_that_torch_added_in_2_14():
    params = make_params(MATRICES)
    start, exact = twins(params), twins(params, torch.float64)
    options = {"lr": 0.02, "adjust_lr_fn": "spectral_unclamped"}
    train(fusestep.Muon(params, **options), oracles.Muon(exact, **options))
    assert_moved_alike(params, exact, start, tolerance("cpu"))


def test_convolutions_and_stacks_of_experts(native):
    kernel, stack, line = make_params([(8, 4, 3, 3), (3, 10, 24), (8, 4, 5)], native.device)
    kernel.data = kernel.data.contiguous(memory_format=torch.channels_last)
    groups = [{"params": [kernel]}, {"params": [stack], "matrices": "stack"}, {"params": [line], "matrices": "flatten"}]

    def as_matrices(kernel, stack, line):
        return [kernel.flatten(1), *stack, line.flatten(1)]

    exact = twins(as_matrices(kernel, stack, line), torch.float64)
    start = twins(exact)
    train(fusestep.Muon(groups, lr=0.02), steps=1)
    for param, grad in zip(exact, as_matrices(kernel.grad, stack.grad, line.grad), strict=True):
        param.grad = grad.cpu().double()
    oracles.Muon(exact, lr=0.02).step()
    assert_moved_alike(as_matrices(kernel, stack, line), exact, start, tolerance(native.device))


def test_one_norm_and_one_skip_for_muon_and_adamw_in_bounded_batches(native, monkeypatch):
    monkeypatch.setattr(scratch, "MOST_ELEMENTS", {native.device: 1200})
    params = make_params([*MATRICES, (133,), (9, 9)], native.device)
    start, exact = twins(params), twins(params, torch.float64)
    ours = mixed(params, max_grad_norm=1, skip_nonfinite=True, ema_decay=0.5)
    pair = oracles.Muon(exact[:-2], lr=0.02), torch.optim.AdamW(exact[-2:], lr=0.02, weight_decay=0.1)
    for step in range(4):
        give_gradients(step, params, exact, scale=1 + step)
        if step == 1:
            params[1].grad = exact[1].grad = None
        if step == 2:
            params[-1].grad[0, 0], before = math.nan, snapshot(ours)
            ours.step()
            assert_same_bits(snapshot(ours), before)
            continue
        oracles.clip(exact, max_grad_norm=1)
        ours.step()
        pair[0].step()
        pair[1].step()
    assert_moved_alike(params[:-2], exact[:-2], start[:-2], tolerance(native.device))
    assert_close(params[-2:], exact[-2:])
    with_scratch = [bucket for bucket in ours._stepper.plan.buckets if bucket.schedule.matrix_ops]
    assert max(sum(param.layout.numel for param in bucket.params) for bucket in with_scratch) <= 1200


@pytest.mark.parametrize(
    ("shape", "keys", "message"),
    [
        ((5,), {}, "algorithm='adamw'"),
        ((2, 3, 4), {}, "matrices='stack'.*matrices='flatten'"),
        ((2, 3), {"algorithm": "adam"}, "'muon', 'adamw'"),
        ((2, 3), {"ns_coefficients": (1, 2)}, "ns_coefficients"),
        ((2, 3), {"ns_steps": 100}, "ns_steps"),
        ((2, 3), {"use_muon": False}, "use_muon=False, but would run Muon: set algorithm='adamw'"),
        ((2, 3), {"betas": (0.9, 0.95)}, "would run Muon"),
        ((2, 3), {"amsgrad": True}, "would run Muon"),
        ((2, 3), {"algorithm": "adamw", "betas": (0.9,)}, "tuple of 2"),
    ],
)
def test_what_muon_cannot_take_is_refused_with_the_choice(shape, keys, message):
    ours = fusestep.Muon(make_params([(2, 2)]))
    with pytest.raises(ValueError, match=message):
        ours.add_param_group({"params": make_params([shape]), **keys})
    assert len(ours.param_groups) == 1


def test_an_argument_of_adamws_is_sent_to_its_group():
    with pytest.raises(TypeError, match="amsgrad, which is AdamW's: set it in the group"):
        fusestep.Muon(make_params([(2, 2)]), amsgrad=True)


def test_a_misspelt_algorithm_key_gets_a_warning():
    with pytest.warns(UserWarning, match="Did you mean 'algorithm'"):
        fusestep.Muon([{"params": make_params([(2, 2)]), "algoritm": "adamw"}])


@needs_torchs_muon
@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: OneCycleLR(optimizer, 0.05, total_steps=12),
        lambda optimizer: CyclicLR(optimizer, 0.01, 0.05, 4),
    ],
)
def test_a_scheduler_cycles_the_momentum_of_both_algorithms(schedule):
    params = make_params([(16, 70), (133,), (9, 9)])
    start, exact = twins(params), twins(params)
    pair = torch.optim.Muon(exact[:1]), torch.optim.AdamW(exact[1:], weight_decay=0.1)
    schedulers = [schedule(optimizer) for optimizer in (mixed(params), *pair)]
    for step in range(10):
        give_gradients(step, params, exact)
        for scheduler in schedulers:
            scheduler.optimizer.step()
            scheduler.step()
    assert_moved_alike(params[:1], exact[:1], start[:1], 0.07)
    assert_close(params[1:], exact[1:])


@needs_torchs_muon
def test_the_demo_model_trains_as_with_torchs_muon_and_adamw():
    def last_losses(make_optimizers):
        torch.manual_seed(0)
        model, text = gpt.GPT(width=32, layers=1).to(DEVICE), gpt.read_text()
        optimizers, losses = make_optimizers(*fusestep.muon_groups(model)), []
        for step in range(100):
            losses.append(model(gpt.batch(text, step, 8, 32).to(DEVICE)))
            losses[-1].backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        return torch.stack(losses[-20:]).mean().item()

    options = {"lr": 0.01, "weight_decay": 0.1}
    ours = last_losses(lambda *groups: [fusestep.Muon(groups, **options)])
    theirs = last_losses(lambda a, b: [torch.optim.Muon([a], **options), torch.optim.AdamW([b], **options)])
    assert ours == pytest.approx(theirs, rel=0.005) and ours < 2.7


@pytest.mark.parametrize("optimizer_class", [fusestep.Muon, fusestep.NorMuon])
def test_muon_gives_its_betas_to_the_adamw_groups_wherever_it_goes(optimizer_class):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    first = optimizer_class(fusestep.muon_groups(model), betas=[0.8, 0.95])
    for optimizer in (
        first,
        pickle.loads(pickle.dumps(first)),
        optimizer_class(fusestep.muon_groups(model), **first.defaults),
    ):
        optimizer.add_param_group({"params": make_params([(3,)]), "algorithm": "adamw"})
        torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10)
        assert [group.get("betas") for group in optimizer.param_groups] == [None, (0.8, 0.95), (0.8, 0.95)]
    with pytest.raises(ValueError, match=r"betas\[1\]"):
        optimizer_class(fusestep.muon_groups(model), betas=(0.9, 1))
    with pytest.raises(ValueError, match=r"assign='auto'.*muon_groups\(model\)"):
        optimizer_class(model.parameters())


@pytest.mark.parametrize("name", ["Muon", "NorMuon"])
def test_cautious_decay_follows_its_equation(name, target):
    params = make_params([(24, 48), (70, 32)], target.device)
    start, exact = twins(params), twins(params, torch.float64)
    options = {"lr": 0.02, "weight_decay": 2.0}
    groups = [{"params": params[:1], "cautious_weight_decay": True}, {"params": params[1:]}]
    train(getattr(fusestep, name)(groups, backend=target.backend, **options))
    groups = [{"params": exact[:1], "cautious_weight_decay": True}, {"params": exact[1:]}]
    train(getattr(oracles, name)(groups, **options))
    # In half precision, a few updates near zero get the other sign, and with it a whole decay.
    limit = tolerance(target.device)
    assert_moved_alike(params, exact, start, limit if limit < 1e-3 else 0.15)


@pytest.mark.parametrize("optimizer_class", [fusestep.Muon, fusestep.NorMuon])
def test_the_constructors_cautious_decay_reaches_both_algorithms(optimizer_class):
    optimizer = optimizer_class(make_params([(4, 4), (4,)]), assign="auto", cautious_weight_decay=True)
    assert [group["cautious_weight_decay"] for group in optimizer.param_groups] == [True, True]
