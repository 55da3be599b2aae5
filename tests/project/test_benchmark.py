"""The benchmarks' commands."""

import importlib.util
import json
import math
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import fusestep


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
    assert [row["state_bytes"] for row in report["results"]] == pytest.approx([8, 8], abs=0.01)


def test_a_race_times_whole_periods_after_the_warm_up(monkeypatch):
    from benchmarks.__main__ import compete
    from benchmarks.suites import Contender, Race

    clock, gradients = [0.0], []

    def step(param):
        gradients.append(param.grad)
        clock[0] += 1.0 if len(gradients) <= 7 else 0.006 if len(gradients) % 5 == 0 else 0.001

    contender = Contender("periodic", lambda params: lambda: step(params[0]), warm_up=7)
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    [(_, row)] = compete(Race("race", [], period=5, gradients=4), [contender], [(3, 3)], torch.device("cpu"), 3)
    assert [row["fastest_ms"], row["slowest_ms"]] == pytest.approx([2, 2])
    assert len(set(map(id, gradients))) == 4


# With the bytes of state for each weight of an 8 x 32 matrix.
@pytest.mark.parametrize(
    ("race_name", "name", "state_bytes"),
    [
        ("kl_shampoo", "fusestep", 4 + 6 * (16**2 + 32**2) / 256),
        ("soap", "fusestep", 42),
        ("soap", "pytorch_optimizer", 8 + 8 * (8**2 + 32**2) / 256),
    ],
)
def test_the_periodic_races_count_all_the_state(race_name, name, state_bytes):
    from benchmarks.__main__ import compete
    from benchmarks.suites import races

    pytest.importorskip("fusestep" if name.startswith("fusestep") else name)
    race = next(race for race in races() if race.name == race_name)
    [(_, row)] = compete(
        race, [each for each in race.contenders if each.name == name], [(8, 32)], torch.device("cpu"), 1
    )
    assert row["wall_ms"] > 0 and row["state_bytes"] == pytest.approx(state_bytes, abs=0.1)


def test_every_row_of_the_offloaded_benchmark_trains_the_same_model(tmp_path):
    pytest.importorskip("peft")
    if sys.platform != "linux":
        pytest.skip("it forks")
    only = "" if importlib.util.find_spec("ramtorch") else "^(?!RamTorch)"
    options = ["--device", "cpu", "--tiny", "--only", only, "--folder", tmp_path]
    command = [sys.executable, "-m", "benchmarks.offloaded", *options, "--json", tmp_path / "rows.json"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}  # torch.optim asks any GPU it sees
    subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, check=True)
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


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """300 different files, and copies of 100."""
    pytest.importorskip("tokenizers")
    folder, chance = tmp_path_factory.mktemp("sources"), random.Random(0)
    for index in range(300):
        text = " ".join(chance.choices(["def", "return", "self", "if", "else", "for", "in", "not"], k=80))
        (folder / f"file{index}.py").write_text(text)
        if index < 100:
            (folder / f"copy{index}.py").write_text(text)
    return folder


def test_the_corpus_has_no_file_twice_and_starts_alike_at_any_length(sources, tmp_path, monkeypatch):
    from benchmarks import corpus

    monkeypatch.setattr(corpus, "_FILES_AT_ONCE", 4)
    monkeypatch.setattr(corpus, "_TOKENIZERS_FILES", 20)
    short, long = (corpus.load(tmp_path / "tokens", sources, count, 400) for count in (1000, 23_000))
    assert (len(short.training), len(long.training), len(long.validation)) == (1000, 23_000, 400)
    assert torch.equal(long.training[:1000], short.training) and torch.equal(long.validation, short.validation)
    assert short.digest == long.digest
    starts = [tuple(file[:20].tolist()) for part in long[:2] for file in part.split(81)]  # 80 words, and its end
    assert (long.training[80::81] == 0).all() and len(set(starts)) == len(starts)
    assert len(corpus.load(tmp_path / "tokens", sources, 1000, 400).training) == 23_000
    with pytest.raises(ValueError, match="of 25,000 tokens for training"):
        corpus.make(sources, 25_000, 400)


def test_the_gpt_is_causal_and_its_positions_are_rotations():
    from benchmarks import pretraining

    with torch.device("meta"):
        assert sum(p.numel() for p in pretraining.GPT(pretraining.SIZES["34M"]).parameters()) == 2**25
    model, tokens = pretraining.GPT(pretraining.SIZES["tiny"]), torch.randint(100, (2, 8))
    first, second = model.logits(tokens), model.logits(tokens + (torch.arange(8) == 5))
    assert (first != second).any(2).tolist() == [[False] * 5 + [True] * 3] * 2
    x = torch.randn(2, 8, 2, 16)
    turns = torch.polar(torch.ones(()), torch.arange(8)[:, None, None] / 10_000 ** (torch.arange(8) / 8))
    wanted = torch.complex(x[..., :8], x[..., 8:]) * turns
    found = pretraining._rotated(x, model.cos, model.sin)
    torch.testing.assert_close(found, torch.cat([wanted.real, wanted.imag], -1), atol=0.02, rtol=0)


@pytest.fixture
def time_to_loss(sources, tmp_path, monkeypatch, capsys):
    """Runs the command on the tiny model, and returns its file and its output."""
    from benchmarks import time_to_loss

    def command(*arguments):
        files = ["--source", sources, "--tokens", tmp_path / "tokens", "--json", tmp_path / "runs.json"]
        monkeypatch.setattr(sys, "argv", ["time_to_loss", "--size", "tiny", *map(str, [*files, *arguments])])
        time_to_loss.main()
        return json.loads((tmp_path / "runs.json").read_text()), capsys.readouterr().out

    return command


def test_time_to_loss_trains_each_optimizer(time_to_loss):
    names = ["Muon", "KLShampoo", "AdamW"]
    report, output = time_to_loss("--steps", 10, "--seeds", 1, "--shorter", 0, "--rates", *(f"{n}=0.01" for n in names))
    assert [row["optimizer"] for row in report["summaries"]["tiny"]["best"]] == names
    assert len({row["loss"] for row in report["results"]}) == len(names)
    for row in report["results"]:
        assert row["loss"] < math.log(8192) - 0.3 and f"{row['loss']:.4f}" in output
        assert row["curve"][-1][:2] == [10, row["seconds"]] and row["machine"]["torch"]


@pytest.fixture
def made_up_runs(monkeypatch):
    """The challenger is the baseline with 1.25 times the steps, each 1.1 times as slow. Returns the runs so far."""
    from benchmarks import pretraining, time_to_loss

    runs = []

    def train(run, tokens, device):
        runs.append(run)
        gain, cost = (1.25, 1.1) if run.optimizer == "NorMuon" else (1, 1)
        loss = 9 - math.log(gain * run.steps) + abs(run.lr - 0.02) + run.seed / 100
        return {"loss": None if run.lr > 1 else loss, "seconds": cost * run.steps, "parameters": 1, "curve": []}

    monkeypatch.setattr(pretraining, "train", train)
    monkeypatch.setattr(time_to_loss, "CHALLENGER", "NorMuon")
    monkeypatch.setattr(time_to_loss, "RATES", {"Muon": [2.0, 0.02, 0.01], "NorMuon": [0.01, 0.02, 0.03]})
    return runs


@pytest.mark.parametrize(("shorter", "how"), [(0.7, "interpolated"), (0.9, "extrapolated")])
def test_time_to_loss_finds_the_schedule_that_ends_at_the_target(shorter, how, time_to_loss, made_up_runs):
    report, output = time_to_loss("--steps", 100, "--shorter", shorter)
    found = report["summaries"]["tiny"]["to_target"]
    assert [found["steps"], found["seconds"], found["seconds_ratio"]] == pytest.approx([80, 88, 100 / 88], rel=1e-4)
    assert f"80 steps ({how})" in output and "1.136" in output
    assert len(made_up_runs) == 10 and {run.lr for run in made_up_runs if run.seed or run.steps < 100} == {0.02}


def test_time_to_loss_goes_on_from_its_file(time_to_loss, made_up_runs, monkeypatch):
    listed = ["Muon lr=0.02 ns_steps=5", "Muon lr=0.01 ns_steps=6", "NorMuon lr=0.02 seed=1 steps=86"]
    time_to_loss("--steps", 100, "--run", *listed)
    assert time_to_loss("--steps", 100, "--stop-after", 0)[1].count("to do") == 5
    time_to_loss("--steps", 100)
    assert len(made_up_runs) == 11  # of the listed ones, only that with another ns_steps than the default is extra
    report, _ = time_to_loss("--steps", 100, "--run", listed[0], "--again")
    assert (len(made_up_runs), len(report["results"]), report["summaries"]) == (12, 11, {})
    monkeypatch.setitem(fusestep.Muon.__init__.__kwdefaults__, "cautious_weight_decay", True)
    time_to_loss("--steps", 100)
    assert [run.optimizer for run in made_up_runs[12:]] == ["Muon"] * 4


def test_time_to_loss_compares_only_like_with_like(time_to_loss, made_up_runs, monkeypatch, sources, tmp_path):
    from benchmarks import measure

    time_to_loss("--steps", 100, "--run", "Muon lr=0.02")
    monkeypatch.setattr(measure, "machine", lambda device: {"device": "another"})
    report, output = time_to_loss("--steps", 100)
    assert "different devices" in output and "seconds" not in json.dumps(report["summaries"])
    assert report["summaries"]["tiny"]["to_target"]["steps"] == pytest.approx(80, rel=1e-4)
    shutil.copytree(sources, tmp_path / "other" / "package")
    with pytest.raises(SystemExit, match="had other files"):
        time_to_loss("--steps", 50, "--source", tmp_path / "other")
    with pytest.raises(SystemExit):
        time_to_loss("--run", "Muon lr=0.5", "Muon lr=0.5 ns_step=3")
    assert len(made_up_runs) == 10
