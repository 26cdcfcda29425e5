"""The linear map from one weight matrix to the next. Part of the plugin API.

A flow is I + E with a tiny E. Everything here works on E itself, so no digits are lost to the 1.
"""

import torch
from torch import Tensor

from .kernels.matrices import Matrix, Pair
from .kernels.products import add_lower_gram
from .kernels.singular import GRAM_FLOOR
from .plugin.analysis import Spectrum, Unavailable

__all__ = [
    "GRAM_FLOOR",
    "IDENTITY_MODE",
    "Flow",
    "divide",
    "in_row_basis",
    "log_deviation",
    "log_squares_near_identity",
    "rank_problem",
    "rank_problem_after",
    "relative_log_squares",
]
IDENTITY_MODE = 1e-12
FULL_RANK_RTOL = 1e-10


class Flow(Spectrum):
    """A spectrum of the step from `pair.before` to `pair.after`."""

    def __init__(self, lag: int | str = 1) -> None:
        self.lag = "start" if isinstance(lag, str) else lag

    def describe(self, pair: Pair) -> dict[str, float]:
        return {"condition_before": pair.before.condition, "condition_after": pair.after.condition}


def rank_problem(matrix: Matrix) -> Unavailable | None:
    """For flows that need full rank: why this matrix will not do."""
    rank = matrix.modes_above(FULL_RANK_RTOL)
    if rank == matrix.rows:
        return None
    return Unavailable("rank-deficient", f"the matrix has rank {rank} of {matrix.rows}")


def rank_problem_after(pair: Pair, log_squares: Tensor) -> Unavailable | None:
    """The same for `pair.after`. The flow bounds its singular values, which mostly settles it."""
    (largest, smallest), stretch = pair.before.extremes, (log_squares / 2).exp()
    floor = max(pair.after.resolution, FULL_RANK_RTOL * largest * float(stretch.max()))
    return None if smallest * stretch.min() > floor else rank_problem(pair.after)


def divide(change: Tensor, lower: Tensor) -> Tensor:
    """change @ L^-1, for a lower triangular L."""
    return torch.linalg.solve_triangular(lower, change, upper=False, left=False)


def _row_basis(matrix: Matrix) -> tuple[Tensor, Tensor, Tensor]:
    """L of matrix = [L 0] Q^T, and Q as Householder reflectors with their scales."""
    reflectors, scales = torch.geqrf(matrix.values.T)
    return reflectors[: matrix.rows].T.tril(), reflectors, scales


def in_row_basis(pair: Pair) -> tuple[Tensor, Tensor, Tensor]:
    """(L, A, C) such that before = [L 0] and update = [A C] in one orthonormal basis.

    L is lower triangular. Call it as `pair.shared(in_row_basis)`.
    """
    lower, reflectors, scales = pair.before.shared(_row_basis)
    turned = torch.ormqr(reflectors, scales, pair.update.values.T, transpose=True).T
    return lower, turned[:, : len(lower)], turned[:, len(lower) :]


def log_squares_near_identity(e: Tensor) -> Tensor:
    """log sigma(I + E)^2, ascending."""
    shifts = torch.linalg.eigvalsh(add_lower_gram(e + e.T, e))
    if shifts[-1] < 1e4 and 1 + shifts[0] > GRAM_FLOOR * 10 * max(1.0, float(shifts[-1])):
        return shifts.log1p()
    flow = e + torch.eye(len(e), dtype=e.dtype, device=e.device)
    return 2 * torch.linalg.svdvals(flow).flip(0).log()


def _inverse(matrix: Matrix) -> Tensor:
    return torch.linalg.inv_ex(matrix.values).inverse


def relative_log_squares(pair: Pair) -> Tensor:
    """log sigma(after pinv(before))^2 for a `before` of full rank. Call it through `shared`."""
    if pair.before.rows == pair.before.columns:
        e = pair.update.values @ pair.before.shared(_inverse)
    else:
        lower, inside, _ = pair.shared(in_row_basis)
        e = divide(inside, lower)
    return log_squares_near_identity(e)


def moved(pair: Pair, log_squares: Tensor) -> Tensor:
    """The modes that the update moved. One of rank r moves at most 2r; the rest is rounding."""
    count = 2 * pair.update_rank(at_most=(len(log_squares) + 1) // 2)
    return log_squares[log_squares.abs().argsort(descending=True)[:count]]


def log_deviation(pair: Pair, log_squares: Tensor) -> Tensor:
    deviation = moved(pair, log_squares).abs()
    return deviation[deviation > IDENTITY_MODE]
