"""The running mean of max_grad_spike, through each way of saving."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import fusestep
from fusestep.checkpoints.convert import convert
from tests.support.checkpoints import clones, through_a_file
from tests.support.guards import BOTH
from tests.support.setups import make_model
from tests.support.table import BY_NAME, FORMATS, assert_same_bits, make_params, params_of, snapshot, train

KEYS = {"grad_norm_mean", "grad_norm_count"}


def trained(params=None, **options):
    train(optimizer := fusestep.AdamW(params or make_params(), **options))
    return optimizer


@pytest.mark.parametrize(("name", "formats"), [("adamw", FORMATS[2]), ("sgd", FORMATS[0])], ids=str)
def test_it_resumes_exactly(name, formats):
    train(first := BY_NAME[name].build(make_params(dtype=formats.dtype), **BOTH, **formats.options))
    second = BY_NAME[name].build(clones(first), **BOTH, **formats.options)
    second.load_state_dict(through_a_file(first.state_dict()))
    train(first, second, start=3, scale=9)
    assert_same_bits(snapshot(second), snapshot(first))
    assert second.state[params_of(second)[0]]["grad_norm_count"] == 6


def test_it_starts_afresh_if_the_checkpoint_lacks_it():
    plain = trained()
    ours = fusestep.AdamW(clones(plain), **BOTH)
    ours.load_state_dict(through_a_file(plain.state_dict()))
    train(ours, plain, steps=1, start=3, scale=9)
    assert_same_bits({key: x for key, x in snapshot(ours).items() if key[1] not in KEYS}, snapshot(plain))
    assert ours.state[params_of(ours)[0]]["grad_norm_count"] == 1


def test_it_is_dropped_with_one_warning_if_the_option_is_off():
    plain = fusestep.AdamW(make_params())
    with pytest.warns(UserWarning, match="running mean.*Pass max_grad_spike") as caught:
        plain.load_state_dict(trained(**BOTH).state_dict())
    assert len(caught) == 1 and KEYS.isdisjoint(plain.state[params_of(plain)[0]])


def test_torch_gets_none_of_it(tmp_path):
    ours = trained(**BOTH)
    torch.save(ours.state_dict(), tmp_path / "ours.pt")
    assert convert(tmp_path / "ours.pt", tmp_path / "torch.pt", []) == KEYS
    for state_dict in (ours.torch_state_dict(), torch.load(tmp_path / "torch.pt")):
        assert state_dict["state"][0].keys() == {"step", "exp_avg", "exp_avg_sq"}


def test_it_survives_a_switch_of_algorithm():
    ours = trained(**BOTH)
    param = params_of(ours)[0]
    before = {key: ours.state[param][key].item() for key in KEYS}
    lion = fusestep.from_optimizer(ours, fusestep.Lion)
    assert {key: lion.state[param][key].item() for key in KEYS} == before
    assert BOTH.items() <= lion.defaults.items()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("options", [BOTH, {}], ids=["with", "without"])
def test_load_dcp_reads_a_folder_with_or_without_it(options, tmp_path):
    model, other = make_model(), make_model()
    first = trained(model.parameters(), **options)
    first.zero_grad()
    dcp.save({"optimizer": get_optimizer_state_dict(model, first)}, checkpoint_id=tmp_path)
    other.load_state_dict(model.state_dict())
    second = fusestep.AdamW(other.parameters(), **BOTH)
    second.load_dcp(other, tmp_path)
    assert_same_bits(snapshot(second), snapshot(first))
    train(second, steps=1)
    assert second.state[other.up.weight]["grad_norm_count"] == (4 if options else 1)
