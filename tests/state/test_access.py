"""Users' code that reads and edits the state."""

import collections
import copy
import warnings

import pytest
import torch

import fusestep
from tests.support.checkpoints import through_a_file
from tests.support.table import (
    assert_close,
    assert_same_bits,
    every_format,
    make_params,
    params_of,
    snapshot,
    train,
    twins,
)


@every_format
def test_decoded_state_is_a_copy_of_what_torch_would_hold(formats, native):
    params = make_params([(9, 40)], native.device, formats.dtype)
    ours, theirs = fusestep.Adam(params, **formats.options), torch.optim.Adam(wide := twins(params, torch.float32))
    assert ours.decoded_state(params[0]) == {} and not ours.state
    train(ours, theirs)
    before, decoded = snapshot(ours), ours.decoded_state(params[0])
    assert decoded.keys() == theirs.state[wide[0]].keys()
    for key, wanted in theirs.state[wide[0]].items():
        assert decoded[key].dtype is torch.float32 and (decoded[key].cpu() - wanted).norm() <= 0.05 * wanted.norm()
        decoded[key].zero_()
    assert_same_bits(snapshot(ours), before)
    with pytest.raises(ValueError, match="one of this optimizer's"):
        ours.decoded_state(wide[0])


def test_encoded_state_says_how_to_read_and_replace_it():
    ours = fusestep.AdamW(make_params([(4, 32)]), state_format="int8")
    train(ours)
    for optimizer in (ours, copy.deepcopy(ours)):
        entry = optimizer.state[params_of(optimizer)[0]]
        with pytest.raises(KeyError, match=r"torch_state_dict.*assign a plain tensor"):
            entry["exp_avg"].zero_()
        entry["exp_avg"] = torch.zeros(4, 32)
        params_of(optimizer)[0].grad = torch.zeros(4, 32)
        optimizer.step()
        assert "exp_avg" not in entry and not optimizer.torch_state_dict()["state"][0]["exp_avg"].any()


@pytest.mark.parametrize("saved_between", [False, True])
@pytest.mark.parametrize("state_format", ["fp32", "int8"])
def test_pruned_rows_train_on_with_their_moments(state_format, saved_between):
    (param,) = make_params([(6, 32)], dtype=torch.bfloat16)
    ours = fusestep.AdamW([param], lr=0.1, state_format=state_format, ema_decay=0.5)
    train(ours)
    moments = {key: value[:4] for key, value in ours.torch_state_dict()["state"][0].items() if key != "step"}
    param.data = param.data[:4].clone()
    ours.state[param].update(moments)
    (exact,) = twins([param], torch.float32)
    oracle = torch.optim.AdamW([exact], lr=0.1)
    oracle.state[exact].update(copy.deepcopy(moments), step=torch.tensor(3.0))
    if saved_between:
        ours.load_state_dict(through_a_file(ours.state_dict()))
    with warnings.catch_warnings(record=True, action="always") as caught:
        train(ours, oracle, steps=1)
    assert any("average starts afresh" in str(each.message) for each in caught) != saved_between
    assert_close([ours.master_weight(param)], [exact], 1e-5 if state_format == "fp32" else 0.01)


def test_what_users_keep_in_the_state_is_left_alone():
    (param,) = params = make_params([(133,)])
    ours = fusestep.Adan(params)
    train(ours)
    ours.state["epoch"], ours.state[param]["steps_seen"] = 7, torch.tensor(3)
    ours.restart_opt(), ours.share_memory()
    assert (ours.state["epoch"], ours.state[param]["steps_seen"], ours.state[param]["step"]) == (7, 3, 0)


def test_an_entry_that_is_an_ordered_dict_is_saved_after_a_step_has_converted_it():
    (param,) = make_params([(4, 4)])
    ours = fusestep.Adam([param])
    train(ours, steps=1)
    ours.state[param] = collections.OrderedDict(ours.state[param])
    param.data = param.data.t().contiguous().t()
    train(ours, steps=1)
    saved = ours.state_dict()["state"][0]
    assert (set(saved), saved["step"]) == ({"step", "exp_avg", "exp_avg_sq"}, 2)
