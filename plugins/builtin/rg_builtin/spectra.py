"""Spectra of weights, updates, gradients and relative flows."""

import torch
from torch import Tensor

from rgcore import Column, Lag, Matrix, Pair, Spectrum, Unavailable, kernels
from rgcore.flows import (
    Flow,
    LogDeviation,
    log_deviation,
    rank_problem,
    rank_problem_after,
    relative_log_squares,
    resolvable,
)

PINV_RTOL = 1e-6  # the pseudo-inverse drops modes below this share of the largest
FLAT = 2e-5  # float32 routines make a matrix orthogonal only to about this
SIZES = (
    Column("norm"),
    Column("spectral_norm", "spectral norm"),
    Column("stable_rank", "stable rank"),
)
TAIL_EXCESS = Column("tail_excess", "tail excess", level=0)


def _squares(matrix: Matrix, rank: int) -> Tensor | Unavailable:
    """The top `rank` squared singular values, unless the spectrum has no shape to fit."""
    sigma = matrix.singular_values
    if sigma[0] == 0:
        return Unavailable("degenerate", "every entry is zero")
    rounding = max(2 * matrix.resolution, FLAT * sigma[0])
    if len(sigma) > 1 and sigma[0] - sigma[-1] <= rounding:
        return Unavailable("degenerate", "the singular values are equal, up to rounding")
    return sigma[:rank] ** 2


def _sizes(matrix: Matrix) -> dict[str, float]:
    """The columns of SIZES. A matrix of zeros has no stable rank."""
    spectral_norm = float(matrix.singular_values[0])
    sizes = {"norm": matrix.norm, "spectral_norm": spectral_norm}
    if spectral_norm > 0:
        # To the last digit as the metric "weightwatcher" has it, whose value replaces this one.
        squares = matrix.singular_values.cpu().double().numpy() ** 2
        sizes["stable_rank"] = float(squares.sum() / squares[0])
    return sizes


class WeightEsd(Spectrum):
    """Squared singular values of the weights, with no 1/N."""

    columns = (TAIL_EXCESS, *SIZES)

    def describe(self, pair: Pair) -> dict[str, float]:
        columns = _sizes(pair.after)
        # The entries of a stand-in for factors depend on its basis, so its windows mean nothing.
        if not pair.is_factored:
            excess = kernels.tail_excess(pair.after.stored, pair.seed, pair.name)
            if excess is not None:
                columns |= excess.columns()
        return columns

    def compute(self, pair: Pair) -> Tensor | Unavailable:
        # The modes below the stored resolution are left out.
        return _squares(pair.after, pair.after.rank)


class UpdateEsd(Spectrum):
    """sigma(W1 - W0)^2, without the modes that rounding could give."""

    singular_values_only = True
    columns = SIZES

    def __init__(self, lag: Lag = 1) -> None:
        self.lag = lag

    def compute(self, pair: Pair) -> Tensor | Unavailable:
        return _squares(pair.update, pair.update_rank())

    def describe(self, pair: Pair) -> dict[str, float]:
        return _sizes(pair.update)


class GradientEsd(Spectrum):
    """Squared singular values of the clipped gradient."""

    needs_gradient = True
    columns = SIZES

    def compute(self, pair: Pair) -> Tensor | Unavailable:
        return _squares(pair.gradient, pair.gradient.rank)

    def describe(self, pair: Pair) -> dict[str, float]:
        return _sizes(pair.gradient)


def _log_squares(pair: Pair) -> Tensor:
    """log sigma(J)^2, without the zeros that the pseudo-inverse's cut-off puts into J."""
    before = pair.before
    modes = before.modes_above(PINV_RTOL)
    if modes == before.rows or (before.is_coarse and not rank_problem(before)):
        return pair.shared(relative_log_squares)

    # With W0 = U S V^T, J = W1 V S^-1 U^T. The last factor changes no singular value.
    _, sigma, vh = torch.linalg.svd(before.values, full_matrices=False)
    flow = pair.after.values @ vh[:modes].T / sigma[:modes]  # [rows, modes]
    return 2 * torch.linalg.svdvals(flow).log()


class RelativeFlow(Flow):
    """sigma(W1 pinv(W0))^2."""

    def compute(self, pair: Pair) -> Tensor | Unavailable:
        if pair.before.modes_above(PINV_RTOL) == 0:
            return Unavailable("rank-deficient", "the earlier matrix is zero")
        squares = pair.shared(_log_squares).exp()
        if rank_problem_after(pair, squares.log()):  # the modes that collapsed are only rounding
            return squares.sort(descending=True).values[: pair.after.rank]
        return resolvable(pair, squares) if len(squares) == pair.before.rows else squares


class LogFlow(LogDeviation):
    """abs(log) of the relative flow, for the modes that moved."""

    def compute(self, pair: Pair) -> Tensor | Unavailable:
        problem = rank_problem(pair.before)
        if problem:
            return problem
        logs = pair.shared(_log_squares)
        return rank_problem_after(pair, logs) or log_deviation(pair, logs)
