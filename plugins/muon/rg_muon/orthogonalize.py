"""Muon's quintic iteration, which brings every singular value near to 1."""

import torch
from torch import Tensor

from rgcore.kernels import gram, times_transpose

A, B, C = 3.4445, -4.7750, 2.0315
MATRIX = (-2, -1)  # its axes in a stack


def orthogonalize(matrix: Tensor, iterations: int, dtype: torch.dtype) -> Tensor:
    """X <- aX + (bG + cG^2)X with G = XX^T, on one matrix or on a stack of them."""
    tall = matrix.shape[-2] > matrix.shape[-1]
    x = _unit_norm(matrix.mT if tall else matrix).to(dtype).contiguous()
    for _ in range(iterations):
        g = gram(x)
        square = gram(g)  # since G is symmetric
        polynomial = square.mul_(C).add_(g, alpha=B)
        x = times_transpose(polynomial, x.mT).add_(x, alpha=A)
    return (x.mT if tall else x).to(matrix.dtype)


def _unit_norm(x: Tensor) -> Tensor:
    """Each matrix over its Frobenius norm. Zero stays zero."""
    # With the largest entry at 1 first, no square that counts can underflow or overflow.
    x = x / x.abs().amax(MATRIX, keepdim=True).clamp(min=torch.finfo(x.dtype).tiny)
    return x.div_(torch.linalg.vector_norm(x, dim=MATRIX, keepdim=True).clamp(min=1))
