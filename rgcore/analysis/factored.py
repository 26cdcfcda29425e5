"""Small stand-ins for a matrix stored as left diag(scales) right^T, which is never formed."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..kernels.matrices import Matrix


def _wide_factors(factors: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """(A [m, k], B [k, n]) with m <= n and product W or W^T."""
    left, scales, right = (factor.double() for factor in factors)
    if len(left) > len(right):
        left, right = right, left
    return left, scales[:, None] * right.T


def supported(after: Sequence[Tensor], before: Sequence[Tensor] | None) -> list[Matrix]:
    """Each matrix as [k, n], in a basis of its own column space: `[after]` or `[after, before]`.

    Singular values, row spaces and the non-zero modes of flows are those of the dense matrices.
    The two bases are aligned by Procrustes, so that the difference is a meaningful update.
    """
    left, right = _wide_factors(after)
    basis = torch.linalg.qr(left).Q
    if before is None:
        return [Matrix(basis.T @ left @ right, after[0].dtype)]
    old_left, old_right = _wide_factors(before)
    old_basis = torch.linalg.qr(old_left).Q
    if not torch.equal(left, old_left):  # an SVD would turn an exact match into a near one
        p, _, qt = torch.linalg.svd(basis.T @ old_basis)
        basis = basis @ p @ qt
    return [
        Matrix(basis.T @ left @ right, after[0].dtype),
        Matrix(old_basis.T @ old_left @ old_right, after[0].dtype),
    ]


def joint(after: Sequence[Tensor], before: Sequence[Tensor]) -> list[Matrix]:
    """Both as [2k, n] in one basis, which keeps the singular values of their difference."""
    products = [_wide_factors(after), _wide_factors(before)]
    basis = torch.linalg.qr(torch.cat([left for left, _ in products], dim=1)).Q
    return [Matrix(basis.T @ left @ right, after[0].dtype) for left, right in products]
