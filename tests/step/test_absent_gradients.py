"""Parameters that have a gradient on only some steps."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch

import fusestep
from tests.support.table import assert_close, every_algorithm, give_gradients, make_params, train, twins


@pytest.mark.turn(2)
@every_algorithm
def test_gradients_may_come_late_or_only_sometimes(algorithm, target):
    if algorithm.name in ("lamb", "stable_adamw", "schedule_free"):
        pytest.skip("their packages keep one count for a whole group")
    params = make_params([(133,), (5,), (20,)], target.device)
    exact = twins(params, torch.float64)
    ours, oracle = algorithm.build(params, target), algorithm.build_oracle(exact)
    for step, present in enumerate(("100", "110", "010", "101")):
        give_gradients(step, params, exact)
        for index in (index for index, flag in enumerate(present) if flag == "0"):
            params[index].grad = exact[index].grad = None
        ours.step(), oracle.step()
        assert (params[2] in ours.state) == (step == 3)
    assert_close(params, exact, 3e-6)


def test_a_changing_pattern_of_gradients_keeps_the_plan():
    params = make_params()
    ours = fusestep.AdamW(params)
    train(ours, steps=1)
    planned = dict(ours._stepper.plan.params)
    for step in range(len(params)):
        give_gradients(step, params)
        params[step].grad = None
        ours.step()
    assert ours._stepper.plan.params == planned


def test_no_gradients_at_all_is_worth_one_warning():
    ours = fusestep.AdamW(make_params())
    with pytest.warns(UserWarning, match="no parameter with a gradient") as caught:
        ours.step(), ours.step()
    assert len(caught) == 1


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("options", [{}, {"offload": "all"}, {"track_norms": True}], ids=str)
def test_a_lazy_module_may_first_run_late(options, in_backward, link):
    results = []
    for make, is_ours in ((partial(fusestep.AdamW, **options), True), (torch.optim.AdamW, False)):
        torch.manual_seed(0)
        model = torch.nn.ModuleList([torch.nn.Linear(300, 300), torch.nn.LazyLinear(300)]).to(link.device)
        optimizer = make(model.parameters(), 0.1)
        for layer in (0, 1, 0, 1):
            optimizer.zero_grad()
            with optimizer.step_in_backward() if is_ours and in_backward else nullcontext():
                model[layer](torch.ones(300, device=link.device)).sum().backward()
            optimizer.step()
        results.append(list(model.parameters()))
    assert_close(*results)
