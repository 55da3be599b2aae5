"""The examples that take several ranks."""

import os
import re
import subprocess
import sys

import pytest

from tests.distributed.test_hf import as_under_torchrun, on_cpus
from tests.test_release import ROOT, run_page
from tests.test_trainers import trains_clips_once_and_resumes


def under_accelerate(folder):
    with as_under_torchrun():
        trains_clips_once_and_resumes("with_accelerate", folder, "3", {"fsdp": True})


@on_cpus
def test_accelerate_with_fsdp2(on_ranks, tmp_path):
    pytest.importorskip("accelerate")
    on_ranks(2, under_accelerate, tmp_path)


@pytest.mark.only_with_all
def test_the_fsdp_example_is_killed_and_resumes_on_other_ranks(tmp_path):
    def losses(ranks, *more):
        torchrun = ["-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
        torchrun += ["--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
        command = [sys.executable, *torchrun, "-m", "examples.fsdp", tmp_path, "--steps=6", "--save-every=2", *more]
        environment = os.environ | {
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            "CUDA_VISIBLE_DEVICES": "",
        }
        result = subprocess.run(command, capture_output=True, text=True, timeout=240, env=environment)
        assert bool(result.returncode) == bool(more), result.stderr[-3000:]
        return {int(step): float(loss) for step, loss in re.findall(r"step (\d+) .* loss ([\d.]+)", result.stdout)}

    killed, resumed = losses(2, "--die-after=5"), losses(3)
    assert (list(killed), list(resumed)) == ([1, 2, 3, 4, 5], [5, 6])
    assert resumed[5] == pytest.approx(killed[5], abs=2e-4) and resumed[6] < killed[1]


def test_the_manuals_page_on_sharding_runs(on_ranks, tmp_path):
    on_ranks(2, run_page, ROOT / "docs" / "sharding.md", tmp_path)
