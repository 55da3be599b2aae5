"""Choosing a back end, the code that is generated, threads and the kernel cache."""

import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import fusestep
from fusestep import backends
from fusestep.backends import cache
from fusestep.backends.cpu import threads
from tests.table import BY_NAME, FORMATS, Target, assert_close, assert_same_bits, make_params, snapshot, train, twins

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
STEP = """
import sys, warnings, torch, fusestep
from fusestep.backends import cache
warnings.filterwarnings("error", "fusestep")
p = torch.nn.Parameter(torch.ones(133, device=sys.argv[1]))
p.grad = torch.ones_like(p)
fusestep.SGD([p], lr=0.25).step()
assert p.tolist() == [0.75] * 133
print(cache.directory())
"""


def start(device, **environment):
    inherited = {key: value for key, value in os.environ.items() if "CACHE" not in key}
    environment = inherited | {key: str(value) for key, value in environment.items()}
    return subprocess.Popen([sys.executable, "-c", STEP, device], env=environment, stdout=subprocess.PIPE, text=True)


def finish(process):
    output = process.communicate()[0]
    assert process.returncode == 0
    return Path(output.strip())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.only_with_all
def test_processes_share_a_cache_and_survive_its_damage(device, tmp_path):
    environment = {"HOME": tmp_path, "PATH": "" if device == "cpu" else os.environ["PATH"]}  # a CPU needs no compiler
    folders = set(map(finish, [start(device, **environment) for _ in range(3)]))
    assert folders == {tmp_path / ".cache" / "fusestep"}
    entries = [path for pattern in ("*.o", "*.cubin") for path in tmp_path.rglob(pattern)]
    assert entries and not list(tmp_path.rglob(".partial-*"))
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:-40] + b"damage")
    finish(start(device, **environment))
    assert not any(entry.read_bytes().endswith(b"damage") for entry in entries if entry.suffix == ".o")


@pytest.mark.parametrize("device", DEVICES)
def test_a_home_that_cannot_be_written(device, tmp_path):
    (tmp_path / "file").touch()  # unlike permissions, this also stops root
    folder = finish(start(device, HOME=tmp_path / "file" / "home"))
    assert not folder.is_relative_to(tmp_path) and not folder.exists()


@pytest.mark.parametrize("mode", [0o770, 0o707], ids=oct)
def test_a_cache_that_others_can_write_is_not_used(mode, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSESTEP_CACHE_DIR", str(tmp_path))
    assert cache.directory.__wrapped__() == tmp_path
    tmp_path.chmod(mode)
    assert cache.directory.__wrapped__() != tmp_path


def test_a_folder_that_denies_writing_is_tried_once(tmp_path, monkeypatch):
    """As on Windows, where `os.access` says yes and `tempfile` then tries billions of names."""
    tries = []

    def deny(path, *_):
        tries.append(path)
        raise PermissionError

    monkeypatch.setattr(Path, "write_bytes", deny)
    assert not cache.is_writable(tmp_path) and cache.publish("text", ".py") is None and len(tries) == 2


def test_a_torch_without_distributed():
    code = """
import torch, torch._dynamo, torch.distributed as dist
for name in [name for name in vars(dist) if not name.startswith("_")]:
    delattr(dist, name)
dist.is_available = lambda: False
import fusestep
for optimizer_class in (fusestep.AdamW, fusestep.Muon):
    p = torch.nn.Parameter(torch.ones(4, 32))
    optimizer = optimizer_class([p], lr=0, max_grad_norm=1, max_tensor_grad_norm=1, ema_decay=0.5)
    p.grad = torch.zeros_like(p)
    optimizer.step()
    p.grad, optimizer.param_groups[0]["lr"] = torch.eye(4, 32), 0.1
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    with optimizer.ema_weights():
        assert p[0, 0] < 1 and optimizer.grad_norm == 2 and optimizer.explain()
try:
    fusestep.Zero([p], fusestep.AdamW)
except RuntimeError as error:
    print(error)
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "torch.distributed is not initialised" in result.stdout, result.stderr[-3000:]


def test_a_named_back_end_raises_and_auto_warns_once(monkeypatch):
    monkeypatch.setattr(backends, "_build", lambda *_: "OSError: no executable memory")
    params = make_params()
    exact = twins(params)
    named = fusestep.AdamW(params, backend="cpu")
    with pytest.raises(RuntimeError, match=r"backend='cpu' cannot update.*no executable memory"):
        train(named)
    assert not named.state
    with pytest.warns(UserWarning, match="slow 'torch' back end.*no executable memory") as caught:
        train(fusestep.AdamW(params, max_grad_norm=1e9), torch.optim.AdamW(exact))
    assert len(caught) == 1
    assert_close(params, exact)


def test_explain_names_the_back_end_the_bytes_and_the_kernel(target):
    ours = fusestep.AdamW(make_params(device=target.device), max_grad_norm=1, backend=target.backend)
    text = ours.explain()
    assert f"{target.backend} back end" in text and "16 held" in text and "32 moved" in text and "1 bucket(s)" in text
    paths = re.findall(r"kernel: (.*)", text)
    assert len(paths) == (0 if target.backend == "torch" else 2) and all(map(os.path.isfile, paths))
    assert not ours.state


@pytest.mark.parametrize("openmp", [True, False])
@pytest.mark.parametrize("count", [1, 3])
def test_cpu_kernels_follow_set_num_threads(count, openmp, monkeypatch):
    if not openmp:
        monkeypatch.setattr(threads, "_openmp", lambda: None)
    seen, everyone = set(), threading.Barrier(count, timeout=30)
    worker = threads.NATIVE(lambda _: seen.add(threading.get_ident()) or everyone.wait())
    torch.set_num_threads(count)
    try:
        threads.on_threads(worker, 0, count)()
        # Large enough for several work items on the CPU, and for several chunks in torch.
        optimizers = [
            BY_NAME["adamw"].build(
                make_params([(33_001, 37)], dtype=torch.bfloat16), Target(name, "cpu"), **FORMATS[2].options
            )
            for name in ("cpu", "torch")
        ]
        train(*optimizers, steps=1)
    finally:
        torch.set_num_threads(1)
    assert len(seen) == count
    assert_same_bits(*map(snapshot, optimizers))


@pytest.mark.parametrize("gpu", ["sm_90", "gfx942"])
def test_triton_kernels_compile_with_wide_accesses(gpu):
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("the other tests run the kernels")
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    result = subprocess.run([sys.executable, "-m", "tests.cross_compile", gpu], env=environment, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()[-3000:]
