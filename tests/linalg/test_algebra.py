"""The products that built-in matrix ops use, in torch and in the half-precision kernels."""

import math

import pytest
import torch

from fusestep.linalg.blocks import Blocks, near_equal
from tests.support.muon import DEVICE


def relative_error(found, wanted):
    return float((found.double().cpu() - wanted.cpu()).norm() / wanted.norm())


def pieces(matrices, blocks):
    return [
        matrix[top : top + rows, left : left + columns]
        for matrix in matrices
        for top, left, rows, columns in blocks.each()
    ]


@pytest.mark.parametrize("side", [0, 1, 7, 32, 33, 100, 2304])
def test_sides_are_cut_as_tensor_split_cuts_them(side):
    wanted = [len(piece) for piece in torch.empty(side).tensor_split(math.ceil(side / 32))] if side else []
    assert list(near_equal([side], 32)) == wanted


@pytest.mark.parametrize("blocks", [Blocks((19, 18), (5, 5, 4)), Blocks((48,), (272, 272))], ids=["ragged", "aligned"])
def test_blocks_of_any_size_are_cut_scaled_and_put_back(blocks, algebra):
    sizes = torch.tensor([1e25, 1e-25, 0.0]).view(-1, 1, 1)
    matrices = (sizes * torch.randn(3, sum(blocks.heights), sum(blocks.widths))).to(DEVICE)
    values, scale = algebra.cut(matrices, blocks, 32.0)
    for block, padded, factor in zip(pieces(matrices.double(), blocks), values.double(), scale.double(), strict=True):
        assert float(factor) == pytest.approx(float(block.norm()) / 32, rel=1e-5, abs=0)
        wanted = torch.nn.functional.pad(block, (0, padded.shape[1] - block.shape[1], 0, len(padded) - len(block)))
        assert (padded * factor - wanted).norm() <= 1e-3 * wanted.norm()

    identity = torch.eye(values.shape[2], dtype=values.dtype, device=DEVICE).repeat(len(values), 1, 1)
    restored = torch.full_like(matrices, math.nan)
    algebra.multiply_into(restored, blocks, values, identity, scale)
    for found, wanted in zip(restored.double(), matrices.double(), strict=True):
        assert (found - wanted).norm() <= 1e-3 * wanted.norm()


@pytest.mark.parametrize(
    "shape", [(2, 128, 64), (2, 144, 80), (3, 16, 32), *([(150, 512, 512)] if DEVICE == "cuda" else [])], ids=str
)
@pytest.mark.parametrize("for_each", [False, True])
def test_a_symmetric_product_with_all_its_terms(shape, for_each, algebra):
    a = torch.randn(shape[0], shape[2], shape[1], device=DEVICE).half().mT
    addend = (a.float() @ a.float().mT).sign()
    factors, sides = torch.rand(3, shape[0], device=DEVICE), torch.arange(shape[0], device=DEVICE) * 5.0 + 3
    if not for_each:
        factors[:] = factors[:, :1].clone()
    scale, weight, diagonal = factors if for_each else factors[:, 0].tolist()
    terms = dict(scale=scale, addend=(weight, addend), diagonal=diagonal, sides=sides)
    found = algebra.multiply(a, a.mT, **terms, symmetric=True, out=torch.empty_like(addend))
    scale, weight, diagonal = factors.view(3, -1, 1, 1)
    identity = torch.diag_embed(torch.arange(shape[1], device=DEVICE) < sides[:, None])
    wanted = scale * (a.double() @ a.double().mT) + weight * addend + diagonal * identity
    assert relative_error(found, wanted) < 5e-6


@pytest.mark.parametrize("shape", [(2, 80, 80), *([(150, 512, 512)] if DEVICE == "cuda" else [])], ids=str)
def test_precise_operands_keep_their_bits(shape, algebra):
    a, b = torch.randn(shape, device=DEVICE), torch.randn(shape, device=DEVICE).half()
    values, half_way = algebra.workspace(shape, a.device, precise=2, rounded=0)
    scale = algebra.cut(a, Blocks(shape[1:2], shape[2:]), 100.0, out=values).scale
    algebra.multiply(values, b.mT, out=half_way)
    found = algebra.multiply(half_way.mT, b, scale=scale, out=torch.empty_like(a))
    assert relative_error(found, (a.double() @ b.double().mT).mT @ b.double()) < 1e-5


def test_work_in_a_workspace_is_repeated_on_what_it_holds_now(algebra):
    def cube(algebra, scale, x, square, out):
        algebra.multiply(algebra.multiply(x, x, out=square), x, scale=scale, out=out)

    workspace = algebra.workspace((2, 16, 16), torch.device(DEVICE), precise=0, rounded=3)
    for scale in (1.0, 1.0, 2.0, 1.0):
        x = workspace[0].normal_().double()
        algebra.run_in_workspace(cube, scale, workspace)
        assert relative_error(workspace[2], scale * x @ x @ x) < 1e-3


@pytest.mark.parametrize("inner", [64, 9])
def test_operands_of_any_size(inner, algebra):
    a, b = 1e-15 * torch.randn(2, inner, 80, device=DEVICE).mT, 1e20 * torch.randn(2, inner, 64, device=DEVICE)
    assert relative_error(algebra.matmul(a, b), a.double() @ b.double()) < 1e-3
    average, weight = a @ a.mT, torch.tensor([0.1, 0.7], device=DEVICE)
    wanted = torch.lerp(average.double(), 4 * a.double() @ a.double().mT, weight.double().view(-1, 1, 1))
    assert relative_error(algebra.averaged_gram(average, 2 * a, weight), wanted) < 1e-3


@pytest.mark.parametrize("precision", ["high", "medium"])
def test_a_lower_precision_for_the_model_does_not_reach_the_products(precision, algebra):
    a, b = torch.randn(2, 1, 64, 64, device=DEVICE).half()
    torch.set_float32_matmul_precision(precision)
    try:
        found = algebra.multiply(a, b, out=torch.empty(a.shape, device=DEVICE))
        assert torch.get_float32_matmul_precision() == precision
    finally:
        torch.set_float32_matmul_precision("highest")
    assert relative_error(found, a.double() @ b.double()) < 2e-6
