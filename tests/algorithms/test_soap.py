"""SOAP against pytorch_optimizer's."""

import copy
import inspect
import math

import pytest
import torch

import fusestep
from fusestep.linalg import bases
from tests.support import shampoo
from tests.support.muon import DEVICE
from tests.support.table import assert_close, assert_moved_alike, make_params, needs_gpu, train, twins

# Their first gradients give covariances of full rank. Otherwise rounding chooses part of the first basis.
FULL_RANK = [(24, 24), (24, 24), (8, 3, 3, 3), (4, 5, 6), (9,), ()]
ALLOWED = 1e-4 if DEVICE == "cpu" else 1e-3


@pytest.fixture
def theirs():
    return pytest.importorskip("pytorch_optimizer").SOAP


def test_it_has_their_arguments(theirs):
    found, wanted = (inspect.signature(each).parameters for each in (fusestep.SOAP, theirs))
    named = [(name, each.default) for name, each in wanted.items() if name != "kwargs"]
    assert [(name, each.default) for name, each in found.items()][: len(named)] == named


@pytest.mark.parametrize(
    ("shapes", "keywords"),
    [
        (FULL_RANK, {}),
        (FULL_RANK, dict(maximize=True, correct_bias=False, shampoo_beta=0.8, betas=(0.7, 0.9), weight_decay=0.5)),
        (FULL_RANK, dict(normalize_gradient=True, eps=0.1, max_precondition_dim=5)),
        ([(2,), (30,)], dict(precondition_1d=True, max_precondition_dim=10)),
        ([(16, 70), (8, 3, 3, 3)], dict(merge_dims=True, max_precondition_dim=20)),
        ([(30, 6), (3, 3, 3, 3)], dict(merge_dims=True, max_precondition_dim=12, data_format="channels_last")),
    ],
)
def test_steps_and_state(shapes, keywords, theirs):
    params = make_params(shapes, DEVICE)
    start, exact = twins(params), twins(params)
    ours, oracle = (
        make(p, precondition_frequency=3, **keywords) for make, p in ((fusestep.SOAP, params), (theirs, exact))
    )
    train(ours, oracle, steps=11)
    assert_moved_alike(params, exact, start, 0.02 if keywords.get("precondition_1d") else ALLOWED)
    for param, twin in zip(params, exact, strict=True):
        found, wanted = ours.state[param], oracle.state[twin]
        assert_close([found["exp_avg"]], [wanted["exp_avg"]])
        for covariance, its in zip(found.get("GG", ()), wanted["GG"], strict=param.dim() > 1):
            assert_close([covariance], [torch.as_tensor(its, dtype=torch.float32)], 1e-4)


def test_every_back_end(target, theirs):
    params = make_params(FULL_RANK[1:], target.device)
    start, exact = twins(params), twins(params)
    train(
        fusestep.SOAP(params, precondition_frequency=2, backend=target.backend),
        theirs(exact, precondition_frequency=2),
        steps=4,
    )
    assert_moved_alike(params, exact, start, ALLOWED)


@pytest.mark.parametrize(
    "shape", [(16, 70), *([(256, 256), (128, 512), (1024, 96)] if DEVICE == "cuda" else [])], ids=str
)
def test_from_the_same_bases_any_shape_matches(shape, theirs):
    exact = make_params([shape] * 2)
    oracle = theirs(exact, precondition_frequency=4)
    train(oracle, steps=18)
    params = [torch.nn.Parameter(param.detach().to(DEVICE, copy=True)) for param in exact]
    start, ours = twins(exact), fusestep.SOAP(params)
    ours.load_state_dict(copy.deepcopy(oracle.state_dict()))
    train(ours, oracle, steps=9, start=18)
    assert_moved_alike(params, exact, start, ALLOWED if DEVICE == "cpu" else 0.03)


def test_a_stack_is_separate_matrices_and_adamw_groups_inherit(theirs):
    stack, rest = params = make_params([(2, 12, 12), (7, 5)], DEVICE)
    groups = [{"params": [stack], "matrices": "stack"}, {"params": [rest], "algorithm": "adamw"}]
    ours = fusestep.SOAP(groups, betas=(0.8, 0.9), eps=1e-3, adamw_lr=0.01)
    exact = twins([*stack, rest])
    oracles = theirs(exact[:2], betas=(0.8, 0.9), eps=1e-3), torch.optim.AdamW(exact[2:], 0.01, (0.8, 0.9), 1e-3)
    for _ in range(4):
        for param in params:
            param.grad = torch.randn_like(param)
        for twin, grad in zip(exact, [*stack.grad, rest.grad], strict=True):
            twin.grad = grad.cpu()
        for optimizer in (ours, *oracles):
            optimizer.step()
    assert_close([*stack, rest], exact, 1e-5)


@pytest.mark.parametrize(
    "name", ["1e-7", "1e4", "correlated", "always the same of rank one", "zeros at first and later"]
)
def test_the_bases_stay_orthonormal_under_cholesky(name, monkeypatch):
    monkeypatch.setattr(bases, "_has_fast_float64", lambda device: True)
    (param,) = params = make_params([(24, 100) if DEVICE == "cpu" else (128, 1024)], DEVICE)
    optimizer = fusestep.SOAP(params, precondition_frequency=2)
    shampoo.train_on(shampoo.GRADIENTS[name], optimizer, steps=9)
    assert param.isfinite().all()
    for covariance, basis in zip(optimizer.state[param]["GG"], optimizer.state[param]["Q"], strict=True):
        assert_close([basis.mT @ basis], [torch.eye(len(basis))], 1e-3)
        assert basis[:, 0] @ covariance @ basis[:, 0] > 0.7 * torch.linalg.eigvalsh(covariance)[-1]


def test_cholesky_gives_the_basis_that_householder_does(monkeypatch):
    factors = torch.randn(2, 40, 60, device=DEVICE) / torch.arange(1, 41, device=DEVICE)[:, None]
    old = bases.eigenbasis(factors[:, :, :50] @ factors[:, :, :50].mT)
    results = []
    for is_fast in (False, True):
        monkeypatch.setattr(bases, "_has_fast_float64", lambda device, is_fast=is_fast: is_fast)
        results.append(bases.refreshed_basis(factors @ factors.mT, old))
    assert torch.equal(results[0][1], results[1][1])
    assert_close([(results[0][0] * results[1][0]).sum(1).abs()], [torch.ones(2, 40)], 1e-3)


def test_a_first_gradient_that_is_not_finite_shows_in_the_weights():
    (param,) = params = make_params([(8, 8)], DEVICE)
    optimizer = fusestep.SOAP(params)
    train(optimizer, steps=1, scale=math.inf)
    train(optimizer, steps=1)
    assert param.isnan().all()


@needs_gpu
def test_half_precision_products_on_a_gpu(theirs):
    params = make_params([(256, 256)] * 2, "cuda")
    start, exact = twins(params), twins(params)
    train(fusestep.SOAP(params, precondition_frequency=3), theirs(exact, precondition_frequency=3), steps=8)
    assert_moved_alike(params, exact, start, 0.1)  # close eigenvalues make the first basis sensitive to rounding
