import pytest
import torch

from fusestep.linalg.algebra import Algebra
from tests.support.half_precision import half_algebra


@pytest.fixture(params=["torch", "half"])
def algebra(request, monkeypatch):
    return Algebra(torch.float32) if request.param == "torch" else half_algebra(monkeypatch)
