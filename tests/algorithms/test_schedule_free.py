"""Schedule-free AdamW's two modes."""

import pytest
import torch

import fusestep
from tests.support.checkpoints import through_a_file
from tests.support.interruptions import at_each_line, interrupt
from tests.support.setups import pair, step_together, whole
from tests.support.table import (
    BY_NAME,
    FORMATS,
    assert_close,
    assert_moved_alike,
    assert_same_bits,
    make_params,
    params_of,
    snapshot,
    train,
    twins,
)

SCHEDULE_FREE = BY_NAME["schedule_free"]


@pytest.mark.parametrize("formats", [FORMATS[0], FORMATS[1], FORMATS[2], FORMATS[6]], ids=str)
def test_both_modes_follow_the_package_and_lose_no_hidden_bits(formats, native):
    params = make_params([(40, 64), (133,)], native.device, formats.dtype)
    exact, start = twins(params, torch.float64), twins(params, torch.float64)
    ours, oracle = SCHEDULE_FREE.build(params, lr=0.01, **formats.options), SCHEDULE_FREE.build_oracle(exact, lr=0.01)
    train(ours, oracle, steps=30)
    before = list(map(ours.master_weight, params))
    for _ in range(2):
        ours.eval()
        oracle.eval()
    assert_moved_alike(map(ours.master_weight, params), exact, start, 0.05 if formats.state_format == "int8" else 1e-3)
    with pytest.raises(RuntimeError, match=r"call optimizer.train\(\)"):
        ours.step()
    with pytest.raises(RuntimeError, match="not in train mode"), ours.step_in_backward():
        pytest.fail("the block has begun")
    ours.train()
    assert_close(map(ours.master_weight, params), before, 3e-5 if formats.weight_format == "master24" else 3e-7)


@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("saver", ["fusestep", "package"])
def test_a_checkpoint_of_either_mode_resumes(mode, saver):
    formats = FORMATS[2] if saver == "fusestep" else FORMATS[0]
    params = make_params([(7, 37), (5,)], dtype=formats.dtype)
    first = (
        SCHEDULE_FREE.build(params, **formats.options) if saver == "fusestep" else SCHEDULE_FREE.build_oracle(params)
    )
    train(first)
    getattr(first, mode)()
    second = fusestep.AdamWScheduleFree(twins(params), **formats.options)
    second.load_state_dict(through_a_file(first.state_dict()))
    first.train()
    second.train()
    train(first, second, start=3)
    assert_close(params_of(second), params)
    if saver == "fusestep":
        assert_same_bits(snapshot(second), snapshot(first))


def test_weights_that_are_loaded_after_the_state_was_made_are_the_start():
    ours = fusestep.AdamWScheduleFree(make_params(), lr=0.05)
    ours.init_state()
    for param, loaded in zip(params_of(ours), make_params(seed=1), strict=True):
        param.data.copy_(loaded)
    fresh = fusestep.AdamWScheduleFree(make_params(seed=1), lr=0.05)
    ours.train()
    fresh.train()
    train(ours, fresh)
    assert_same_bits(snapshot(ours), snapshot(fresh))


def test_a_state_that_does_not_fit_stops_eval_before_any_weight_moves():
    ours = SCHEDULE_FREE.build(params := make_params([(5,), (7,)], dtype=torch.bfloat16))
    train(ours)
    params[1].data, before = params[1].data[:4].clone(), ours.master_weight(params[0])
    with pytest.raises(ValueError, match=r"parameter 1 .*'z' has shape"):
        ours.eval()
    assert torch.equal(ours.master_weight(params[0]), before)
    ours.state[params[1]].update({key: ours.state[params[1]][key][:4] for key in ("z", "exp_avg_sq")})
    ours.eval()
    assert not torch.equal(ours.master_weight(params[0]), before)


def test_a_new_group_takes_the_current_mode():
    ours = SCHEDULE_FREE.build(make_params())
    ours.add_param_group({"params": make_params([(3,)])})
    train(ours)
    assert len(ours.state) == 6


def schedule_free(layout):
    models, optimizers = pair(layout, fusestep.AdamWScheduleFree, torch.bfloat16, lr=0.1)
    for mode in ("train", "eval", "train"):
        for optimizer in optimizers:
            getattr(optimizer, mode)()
        step_together(*optimizers, steps=2 * (mode == "train"))
        assert_close(map(whole, models[0].parameters()), models[1].parameters(), 0)
    assert not hasattr(pair(layout, fusestep.AdamW)[1][0], "train")


@pytest.mark.parametrize("layout", ["fsdp", "zero1"])
def test_schedule_free_changes_mode_on_shards(layout, on_ranks):
    on_ranks(3, schedule_free, layout)


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_master_weights_that_are_loaded_in_the_middle_of_a_run_stay(mode):
    model = torch.nn.ParameterList(make_params([(133,)], dtype=torch.bfloat16))
    ours = SCHEDULE_FREE.build(model.parameters(), weight_decay=0)
    train(ours)
    getattr(ours, mode)()
    ours.load_master_state_dict(model, {"0": torch.full((133,), 5.0)})
    ours.train()
    train(ours, steps=1, scale=0)
    assert_close([ours.master_weight(model[0])], [torch.full((133,), 5.0)])


def test_only_the_model_to_use_is_exported_and_loading_it_again_changes_nothing():
    model = torch.nn.ParameterList(make_params([(133,)], dtype=torch.bfloat16))
    ours = SCHEDULE_FREE.build(model.parameters())
    train(ours)
    with pytest.raises(RuntimeError, match=r"call optimizer.eval\(\) first"):
        ours.master_state_dict(model)
    ours.eval()
    before = snapshot(ours)
    ours.load_master_state_dict(model, ours.master_state_dict(model))
    assert_same_bits(snapshot(ours), before)


@pytest.mark.parametrize("again", ["eval", "train"])
@pytest.mark.parametrize("first", ["eval", "train"])
def test_a_change_of_mode_that_is_interrupted_moves_no_weight_twice(first, again):
    def start():
        ours = SCHEDULE_FREE.build(make_params([(5,), (7,)]))
        train(ours)
        if first == "train":
            ours.eval()
        return ours

    getattr(wanted := start(), again)()
    for run in at_each_line(interrupt, lambda optimizer: getattr(optimizer, first)(), one_in=3):
        run(ours := start())
        getattr(ours, again)()
        assert_close(params_of(ours), params_of(wanted))
        assert ours.state_dict()["param_groups"][0]["train_mode"] == (again == "train")
