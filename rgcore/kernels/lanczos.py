"""The norm, spectral norm and stable rank of a matrix, with no decomposition of it.

The Lanczos method builds an orthonormal basis of v, (W^T W) v, (W^T W)^2 v, ... and takes the unit
vector in its span that W stretches most. The estimate is never too large. Each step costs two
products with a vector. A few steps are enough if v is the answer for a nearby matrix, such as the
same weights a few updates ago.
"""

import math

import attrs
import torch
from torch import Tensor

STEPS_PER_ROUND = 24
MAX_ROUNDS = 20


@attrs.frozen
class MatrixNorms:
    """Three sizes of a matrix. They are NaN if it has an entry that is not finite."""

    norm: float  # Frobenius
    spectral_norm: float  # the largest singular value
    stable_rank: float  # (norm / spectral_norm)^2, or 0 for a matrix of zeros


def matrix_norms(matrix: Tensor, tolerance: float = 1e-4) -> MatrixNorms:
    """The sizes of a tensor [out, ...], whose further axes are flattened.

    Lanczos is restarted from its best vector until a round adds less than `tolerance`, as a share.
    """
    stack = at_least_float32(matrix.detach().flatten(1))[None]
    norm = frobenius_norms(stack).item()
    if not math.isfinite(norm):
        return MatrixNorms(math.nan, math.nan, math.nan)
    if norm == 0:
        return MatrixNorms(0.0, 0.0, 0.0)

    vectors = starting_vectors(stack)
    largest = 0.0
    for _ in range(MAX_ROUNDS):
        earlier = largest
        values, vectors = top_singular(stack, vectors, STEPS_PER_ROUND)
        largest = values.item()
        if largest - earlier <= tolerance * largest:
            break
    return MatrixNorms(norm, largest, stable_rank(norm, largest))


def stable_rank(norm: float, spectral_norm: float) -> float:
    """(norm / spectral_norm)^2, which lies between 1 and the rank. It is 0 for zeros."""
    if spectral_norm == 0:
        return 0.0
    return (norm / spectral_norm) ** 2


def at_least_float32(tensor: Tensor) -> Tensor:
    """The tensor itself, or a float32 copy if it has fewer bits."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def frobenius_norms(stack: Tensor) -> Tensor:
    """Of each matrix in [count, rows, columns], as float64.

    The rows are summed first, since one float32 sum over millions of entries loses digits.
    """
    # The axis that is contiguous in memory is by far the quicker to sum along.
    axis = -2 if stack.stride(-2) == 1 else -1
    lines = torch.linalg.vector_norm(stack, dim=axis)
    return torch.linalg.vector_norm(lines, dim=-1, dtype=torch.float64)


def starting_vectors(stack: Tensor) -> Tensor:
    """Random unit vectors [count, columns]: always the same, and not from torch's own generator."""
    count, _, columns = stack.shape
    generator = torch.Generator().manual_seed(0)
    vector = torch.randn(columns, generator=generator, device="cpu", dtype=torch.float32)
    vector = vector / vector.norm()
    return vector.to(stack.device, stack.dtype).expand(count, columns)


def top_singular(stack: Tensor, start: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """The largest singular value of each matrix in [count, rows, columns], and its right vector.

    `start` has a unit vector for each. A matrix of zeros gives 0, and one that is not finite gives
    NaN. Both keep their vector, so that it can start a later call.
    """
    steps = min(steps, stack.shape[-1])
    negligible = 10 * torch.finfo(stack.dtype).eps
    basis = start[:, None]  # [count, steps so far, columns]
    images = [basis @ stack.mT]  # W v for each v of the basis, as [count, 1, rows]

    for _ in range(steps - 1):
        # Scaling each product to length 1 keeps the powers of a large W from overflowing.
        vector = _unit(_unit(images[-1]) @ stack)
        for _ in range(2):  # the second pass removes what rounding has left of the first
            vector = torch.baddbmm(vector, vector @ basis.mT, basis, alpha=-1)
        # If nothing is left, the span holds the answer already, and the basis gets a zero.
        length = torch.linalg.vector_norm(vector, dim=-1, keepdim=True)
        vector = torch.where(length > negligible, vector / length, 0)
        basis = torch.cat([basis, vector], dim=1)
        images.append(vector @ stack.mT)

    stretched = torch.cat(images, dim=1).double()
    gram = stretched @ stretched.mT  # W^T W within the span: [count, steps, steps]
    is_finite = gram.sum((1, 2)).isfinite()
    squares, directions = torch.linalg.eigh(gram.nan_to_num(0, 0, 0))
    values = torch.where(is_finite, squares[:, -1].sqrt(), math.nan)
    best = _unit(directions[:, None, :, -1].to(basis.dtype) @ basis)[:, 0]
    return values, torch.where(values[:, None] > 0, best, start)


def _unit(vectors: Tensor) -> Tensor:
    """Each vector scaled to length 1. A zero stays a zero."""
    length = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
    return vectors / length.clamp_min(torch.finfo(vectors.dtype).tiny)
