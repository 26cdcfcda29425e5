"""What kind of change a fine-tune made to a matrix: its rank, and the new directions it brought."""

import torch
from torch import Tensor

from rgcore import Column, Matrix, Metric, Pair

from .singular_vectors import (
    eigenpairs,
    leading,
    on_the_long_side,
    precisions,
    resolved_count,
    times_long_vectors,
)

RANK_SHARE = 0.9  # of the update's squared norm
TOP_VECTORS = 10  # of the new matrix, among which intruders are counted
INTRUDER_COSINE = 0.5  # as in Shuttleworth et al. (2024), arXiv 2410.21228
FLAT = 1e-3  # singular values that all lie within this share of each other single out no vectors


class Change(Metric):
    """For update-esd: the rank that holds 90% of it, intruder directions, and the cosine."""

    spectrum = "update-esd"
    tolerates_rounding = True
    columns = (
        Column("rank_90", "rank that holds 90% of the update"),
        Column("intruders", "intruder directions"),
    )

    def of_matrix(self, pair: Pair) -> dict[str, float]:
        columns: dict[str, float] = {"rank_90": _rank_90(pair.update)}
        if pair.before.norm == 0 or pair.after.norm == 0:  # as a LoRA adapter starts
            return columns
        if not _is_flat(pair.before) and not _is_flat(pair.after):
            columns["intruders"] = _intruders(pair.before, pair.after)
        columns["cosine"] = pair.cosine
        return columns


def _rank_90(update: Matrix) -> int:
    """The least rank whose singular values hold 90% of the squared norm."""
    held = update.singular_values.square().cumsum(0)
    return int((held < RANK_SHARE * held[-1]).sum()) + 1


def _is_flat(matrix: Matrix) -> bool:
    squares, _ = matrix.shared(eigenpairs, precisions(matrix)[0])
    sigma = squares.double().clamp(min=0).sqrt() * matrix.norm
    return float(sigma[0] - sigma[-1]) <= max(2 * matrix.resolution, FLAT * float(sigma[0]))


def _intruders(before: Matrix, after: Matrix) -> int:
    """How many of the new top left singular vectors are far from every one of the old."""
    _, new_vectors = after.shared(leading, TOP_VECTORS)
    if after.transposed:  # the outputs are on its long side
        new_vectors = on_the_long_side(after, new_vectors)

    for dtype in precisions(before):
        cosines = _cosines(before, dtype, new_vectors)
        count = int((cosines.abs() < INTRUDER_COSINE).all(0).sum())
        # In float32 the smallest old vectors may be missing, and one of them could be a match.
        if count == 0 or len(cosines) == before.rows:
            break
    return count


def _cosines(matrix: Matrix, dtype: torch.dtype, directions: Tensor) -> Tensor:
    """[the left singular vectors that `dtype` resolves, the directions]"""
    squares, vectors = matrix.shared(eigenpairs, dtype)
    count = resolved_count(matrix, squares)
    short_vectors = vectors[:, :count].double()
    if not matrix.transposed:
        return short_vectors.T @ directions
    # The long vectors are W^T u / sigma. They need not be formed, since (W^T u) . x = u . (W x).
    sigma = squares[:count].double().sqrt() * matrix.norm
    return short_vectors.T @ times_long_vectors(matrix, directions) / sigma[:, None]
