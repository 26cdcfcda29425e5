"""The norm, spectral norm and stable rank of a matrix, with no decomposition of it.

The Lanczos method builds an orthonormal basis of v, (W^T W) v, (W^T W)^2 v, ... and takes the unit
vector in its span that W stretches most. The estimate is never too large. Each step costs two
products with a vector. A few steps are enough if v is the answer for a nearby matrix, such as the
same weights a few updates ago. That is how `top_singular` follows a job.

A checkpoint has no such start, and from a random one noise needs some forty steps, since its top
values crowd. So `matrix_norms` starts from a block of vectors. That takes half of the steps, and
a step costs little more, because its time goes into reading the matrix.
"""

import math
from collections.abc import Iterable, Sequence

import attrs
import torch
from torch import Tensor

from .devices import cpu_has_bfloat16
from .matrices import Matrix
from .products import times_transpose
from .singular import unit_gram

BLOCK = 8  # vectors that are multiplied at once
MAX_BLOCK_STEPS = 48
LEAST_GAIN = 1e-4  # a step that raises the estimate by a smaller share is the last
MAX_EXACT_SIDE = 256  # up to here, the eigenvalues of W W^T cost less than a search does
CLUSTER_WIDTH = 1e-3  # singular values within this share of each other count as equal
_TRACE = 1e-5  # well above float32's rounding, and far below the accuracy that is asked for
_WIDENED_ENTRIES = 2**17
_MULTIPLIED_ENTRIES = 2**21
_ENTRIES_ON_A_GPU = 2**26


@attrs.frozen
class MatrixNorms:
    """Three sizes of a matrix. They are NaN if it has an entry that is not finite."""

    norm: float  # Frobenius
    spectral_norm: float  # the largest singular value
    stable_rank: float  # (norm / spectral_norm)^2, or 0 for a matrix of zeros


def matrix_norms(matrix: Tensor) -> MatrixNorms:
    """The sizes of a tensor [out, ...], whose further axes are flattened.

    The spectral norm is good to 0.1%. A large matrix is never copied or widened whole.
    """
    flat = matrix.detach().flatten(1)
    if min(flat.shape) <= MAX_EXACT_SIDE:
        return _exact_norms(flat)

    if flat.stride(0) == 1:  # a transpose has the same sizes, and its rows lie along memory
        flat = flat.T
    norm = _combined_norm(at_least_float32(part) for part in _parts(flat, _WIDENED_ENTRIES))
    if not 1e-12 < norm < 1e12:  # zero, not finite, or too far from 1 for powers in float32
        return _exact_norms(flat)

    # The search may round to 16 bits. The stretch of its answer does not, and errs only in
    # proportion to the square of the vector's error.
    vector = _most_stretched(flat, norm)
    largest = _combined_norm(
        vector[None] @ part.float().T for part in _parts(flat, _WIDENED_ENTRIES)
    )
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


def _exact_norms(flat: Tensor) -> MatrixNorms:
    matrix = Matrix(flat, flat.dtype)
    if not math.isfinite(matrix.norm):
        return MatrixNorms(math.nan, math.nan, math.nan)
    largest_share = torch.linalg.eigvalsh(unit_gram(matrix, torch.float64))[-1].item()
    largest = math.sqrt(largest_share) * matrix.norm
    return MatrixNorms(matrix.norm, largest, stable_rank(matrix.norm, largest))


def _parts(flat: Tensor, entries_on_cpu: int) -> Sequence[Tensor]:
    """Blocks of rows. On a CPU they are small enough to stay in a cache between two uses."""
    entries = entries_on_cpu if flat.is_cpu else _ENTRIES_ON_A_GPU
    return flat.split(max(BLOCK, entries // flat.shape[1]))


def _combined_norm(parts: Iterable[Tensor]) -> float:
    """The Frobenius norm of some matrices together."""
    norms = torch.cat([frobenius_norms(part[None]) for part in parts])
    return float(torch.linalg.vector_norm(norms))


def _most_stretched(flat: Tensor, norm: float) -> Tensor:
    """Nearly the top right singular vector, in float32."""
    is_quick_in_16_bits = flat.dtype == torch.bfloat16 and flat.is_cpu and cpu_has_bfloat16()
    dtype = torch.bfloat16 if is_quick_in_16_bits else torch.float32
    values, vector = _block_lanczos(flat, norm, dtype, LEAST_GAIN)

    # Where many top values are equal, as in orthogonal or clipped weights, the estimate settles on
    # them at once. One value just above them would show only after many exact steps.
    if values[-BLOCK] > (1 - CLUSTER_WIDTH) * values[-1]:
        _, vector = _block_lanczos(flat, norm, torch.float32, least_gain=-math.inf)
    return vector


def _block_lanczos(
    flat: Tensor, norm: float, dtype: torch.dtype, least_gain: float
) -> tuple[Tensor, Tensor]:
    """Estimates of W / norm's singular values, ascending, and the right vector of the largest.

    The products with W are made in `dtype`. A step that gains less than `least_gain` is the last.
    """
    columns = flat.shape[1]
    steps = min(MAX_BLOCK_STEPS, columns // BLOCK)
    generator = torch.Generator().manual_seed(0)

    def random_block() -> Tensor:
        block = torch.randn(BLOCK, columns, generator=generator, device="cpu", dtype=torch.float32)
        return _unit(block).to(flat.device)

    block = random_block()
    basis = block.new_empty(steps * BLOCK, columns)  # a vector to a row
    # W^T W / norm^2 within the span. Only its lower triangle is filled, and read.
    projected = block.new_zeros(steps * BLOCK, steps * BLOCK)

    largest = 0.0
    for step in range(steps):
        start = step * BLOCK
        stop = start + BLOCK
        basis[start:stop] = _orthonormal(block, basis[:start])
        block = _times_gram(basis[start:stop], flat, dtype) / norm**2
        projected[start:stop, :stop] = times_transpose(block, basis[:stop])

        earlier = largest
        largest = torch.linalg.eigvalsh(projected[:stop, :stop])[-1].sqrt().item()
        if largest - earlier <= least_gain * largest:
            break
        # A matrix of low rank soon adds nothing to the span. A trace of noise always does.
        block += _TRACE * largest**2 * random_block()

    squares, directions = torch.linalg.eigh(projected[:stop, :stop])
    return squares.clamp(min=0).sqrt(), _unit(directions[:, -1] @ basis[:stop])


def _orthonormal(block: Tensor, basis: Tensor) -> Tensor:
    """Orthonormal rows that span what `block` adds to the rows of `basis`."""
    for _ in range(2):  # the second pass removes what rounding has left of the first
        block = block - times_transpose(block, basis) @ basis
        block = torch.linalg.qr(block.T).Q.T
    return block.contiguous()


def _times_gram(block: Tensor, flat: Tensor, dtype: torch.dtype) -> Tensor:
    """block W^T W, in float32. Each part of W is read from memory once, for both products."""
    vectors = block.to(dtype)
    total = torch.zeros_like(block)
    for part in _parts(flat, _MULTIPLIED_ENTRIES):
        part = part.to(dtype)
        total += times_transpose(vectors, part) @ part
    return total
