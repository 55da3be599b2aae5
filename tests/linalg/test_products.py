"""The kernels that normalise and multiply batches of matrices."""

import math

import pytest
import torch

from fusestep.backends.interface import run_calls
from fusestep.linalg import products as matrices
from tests.support.half_precision import allow_loops_in_the_interpreter
from tests.support.muon import DEVICE
from tests.support.table import assert_close


@pytest.fixture
def kernels(monkeypatch):
    """With no GPU, they run in Triton's interpreter."""
    module = pytest.importorskip("fusestep.linalg.kernels.newton_schulz")
    allow_loops_in_the_interpreter(module, monkeypatch)
    return module


@pytest.mark.parametrize("use_triton", [False, True])
@pytest.mark.parametrize("shape", [(3, 5, 7), (2, 1100, 1000)])
def test_normalising_is_exact_at_any_size_and_in_place(shape, use_triton, request):
    sizes = torch.tensor([1e25, 1e-25, 0.0][: shape[0]]).view(-1, 1, 1)
    batch = (sizes * torch.randn(shape[0], shape[1], 1).mul(torch.randn(shape[2]))).to(DEVICE)
    exact = batch.cpu().double()
    if use_triton:
        run_calls(request.getfixturevalue("kernels").normalise(batch, batch, 1e-37))
    else:
        run_calls(matrices.normalise(batch, batch, 0.0, use_triton))
    wanted = exact / exact.norm(dim=(1, 2), keepdim=True).clamp(min=1e-37)
    torch.testing.assert_close(batch.cpu().double(), wanted, rtol=3e-7, atol=1e-12)


@pytest.mark.parametrize("shape", [(2, 256, 64), (1, 150, 70)])
@pytest.mark.parametrize("transposed", [False, True])
def test_the_symmetric_kernel_matches_a_whole_product(shape, transposed, kernels):
    a = torch.randn(shape, device=DEVICE).half()
    a = a.mT.contiguous().mT if transposed else a
    addend = (a @ a.mT).sign()
    found = torch.full_like(addend, math.nan)
    kernels.symmetric_product(a, a.mT, found, 0.5, (3.0, addend))()
    assert torch.equal(found, found.mT)
    assert_close([found], [0.5 * a.double() @ a.double().mT + 3 * addend], 1e-3)
