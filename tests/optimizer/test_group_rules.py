"""A group may have its own rule."""

import copy
import pickle

import pytest
import torch

import fusestep
from fusestep import State, ops
from tests.support.checkpoints import through_a_file
from tests.support.rules import signum
from tests.support.table import assert_close, make_params, params_of, train


@fusestep.rule(["velocity"])
def heavy_ball(p, g, v, *, lr, momentum=0.5, weight_decay=0.0):
    v = momentum * v + g + weight_decay * p
    return p - lr * v, v


def normalised(p, g, total, *, lr):
    total = total + ops.sum(g * g, per="all")
    return p - lr * g / ops.sqrt(total), total


by_total = fusestep.rule([State("total", per="all")])(normalised)


def mixed(rule=heavy_ball, **options):
    first, second, third = make_params([(133,), (7, 37), (9,)])
    groups = [{"params": [first]}, {"params": [second], "rule": rule}, {"params": [third], "rule": rule, "lr": 0.5}]
    return fusestep.Fused(iter(groups), signum, lr=0.1, beta=0.9, **options)


def test_each_group_trains_by_its_rule_and_takes_the_keywords_that_it_names():
    ours, (first, second, third) = mixed(weight_decay=0.1), make_params([(133,), (7, 37), (9,)])
    alone = fusestep.Fused([first], signum, lr=0.1, beta=0.9)
    oracle = torch.optim.SGD([{"params": [second]}, {"params": [third], "lr": 0.5}], 0.1, 0.5, weight_decay=0.1)
    for _ in range(3):
        train(ours, steps=1)
        for param, twin in zip(params_of(ours), (first, second, third), strict=True):
            twin.grad = param.grad
        alone.step()
        oracle.step()
    assert_close(params_of(ours), [first, second, third])
    assert "weight_decay" not in ours.param_groups[0] and "beta" not in ours.param_groups[1]


def test_one_rules_defaults_are_not_anothers():
    slower = fusestep.rule(["velocity"])(lambda p, g, v, *, lr, momentum=0.25: (p - lr * v, momentum * v + g))
    for given, wanted in (({}, [0.5, 0.25]), ({"momentum": 0.5}, [0.5, 0.5])):
        groups = [{"params": make_params(), "rule": rule} for rule in (heavy_ball, slower)]
        assert [group["momentum"] for group in fusestep.Fused(groups, lr=1, **given).param_groups] == wanted


def test_a_state_for_all_belongs_to_its_rules_groups():
    ours = mixed(by_total)
    train(ours, steps=1)
    total = sum(param.grad.square().sum().item() for param in params_of(ours)[1:])
    ours.add_param_group({"params": make_params(), "rule": by_total})
    assert [group.get("total") for group in ours.param_groups] == [None, *[pytest.approx(total)] * 3]
    with pytest.raises(ValueError, match="both have a per='all' state"):
        ours.add_param_group({"params": make_params(), "rule": fusestep.rule(by_total.states)(normalised)})


@pytest.mark.parametrize("rule", [heavy_ball, by_total], ids=lambda rule: rule.name)
def test_checkpoints_copies_and_pickles_go_on(rule):
    ours, resumed = mixed(rule, max_grad_norm=1), mixed(rule, max_grad_norm=1)
    train(ours, resumed, steps=1)
    resumed.state.clear()
    resumed.load_state_dict(through_a_file(ours.state_dict()))
    others = [resumed, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))]
    train(ours, *others)
    for other in others:
        assert_close(params_of(other), params_of(ours), 0)


def test_a_checkpoint_of_another_rule_in_one_group_is_refused():
    source = mixed()
    train(source)
    with pytest.raises(ValueError, match="'velocity' and none of the states"):
        mixed(fusestep.rule(["trace"])(heavy_ball.function)).load_state_dict(source.state_dict())


def test_a_built_in_class_takes_one_too_and_follows_an_edit():
    ours = fusestep.AdamW([{"params": make_params(), "rule": heavy_ball}], lr=0.1, weight_decay=0)
    oracle = torch.optim.SGD(make_params(), 0.1, 0.5)
    train(ours, oracle)
    ours.load_state_dict(through_a_file(ours.state_dict()))
    ours.param_groups[0]["rule"], oracle.param_groups[0]["momentum"] = (
        fusestep.rule()(lambda p, g, *, lr: p - lr * g),
        0,
    )
    train(ours, oracle)
    assert_close(params_of(ours), params_of(oracle))


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        (normalised, "decorate the function"),
        ("signum", "needs a rule"),
        (fusestep.rule()(lambda p, g, *, lr, gain: p), "needs the hyperparameter 'gain'"),
        (fusestep.rule(["ema"])(lambda p, g, m, *, lr: (p, m)), "'ema' is reserved"),
    ],
    ids=["function", "string", "missing keyword", "an option's state"],
)
def test_what_is_no_usable_rule_is_refused_at_the_constructor(rule, words):
    with pytest.raises(TypeError, match=words):
        mixed(rule)
