"""The guards of each tensor go by the whole logical tensor, and all ranks agree."""

import math
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import fusestep
from tests.support.checkpoints import through_a_file
from tests.support.guards import BATCHES, BOTH, Guards, assign, gradients
from tests.support.setups import LAYOUTS, build, like, make_model, shard, step_together, whole
from tests.support.table import BY_NAME, assert_close, assert_same_bits, make_params, params_of, sample, snapshot, twins


def on_shards(layout, name, options):
    """The last element is the bad one, so only one shard has it."""
    algorithm = BY_NAME[name]
    model, exact = shard(make_model(), layout), list(make_model(torch.float64).parameters())
    params = list(model.parameters())
    ours = build(model, layout, algorithm.ours, **algorithm.options | options)
    oracle, guards = algorithm.build_oracle(exact), Guards(exact, **options)
    for step in range(len(BATCHES)):
        grads = gradients(step, params)
        for param, grad in zip(params, grads, strict=True):
            param.grad = like(param, grad)
        assign(exact, grads)
        ours.step()
        ours.zero_grad()
        guards()
        oracle.step()
    assert guards.spikes > 5 and guards.skipped_steps == 3
    guards.assert_agrees_with(ours, params)
    assert_close(map(whole, params), exact, 2e-5)


@pytest.mark.parametrize(("size", "layout"), list(sample(LAYOUTS, 2, turn=4)))
def test_both_guards_before_a_global_clip(size, layout, on_ranks):
    on_ranks(size, on_shards, layout, "adamw", BOTH | {"max_grad_norm": 60.0})


@pytest.mark.parametrize(("size", "layout", "name"), list(sample([(2, "fsdp", "adafactor"), (2, "tp", "prodigy")], 2)))
def test_rules_with_sums_of_their_own(size, layout, name, on_ranks):
    on_ranks(size, on_shards, layout, name, BOTH)


def muon_on_shards():
    """The oracle is a Muon with no guards, which gets the transcription's gradients."""
    model, single = shard(make_model(), "fsdp"), make_model()
    params, exact = list(model.parameters()), twins(single.parameters(), torch.float64)
    ours, oracle = build(model, "fsdp", fusestep.Muon, **BOTH), build(single, "single", fusestep.Muon)
    guards = Guards(exact, **BOTH)
    for step in range(len(BATCHES)):
        grads = gradients(step, params)
        for param, grad in zip(params, grads, strict=True):
            param.grad = like(param, grad)
        assign(exact, grads)
        guards()
        assign(single.parameters(), [param.grad for param in exact])
        ours.step()
        oracle.step()
    guards.assert_agrees_with(ours, params)
    assert_close(map(whole, params), single.parameters(), 2e-5)


def test_muon_skips_and_clips_whole_matrices(on_ranks):
    on_ranks(2, muon_on_shards)


def fsdp_in_backward():
    ours, plain = (fusestep.AdamW(shard(make_model(), "fsdp").parameters(), **BOTH) for _ in range(2))
    for step in range(len(BATCHES)):
        grads = list(map(like, params_of(ours), gradients(step, params_of(ours))))
        with ours.step_in_backward():
            torch.autograd.backward(params_of(ours), grads)
        torch.autograd.backward(params_of(plain), grads)
        plain.step()
        plain.zero_grad()
    assert_same_bits(snapshot(ours), snapshot(plain))
    assert ours.skipped_steps == 3


def test_shards_have_the_same_bits_in_backward(on_ranks):
    on_ranks(2, fsdp_in_backward)


def as_pipeline_stages():
    """Each rank has one parameter. On the last step, the second has no gradient."""
    rank, options = dist.get_rank(), BOTH | {"max_grad_norm": 5.0}
    params = make_params([(133,), (133,)])
    exact = twins(params, torch.float64)
    ours = fusestep.SGD([params[rank]], 0.1, norm_group=dist.group.WORLD, **options)
    oracle, guards = torch.optim.SGD(exact, 0.1), Guards(exact, **options)
    for sizes in ((1, 1), (math.nan, 9), (9, math.inf), (math.nan, None)):
        grads = [size and size * torch.randn(133) for size in sizes]
        assign(params, grads)
        assign(exact, grads)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*found no parameter with a gradient")
            ours.step()
            guards()
            oracle.step()
    assert ours.skipped_steps == 3
    assert_close([params[rank]], [exact[rank]])


def test_a_norm_group_counts_the_skips_of_other_ranks(on_ranks):
    on_ranks(2, as_pipeline_stages)


def saved_by_zero(folder):
    model = make_model()
    step_together(first := build(model, "zero2", fusestep.AdamW, **BOTH))
    dcp.save({"optimizer": get_optimizer_state_dict(model, first)}, checkpoint_id=folder)
    sharded = shard(make_model(), "fsdp")
    second = fusestep.AdamW(sharded.parameters(), **BOTH)
    second.load_dcp(sharded, folder)
    wanted = {key: x for key, x in snapshot(first).items() if key[1]}
    assert (0, "grad_norm_mean") in wanted
    assert_same_bits({key: x for key, x in snapshot(second).items() if key[1]}, wanted)
    first.consolidate_state_dict()
    if dist.get_rank() == 0:
        single = fusestep.AdamW(make_model().parameters(), **BOTH)
        single.load_state_dict(through_a_file(first.state_dict()))
        assert_same_bits({key: x for key, x in snapshot(single).items() if key[1]}, wanted)


def test_the_mean_goes_through_dcp_and_consolidation(on_ranks, tmp_path):
    on_ranks(2, saved_by_zero, tmp_path)
