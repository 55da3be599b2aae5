"""pytorch_optimizer's SOAP goes on as ours: live, from its checkpoint, converted, and from a DCP folder."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import fusestep
from fusestep.__main__ import main
from tests.support import oracles
from tests.support.checkpoints import clones, through_a_file
from tests.support.table import assert_moved_alike, make_params, params_of, snapshot, train, twins

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

# The covariances have full rank. Otherwise rounding would choose some of the eigenvectors.
CASES = {
    "defaults": ([(6, 6), (9,), (), (4, 3, 2, 2)], {}),
    "long sides": ([(5, 12), (12, 13), (12,)], {"max_precondition_dim": 8, "precondition_1d": True}),
    "merged": ([(6, 1, 2, 3), (9, 2, 2)], {"merge_dims": True, "max_precondition_dim": 6}),
    "attributes": (
        [(3, 2, 3, 2)],
        {"merge_dims": True, "max_precondition_dim": 6, "data_format": "channels_last", "maximize": True},
    ),
}
UNSAVED = ("data_format", "maximize")


def theirs_after(steps, shapes, dtype=torch.float32, **options):
    build = oracles._from_package("pytorch_optimizer", "SOAP")
    theirs = build(make_params(shapes, dtype=dtype), lr=0.05, precondition_frequency=3, **options)
    train(theirs, steps=steps)
    return theirs


def by_each_route(theirs, twin, folder):
    options = {name: getattr(theirs, name) for name in UNSAVED} | {"backend": "torch"}
    routes = {name: fusestep.SOAP(clones(theirs), **options) for name in ("saved", "converted", "dcp")}
    torch.save(theirs.state_dict(), folder / "saved")
    assert main(["convert", str(folder / "saved"), str(folder / "converted")]) == 0
    for name in ("saved", "converted"):
        routes[name].load_state_dict(torch.load(folder / name, weights_only=True))
    saved = get_optimizer_state_dict(nn.ParameterList(params_of(theirs)), theirs)
    dcp.save({"optimizer": saved}, checkpoint_id=folder / "dcp")
    routes["dcp"].load_dcp(nn.ParameterList(params_of(routes["dcp"])), folder / "dcp")
    return [*routes.values(), fusestep.from_optimizer(twin, backend="torch")]


def assert_goes_on(theirs, routes, start):
    before = twins(params_of(theirs))
    train(theirs, *routes, steps=4, start=start)
    for ours in routes:
        assert type(ours) is fusestep.SOAP
        assert_moved_alike(params_of(ours), params_of(theirs), before, 1e-3)
        fusestep.SOAP(clones(ours)).load_state_dict(through_a_file(ours.state_dict()))


@pytest.mark.parametrize("steps", [1, 5])
@pytest.mark.parametrize("case", CASES)
def test_it_goes_on_by_each_route(case, steps, tmp_path):
    shapes, options = CASES[case]
    theirs, twin = (theirs_after(steps, shapes, **options) for _ in range(2))
    assert_goes_on(theirs, by_each_route(theirs, twin, tmp_path), steps)


def test_a_vector_keeps_its_basis(tmp_path):
    theirs, twin = (theirs_after(11, [(4,)], precondition_1d=True) for _ in range(2))
    assert_goes_on(theirs, by_each_route(theirs, twin, tmp_path), 11)


def test_the_values_in_the_state_win_over_the_groups(tmp_path):
    theirs, twin = (theirs_after(2, [(6, 6)], betas=(0.9, 0.5)) for _ in range(2))
    for each in (theirs, twin):
        each.param_groups[0].update(precondition_frequency=50, betas=(0.9, 0.99))
    assert_goes_on(theirs, by_each_route(theirs, twin, tmp_path), 2)


def test_parameters_of_one_group_that_use_different_values_are_refused():
    theirs = theirs_after(2, [(6, 6), (6, 6)])
    theirs.state[params_of(theirs)[1]]["precondition_frequency"] = 7
    with pytest.raises(ValueError, match="precondition_frequency=3 and 7"):
        fusestep.SOAP(clones(theirs)).load_state_dict(theirs.state_dict())
    with pytest.raises(ValueError, match="precondition_frequency=3 and 7"):
        fusestep.from_optimizer(theirs)


def test_bf16_state_is_widened(tmp_path):
    theirs, twin = (theirs_after(5, [(6, 6), (9,)], torch.bfloat16) for _ in range(2))
    routes = by_each_route(theirs, twin, tmp_path)
    wide = theirs_after(0, [(6, 6), (9,)])
    for param, values in zip(params_of(wide), params_of(theirs), strict=True):
        param.data.copy_(values)
    wide.load_state_dict(copy.deepcopy(theirs.state_dict()))
    before = twins(params_of(wide))
    train(*routes, wide, steps=4, start=5)
    for ours in routes:
        assert_moved_alike(map(ours.master_weight, params_of(ours)), params_of(wide), before, 1e-3)


@pytest.mark.parametrize(
    ("keys", "name"),
    [
        ({"precondition_frequency": 10, "max_precond_dim": 10000, "normalize_grads": False}, "its authors"),
        ({"max_precond_dim": 2048, "warmup_steps": 0}, "heavyball"),
        ({}, "another package's SOAP"),  # Emerging-Optimizers'
    ],
)
def test_other_soaps_are_refused_by_name(keys, name):
    train(ours := fusestep.SOAP(make_params([(6, 6)]), backend="torch"))
    before, saved = snapshot(ours), ours.state_dict()
    common = {"params": [0], "lr": 0.1, "betas": (0.9, 0.9), "shampoo_beta": 0.9, "eps": 1e-8, "weight_decay": 0}
    with pytest.raises(ValueError, match=f"{name}.*cannot go on"):
        ours.load_state_dict(saved | {"param_groups": [common | keys]})
    assert snapshot(ours) == before
