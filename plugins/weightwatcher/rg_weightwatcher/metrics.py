"""WeightWatcher's per-layer metrics, from the eigenvalues of weight-esd."""

import math
from collections.abc import Mapping

import numpy as np

from rgcore import Column, Fit, Matrix, Metric, Null, Pair

TRACY_WIDOM_99 = 2.02


def _eigenvalues(matrix: Matrix) -> np.ndarray:
    """Descending."""
    return np.square(matrix.singular_values.cpu().double().numpy())


class WeightWatcher(Metric):
    """The columns that need no shuffle."""

    columns = (Column("erg_gap", "ERG gap", level=0), Column("effective_rank", "effective rank"))

    def of_matrix(self, pair: Pair) -> dict[str, float]:
        values, rank = _eigenvalues(pair.after), pair.after.rank
        columns: dict[str, float] = {"rank_loss": len(values) - rank}
        if rank == 0:
            return columns
        shares = values[:rank] / values.sum()
        with np.errstate(divide="ignore"):
            below_one = np.flatnonzero(np.cumsum(np.log(values / values.mean()))[:-1] < 0)
        return columns | {
            "log_norm": math.log10(values.sum()),
            "log_spectral_norm": math.log10(values[0]),
            "stable_rank": float(values.sum() / values[0]),
            "entropy": float(-shares @ np.log(shares) / math.log(rank)) if rank > 1 else 0.0,
            "effective_rank": _effective_rank(np.sqrt(values)),
            "detx_num": int(below_one[0]) + 1 if len(below_one) else len(values),
        }

    def of_fit(
        self, values: np.ndarray, fit: Fit, columns: Mapping[str, float]
    ) -> dict[str, float]:
        assert fit.alpha is not None and fit.n_tail is not None
        weighted = fit.alpha * math.log10(values[-1])
        return {
            "alpha_weighted": weighted,
            "log_alpha_norm": weighted + math.log10(((values / values[-1]) ** fit.alpha).sum()),
            "erg_gap": columns["detx_num"] - fit.n_tail,
        }


class Traps(Metric):
    """The columns that compare the matrix with a shuffle of it."""

    columns = (Column("num_traps", "traps"),)

    def __init__(self, shuffle: Null) -> None:
        self._shuffle = shuffle  # its first draw is made once, for the null's test and for this

    def of_matrix(self, pair: Pair) -> dict[str, float]:
        matrix = pair.after
        if matrix.norm == 0:
            return {}
        real, shuffled = _eigenvalues(matrix), _eigenvalues(self._shuffle.draw(pair, 0).after)
        edge = _noise_edge(matrix) * matrix.norm**2 / (matrix.rows * matrix.columns)
        return {
            "num_traps": int((shuffled > edge).sum()),
            "mp_softrank": float(edge / real[0]),
            "rand_distance": _jensen_shannon(real / real.sum(), shuffled / shuffled.sum()),
        }


def _noise_edge(matrix: Matrix) -> float:
    """What the top eigenvalue of noise of unit variance passes one time in a hundred."""
    root_m, root_n = math.sqrt(matrix.rows), math.sqrt(matrix.columns)
    bulk = root_m + root_n
    edge = bulk**2 + TRACY_WIDOM_99 * bulk * (1 / root_m + 1 / root_n) ** (1 / 3)
    # Zeros make the other entries larger, and rows differ in how many of them they get. The edge
    # moves out with that excess kurtosis. Twice the first-order shift covers its scatter too.
    entries = matrix.rows * matrix.columns
    kurtosis = 3 * entries / int(matrix.stored.count_nonzero()) - 3
    return edge + 2 * kurtosis * bulk**2 / (root_m * root_n)


def _effective_rank(singular_values: np.ndarray) -> float:
    shares = singular_values[singular_values > 0] / singular_values.sum()
    return math.exp(-shares @ np.log(shares))


def _jensen_shannon(p: np.ndarray, q: np.ndarray) -> float:
    middle = (p + q) / 2
    divergence = sum(x[x > 0] @ np.log(x[x > 0] / middle[x > 0]) for x in (p, q)) / 2
    return math.sqrt(max(0.0, divergence))
