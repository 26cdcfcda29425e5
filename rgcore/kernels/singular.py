"""Singular values from the eigenvalues of W W^T, in the least precision that gives right results.

Rounding moves every eigenvalue by about the same amount, so the small ones lose their digits. That
is harmless while they are few: a fit reads the large ones, and the rank asks only on which side of
the stored resolution each one lies. Otherwise float32 gives way to float64, and that to an SVD.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .products import add_lower_gram

if TYPE_CHECKING:
    from .matrices import Matrix

LARGE = 256  # rows; with fewer, the exact route costs too little to avoid
GRAM_FLOOR = 1e-9  # above this share of the largest, a float64 eigenvalue is good to 1e-7
_FLOAT32_FLOOR = 1e-4  # and a float32 one to 1e-3


def singular_values(matrix: Matrix) -> Tensor:
    """Descending, in float64, by the quickest route that is exact enough."""
    if matrix.norm == 0:
        return torch.zeros(matrix.rows, dtype=torch.float64, device=matrix.device)
    if suits_float32(matrix):
        squares = _float32_squares(matrix)
        if _float32_suffices(matrix, squares):
            return squares.clamp(min=0).sqrt()
    squares = matrix.shared(_float64_squares)
    if _float64_suffices(matrix, squares):
        return squares.clamp(min=0).sqrt()
    return matrix.shared(_by_svd)


def extremes(matrix: Matrix) -> tuple[float, float]:
    """The largest singular value and the smallest, each to seven digits."""
    squares = matrix.shared(_float64_squares)
    sigma = squares.sqrt() if squares[-1] > GRAM_FLOOR * squares[0] else matrix.shared(_by_svd)
    return float(sigma[0]), float(sigma[-1])


def suits_float32(matrix: Matrix) -> bool:
    """Whether a float32 Gram matrix saves time, and is likely to lose nothing that counts."""
    if matrix.rows < LARGE or not 1e-30 < matrix.norm < 1e30:
        return False
    if not _is_oblong(matrix):  # it has tiny modes, and float16's resolution lies among the blurred
        return bool(torch.finfo(matrix.dtype).eps >= torch.finfo(torch.bfloat16).eps)
    # A random draw scatters by far more than float32's error.
    return matrix.is_coarse or (matrix.is_null_draw and matrix.dtype == torch.float32)


def unit_gram(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    """W W^T / ||W||_F^2, right only in the lower triangle."""
    total = torch.zeros(matrix.rows, matrix.rows, dtype=dtype, device=matrix.device)
    for part in matrix.parts():
        # Scaling also fills the low bits, without which the sums of 16-bit squares come out low.
        add_lower_gram(total, part.to(dtype, copy=True).mul_(1 / (matrix.norm or 1)))
    return total


def _is_oblong(matrix: Matrix) -> bool:
    return bool(matrix.columns > 1.2 * matrix.rows)


def _float32_squares(matrix: Matrix) -> Tensor:
    product = unit_gram(matrix, torch.float32)
    # Without their mean, the large eigenvalues come out twenty times better, and tiny ones worse.
    shift = 1 / matrix.rows if _is_oblong(matrix) else 0.0
    product.diagonal().sub_(shift)
    shifted: Tensor = torch.linalg.eigvalsh(product).flip(0)
    return (shifted.double() + shift).mul_(matrix.norm**2)


def _float32_suffices(matrix: Matrix, squares: Tensor) -> bool:
    blurred = int((squares <= _FLOAT32_FLOOR * squares[0]).sum())
    allowed = matrix.rows // 4 if matrix.is_coarse else 0
    # Measured near the resolution, on trained layers and on random ones with and without spikes.
    scale = (30 if _is_oblong(matrix) else 3) * squares.mean() + 0.03 * squares[0]
    error = torch.finfo(torch.float32).eps * scale
    return blurred <= allowed and _settles_rank(matrix, squares, error)


def _float64_squares(matrix: Matrix) -> Tensor:
    squares: Tensor = torch.linalg.eigvalsh(unit_gram(matrix, torch.float64)).flip(0)
    return squares.mul_(matrix.norm**2)


def _float64_suffices(matrix: Matrix, squares: Tensor) -> bool:
    floor = GRAM_FLOOR * float(squares[0])
    blurred = int((squares <= floor).sum())
    if blurred == 0 or matrix.rows < LARGE:
        return blurred == 0
    harmless = blurred <= matrix.rows // 50 or (matrix.is_coarse and matrix.resolution**2 > floor)
    error = 8 * torch.finfo(torch.float64).eps * squares[0]
    return harmless and _settles_rank(matrix, squares, error)


def _settles_rank(matrix: Matrix, squares: Tensor, error: Tensor) -> bool:
    """Whether an error of this size could move no eigenvalue across the stored resolution."""
    return bool((squares - matrix.resolution**2).abs().min() > error)


def _by_svd(matrix: Matrix) -> Tensor:
    sigma: Tensor = torch.linalg.svdvals(matrix.stored.T.double())
    return sigma
