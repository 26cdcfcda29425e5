"""Singular vectors, from one eigendecomposition of W W^T that all metrics of a matrix share.

A `Matrix` is wide, so that decomposition gives the vectors of its short side.
"""

import torch
from torch import Tensor

from rgcore import Matrix
from rgcore.kernels import suits_float32, unit_gram

# As a share of the largest eigenvalue of W W^T. Smaller ones are not exact in that type.
BLURRED = {torch.float32: 1e-4, torch.float64: 1e-13}


def precisions(matrix: Matrix) -> list[torch.dtype]:
    """The types to try the decomposition in, the quickest first."""
    if suits_float32(matrix):
        return [torch.float32, torch.float64]
    return [torch.float64]


def eigenpairs(matrix: Matrix, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Those of W W^T / ||W||^2, the largest first. Call it through `matrix.shared`."""
    squares, vectors = torch.linalg.eigh(unit_gram(matrix, dtype))
    return squares.flip(0), vectors.flip(1)


def resolved_count(matrix: Matrix, squares: Tensor) -> int:
    """How many of these eigenvalues stand above the rounding of the solver and of the weights."""
    is_exact = squares > BLURRED[squares.dtype] * squares[0]
    is_stored = squares.double().sqrt() * matrix.norm > matrix.resolution
    return int((is_exact & is_stored).sum())


def leading(matrix: Matrix, k: int) -> tuple[Tensor, Tensor]:
    """The top k eigenvalues and the next, and the k eigenvectors in float64.

    There are fewer if the matrix has a lower rank.
    """
    for dtype in precisions(matrix):
        squares, vectors = matrix.shared(eigenpairs, dtype)
        if squares[:k][-1] > BLURRED[dtype] * squares[0]:
            break
    count = resolved_count(matrix, squares[:k])
    padded = torch.nn.functional.pad(squares, (0, 1))  # the one after the last is zero
    return padded[: count + 1], vectors[:, :count].double()


def on_the_long_side(matrix: Matrix, vectors: Tensor) -> Tensor:
    """V = W^T U / sigma"""
    scaled = torch.cat([part.double().T @ vectors for part in matrix.parts()])
    return scaled / scaled.square().sum(0).sqrt()


def times_long_vectors(matrix: Matrix, vectors: Tensor) -> Tensor:
    """W V in float64, without widening all of W at once."""
    parts = matrix.parts()
    pieces = vectors.split([part.shape[1] for part in parts])
    total = vectors.new_zeros(matrix.rows, vectors.shape[1])
    for part, piece in zip(parts, pieces, strict=True):
        total.addmm_(part.double(), piece)
    return total
