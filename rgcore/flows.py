"""The linear map from one weight matrix to the next. Part of the plugin API.

A flow is I + E with a tiny E. Everything here works on E itself, so no digits are lost to the 1.
"""

import torch
from torch import Tensor

from .kernels.lapack import Lq, Lu, Tridiagonal, divide, lower_gram
from .kernels.matrices import GRAM_FLOOR, Matrix, Pair
from .plugin.analysis import Spectrum, Unavailable

__all__ = [
    "GRAM_FLOOR",
    "IDENTITY_MODE",
    "Flow",
    "Lu",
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


def _lq(matrix: Matrix) -> Lq:
    return Lq(matrix.values)


def in_row_basis(pair: Pair) -> tuple[Tensor, Tensor, Tensor]:
    """(L, A, C) such that before = [L 0] and update = [A C] in one orthonormal basis.

    L is lower triangular. Call it as `pair.shared(in_row_basis)`.
    """
    basis, rows = pair.before.shared(_lq), pair.before.rows
    turned = basis.turn(pair.update.values)
    return basis.lower, turned[:, :rows], turned[:, rows:]


def log_squares_near_identity(e: Tensor) -> Tensor:
    """log sigma(I + E)^2, ascending."""
    shifts = Tridiagonal(lower_gram(e, plus=e + e.T)).eigenvalues()
    if shifts[-1] < 1e4 and 1 + shifts[0] > GRAM_FLOOR * 10 * max(1.0, float(shifts[-1])):
        return shifts.log1p()
    flow = e + torch.eye(len(e), dtype=e.dtype)
    return 2 * torch.linalg.svdvals(flow).flip(0).log()


def _lu(matrix: Matrix) -> Lu:
    return Lu(matrix.values)


def relative_log_squares(pair: Pair) -> Tensor:
    """log sigma(after pinv(before))^2 for a `before` of full rank. Call it through `shared`."""
    if pair.before.rows == pair.before.columns:
        e = pair.before.shared(_lu).divide(pair.update.values)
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
