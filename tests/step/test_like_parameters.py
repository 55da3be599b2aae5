"""Like parameters share a description and get their state together. None may get what is only right for another."""

import cProfile
import gc
import pstats
import weakref

import pytest
import torch
from torch.nn import Parameter

import fusestep
from fusestep.state.conversion import Converter
from tests.support.table import assert_close, assert_same_bits, give_gradients, make_params, snapshot, train, twins

SHAPE = (7, 37)


def descriptions(optimizer):
    params = optimizer._stepper.plan.params
    return [params[index].description for index in sorted(params)]


def step_only(optimizer, *params):
    optimizer.zero_grad()
    give_gradients(0, params)
    optimizer.step()


def test_like_parameters_share_a_description_across_groups_and_steps():
    flat = torch.randn(2, *SHAPE)
    params = [*make_params([SHAPE] * 3), *map(Parameter, flat)]
    ours = fusestep.AdamW([{"params": params[:2]}, {"params": params[2:], "lr": 0.5}])
    for param in params:
        step_only(ours, param)
    assert len(set(descriptions(ours))) == 1


def test_a_first_gradient_takes_few_calls():
    def calls_for(count):
        params = make_params([SHAPE] * 201)
        ours, profile = fusestep.AdamW(params), cProfile.Profile()
        step_only(ours, params[0])
        give_gradients(0, params[1 : 1 + count])
        profile.runcall(ours.step)
        return pstats.Stats(profile).total_calls

    assert (calls_for(200) - calls_for(100)) / 100 < 220


def _transposed(values):
    return values.t().contiguous().t()


def _with_gaps(values):
    return values.repeat_interleave(2, 1)[:, ::2]


def _lazily_negated(values):
    return torch._neg_view(-values)


@pytest.mark.parametrize("late", [False, True], ids=["together", "late"])
@pytest.mark.parametrize(
    "difference",
    [
        {"weight": _transposed},
        {"weight": _with_gaps},
        {"weight": _lazily_negated},
        {"weight": torch.Tensor.double, "grad": torch.Tensor.double},
        {"grad": _transposed},
        {"grad": torch.Tensor.to_sparse},
        {"grad": torch.Tensor.bfloat16},
        {"group": {"maximize": True}},
        {"group": {"state_format": "int8"}},
        {"group": {"initial_accumulator_value": 3.0}},
        {"state": lambda: {"sum": _transposed(torch.rand(SHAPE, generator=torch.manual_seed(1)).double())}},
        {"state": lambda: {"note": "a user's"}},
    ],
)
def test_a_parameter_that_differs_from_the_one_before_it_steps_as_if_alone(difference, late, native):
    def second_after(first_has_gradients):
        first, values = make_params([SHAPE] * 2, native.device)
        second = Parameter(difference.get("weight", torch.clone)(values.detach()))
        if hasattr(second, "grad_dtype"):
            second.grad_dtype = None
        elif difference.get("grad") is torch.Tensor.bfloat16:
            pytest.skip("this torch has no grad_dtype")
        first.requires_grad_(first_has_gradients)
        groups = [{"params": [first, second]}]
        if "group" in difference:
            groups = [{"params": [first]}, {"params": [second], **difference["group"]}]
        ours = fusestep.Adagrad(groups, backend=native.backend)
        if "state" in difference:
            ours.state[second].update(difference["state"]())
        if first_has_gradients:
            give_gradients(0, [first])
            if late:
                ours.step()
        for _ in range(2):
            second.grad = difference.get("grad", torch.clone)(values.detach().sin())
            ours.step()
        entry = {key: value.tolist() for key, value in ours.state[second].items() if key != "note"}
        return second.tolist(), entry, list(ours.state[second]), ours.state[second].get("sum", second).stride()

    assert second_after(True) == second_after(False)


def _free(tensor):
    tensor.untyped_storage().resize_(0)


def _with_another_shape(param):
    param.grad.data = torch.zeros(37, 7)


def _expand(param):
    param.data = torch.zeros(37).expand(SHAPE)


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (_free, "its storage has been freed"),
        (_expand, "several of its elements share one address"),
        (lambda param: _free(param.grad), "its gradient's storage has been freed"),
        (_with_another_shape, r"its shape is \(7, 37\) but its gradient's is \(37, 7\)"),
    ],
)
def test_a_reserved_row_is_checked_at_its_first_gradient(spoil, problem):
    params = make_params([SHAPE] * 4)
    ours = fusestep.AdamW([{"params": [("a", params[0])]}, {"params": list(zip("bcd", params[1:], strict=True))}])
    step_only(ours, params[1])
    give_gradients(1, params)
    spoil(params[3])
    before = twins(params[:3])
    with pytest.raises(ValueError, match=rf"parameter 'd' \(7, 37\) cannot be updated: {problem}"):
        ours.step()
    assert_close(params[:3], before, 0)
    assert len(ours.state) == 1 and ours.state[params[1]]["step"] == 1


def test_an_error_about_state_names_its_own_parameter():
    params = make_params([SHAPE] * 4)
    ours = fusestep.AdamW([{"params": params[:1]}, {"params": params[1:]}])
    train(ours, steps=1)
    ours.state[params[3]]["exp_avg"] = ours.state[params[3]]["exp_avg_sq"]
    before = snapshot(ours)
    with pytest.raises(ValueError, match=r"parameter 2 of group 1 \(7, 37\) cannot be updated: .* share memory"):
        ours.step()
    assert_same_bits(snapshot(ours), before)


@pytest.mark.parametrize(
    ("make", "dtype", "options"),
    [
        (fusestep.AdamW, torch.float32, {"ema_decay": 0.9, "max_grad_spike": 2.0}),
        (fusestep.AdamW, torch.bfloat16, {"state_format": "int8", "ema_decay": 0.9}),
        (fusestep.Rprop, torch.complex64, {}),
        (fusestep.Adagrad, torch.float16, {"initial_accumulator_value": 2.0, "state_format": "int8"}),
        (fusestep.Adafactor, torch.float32, {}),
        (fusestep.SOAP, torch.float32, {}),
    ],
)
def test_state_that_is_made_together_is_what_converting_nothing_gives(make, dtype, options):
    params = make_params([SHAPE, (35, 32), SHAPE, SHAPE], dtype=dtype)
    ours = make(params, **options)
    ours.init_state()
    assert list(map(id, ours.state)) == list(map(id, params))
    describer = ours._stepper.describer(ours.param_groups, ours._tensors())
    for index, param in enumerate(params):
        info = describer.param(index)
        with torch.no_grad():
            converter = Converter(param, info.layout, info.schema, info.matrix_states, own={})
            wanted = converter.convert({}, ours.param_groups[0])
        assert list(ours.state[param]) == list(wanted)
        torch.testing.assert_close(dict(ours.state[param]), wanted, rtol=0, atol=0, check_stride=True)


def test_each_state_tensor_has_its_own_storage_and_is_freed_with_its_entry():
    params = make_params([SHAPE] * 3)
    ours = fusestep.AdamW(params)
    train(ours, steps=1)
    tensors = [tensor for entry in ours.state.values() for tensor in entry.values()]
    assert len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == 9
    assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in tensors)
    references = list(map(weakref.ref, tensors))
    del tensors, ours.state[params[0]]
    assert [reference() is None for reference in references] == [True] * 3 + [False] * 6


def test_a_description_goes_with_the_last_parameter_that_has_it():
    params = make_params([SHAPE] * 2)
    ours = fusestep.SGD(params, lr=0.1)
    train(ours, steps=1)
    description, weight = weakref.ref(descriptions(ours)[0]), weakref.ref(params[0])
    del params
    ours.param_groups[0]["params"] = make_params([(5,)] * 3)
    train(ours, steps=1)
    gc.collect()
    assert description() is None and weight() is None


def test_a_late_parameter_that_is_anothers_fresh_state_takes_a_later_turn():
    first, second = make_params([SHAPE] * 2)
    ours = fusestep.AdamW([*make_params([SHAPE]), first, second])
    step_only(ours, ours.param_groups[0]["params"][0])
    step_only(ours, first)
    second.data = ours.state[first]["exp_avg"]
    step_only(ours, first, second)
    assert [[param.index for param in bucket.params] for bucket in ours._stepper.plan.buckets] == [[0, 1], [2]]


@pytest.mark.parametrize("place", [0, 2])
def test_a_parameter_that_is_put_in_a_second_place_later_is_updated_once(place):
    params = make_params([SHAPE] * 4)
    ours = fusestep.AdamW(params)
    step_only(ours, params[1])
    ours.param_groups[0]["params"][place] = params[1]
    step_only(ours, params[3])
    with pytest.warns(UserWarning, match="updated once"):
        step_only(ours, params[1])
    assert ours.state[params[1]]["step"] == 2


def test_names_that_no_longer_match_their_group_are_not_used():
    params = {name: torch.nn.Parameter(torch.zeros(2, 2)) for name in "abc"}
    optimizer = fusestep.AdamW(params.items())
    optimizer.param_groups[0]["params"].pop(0)
    params["c"].grad = torch.eye(2).to_sparse()
    with pytest.raises(RuntimeError, match=r"parameter 1 of group 0 \(2, 2\) has one"):
        optimizer.step()
