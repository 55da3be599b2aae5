"""The matrices and tolerances of Muon's tests."""

import pytest
import torch

import fusestep
from fusestep.linalg import newton_schulz

MATRICES = [(24, 24), (16, 70), (70, 16), (16, 70), (1, 9), (30, 24)]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_torchs_muon = pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="torch has Muon from 2.9")


def tolerance(device):
    work = getattr(torch, newton_schulz.NewtonSchulz(()).dtypes(device, "float32")[1])
    return {torch.float32: 1e-4, torch.float16: 0.02, torch.bfloat16: 0.06}[work]


def mixed(params, **options):
    return fusestep.Muon([{"params": params[:-2]}, {"params": params[-2:], "algorithm": "adamw"}], lr=0.02, **options)
