"""Muon's quintic iteration, which brings every singular value near to 1."""

import math

import torch
from torch import Tensor

from rgcore.kernels import gram, times_transpose, times_transpose_in_parts

A, B, C = 3.4445, -4.7750, 2.0315
MATRIX = (-2, -1)  # its axes in a stack
SAFE_NORM = 1e10  # within this factor of 1, float32 holds every square that counts
LARGE = 1024  # rows
# For SCALE * X, with G its Gram matrix, the multiplier is (G + INNER)^2 + OUTER.
SCALE, INNER, OUTER = C**0.25, B / (2 * C**0.5), A - B**2 / (4 * C)


def orthogonalize(matrix: Tensor, iterations: int, dtype: torch.dtype) -> Tensor:
    """X <- aX + (bG + cG^2)X with G = XX^T, on one matrix or on a stack of them."""
    tall = matrix.shape[-2] > matrix.shape[-1]
    x, norm = _with_norm(matrix.mT if tall else matrix)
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


def _with_norm(x: Tensor) -> tuple[Tensor, Tensor]:
    """A multiple of each matrix whose squares neither underflow nor overflow, and its norm."""
    if x.is_cpu:  # elsewhere, looking at the norm would wait for the device
        norm = torch.linalg.vector_norm(x, dim=MATRIX, keepdim=True)
        if norm.equal(norm.clamp(1 / SAFE_NORM, SAFE_NORM)):
            return x, norm
    largest = torch.linalg.vector_norm(x, math.inf, dim=MATRIX, keepdim=True)
    # A power of two changes no digit. It brings the largest entry near 1, unless that is subnormal.
    x = x * largest.clamp_(min=torch.finfo(x.dtype).tiny).log2_().floor_().neg_().exp2_()
    return x, torch.linalg.vector_norm(x, dim=MATRIX, keepdim=True).clamp_(min=0.5)


def _shifted(square: Tensor, shift: float) -> Tensor:
    square.diagonal(0, -2, -1).add_(shift)
    return square
