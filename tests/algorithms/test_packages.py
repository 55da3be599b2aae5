"""The algorithms with reductions, against their authors' packages."""

import copy

import pytest
import torch

import fusestep
from tests.support.table import (
    BY_NAME,
    assert_close,
    assert_same_bits,
    give_gradients,
    make_params,
    params_of,
    snapshot,
    train,
    twins,
    with_reductions,
)

SHAPES = [(133,), (7, 37), (2, 3, 5, 4)]
BOTH = (False, True)


def each_of(name, **choices):
    """The defaults, then each other value in turn."""
    changes = [{}, *({key: value} for key, values in choices.items() for value in values)]
    return [pytest.param(name, change, id=f"{name}-{change}") for change in changes]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *each_of("adafactor", eps=[(None, 1e-3), (0.5, 2.0)], d=[1.5], beta2_decay=[-0.3], maximize=[True], lr=[0.5]),
        *each_of("adafactor_hf", beta1=[None, 0.0], scale_parameter=[False], decay_rate=[-0.5], eps=[(0.1, 2.0)]),
        *(("adafactor_hf", {"lr": None, "relative_step": True, "warmup_init": warm}) for warm in BOTH),
        *each_of("came", betas=[(0.5, 0.6, 0.7)], eps=[(0.1, 0.2)], weight_decay=[0]),
        *each_of("lamb", bias_correction=[False], grad_averaging=[False], trust_clip=[True], weight_decay=[0]),
        *each_of("lars", momentum=[0], trust_clip=[True], weight_decay=[0]),
        *((name, {"weight_decay": 0, "always_adapt": True}) for name in ("lamb", "lars")),
        ("lars", {"nesterov": True, "dampening": 0}),
        *each_of("prodigy", betas=[(0.0, 0.9)], beta3=[0.8], decouple=[False], use_bias_correction=[True]),
        *each_of("prodigy", safeguard_warmup=[True], d_coef=[3.0], growth_rate=[1.02], d0=[1e-6])[1:],
        *each_of("stable_adamw", betas=[(0.5, 0.999)], eps=[0.5]),
    ],
)
def test_each_option_over_many_steps(name, options, native):
    params = make_params(SHAPES, native.device, torch.float64)
    exact, start = twins(params), twins(params)
    ours, oracle = BY_NAME[name].build(params, native, **options), BY_NAME[name].build_oracle(exact, **options)
    for step in range(40):
        give_gradients(step, params, exact, scale=3.0 if step % 7 == 6 else 0.3)
        for param in (*params, *exact):
            param.grad += param.detach()  # a bowl, so that Prodigy's estimate grows
        ours.step()
        oracle.step()
    assert_close(params, exact, 1e-8)
    assert not any(map(torch.equal, exact, start))


def test_lamb_clips_by_default(native):
    params = make_params(SHAPES, native.device)
    exact = twins(params, torch.float64)
    ours = fusestep.Lamb(params, 0.1, eps=0.01)
    train(ours, BY_NAME["lamb"].oracle(exact, lr=0.1, eps=0.01))
    assert_close(params, exact, 1e-5)
    assert (
        ours.grad_norm > 1
        and fusestep.Lamb(params, **fusestep.Lamb(params, max_grad_norm=None).defaults).grad_norm is None
    )


def test_transformers_schedule_reads_adafactors_rate():
    schedule = pytest.importorskip("transformers.optimization").AdafactorSchedule
    optimizers = fusestep.AdafactorHF(make_params(SHAPES)), BY_NAME["adafactor_hf"].oracle(make_params(SHAPES))
    schedules = list(map(schedule, optimizers))
    for step in range(2):
        train(*optimizers, steps=1, start=step)
        ours, theirs = (each.step() or float(each.get_last_lr()[0]) for each in schedules)
        assert ours == pytest.approx(theirs)
    assert_close(*map(params_of, optimizers))


@pytest.mark.turn(1)
@with_reductions
def test_the_average_and_copies_apply(algorithm):
    ours = algorithm.build(make_params(SHAPES), ema_decay=0.5)
    average = twins(params_of(ours))
    for step in range(3):
        train(ours, steps=1, start=step)
        average = [(old + new) / 2 for old, new in zip(average, params_of(ours), strict=True)]
    other = copy.deepcopy(ours)
    with ours.ema_weights():
        assert_close(params_of(ours), average)
    train(ours, other)
    assert_same_bits(snapshot(other), snapshot(ours))
