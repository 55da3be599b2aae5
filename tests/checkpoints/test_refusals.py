"""A checkpoint that does not fit is refused, and nothing changes."""

import copy

import pytest
import torch

import fusestep
from tests.support.rules import signum
from tests.support.table import ADAMW, assert_same_bits, make_params, snapshot, train


@pytest.mark.parametrize(("theirs", "ours"), [(torch.optim.SGD, fusestep.Muon), (torch.optim.NAdam, fusestep.AdamW)])
def test_a_lookalikes_checkpoint_is_refused(theirs, ours):
    source = theirs(make_params([(4, 4)]))
    train(source)
    with pytest.raises(ValueError, match="another algorithm"):
        ours(make_params([(4, 4)])).load_state_dict(source.state_dict())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda s: s["state"][2].update(exp_avg_int8_v1=torch.zeros(3, dtype=torch.uint8)), r"'c'.*shape \(3,\)"),
        (lambda s: s["state"][2].update(weight_master_v1=s["state"][2]["weight_master_v1"].float()), "'c'.*was cast"),
        (lambda s: s["state"][2].pop("exp_avg_int8_scale_v1"), "'c'.*must have both"),
        (lambda s: s["state"][2].update(exp_avg_int8_v2=torch.zeros(1)), "'c'.*upgrade fusestep"),
        (lambda s: s["state"][0].pop("exp_avg_sq"), "'a'.*needs 'exp_avg_sq'"),
        (lambda s: s["state"][2].pop("step"), "'c'.*no 'step'"),
        (lambda s: s["state"][2].update(step=-1), "'c'.*'step' must be"),
        (lambda s: s["state"][0].update(exp_avg=[1.0]), "'a'.*not a tensor"),
        (lambda s: s["state"].update({9: s["state"].pop(0)}), "none of its groups lists"),
        (lambda s: s["param_groups"][0]["params"].pop(), "doesn't match the size"),
        (lambda s: s["param_groups"][0].update(lr=float("nan")), "learning rate: nan"),
        (lambda s: s.pop("state"), "an optimizer's has 'state'"),
    ],
)
def test_a_bad_checkpoint_is_refused_with_nothing_changed(damage, message):
    ours = ADAMW.build(list(zip("abcde", make_params(dtype=torch.bfloat16), strict=True)), state_format="int8")
    train(ours, steps=1)
    saved = copy.deepcopy(ours.state_dict())
    saved["param_groups"][0]["eps"] = 0.5
    train(ours, start=1)
    before = snapshot(ours)
    damage(saved)
    with pytest.raises(ValueError, match=message):
        ours.load_state_dict(saved)
    assert_same_bits(snapshot(ours), before)
    assert ours.param_groups[0]["eps"] == 1e-8


def test_a_state_that_the_groups_switch_on_and_dcp_left_out_is_refused():
    train(ours := fusestep.AdamW(make_params()))
    filled_in = ours.state_dict()
    filled_in["param_groups"][0]["amsgrad"] = True  # as torch.distributed.checkpoint does, leaving the maximum out
    with pytest.raises(ValueError, match="amsgrad on, but no 'max_exp_avg_sq' was loaded"):
        ours.load_state_dict(filled_in)
    assert not ours.param_groups[0]["amsgrad"]


def test_another_rule_with_the_same_keywords_is_refused():
    source = fusestep.Fused(make_params(), signum, lr=1, beta=0.5)
    train(source)
    other = fusestep.Fused(make_params(), fusestep.rule(["velocity"])(signum.function), lr=1, beta=0.5)
    with pytest.raises(ValueError, match="'exp_avg' and none of the states of signum"):
        other.load_state_dict(source.state_dict())


def test_loading_inside_ema_weights_is_refused():
    ours = fusestep.AdamW(make_params(), ema_decay=0.5)
    train(ours)
    with ours.ema_weights(), pytest.raises(RuntimeError, match="load outside it"):
        ours.load_state_dict(ours.state_dict())


def test_a_path_is_not_taken_for_a_state_dict():
    with pytest.raises(TypeError, match=r"state_dict must be a dict.*torch\.load.*'run\.pt'"):
        ADAMW.build(make_params()).load_state_dict("run.pt")
