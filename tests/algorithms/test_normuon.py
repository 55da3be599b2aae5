"""NorMuon against its equations."""

import pytest
import torch

import fusestep
from tests.support import oracles
from tests.support.table import FORMATS, assert_close, assert_moved_alike, give_gradients, make_params, train, twins


@pytest.mark.parametrize("formats", [FORMATS[0], FORMATS[2]], ids=str)
def test_normuon_follows_its_equations(formats, target):
    params = make_params([(24, 48), (70, 32)], target.device, formats.dtype)
    exact, start = twins(params, torch.float64), twins(params, torch.float64)
    ours = fusestep.NorMuon(params, lr=0.1, beta2=0.7, backend=target.backend, **formats.options)
    oracle = oracles.NorMuon(exact, lr=0.1, beta2=0.7)
    train(ours, oracle)
    assert_moved_alike(map(ours.master_weight, params), exact, start, 0.08 if formats.dtype.itemsize == 2 else 0.03)
    found, wanted = (
        each.state[p]["second_momentum_buffer"].cpu() for each, p in ((ours, params[1]), (oracle, exact[1]))
    )
    torch.testing.assert_close(found.double(), wanted, rtol=0.1, atol=0)


def test_normuon_leaves_a_zero_gradient_alone_and_runs_adamw_groups():
    matrix, bias = params = make_params([(4, 6), (5,)])
    before, oracle = twins(params), torch.optim.AdamW(exact := twins([bias]), weight_decay=0)
    ours = fusestep.NorMuon([{"params": [matrix]}, {"params": [bias], "algorithm": "adamw"}], weight_decay=0)
    give_gradients(0, [bias], exact)
    matrix.grad = torch.zeros_like(matrix)
    ours.step()
    oracle.step()
    assert_close(params, [before[0], *exact])
