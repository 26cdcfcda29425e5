"""WeightWatcher's per-layer metrics, from the eigenvalues of weight-esd."""

import functools
import math
from collections.abc import Mapping

import numpy as np

from rgcore import Column, Component, Fit, Matrix, Metric, Pair, choose

TRACY_WIDOM_99 = 2.02  # the 99th percentile of the law of noise's top eigenvalue


class WeightWatcher(Metric):
    """For weight-esd: WeightWatcher's norms, ranks, entropy and ERG gap, and the effective rank."""

    columns = (Column("erg_gap", "ERG gap", level=0), Column("effective_rank", "effective rank"))

    def of_matrix(self, pair: Pair) -> dict[str, float]:
        eigenvalues = _eigenvalues(pair.after)
        rank = pair.after.rank
        rank_loss = len(eigenvalues) - rank
        if rank == 0:
            return {"rank_loss": rank_loss}

        return {
            "rank_loss": rank_loss,
            "log_norm": math.log10(eigenvalues.sum()),
            "log_spectral_norm": math.log10(eigenvalues[0]),
            "stable_rank": float(eigenvalues.sum() / eigenvalues[0]),
            "entropy": _entropy(eigenvalues, rank),
            "effective_rank": _effective_rank(np.sqrt(eigenvalues)),
            "detx_num": _detx_num(eigenvalues),
        }

    def of_fit(
        self, values: np.ndarray, fit: Fit, columns: Mapping[str, float]
    ) -> dict[str, float]:
        assert fit.alpha is not None and fit.n_tail is not None
        largest = values[-1]
        alpha_weighted = fit.alpha * math.log10(largest)
        # The largest value is factored out of the sum, so that the powers cannot overflow.
        relative_powers = (values / largest) ** fit.alpha
        return {
            "alpha_weighted": alpha_weighted,
            "log_alpha_norm": alpha_weighted + math.log10(relative_powers.sum()),
            "erg_gap": columns["detx_num"] - fit.n_tail,
        }


@functools.cache
def _shuffled_weights() -> Component:
    """Chosen once, since `choose` discovers every plugin, which a small inspection would notice."""
    return choose("null", "builtin:shuffled-weights")


class Traps(Metric):
    """For weight-esd: num_traps, mp_softrank and rand_distance, from one seeded shuffle."""

    columns = (Column("num_traps", "traps"),)

    def __init__(self) -> None:
        self._shuffle = _shuffled_weights().build()

    def of_matrix(self, pair: Pair) -> dict[str, float]:
        matrix = pair.after
        # Shuffling the stand-in of a factored matrix would say nothing about the matrix.
        if matrix.norm == 0 or pair.is_factored:
            return {}

        real = _eigenvalues(matrix)
        # The first draw is made only once, for the null's test and for these columns.
        shuffled = _eigenvalues(self._shuffle.draw(pair, 0).after)
        # A shuffle should look like noise. A trap is an eigenvalue of it beyond the edge of noise.
        edge = _noise_edge(matrix) * matrix.norm**2 / (matrix.rows * matrix.columns)
        return {
            "num_traps": int((shuffled > edge).sum()),
            "mp_softrank": float(edge / real[0]),
            "rand_distance": _jensen_shannon(real / real.sum(), shuffled / shuffled.sum()),
        }


def _eigenvalues(matrix: Matrix) -> np.ndarray:
    """The eigenvalues of W W^T, in descending order."""
    return np.square(matrix.singular_values.cpu().double().numpy())


def _entropy(eigenvalues: np.ndarray, rank: int) -> float:
    """The entropy of the eigenvalues' shares, scaled so that equal shares give 1."""
    if rank == 1:
        return 0.0
    shares = eigenvalues[:rank] / eigenvalues.sum()
    return float(-shares @ np.log(shares) / math.log(rank))


def _effective_rank(singular_values: np.ndarray) -> float:
    """The exponential of the entropy of the singular values' shares."""
    shares = singular_values[singular_values > 0] / singular_values.sum()
    return math.exp(-shares @ np.log(shares))


def _detx_num(eigenvalues: np.ndarray) -> int:
    """How many top eigenvalues, scaled to mean 1, it takes for their product to fall below 1."""
    with np.errstate(divide="ignore"):
        log_products = np.cumsum(np.log(eigenvalues / eigenvalues.mean()))
    below_one = np.flatnonzero(log_products[:-1] < 0)
    if len(below_one) == 0:
        return len(eigenvalues)
    return int(below_one[0]) + 1


def _noise_edge(matrix: Matrix) -> float:
    """The level that the top eigenvalue of noise of unit variance passes one time in a hundred."""
    root_m = math.sqrt(matrix.rows)
    root_n = math.sqrt(matrix.columns)
    bulk = root_m + root_n  # the Marchenko-Pastur edge of the singular values
    edge = bulk**2 + TRACY_WIDOM_99 * bulk * (1 / root_m + 1 / root_n) ** (1 / 3)

    # Zeros make the other entries larger, and rows differ in how many of them they get. The edge
    # moves out with that excess kurtosis. Twice the first-order shift covers its scatter too.
    entries = matrix.rows * matrix.columns
    kurtosis = 3 * entries / int(matrix.stored.count_nonzero()) - 3
    return edge + 2 * kurtosis * bulk**2 / (root_m * root_n)


def _jensen_shannon(p: np.ndarray, q: np.ndarray) -> float:
    """The Jensen-Shannon distance between two distributions."""
    middle = (p + q) / 2
    divergence = (_kullback_leibler(p, middle) + _kullback_leibler(q, middle)) / 2
    return math.sqrt(max(0.0, divergence))  # rounding can take it just below zero


def _kullback_leibler(p: np.ndarray, q: np.ndarray) -> float:
    support = p > 0
    return p[support] @ np.log(p[support] / q[support])
