"""Muon's quintic iteration, which brings every singular value near to 1."""

import torch
from torch import Tensor

from rgcore.kernels import gram, times_transpose, times_transpose_in_parts

A, B, C = 3.4445, -4.7750, 2.0315
NORM_FLOOR = 1e-7
LARGE = 1024  # rows
# For SCALE * X, with G its Gram matrix, the multiplier is (G + INNER)^2 + OUTER.
SCALE, INNER, OUTER = C**0.25, B / (2 * C**0.5), A - B**2 / (4 * C)


def orthogonalize(matrix: Tensor, iterations: int, dtype: torch.dtype) -> Tensor:
    """X <- aX + (bG + cG^2)X with G = XX^T, on one matrix or on a stack of them."""
    tall = matrix.shape[-2] > matrix.shape[-1]
    x = matrix.mT if tall else matrix
    norm = torch.linalg.vector_norm(x, dim=(-2, -1), keepdim=True).clamp_(min=NORM_FLOOR)
    if dtype == torch.bfloat16:  # too few digits to fold anything into a diagonal
        x = (x / norm).to(dtype)
        for _ in range(iterations):
            g = gram(x)
            x = A * x + (B * g + C * (g @ g)) @ x
    else:
        x = (x * (SCALE / norm)).to(dtype)
        for left in reversed(range(iterations)):
            # Parts cost a copy. They pay when large, and at the end, when other cores fall idle.
            in_parts = left == 0 or x.shape[-2] >= LARGE
            times = times_transpose_in_parts if in_parts else times_transpose
            # G is symmetric, so its square is its Gram matrix.
            x = times(_shifted(gram(_shifted(gram(x), INNER)), OUTER), x.mT)
        x.mul_(1 / SCALE)
    return (x.mT if tall else x).to(matrix.dtype)


def _shifted(square: Tensor, shift: float) -> Tensor:
    square.diagonal(0, -2, -1).add_(shift)
    return square
