"""Muon's quintic iteration, which brings every singular value near to 1."""

import torch
from torch import Tensor

from rgcore.kernels import gram, times_transpose

A, B, C = 3.4445, -4.7750, 2.0315
NORM_FLOOR = 1e-7


def orthogonalize(matrix: Tensor, iterations: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """X <- aX + (bG + cG^2)X with G = XX^T, on one matrix or on a stack of them."""
    tall = matrix.shape[-2] > matrix.shape[-1]
    x = matrix.mT if tall else matrix
    norm = torch.linalg.vector_norm(x, dim=(-2, -1), keepdim=True).clamp_(min=NORM_FLOOR)
    x = (x / norm).to(dtype)
    for _ in range(iterations):
        g = gram(x)
        if dtype == torch.bfloat16:  # too few digits to fold a into the diagonal
            x = A * x + (B * g + C * (g @ g)) @ x
            continue
        polynomial = gram(g).mul_(C).add_(g, alpha=B)  # G is symmetric, so G^2 is its Gram matrix
        polynomial.diagonal(dim1=-2, dim2=-1).add_(A)
        x = times_transpose(polynomial, x.mT)
    return (x.mT if tall else x).to(matrix.dtype)
