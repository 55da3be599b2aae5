"""Inverse square roots from products, against exact ones."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fusestep.linalg.algebra import Algebra, algebra_for
from fusestep.linalg.roots import LEAST_DAMPING, inverse_roots, iterations
from tests.support.half_precision import RoundedLikeAGpu
from tests.support.muon import DEVICE
from tests.support.shampoo import root


def covariance(values, outliers=0.0, seed=0):
    generator = torch.Generator().manual_seed(seed)
    vectors = torch.linalg.qr(torch.randn(len(values), len(values), dtype=torch.float64, generator=generator)).Q
    vectors = vectors * (outliers * torch.randn(len(values), 1, generator=generator)).exp()
    return vectors * values @ vectors.mT


def hard_covariances(side):
    place = torch.arange(1, side + 1, dtype=torch.float64)
    spectra = [1 + place / side, place**-2, 1e-8 ** (place / side), place < 2, place < 5, place <= side / 2]
    three_values = torch.tensor([1.0, -1.37, 0.71], dtype=torch.float64)[torch.arange(side) % 3]
    found = [covariance(values, outliers) for values in spectra for outliers in (0.0, 1.5)]
    return torch.stack([*found, torch.outer(three_values, three_values)])


def errors(algebra, covariances, damping):
    units = covariances.diagonal(dim1=1, dim2=2).mean(1)
    parts = (each.to(DEVICE, torch.float32).split(8) for each in (covariances, units))
    found = torch.cat(inverse_roots(algebra, next(parts), damping, next(parts)))
    wanted = torch.stack([root(each / unit, damping) for each, unit in zip(covariances, units, strict=True)])
    return (found.cpu().double() - wanted).norm(dim=(1, 2)) / wanted.norm(dim=(1, 2))


def in_half():
    return RoundedLikeAGpu() if DEVICE == "cpu" else algebra_for(torch.device("cuda", 0), torch.float32, True)


@pytest.mark.parametrize("side", [16, 128] if DEVICE == "cpu" else [16, 128, 464, 512])
@pytest.mark.parametrize("damping", [3e-5, 1e-2, 10.0, 1e4])
@pytest.mark.parametrize("half", [False, True])
def test_roots_of_hard_matrices_of_any_size(side, damping, half):
    covariances = hard_covariances(side)
    covariances *= torch.logspace(-25, 25, len(covariances), dtype=torch.float64).view(-1, 1, 1)
    assert errors(in_half() if half else Algebra(torch.float32), covariances, damping).max() < (0.03 if half else 0.004)


def test_the_kernels_give_the_same_roots(algebra):
    assert errors(algebra, hard_covariances(16)[2:11], 3e-5).max() < 0.02


@given(rank=st.integers(1, 16), outliers=st.floats(0, 4), seed=st.integers(0, 10**6), side=st.sampled_from([16, 48]))
def test_a_root_never_diverges(rank, outliers, seed, side):
    covariances = covariance(torch.arange(side) < rank, outliers, seed)[None]
    for damping in (LEAST_DAMPING, 3e-5, 10 ** -(2 + seed % 400 / 100)):
        assert errors(in_half(), covariances, damping).max() < 0.1


def test_a_covariance_of_zero_has_the_identity(algebra):
    zeros = torch.zeros(1, 16, 16, device=DEVICE)
    assert (inverse_roots(algebra, [zeros], 3e-5, [zeros[:, 0, 0]])[0].cpu() - torch.eye(16)).abs().max() < 3e-3


def test_the_default_damping_takes_five_iterations():
    assert [each.is_precise for each in iterations(3e-5)] == [True, True, False, False, False]
