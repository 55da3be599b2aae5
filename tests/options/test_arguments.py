"""The constructors' arguments: what they take, and what they refuse."""

import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch

import fusestep
from tests.support.rules import signum
from tests.support.table import assert_close, every_algorithm, make_params, train, twins


@pytest.mark.turn(2)
@every_algorithm
def test_torchs_flags(algorithm):
    for flags in ({"foreach": True}, {"fused": True}, {"capturable": True}, {"fused": False, "foreach": False}):
        ours = algorithm.build(make_params(), **flags)
        assert hasattr(ours, "_step_supports_amp_scaling") == bool(flags.get("fused"))
        assert not hasattr(ours, "grad_scale") and not hasattr(ours, "found_inf")
    with pytest.raises(RuntimeError, match="differentiable=True is not supported"):
        algorithm.build(make_params(), differentiable=True)


@pytest.mark.parametrize(
    ("name", "options"), [("SGD", {"momentum": 0.9, "dampening": -0.5}), ("Adam", {"betas": torch.tensor([0.5, 0.75])})]
)
def test_odd_values_that_torch_takes(name, options):
    params = make_params()
    exact = twins(params)
    oracle_options = {key: tuple(value.tolist()) if key == "betas" else value for key, value in options.items()}
    train(getattr(fusestep, name)(params, 0.1, **options), getattr(torch.optim, name)(exact, 0.1, **oracle_options))
    assert_close(params, exact)


def test_values_from_config_files():
    params = make_params()
    exact = twins(params)
    ours = fusestep.AdamW(params, 1, [0, np.float32(0.5)], np.float64(1e-8), np.int64(0), amsgrad=1, seed=np.int32(1))
    train(ours, torch.optim.AdamW(exact, 1.0, (0.0, 0.5), weight_decay=0, amsgrad=True))
    assert_close(params, exact)
    assert {type(value) for value in ours.param_groups[0]["betas"]} == {int, float}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"lr": "1e-4"}, TypeError, "lr must be a number.*'1e-4'.*YAML"),
        ({"max_grad_norm": "1"}, TypeError, "max_grad_norm.*YAML"),
        ({"lr": float("nan")}, ValueError, "learning rate: nan"),
        ({"eps": None}, TypeError, "eps must be a number, but it is None"),
        ({"weight_decay": float("inf")}, ValueError, "weight_decay value: inf.*finite"),
        ({"betas": (0.9,)}, ValueError, "tuple of 2"),
        ({"betas": (0.9, 1.0)}, ValueError, "index 1: 1.0.*below 1"),
        ({"amsgrad": "false"}, TypeError, "amsgrad must be True or False"),
        ({"max_grad_norm": -1}, ValueError, "max_grad_norm value: -1"),
        ({"max_grad_value": float("nan")}, ValueError, "max_grad_value value: nan"),
        ({"ema_decay": 1}, ValueError, "ema_decay.*below 1"),
        ({"state_format": "int4"}, ValueError, "'int4'.*'fp32', 'bf16', 'int8'"),
        ({"backend": "cuda"}, ValueError, "'cuda'.*'triton'"),
        ({"seed": 0.5}, ValueError, "seed: 0.5"),
        ({"norm_group": 3}, TypeError, "norm_group must be a process group"),
        ({"max_grad_nrom": 1}, TypeError, "Did you mean 'max_grad_norm'"),
        ({"cautious_weight_decy": True}, TypeError, "Did you mean 'cautious_weight_decay'"),
    ],
)
def test_bad_values_are_refused_with_what_is_valid(options, error, message):
    with pytest.raises(error, match=message):
        fusestep.AdamW(make_params(), **options)


def test_groups_are_checked_like_the_constructor():
    ours = fusestep.AdamW(make_params())
    for keys in ({"eps": -1}, {"betas": (0.1, 0.2, 0.3)}, {"weight_format": "kahan"}, {"max_grad_norm": 1}):
        with pytest.raises(ValueError, match=next(iter(keys))):
            ours.add_param_group({"params": make_params(), **keys})
    assert len(ours.param_groups) == 1
    with pytest.warns(UserWarning, match="Did you mean 'weight_decay'"):
        ours.add_param_group({"params": make_params(), "weight_decya": 0})
    with warnings.catch_warnings(action="error"):
        ours.add_param_group({"params": make_params(), "name": "head", "lr_scale": 2, "initial_lr": 1})


def test_torchs_own_inputs_and_error_cases():
    pytest.importorskip("expecttest")
    # Importing torch's test helpers changes global settings.
    result = subprocess.run([sys.executable, "-m", "tests.support.optim_db"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    assert int(result.stdout.split()[-1]) > 80


@pytest.mark.parametrize(
    ("name", "keyword", "hint"), [("Rprop", "weight_decay", " It"), ("AdEMAMix", "beta3", " Did you mean 'betas'")]
)
def test_another_algorithms_keyword_is_not_taken_for_a_misspelt_option(name, keyword, hint):
    with pytest.raises(TypeError, match=f"'{keyword}'.{hint}"):
        getattr(fusestep, name)(make_params(), **{keyword: 0.5})


@pytest.mark.parametrize("later", [False, True])
def test_weight_decay_that_a_rule_does_not_take_gets_a_warning(later):
    ours = fusestep.Fused([{"params": make_params(), "weight_decay": 0 if later else 0.1}], signum, lr=1, beta=0.5)
    if later:
        train(ours)
        ours.param_groups[0]["weight_decay"] = 0.1
    with pytest.warns(UserWarning, match="signum has no such keyword") as caught:
        train(ours)
    assert len(caught) == 1
    with pytest.warns(UserWarning, match="'momentum', which is not used"):
        ours.add_param_group({"params": make_params(), "momentum": 0.9})
