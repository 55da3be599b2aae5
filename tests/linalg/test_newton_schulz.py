"""The Newton-Schulz iteration: its stability, its coefficients and its dtype."""

import math
import types

import pytest
import torch

import fusestep
from fusestep.backends.interface import run_calls
from fusestep.linalg import kernels, newton_schulz
from tests.support import oracles
from tests.support.muon import DEVICE, MATRICES, tolerance
from tests.support.table import assert_moved_alike, make_params, needs_gpu, train, twins

STANDARD = ((3.4445, -4.7750, 2.0315),) * 5
POLAR_EXPRESS = (
    (8.205, -22.902, 16.461),
    (4.067, -2.861, 0.518),
    (3.909, -2.823, 0.525),
    (3.286, -2.415, 0.485),
    (2.278, -1.620, 0.398),
)


def with_spectrum(values, columns):
    u, v = (torch.linalg.qr(torch.randn(size, len(values), dtype=torch.float64))[0] for size in (len(values), columns))
    return (u * values.double() @ v.t()).float()


SPECTRA = {
    "flat": torch.ones(96),
    "ill-conditioned": torch.logspace(0, -8, 96),
    "one large": torch.cat([torch.tensor([1e3]), torch.ones(95)]),
    "rank 1": torch.eye(96)[0] * 1e12,
    "rank 8": (torch.arange(96) < 8) * 1e-4,
    "zero": torch.zeros(96),
}


@pytest.mark.parametrize("work", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("coefficients", [STANDARD, POLAR_EXPRESS, STANDARD * 2], ids=["standard", "polar", "ten"])
@pytest.mark.parametrize("columns", [96, 384])
def test_the_iteration_is_stable_on_hard_matrices(work, coefficients, columns):
    if work is not torch.float32 and DEVICE == "cpu" and columns > 96 and len(coefficients) > 5:
        pytest.skip("slow without half-precision hardware")
    raw = torch.float32 if work is torch.float32 else torch.bfloat16
    batch = torch.stack([with_spectrum(values, columns) for values in SPECTRA.values()]).to(DEVICE, raw)
    inputs = batch.cpu().double()
    wanted = [oracles.newton_schulz(matrix, coefficients) for matrix in inputs]
    op = newton_schulz.NewtonSchulz(coefficients)
    workspace = batch.new_full([op.workspace_size(batch.shape, work)], math.nan, dtype=work)
    run_calls(op.calls(batch, workspace, use_triton=True))
    results = batch.view(work).cpu().double()
    assert torch.linalg.svdvals(results).max() < 1.3
    assert not results[-1].any()
    # Directions at the level of rounding are amplified too, as noise. The clear ones must come out right.
    for matrix, result, exact in zip(inputs[:-1], results, wanted, strict=False):
        u, values, vt = torch.linalg.svd(matrix, full_matrices=False)
        clear = values > 0.05 * values.norm()
        found, expected = (u[:, clear].t() @ each @ vt[clear].t() for each in (result, exact))
        allowed = {torch.float32: 1e-3, torch.float16: 0.08, torch.bfloat16: 0.5}[work]
        assert clear.any() and (found - expected).norm() < allowed * expected.norm()


@needs_gpu
@pytest.mark.parametrize("shape", [(512, 1024), (1100, 520), (640, 640)])
def test_matrices_large_enough_for_the_symmetric_kernel(shape):
    assert kernels.available(torch.device("cuda", 0))
    params = make_params([shape] * 2, "cuda")
    start, exact = twins(params), twins(params, torch.float64)
    train(fusestep.Muon(params, lr=0.02), oracles.Muon(exact, lr=0.02), steps=1)
    assert_moved_alike(params, exact, start, 0.02)


@pytest.mark.parametrize(("card", "work"), [("gfx90a:sramecc+", "bfloat16"), ("gfx942", "float16")])
def test_amd_cards_that_flush_fp16_iterate_in_bf16(card, work, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: types.SimpleNamespace(gcnArchName=card))
    assert newton_schulz.NewtonSchulz(STANDARD).dtypes("cuda", "float32") == ("bfloat16", work)


def test_coefficients_with_no_margin_for_rounding_get_a_warning():
    no_margin = [(a * 1.01, b * 1.01**3, c * 1.01**5) for a, b, c in POLAR_EXPRESS]
    with pytest.warns(UserWarning, match="ns_coefficients.*margin"):
        fusestep.Muon(make_params(MATRICES), ns_coefficients=no_margin)
    for coefficients in (POLAR_EXPRESS, STANDARD * 4, [(2, -1.5, 0.5)] * 12, [(1.5, -0.5, 0)] * 30):
        assert not newton_schulz.diverges_when_rounded(coefficients)


def test_coefficients_for_each_iteration_and_the_last_repeats():
    (param,) = params = make_params([(20, 50)])
    start = param.detach().clone()
    train(fusestep.Muon(params, 1, 0, ns_coefficients=[list(row) for row in POLAR_EXPRESS[:3]], ns_steps=4), steps=1)
    wanted = oracles.newton_schulz(param.grad, (*POLAR_EXPRESS[:3], POLAR_EXPRESS[2]))
    assert_moved_alike(params, [start - wanted], [start], 2 * tolerance("cpu"))
