"""Compiling and launching Triton's kernels, for GPUs that need not be present."""

import gc
import os
import subprocess
import sys
import weakref

import pytest
import torch


@pytest.mark.parametrize("gpus", ["sm_86 sm_89 sm_120", "sm_90", "gfx942"])
def test_triton_kernels_compile_with_wide_accesses_no_spills_and_little_float64(gpus):
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("the other tests run the kernels")
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    result = subprocess.run(
        [sys.executable, "-m", "tests.support.cross_compile", *gpus.split()], env=environment, capture_output=True
    )
    if b"ROCm linker" in result.stderr:
        pytest.skip("Triton 3.4 brings no linker for AMD's GPUs, and ROCm is not installed")
    assert result.returncode == 0, result.stderr.decode()[-3000:]


def test_a_launcher_keeps_its_kernel_loaded(monkeypatch):
    compiler = pytest.importorskip("fusestep.backends.triton.compiler")
    loaded = weakref.WeakSet()

    class Kernel:
        """Is unloaded once it is collected, as in Triton 3.9. Its `run` and its handles do not refer to it."""

        function, packed_metadata = 1234, ()

        def __init__(self, *_):
            self.run = lambda *_: launches.append(len(loaded))
            loaded.add(self)

    monkeypatch.setattr(compiler, "interpreting", lambda: False)
    monkeypatch.setattr(compiler, "compile_and_load", Kernel)
    monkeypatch.setattr(compiler.torch_compat, "raw_stream", lambda _: 0)
    launches, launch = [], compiler.launcher(None, 32, torch.device("cuda:0"))
    gc.collect()
    launch(1)
    assert launches == [1]
