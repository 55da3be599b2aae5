"""The benchmarks' commands."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch


def test_the_benchmark_saves_its_figures(monkeypatch, tmp_path):
    from benchmarks import __main__ as benchmark

    monkeypatch.setattr(benchmark.measure, "bandwidth", lambda device: 1e10)
    arguments = [
        "--only",
        "adamw/tiny/(fusestep|torch fused)",
        "--rounds",
        "1",
        "--json",
        str(tmp_path / "figures.json"),
    ]
    monkeypatch.setattr(sys, "argv", ["benchmarks", *arguments])
    benchmark.main()
    report = json.loads((tmp_path / "figures.json").read_text())
    assert [row["contender"] for row in report["results"] if row["wall_ms"] > 0] == ["fusestep", "torch fused"]
    assert report["machine"]["torch"]


def test_every_row_of_the_offloaded_benchmark_trains_the_same_model(tmp_path):
    pytest.importorskip("peft")
    if sys.platform != "linux":
        pytest.skip("it forks")
    only = "" if importlib.util.find_spec("ramtorch") else "^(?!RamTorch)"
    options = ["--device", "cpu", "--tiny", "--only", only, "--folder", tmp_path]
    command = [sys.executable, "-m", "benchmarks.offloaded", *options, "--json", tmp_path / "rows.json"]
    subprocess.run(command, cwd=Path(__file__).parents[2], env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)
    rows = {row["row"]: row for row in json.loads((tmp_path / "rows.json").read_text())}
    assert [row for row in rows.values() if "failed" in row] == []
    losses = {name: row["losses"] for name, row in rows.items() if "losses" in row}
    for name, (first, *_, last) in losses.items():
        assert last < first, name
        if "4x" in name or "4 micro-batches" in name:
            assert first == pytest.approx(losses["resident 8B, 4x"][0], abs=1e-5), name
    # The resident 4x row has a new optimizer, and the offloaded one has had its state zeroed.
    assert losses["offloaded 8B, 4x"] == losses["resident 8B, 4x"]
    assert losses["offloaded 8B, 8x"] == losses["resident 8B, 8x"]
    assert losses["offloaded 32B LoRA, 4x"] == losses["resident 8B LoRA, 4x"]
    assert rows["offloaded 32B AdafactorHF, 4x: resume"]["equal"] == [True, True]


def test_the_chunked_loss_and_its_gradients_are_those_of_the_whole():
    pytest.importorskip("peft")
    from benchmarks.offloaded_trainers import chunked_loss

    inputs = [torch.randn(shape, requires_grad=True) for shape in ((3, 8, 5), (11, 5))]
    targets = torch.randint(11, (3, 8))
    chunked = chunked_loss(*inputs, targets)
    whole = torch.nn.functional.cross_entropy((inputs[0] @ inputs[1].T).mT, targets)
    torch.testing.assert_close(chunked, whole)
    torch.testing.assert_close(torch.autograd.grad(chunked, inputs), torch.autograd.grad(whole, inputs))


def test_a_copy_counts_in_each_phase_for_the_time_that_it_ran_there():
    pytest.importorskip("peft")
    from benchmarks.offloaded import busy_times

    events = [
        {"cat": "user_annotation", "name": "forward", "ts": 0, "dur": 4000},
        {"cat": "user_annotation", "name": "backward", "ts": 4000, "dur": 6000},
        {"cat": "kernel", "name": "gemm", "ts": 500, "dur": 3000, "args": {"stream": 7}},
        {"cat": "gpu_memcpy", "name": "Memcpy HtoD (Pinned -> Device)", "ts": 3000, "dur": 3000, "args": {"stream": 9}},
    ]
    assert busy_times(events, {"forward", "backward"}) == {
        "forward": {"wall": 4, "kernels on stream 7": 3, "HtoD on stream 9": 1},
        "backward": {"wall": 6, "HtoD on stream 9": 2},
    }
