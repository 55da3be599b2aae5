"""Prodigy's estimate, which all groups and ranks share."""

import warnings

import pytest
import torch
import torch.distributed as dist

import fusestep
from tests.support.table import BY_NAME, assert_close, make_params, params_of, twins

SHAPES = [(133,), (7, 37), (2, 3, 5, 4)]


def test_prodigys_estimate_is_in_every_group_through_warm_up_skips_and_absent_gradients(native):
    params = make_params(SHAPES, native.device, torch.float64)
    exact = twins(params)
    ours, oracle = (
        build([{"params": each[:1]}, {"params": each[1:], "weight_decay": 0}], d0=1e-4, **options)
        for build, each, options in (
            (BY_NAME["prodigy"].build, params, {"skip_nonfinite": True}),
            (BY_NAME["prodigy"].build_oracle, exact, {}),
        )
    )
    logged, wanted = [], []
    for step in range(20):
        for group in (*ours.param_groups, *oracle.param_groups):
            group["lr"] = min(step / 3, 1)
        for param in (*params, *exact):
            param.grad = param.detach() + 1
        if step == 5:
            params[0].grad = exact[0].grad = None
        if step == 9:
            params[1].grad[0, 0] = torch.inf
        ours.step()
        if step != 9:
            oracle.step()
        logged.append(ours.param_groups[step % 2]["d"])
        wanted.append(oracle.param_groups[0]["d"])
    assert list(map(float, logged)) == pytest.approx(wanted, rel=1e-9) and wanted[-1] > 100 * wanted[0]
    assert_close(params, exact, 1e-9)
    ours.add_param_group({"params": make_params([(3,)], native.device)})
    assert ours.param_groups[2]["d"] == logged[-1] and type(ours.state_dict()["param_groups"][2]["d"]) is float


def test_a_prodigy_group_at_rate_zero_stands_still():
    params = make_params(SHAPES)
    before, alone = twins(params), fusestep.Prodigy(twins(params[1:]), weight_decay=0.1)
    ours = fusestep.Prodigy([{"params": params[:1], "lr": 0}, {"params": params[1:]}], weight_decay=0.1)
    for _ in range(10):
        for param in (*params, *params_of(alone)):
            param.grad = param.detach().clone()
        params[0].grad[0] = torch.inf
        ours.step()
        alone.step()
    assert_close(params, [before[0], *params_of(alone)], 0)


def pipeline_stages():
    params, rank = make_params([(5,), (7,)]), dist.get_rank()
    (own,) = twins(params[rank:][:1])
    ours, single = fusestep.Prodigy([own], norm_group=dist.group.WORLD), fusestep.Prodigy(params)
    for step in range(8):
        for param in params:
            param.grad = None if step == 3 and param is params[1] else param.detach().clone()
        own.grad = params[rank].grad
        with warnings.catch_warnings(action="ignore"):
            ours.step()
            single.step()
    assert ours.param_groups[0]["k"] == 8 and ours.param_groups[0]["d"] == pytest.approx(single.param_groups[0]["d"])
    assert_close([own], [params[rank]], 1e-7)


def test_prodigys_estimate_moves_on_a_rank_that_has_no_gradients(on_ranks):
    on_ranks(2, pipeline_stages)
