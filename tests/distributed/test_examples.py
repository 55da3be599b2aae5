"""The examples that take several ranks."""

import os
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.test_release import ROOT, run_page
from tests.test_trainers import trains_clips_once_and_resumes


def under_accelerate(folder):
    rank = str(dist.get_rank())
    launch = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    with mock.patch.dict(os.environ, launch, OMP_NUM_THREADS="1"):
        trains_clips_once_and_resumes("with_accelerate", folder, "3", {"fsdp": True})


@pytest.mark.skipif(torch.accelerator.is_available(), reason="accelerate would want a device for each rank")
def test_accelerate_with_fsdp2(on_ranks, tmp_path):
    pytest.importorskip("accelerate")
    on_ranks(2, under_accelerate, tmp_path)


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
