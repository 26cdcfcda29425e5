"""Small stand-ins for a matrix stored as left diag(scales) right^T, which is never formed."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..kernels.matrices import Matrix, narrowest


def _wide_factors(factors: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """(A [m, k], B [k, n]) with m <= n and product W or W^T."""
    left, scales, right = (factor.detach().double() for factor in factors)
    if len(left) > len(right):
        left, right = right, left
    return left, scales[:, None] * right.T


def _fineness(dtype: torch.dtype) -> float:
    return -torch.finfo(dtype).eps


def _stand_in(entries: Tensor, factors: Sequence[Tensor]) -> Matrix:
    """Rounded and oriented as the factors' product is."""
    left, _, right = factors
    matrix = Matrix(entries, max((narrowest(x).dtype for x in (left, right)), key=_fineness))
    matrix.transposed = len(left) > len(right)
    return matrix


def supported(after: Sequence[Tensor], before: Sequence[Tensor] | None) -> list[Matrix]:
    """Each matrix as [k, n], in a basis of its own column space: `[after]` or `[after, before]`.

    Singular values, row spaces and the non-zero modes of flows are those of the dense matrices.
    The two bases are aligned by Procrustes, so that the difference is a meaningful update.
    """
    left, right = _wide_factors(after)
    basis = torch.linalg.qr(left).Q
    if before is None:
        return [_stand_in(basis.T @ left @ right, after)]
    old_left, old_right = _wide_factors(before)
    old_basis = torch.linalg.qr(old_left).Q
    if not torch.equal(left, old_left):  # an SVD would turn an exact match into a near one
        # Factors that are not finite get their status later, from the matrices' norms.
        p, _, qt = torch.linalg.svd((basis.T @ old_basis).nan_to_num(0, 0, 0))
        basis = basis @ p @ qt
    return [
        _stand_in(basis.T @ left @ right, after),
        _stand_in(old_basis.T @ old_left @ old_right, after),
    ]


def joint(after: Sequence[Tensor], before: Sequence[Tensor]) -> list[Matrix]:
    """Both as [2k, n] in one basis, which keeps the singular values of their difference."""
    products = [_wide_factors(after), _wide_factors(before)]
    basis = torch.linalg.qr(torch.cat([left for left, _ in products], dim=1)).Q
    return [_stand_in(basis.T @ left @ right, after) for left, right in products]
