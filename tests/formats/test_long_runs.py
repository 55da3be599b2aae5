"""Rounding noise must not add up to a bias, however long a run is."""

import pytest
import torch

import fusestep
from tests.support.table import ALGORITHMS, BY_NAME, FORMATS, Algorithm, Formats, make_params, params_of
from tests.support.versions import set_gradient

SHAPE = (16, 64)
NARROW = [
    Formats(torch.float32, state_format="bf16"),
    Formats(torch.float32, state_format="int8"),
    FORMATS[2],
    FORMATS[3],
]
# With gradients that ignore the weights, steps in proportion to the weights or to the distance moved would overflow.
OPTIONS = {
    "adafactor": {"lr": 1e-4},
    "adafactor_hf": {"lr": 1e-4, "relative_step": False, "beta1": 0.9},
    "came": {"lr": 1e-3},
    "lamb": {"lr": 1e-4, "max_grad_norm": None},
    "lars": {"lr": 0.01, "momentum": 0.9},
    "prodigy": {"d0": 1e-3, "growth_rate": 1.0001, "d_coef": 1e-9},
    "sgd": {"momentum": 0.9},
    "stable_adamw": {"lr": 1e-3},
}
MUONS = [Algorithm(each.__name__.lower(), each, None, {}) for each in (fusestep.Muon, fusestep.NorMuon)]
MOST_SENSITIVE = ("adadelta", "rprop")


@pytest.mark.parametrize(
    "row",
    [
        pytest.param(each, marks=() if each.name in MOST_SENSITIVE else pytest.mark.only_with_all)
        for each in (*ALGORITHMS, *MUONS)
    ],
    ids=str,
)
def test_twenty_thousand_steps_move_as_far_as_in_fp32(row):
    start = make_params([SHAPE], dtype=torch.bfloat16)[0].detach().float()
    noise, signal = torch.randn(2**20), torch.randn(SHAPE)
    noisy, steady = grads = torch.zeros(2, *SHAPE)
    groups = []
    for formats in (FORMATS[0], *NARROW):
        groups.append({"params": [start.to(formats.dtype, copy=True) for _ in grads], **formats.options})
        for param, grad in zip(groups[-1]["params"], grads, strict=True):
            set_gradient(param.requires_grad_(), grad)
    ours = row.ours(groups, **OPTIONS.get(row.name, {}))
    getattr(ours, "train", lambda: None)()
    for offset in torch.randint(len(noise) - start.numel(), (20_000,)).tolist():
        drawn = noise[offset : offset + start.numel()].view(SHAPE)
        torch.add(drawn, 0.5, out=noisy)
        torch.add(signal, drawn, alpha=0.1, out=steady)
        ours.step()
    moved = torch.stack([(ours.master_weight(param) - start).norm() for param in params_of(ours)]).view(-1, 2)
    torch.testing.assert_close(moved[1:] / moved[0], torch.ones(len(NARROW), 2), rtol=0.03, atol=0)


@pytest.mark.parametrize("count", [2**24 - 3, 2**24 + 2**19 - 6, 10**9])
def test_stochastic_rounding_goes_on_where_a_float32_count_would_stop(count, native):
    param = torch.nn.Parameter(torch.full((4096,), 1.5, dtype=torch.bfloat16, device=native.device))
    ours = fusestep.SGD([param], lr=2**-12, weight_format="stochastic")
    ours.init_state()
    ours.state[param]["step"].fill_(count)
    param.grad = torch.ones_like(param)
    for _ in range(512):
        ours.step()
    assert (param != 1.5).all() and param.float().mean().item() == pytest.approx(1.375, abs=0.003)
    assert ours.state[param]["step"].item() == pytest.approx(count, rel=2**-5)


@pytest.mark.turn(1)
@pytest.mark.parametrize("algorithm", ALGORITHMS, ids=str)
def test_every_algorithm_goes_on_past_two_to_the_24_steps(algorithm):
    moved = []
    for formats in (FORMATS[0], Formats(torch.bfloat16, "stochastic", "int8")):
        (param,) = make_params([SHAPE], dtype=torch.bfloat16)
        param.data, start = param.data.to(formats.dtype), param.detach().float()
        ours = algorithm.ours([param], **OPTIONS.get(algorithm.name, {}), **formats.options)
        getattr(ours, "train", lambda: None)()
        param.grad = torch.ones_like(param)
        for step in range(600):
            ours.step()
            if step == 100 and "step" in ours.state[param]:
                ours.state[param]["step"].fill_(2**24 - 3)
        moved.append((ours.master_weight(param) - start).mean())
    assert moved[1].item() == pytest.approx(moved[0].item(), rel=0.03, abs=2e-3)


@pytest.mark.parametrize("steps", [10**5, 10**7, 10**8])
def test_a_tensors_running_sum_grows_late_as_it_does_early(steps, target):
    (param,) = make_params([(5,)], target.device)
    ours = BY_NAME["schedule_free"].build([param], target, lr=0.0025, r=0, warmup_steps=0)
    param.grad = torch.ones_like(param)
    ours.step()
    entry, count = ours.state[param], 400 if target.backend == "cpu" or target.device == "cuda" else 40
    entry["step"].fill_(steps)
    entry["weight_sum"].mul_(steps)
    before, rate = entry["weight_sum"].item(), entry["lr_max"].item()
    for _ in range(count):
        ours.step()
    last_place = before * 2**-23
    assert entry["weight_sum"].item() - before == pytest.approx(count * 0.0025**2, abs=3 * last_place)
    assert entry["lr_max"].item() == pytest.approx(rate, rel=2**-23)
