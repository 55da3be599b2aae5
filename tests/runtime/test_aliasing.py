"""Parameters that share memory."""

import pytest
import torch

import fusestep
from tests.support.table import ADAMW, assert_close, give_gradients, make_params, train, twins


def test_a_repeated_parameter_is_updated_once(target):
    params = make_params([(133,)], target.device)
    exact = twins(params)
    with pytest.warns(UserWarning, match="duplicate parameters"):
        ours = ADAMW.build(params * 2, target)
    give_gradients(0, params, exact)
    with pytest.warns(UserWarning, match="updated once"):
        ours.step()
    ADAMW.build_oracle(exact).step()
    assert_close(params, exact)


def test_parameters_that_share_memory_are_updated_in_turn(target):
    def overlapping(base):
        spans = (slice(0, 3000), slice(1000, 4000), slice(0, None, 2), slice(0, 3000))
        return [torch.nn.Parameter(base[span]) for span in spans]

    base = torch.randn(4000)
    mine = base.to(target.device, copy=True)
    options = {"lr": 0.5, "weight_decay": 0.9}
    train(
        fusestep.SGD(overlapping(mine), backend=target.backend, **options),
        torch.optim.SGD(overlapping(base), **options),
    )
    assert_close([mine], [base])


def test_memory_that_an_idle_parameter_has_given_up_is_not_shared(native):
    params = make_params([(133,)] * 3, native.device)
    exact = twins(params)
    ours, oracle = fusestep.Adam(params, 0.1), torch.optim.Adam(exact, 0.1)
    train(ours, oracle, steps=1)
    for optimizer, (idle, busy, _) in ((ours, params), (oracle, exact)):
        freed = optimizer.state.pop(idle)["exp_avg"]  # as if the allocator had given it to the other
        optimizer.state[busy]["exp_avg"] = freed.copy_(optimizer.state[busy]["exp_avg"])
        give_gradients(1, [idle, busy, _])
        idle.grad = None
        optimizer.step()
    assert len(ours._stepper.plan.buckets) == 1
    train(ours, oracle, steps=2, start=2)
    assert_close(params, exact)


def test_state_that_comes_back_to_memory_which_is_now_shared_is_updated_in_turn():
    params = make_params([(133,)] * 2)
    ours = fusestep.Adam(params, 0.1)
    train(ours, steps=1)
    entry = ours.state.pop(params[0])
    ours.state[params[1]]["exp_avg"], params[0].grad = entry["exp_avg"], None
    ours.step()
    ours.state[params[0]] = entry
    train(ours, steps=1)
    assert len(ours._stepper.plan.buckets) == 2


def test_an_entry_may_pass_between_parameters_that_need_other_forms_of_it():
    (wide,) = make_params([(4, 4)], dtype=torch.float64)
    (exact,), (narrow,) = twins([wide]), twins([wide], torch.float32)
    ours, oracle = fusestep.Adam([wide], 0.1), torch.optim.Adam([exact], 0.1)
    train(ours, oracle, steps=1)
    ours.add_param_group({"params": [narrow]})
    ours.state[narrow] = ours.state[wide]
    for step, param in enumerate((narrow, wide), 1):
        ours.zero_grad()
        param.grad, exact.grad = torch.full_like(param, step), torch.full_like(exact, step)
        ours.step(), oracle.step()
        assert ours.state[param]["exp_avg"].dtype is param.dtype
        assert_close([ours.state[param]["exp_avg"]], [oracle.state[exact]["exp_avg"]])


@pytest.mark.parametrize("has_stepped", [False, True])
def test_one_entry_for_two_unlike_parameters_is_refused(has_stepped):
    params = make_params([(300,), (3,)])
    ours = fusestep.Adam(params)
    train(ours, steps=int(has_stepped))
    entry = ours.state[params[0]] if has_stepped else {}
    ours.state.update(dict.fromkeys(params, entry))
    before, kept = twins(params), dict(entry)
    with pytest.raises(ValueError, match=r"parameter 1 .*same dict as that of parameter 0.*deepcopy"):
        train(ours, steps=1)
    assert_close(params, before, 0)
    assert entry == kept
