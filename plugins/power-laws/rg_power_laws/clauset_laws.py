"""Clauset's fit for whole numbers and for values below an xmax, where alpha has no closed form."""

import numpy as np

from rgcore import Fit

from .clauset import BLOCK, best_fit, candidates
from .laws import Law


def fit(
    values: np.ndarray, law: Law, alpha_min: float | None = None, alpha_max: float | None = None
) -> Fit:
    _, starts, mean_logs = candidates(values)
    alphas = np.empty(len(starts))
    for first in range(0, len(starts), BLOCK // 8):
        block = slice(first, first + BLOCK // 8)
        alphas[block] = law.likeliest_alpha(values[starts[block]], mean_logs[block])
    return best_fit(values, starts, alphas, _Distances(values, law), alpha_min, alpha_max)


class _Distances:
    """KS distances, taken at the distinct values: counts have few, however many they are."""

    def __init__(self, values: np.ndarray, law: Law) -> None:
        self.law, self.count = law, len(values)
        self.distinct, self.firsts, ties = np.unique(values, return_index=True, return_counts=True)
        self.lasts = self.firsts + ties - 1

    def __call__(self, starts: np.ndarray, alphas: np.ndarray, probes: int) -> np.ndarray:
        probes = min(probes, len(self.distinct))
        out = np.empty(len(starts))
        rows = max(1, BLOCK // 8 // probes)
        for first in range(0, len(starts), rows):
            block = slice(first, first + rows)
            out[block] = self._largest_gaps(starts[block, None], alphas[block, None], probes)
        return out

    def _largest_gaps(self, start: np.ndarray, alpha: np.ndarray, probes: int) -> np.ndarray:
        lowest = np.searchsorted(self.firsts, start)
        at = lowest + (len(self.distinct) - lowest) * np.arange(probes) // probes
        x, xmin, size = self.distinct[at], self.distinct[lowest], self.count - start
        below = self.law.share_below(x, alpha, xmin)  # [candidates, probes]
        before_ties = below - (self.firsts[at] - start) / size
        if self.law.discrete:
            up_to = self.law.share_below(x + 1, alpha, xmin)
            after_ties = up_to - (self.lasts[at] + 1 - start) / size
        else:
            after_ties = below - (self.lasts[at] - start) / size
        return np.asarray(np.maximum(np.abs(before_ties), np.abs(after_ties)).max(1))
