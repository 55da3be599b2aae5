"""The package as users get it, and the manual's code."""

import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from fusestep.__main__ import main

ROOT = Path(__file__).parent.parent
PAGES = [
    path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))) if "```python" in path.read_text()
]


def test_the_wheel_is_pure_python_and_trains_with_no_compiler(tmp_path):
    wheels = pytest.importorskip("hatchling.builders.wheel")
    (wheel,) = wheels.WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    assert wheel.endswith("py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert "fusestep/py.typed" in archive.namelist()
        archive.extractall(tmp_path / "site")
    environment = {"PATH": "", "HOME": str(tmp_path), "PYTHONPATH": str(tmp_path / "site"), "CUDA_VISIBLE_DEVICES": ""}
    code = "import fusestep.__main__ as check; print(check.__file__); check.main()"
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert str(tmp_path / "site") in result.stdout and "cpu on cpu: agrees" in result.stdout, result.stderr


def test_the_self_check_fails_when_a_back_end_is_wrong(monkeypatch, capsys):
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", lambda params, _: [p.grad.neg_() for p in params])
    assert main() == 1
    assert "cpu on cpu: DISAGREES" in capsys.readouterr().out


def run_page(path, folder):
    """A page's blocks run in order, in one namespace. Those that need a GPU say so in their first line."""
    namespace, previous = {"__name__": "manual"}, os.getcwd()
    os.chdir(folder)
    try:
        for block in re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL):
            if torch.cuda.is_available() or not block.startswith("# Needs a GPU"):
                exec(compile(block, str(path), "exec"), namespace)
    finally:
        os.chdir(previous)
    assert len(namespace) > 2


@pytest.mark.parametrize("path", [path for path in PAGES if path.name != "sharding.md"], ids=lambda path: path.name)
def test_the_manuals_code_runs(path, tmp_path):
    if path.name == "trainers.md":
        pytest.importorskip("transformers")
    run_page(path, tmp_path)


def test_the_manuals_links_lead_somewhere():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"


def test_the_demo_agrees_with_torch(monkeypatch, capsys):
    from examples import demo

    monkeypatch.setattr(sys, "argv", ["demo", "--steps", "10"])
    demo.main()
    assert float(re.search(r"differ by at most ([\d.]+)%", capsys.readouterr().out)[1]) < 0.01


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
