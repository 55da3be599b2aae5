"""What importing fusestep needs and gives."""

import importlib.util
import os
import subprocess
import sys

import pytest
import torch

import fusestep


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


@pytest.mark.skipif(not importlib.util.find_spec("numba"), reason="needs numba")
@pytest.mark.parametrize("order", ["theirs(), ours('AdamW'), theirs()", "ours('AdamW'), theirs(), ours('Adafactor')"])
def test_numba_shares_llvmlite_with_us(order, tmp_path):
    code = f"""
import numpy

def theirs():
    import numba
    assert numba.njit(lambda x: numpy.exp(x).sum())(numpy.zeros(99)) == 99

def ours(name):
    import fusestep, torch
    from fusestep.runtime import guard
    p = torch.nn.Parameter(torch.ones(5, 133))
    p.grad = torch.ones_like(p)
    getattr(fusestep, name)([p], lr=0.01, backend="cpu").step()
    assert guard.is_native() and torch.allclose(p, torch.tensor(0.99), atol=1e-3)

{order}
"""
    environment = os.environ | {"FUSESTEP_CACHE_DIR": str(tmp_path)}  # so that we compile too
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]


def test_the_public_names():
    classes = {"SGD", "Adam", "AdamW", "AdamWTF", "Adagrad", "RMSprop", "Adan", "Lion", "Muon", "Fused", "Zero"}
    classes |= {"Adafactor", "AdafactorHF", "CAME", "Lamb", "Lars", "NorMuon", "Prodigy", "StableAdamW"}
    classes |= {"NAdam", "RAdam", "Adamax", "Adadelta", "ASGD", "Rprop", "SparseAdam", "AdamWScheduleFree", "AdEMAMix"}
    classes |= {"KLShampoo", "SOAP"}
    assert set(fusestep.__all__) == classes | {
        "matrix_op",
        "State",
        "rule",
        "ops",
        "functional",
        "hf",
        "muon_groups",
        "from_optimizer",
        "offload_weights",
    }
    assert all(issubclass(getattr(fusestep, name), torch.optim.Optimizer) for name in classes)
