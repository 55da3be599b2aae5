"""What release 0.1 computed, saved and pickled."""

import io
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests import releases
from tests.table import FORMATS, every_format, params_of

RECORDED = releases.recorded("0.1")


def assert_ends_as_recorded(optimizer, name, formats):
    digest, weights = releases.outcome(releases.run(optimizer, releases.STEPS_AFTER))
    wanted_digest, wanted_weights = RECORDED[name, str(formats)]["outcome"]
    if name == "muon":  # it may sum in another order, which can tip a weight's rounding
        last_place = 0 if formats.weight_format.startswith("master") else torch.finfo(formats.dtype).eps
        torch.testing.assert_close(weights, wanted_weights, rtol=last_place, atol=1e-3)
    else:
        assert digest == wanted_digest


@every_format
@pytest.mark.parametrize("name", releases.CASES)
def test_a_new_run_a_checkpoint_and_a_pickle_all_end_with_the_same_bits(name, formats):
    assert_ends_as_recorded(releases.run(releases.build(name, formats), releases.STEPS_BEFORE), name, formats)

    saved = torch.load(io.BytesIO(RECORDED[name, str(formats)]["checkpoint"]), weights_only=True)
    resumed = releases.build(name, formats)
    for param, weight in zip(params_of(resumed), saved["weights"], strict=True):
        param.data = weight.data
    resumed.load_state_dict(saved["optimizer"])
    assert_ends_as_recorded(resumed, name, formats)

    assert_ends_as_recorded(pickle.loads(RECORDED[name, str(formats)]["pickle"]), name, formats)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="it holds a DeviceMesh that torch 2.13 pickled")
def test_a_pickled_zero_loads_before_fusestep_is_imported(tmp_path):
    (tmp_path / "zero").write_bytes(RECORDED["zero"]["pickle"])
    code = f"""
import pickle, torch.distributed as dist
dist.init_process_group("gloo", "file://{tmp_path}/rendezvous", rank=0, world_size=1)
optimizer = pickle.load(open("{tmp_path}/zero", "rb"))
from tests import releases
print(releases.outcome(releases.run(optimizer, releases.STEPS_AFTER))[0])
dist.destroy_process_group()
"""
    result = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert result.stdout.strip() == RECORDED["adamw", str(FORMATS[2])]["outcome"][0], result.stderr
