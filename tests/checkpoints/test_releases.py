"""What each release computed, saved and pickled."""

import io
import itertools
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fusestep
from tests import releases
from tests.support.table import FORMATS, every_format, make_params, params_of, sample, train

RECORDED = {version: releases.recorded(version) for version in ("0.1", "0.2", "0.3")}
WIDER_THAN_RECORDED = ("adadelta", "came", "rprop")  # under "int8", some of their state now has 16 bits
RUNS = [
    (version, name, formats)
    for version, runs in RECORDED.items()
    for name, formats in sample(itertools.product(releases.CASES, FORMATS), 8)
    if (name, str(formats)) in runs
]


def assert_ends_as_recorded(optimizer, name, formats, recorded):
    digest, weights = releases.outcome(releases.run(optimizer, releases.STEPS_AFTER))
    wanted_digest, wanted_weights = recorded["outcome"]
    if name in releases.WITH_MATRIX_OPS:  # it may sum in another order, which can tip a weight's rounding
        last_place = 0 if formats.weight_format.startswith("master") else torch.finfo(formats.dtype).eps
        torch.testing.assert_close(weights, wanted_weights, rtol=last_place, atol=1e-3)
    elif name in WIDER_THAN_RECORDED and formats.state_format == "int8":
        last_place = 0 if formats.weight_format.startswith("master") else torch.finfo(formats.dtype).eps
        torch.testing.assert_close(weights, wanted_weights, rtol=last_place, atol=5e-3)
    else:
        assert digest == wanted_digest


@pytest.mark.parametrize(("version", "name", "formats"), RUNS, ids=str)
def test_a_new_run_a_checkpoint_and_a_pickle_all_end_with_the_same_bits(version, name, formats):
    recorded = RECORDED[version][name, str(formats)]
    assert_ends_as_recorded(releases.run(releases.build(name, formats), releases.STEPS_BEFORE), name, formats, recorded)

    saved = torch.load(io.BytesIO(recorded["checkpoint"]), weights_only=True)
    resumed = releases.build(name, formats)
    for param, weight in zip(params_of(resumed), saved["weights"], strict=True):
        param.data = weight.data
    resumed.load_state_dict(saved["optimizer"])
    assert_ends_as_recorded(resumed, name, formats, recorded)

    assert_ends_as_recorded(pickle.loads(recorded["pickle"]), name, formats, recorded)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="it holds a DeviceMesh that torch 2.13 pickled")
@pytest.mark.parametrize("version", RECORDED)
def test_a_pickled_zero_loads_before_fusestep_is_imported(version, tmp_path):
    (tmp_path / "zero").write_bytes(RECORDED[version]["zero"]["pickle"])
    code = f"""
import pickle, torch.distributed as dist
dist.init_process_group("gloo", "file://{tmp_path}/rendezvous", rank=0, world_size=1)
optimizer = pickle.load(open("{tmp_path}/zero", "rb"))
from tests import releases
print(releases.outcome(releases.run(optimizer, releases.STEPS_AFTER))[0])
dist.destroy_process_group()
"""
    result = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.stdout.strip() == RECORDED[version]["adamw", str(FORMATS[2])]["outcome"][0], result.stderr


@every_format
def test_a_checkpoint_of_format_version_1_opens(formats):
    """The files hold a run's weights and state after 3 steps, what they decode to, and the weights 2 steps later."""
    saved = torch.load(Path(__file__).parent / "v1" / f"{formats}.pt", weights_only=True)
    params = [torch.nn.Parameter(weight) for weight in saved["weights"]]
    ours = fusestep.AdamW(params, ema_decay=0.9, **formats.options)
    ours.load_state_dict(saved["optimizer"])
    exactly = {"rtol": 0, "atol": 0}
    torch.testing.assert_close(ours.state_dict()["state"], saved["optimizer"]["state"], **exactly)
    torch.testing.assert_close(ours.torch_state_dict()["state"], saved["decoded"], **exactly)
    torch.testing.assert_close([ours.master_weight(p) for p in params], saved["master_weights"], **exactly)
    for grads in saved["later_gradients"]:
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        ours.step()
    torch.testing.assert_close([p.detach() for p in params], saved["later_weights"], **exactly)


def test_centered_rmsprop_loads_the_narrow_state_of_release_0_1():
    @fusestep.rule([fusestep.State("square_avg", nonnegative=True), "grad_avg"])
    def released(p, g, v, mean, *, lr, alpha, eps, weight_decay, momentum, centered, step):
        return p, g * g, g

    options = dict(lr=0.1, alpha=0.9, eps=1e-8, weight_decay=0, momentum=0, centered=True, state_format="int8")
    old, ours = fusestep.Fused(make_params(), released, **options), fusestep.RMSprop(make_params(), **options)
    train(old)
    ours.load_state_dict(old.state_dict())
    found, wanted = ours.state_dict()["state"], old.torch_state_dict()["state"]
    torch.testing.assert_close(found, wanted, rtol=0, atol=0, check_dtype=False)
