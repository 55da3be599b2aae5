"""Eigenbases of covariance matrices, with the largest eigenvalue's vector in the first column."""

from __future__ import annotations

import torch
from torch import Tensor

from fusestep import torch_compat

_SHIFT = 1e-6  # of a covariance's norm: enough to outweigh its rounding, so that no eigenvalue is near zero


def eigenbasis(covariances: Tensor) -> Tensor:
    """Returns each one's eigenvectors, or NaN if it is not finite. On a GPU, it waits for the result."""
    is_finite = covariances.isfinite().all(2, keepdim=True).all(1, keepdim=True)
    shifted = torch.where(is_finite, covariances, 0)
    shifted.diagonal(dim1=1, dim2=2).add_(1e-30)
    try:
        vectors = torch.linalg.eigh(shifted).eigenvectors
    except torch.linalg.LinAlgError:  # many equal eigenvalues can keep it from converging in fp32
        vectors = torch.linalg.eigh(shifted.double()).eigenvectors.to(shifted.dtype)
    return torch.where(is_finite, vectors.flip(2), torch.nan).contiguous()


def refreshed_basis(covariances: Tensor, bases: Tensor) -> tuple[Tensor, Tensor]:
    """Takes a step of power iteration. Returns the new bases, and for each of their columns which one it comes from."""
    with torch_compat.full_precision_products():
        products = covariances @ bases
    order = torch.argsort((bases * products).sum(1), dim=1, descending=True, stable=True)
    products = products.take_along_dim(order[:, None], 2)
    if not _has_fast_float64(products.device) or products.dtype is torch.float64:
        return torch.linalg.qr(products).Q.contiguous(), order
    return _cholesky_qr(products, bases.take_along_dim(order[:, None], 2)), order


def _has_fast_float64(device: torch.device) -> bool:
    """Tells data-centre GPUs, on which a batched Cholesky QR in float64 is several times faster than `linalg.qr`."""
    if device.type != "cuda" or torch.version.hip:
        return False
    return torch.cuda.get_device_capability(device) in ((7, 0), (8, 0), (9, 0), (10, 0))


def _cholesky_qr(products: Tensor, bases: Tensor) -> Tensor:
    """Makes the columns of `products` = covariances·bases orthonormal, in order. If that fails, the bases stay."""
    wide = products.double()
    # Cholesky needs independent columns. This adds to all the covariance's eigenvalues, which keeps its eigenvectors.
    wide.addcmul_(bases, _SHIFT * torch.linalg.matrix_norm(wide, keepdim=True))
    factor, failure = torch.linalg.cholesky_ex(wide.mT @ wide)
    rows = torch.linalg.solve_triangular(factor, wide.mT, upper=False)
    return torch.where(failure.view(-1, 1, 1) == 0, rows.mT.to(bases.dtype), bases).contiguous()
