"""The linear map from one weight matrix to the next. Part of the plugin API.

A flow is I + E with a tiny E. Everything here works on E itself, so no digits are lost to the 1.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .contracts.analysis import Column, Spectrum, Unavailable
from .kernels.matrices import Matrix, Pair
from .kernels.products import add_lower_gram
from .kernels.singular import GRAM_FLOOR

__all__ = [
    "GRAM_FLOOR",
    "IDENTITY_MODE",
    "Flow",
    "LogDeviation",
    "divide",
    "in_row_basis",
    "log_deviation",
    "log_squares_near_identity",
    "rank_problem",
    "rank_problem_after",
    "relative_log_squares",
    "resolvable",
]
IDENTITY_MODE = 1e-12  # a mode whose abs(log sigma^2) is below this has not moved
FULL_RANK_RTOL = 1e-10


class Flow(Spectrum):
    """A spectrum of the step from `pair.before` to `pair.after`."""

    def __init__(self, lag: int | str = 1) -> None:
        self.lag = lag  # as in `Spectrum`

    def describe(self, pair: Pair) -> dict[str, float]:
        """The condition numbers of both matrices."""
        return {"condition_before": pair.before.condition, "condition_after": pair.after.condition}


class LogDeviation(Flow):
    """A flow whose values are abs(log sigma^2), which for a square matrix have a known law.

    To first order they are abs(eig(E + E^T)) with E = D W0^-1. For a generic update D, that is
    half-Cauchy with the scale 2 ||D|| / ||W0||, and its tail has alpha = 2.
    """

    columns = (Column("cauchy_distance", "KS distance to the half-Cauchy law"),)  # as in `Spectrum`

    def describe(self, pair: Pair) -> dict[str, float]:
        """For a square matrix, also the distance to that law."""
        values = self._if_square(pair)
        if len(values) == 0:
            return super().describe(pair)
        shares = torch.atan(values.sort().values / _cauchy_scale(pair)) * (2 / math.pi)
        distance = float((shares - _quantiles(values)).abs().max()) + 0.5 / len(values)
        return super().describe(pair) | {"cauchy_distance": distance}

    def predictions(self, pair: Pair) -> dict[str, Any]:
        """That law's quantiles, for a square matrix."""
        values = self._if_square(pair)
        if len(values) == 0:
            return {}
        return {"half-Cauchy": _cauchy_scale(pair) * torch.tan(_quantiles(values) * (math.pi / 2))}

    def _if_square(self, pair: Pair) -> Tensor:
        values = self.compute(pair) if pair.before.rows == pair.before.columns else None
        return values if isinstance(values, Tensor) else torch.empty(0)


def _cauchy_scale(pair: Pair) -> float:
    return 2 * pair.update.norm / pair.before.norm


def _quantiles(values: Tensor) -> Tensor:
    """The middles of as many equal shares as there are values."""
    return (torch.arange(len(values), dtype=values.dtype, device=values.device) + 0.5) / len(values)


def rank_problem(matrix: Matrix) -> Unavailable | None:
    """For flows that need full rank: why this matrix will not do."""
    rank = matrix.modes_above(FULL_RANK_RTOL)
    if rank == matrix.rows or _is_short_by_chance(matrix, matrix.rows - rank):
        return None
    return Unavailable("rank-deficient", f"the matrix has rank {rank} of {matrix.rows}")


def _is_short_by_chance(matrix: Matrix, lost: int) -> bool:
    """Whether so few modes below the stored resolution are what any such matrix has.

    A square matrix's singular values reach evenly down to zero, so in 16 bits some are under it.
    Each further column lifts them, so a wide matrix has none.
    """
    if not matrix.is_coarse or lost > matrix.rows / 10:
        return False
    expected = matrix.rows / 2 * matrix.resolution / float(matrix.singular_values.median())
    largest, smallest = matrix.extremes
    excess = matrix.columns - matrix.rows
    return lost + excess <= 4 * expected + 2 and smallest > FULL_RANK_RTOL * largest


def resolvable(pair: Pair, log_squares: Tensor) -> Tensor:
    """Of ascending values, those that do not rest on a mode below the stored resolution.

    Such a mode of the earlier matrix gives the greatest stretch, and of the later one the least.
    """
    if not (pair.before.is_coarse or pair.after.is_coarse):
        return log_squares
    lost_before = pair.before.rows - pair.before.rank
    lost_after = pair.after.rows - pair.after.rank
    return log_squares[lost_after : len(log_squares) - lost_before]


def rank_problem_after(pair: Pair, log_squares: Tensor) -> Unavailable | None:
    """The same for `pair.after`. The flow bounds its singular values, which mostly settles it."""
    largest, smallest = pair.before.extremes
    stretch = (log_squares / 2).exp()  # the flow's singular values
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
    # (I + E)(I + E)^T - I = E + E^T + E E^T, whose eigenvalues are sigma^2 - 1.
    shifts = torch.linalg.eigvalsh(add_lower_gram(e + e.T, e))
    if shifts[-1] < 1e4 and 1 + shifts[0] > GRAM_FLOOR * 10 * max(1.0, float(shifts[-1])):
        return shifts.log1p()
    # Far from the identity, squaring loses the small modes, so it takes an SVD.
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
    """abs(log sigma^2) of the modes that moved and can be resolved."""
    deviation = moved(pair, resolvable(pair, log_squares.sort().values)).abs()
    return deviation[deviation > IDENTITY_MODE]
