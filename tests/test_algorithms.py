"""Every algorithm against its oracle, on every back end and in every format."""

import inspect
import itertools

import pytest
import torch

import fusestep
from tests.table import (
    BY_NAME,
    ELEMENTWISE,
    FORMATS,
    Target,
    assert_close,
    assert_moved_alike,
    assert_same_bits,
    every_algorithm,
    every_elementwise,
    every_format,
    make_params,
    params_of,
    sample,
    snapshot,
    train,
    twins,
)

NAMESAKES = ("SGD", "Adam", "AdamW", "Adagrad", "RMSprop", "Muon", "Adafactor")
NAMESAKES += ("NAdam", "RAdam", "Adamax", "Adadelta", "ASGD", "Rprop", "SparseAdam")
FLOAT32_SCALARS = ("nadam", "asgd")  # torch keeps those in float32, even for float64 weights


@pytest.mark.every_pair
@every_algorithm
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 3e-6), (torch.float64, 1e-12)])
def test_weights_and_state_match_the_oracle(algorithm, target, dtype, tolerance):
    if dtype is torch.float64:
        target.needs_float64()
        tolerance = 1e-7 if algorithm.name in FLOAT32_SCALARS else tolerance
    params = make_params(device=target.device, dtype=dtype)
    exact = twins(params, torch.float64)
    ours, oracle = algorithm.build(params, target), algorithm.build_oracle(exact)
    train(ours, oracle, steps=4)
    assert_close(params, exact, tolerance)
    for param, twin in zip(params, exact, strict=True):
        for key in oracle.state[twin].keys() - {"t", "eps_sq", "kahan_comp", "mean_square"}:
            found, wanted = ours.state[param][key], torch.as_tensor(oracle.state[twin][key])
            assert_close([found.flatten() if key in ("s", "p0") else found], [wanted], 10 * tolerance)


def combinations(name, **choices):
    for values in sample(itertools.product(*choices.values()), 3, turn=1):
        options = dict(zip(choices, values, strict=True))
        if not options.get("nesterov") or (options["momentum"] and not options["dampening"]):
            yield pytest.param(name, options, id=f"{name}-{'-'.join(map(str, values))}")


BOTH, DECAY = (False, True), (0, 0.01)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *combinations("sgd", momentum=(0, 0.9), dampening=(0, 0.5), nesterov=BOTH, weight_decay=DECAY, maximize=BOTH),
        *combinations("adam", amsgrad=BOTH, decoupled_weight_decay=BOTH, weight_decay=DECAY, maximize=BOTH),
        *combinations("adamw", amsgrad=BOTH, weight_decay=DECAY, maximize=BOTH),
        *combinations("adamw_tf", use_nesterov=BOTH, weight_decay=DECAY, maximize=BOTH),
        *combinations(
            "adagrad", lr_decay=(0, 0.1), initial_accumulator_value=(0, 1), weight_decay=DECAY, maximize=BOTH
        ),
        *combinations("rmsprop", momentum=(0, 0.9), centered=BOTH, weight_decay=DECAY, maximize=BOTH),
        *combinations("adan", no_prox=BOTH, weight_decay=DECAY, maximize=BOTH),
        *combinations("nadam", decoupled_weight_decay=BOTH, maximize=BOTH),
        *combinations("radam", decoupled_weight_decay=BOTH, betas=[(0.9, 0.999), (0.5, 0.5)]),
        *combinations("adamax", weight_decay=DECAY),
        *combinations("adadelta", weight_decay=DECAY),
        *combinations("asgd", t0=(100, 1e6), weight_decay=DECAY),
        *combinations("rprop", step_sizes=[(1e-6, 50), (0.005, 0.02)]),
        *combinations("ademamix", t_alpha=(None, 100), t_beta3=(None, 0, 100)),
        *combinations("schedule_free", warmup_steps=(0, 100), weight_lr_power=(0.0, 2.0)),
        *combinations("lion", weight_decay=DECAY, maximize=BOTH),
    ],
)
def test_every_combination_of_options_over_hundreds_of_steps(name, options, native):
    params = make_params([(133,)], native.device, torch.float64)
    exact = twins(params)
    train(BY_NAME[name].build(params, native, **options), BY_NAME[name].build_oracle(exact, **options), steps=250)
    assert_close(params, exact, 1e-6 if name in FLOAT32_SCALARS else 1e-10)


def assert_bits_match_the_torch_back_end(algorithm, formats, target):
    reference = Target("cpu" if target.backend == "torch" else "torch", "cpu")
    optimizers = [
        algorithm.build(make_params(device=each.device, dtype=formats.dtype), each, seed=7, **formats.options)
        for each in (target, reference)
    ]
    train(*optimizers, steps=2)
    if target.device == "mps":  # its arithmetic need not round as IEEE says
        assert_close(*(each.param_groups[0]["params"] for each in optimizers), 2e-2)
    else:
        assert_same_bits(*map(snapshot, optimizers))


@every_format
def test_back_ends_agree_on_the_bits_of_adamw(formats, target):
    assert_bits_match_the_torch_back_end(BY_NAME["adamw"], formats, target)


@pytest.mark.only_with_all
@every_algorithm
@every_format
def test_the_whole_table(algorithm, formats, target):
    if algorithm in ELEMENTWISE:
        assert_bits_match_the_torch_back_end(algorithm, formats, target)
        return
    params = make_params([(40, 64), (133,)], target.device, formats.dtype)
    start, both = twins(params, torch.float64), twins(params)
    ours, reference = (
        algorithm.build(params, target, **formats.options),
        algorithm.build(both, backend="torch", **formats.options),
    )
    train(ours, reference, steps=2)
    assert_moved_alike(map(ours.master_weight, params), [reference.master_weight(p).double() for p in both], start, 0.1)


@pytest.mark.only_with_all
@every_elementwise
def test_back_ends_agree_on_the_bits_in_the_narrowest_formats(algorithm, target):
    assert_bits_match_the_torch_back_end(algorithm, FORMATS[2], target)


@pytest.mark.every_pair
@every_algorithm
@every_format
def test_every_format_follows_the_oracle(algorithm, formats):
    params = make_params([(40, 64)], dtype=formats.dtype)
    params[0].data /= 8  # so that each update is large beside a half's last place
    (exact,), start = twins(params, torch.float64), params[0].detach().double()
    ours = algorithm.build(params, **formats.options)
    train(ours, algorithm.build_oracle([exact]), steps=20)
    error = (ours.master_weight(params[0]) - exact).norm()
    allowed = {"fp32": 1e-3, "bf16": 0.05, "int8": 0.12}[formats.state_format] * (exact - start).norm()
    if formats.weight_format != "master":
        hidden = 256 if formats.weight_format == "master24" else 1
        allowed += 20**0.5 * torch.finfo(formats.dtype).eps / hidden * exact.norm()
    assert error < allowed < 0.6 * (exact - start).norm()


@pytest.mark.parametrize("name", NAMESAKES)
def test_signatures_defaults_and_keys_are_torchs(name):
    ours, theirs = getattr(fusestep, name), getattr(torch.optim, name)
    have, want = (inspect.signature(each).parameters for each in (ours, theirs))
    assert {key: (have[key].kind, have[key].default) for key in want} == {
        k: (v.kind, v.default) for k, v in want.items()
    }
    positional = [[key for key, p in each.items() if p.kind is p.POSITIONAL_OR_KEYWORD] for each in (have, want)]
    assert positional[0] == positional[1]
    options = {"momentum": 0.9} if name == "SGD" else {}
    optimizers = [each(make_params([(4, 5)]), **options) for each in (ours, theirs)]
    for optimizer in optimizers:
        params_of(optimizer)[0].grad = torch.ones(4, 5).to_sparse() if name == "SparseAdam" else torch.ones(4, 5)
        optimizer.step()
    found, wanted = (optimizer.state_dict() for optimizer in optimizers)
    assert found["param_groups"] == wanted["param_groups"]
    assert found["state"][0].keys() == wanted["state"][0].keys()


def test_cautious_adamw_decays_only_where_the_signs_agree(target):
    params = make_params([(133,)], target.device)
    (plain,), start = twins(params), params[0].detach().cpu().clone()
    oracle = torch.optim.AdamW([plain], lr=0.1, weight_decay=0)
    train(
        fusestep.AdamW(params, 0.1, weight_decay=2, cautious_weight_decay=True, backend=target.backend), oracle, steps=1
    )
    agrees = (start >= 0) == (oracle.state[plain]["exp_avg"] >= 0)
    assert 0 < agrees.sum() < 133
    assert_close(params, [plain - 0.2 * start * agrees])


@pytest.mark.parametrize("state_format", ["fp32", "int8"])
def test_adan_restarts_from_nothing(state_format):
    params = make_params()
    ours = fusestep.Adan(params, state_format=state_format)
    train(ours)
    ours.restart_opt()
    fresh = fusestep.Adan(twins(params), state_format=state_format)
    train(ours, fresh)
    assert_same_bits(snapshot(ours), snapshot(fresh))


def test_adamw_tf_without_fusing_uses_torch():
    assert "torch back end" in fusestep.AdamWTF(make_params(), fuse=False).explain()


@pytest.mark.parametrize("name", ["sgd", "adam", "adagrad", "rmsprop"])
def test_an_infinite_weight_stays_infinite_with_no_decay(name):
    (mask,) = params = make_params([(20,)])
    mask.data[3] = -torch.inf
    train(BY_NAME[name].build(params, weight_decay=0))
    assert mask[3] == -torch.inf


def test_centered_rmsprop_survives_a_constant_gradient(native):
    (param,) = make_params([(8, 32)], native.device)
    optimizer = fusestep.RMSprop([param], 1e-6, alpha=0.9, centered=True, state_format="int8")
    param.grad = torch.rand_like(param) + 0.5
    for _ in range(200):
        optimizer.step()
    assert param.abs().max() < 10
