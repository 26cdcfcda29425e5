"""Clauset's fit for whole numbers and for values below an xmax, where alpha has no closed form."""

import numpy as np

from rgcore import Fit

from .alpha_range import AlphaRange
from .clauset import SMALL_BLOCK, best_fit, find_candidates
from .laws import Law


def fit(values: np.ndarray, law: Law, allowed: AlphaRange) -> Fit:
    """Fit the law to ascending, positive values, with a search for each candidate's alpha."""
    candidates = find_candidates(values)
    starts = candidates.starts
    alphas = np.empty(len(starts))
    for first in range(0, len(starts), SMALL_BLOCK):
        block = slice(first, first + SMALL_BLOCK)
        xmins = values[starts[block]]
        alphas[block] = law.likeliest_alpha(xmins, candidates.mean_logs[block])
    return best_fit(values, starts, alphas, _Distances(values, law), allowed)


class _Distances:
    """KS distances, taken at the distinct values, of which even a long list of counts has few."""

    def __init__(self, values: np.ndarray, law: Law) -> None:
        self.law = law
        self.count = len(values)
        # For each distinct value, the indices of its first and its last occurrence.
        self.distinct, self.firsts, ties = np.unique(values, return_index=True, return_counts=True)
        self.lasts = self.firsts + ties - 1

    def __call__(self, starts: np.ndarray, alphas: np.ndarray, probes: int) -> np.ndarray:
        probes = min(probes, len(self.distinct))
        distances = np.empty(len(starts))
        block_size = max(1, SMALL_BLOCK // probes)
        for first in range(0, len(starts), block_size):
            block = slice(first, first + block_size)
            distances[block] = self._largest_gaps(starts[block, None], alphas[block, None], probes)
        return distances

    def _largest_gaps(self, start: np.ndarray, alpha: np.ndarray, probes: int) -> np.ndarray:
        """The largest gap between the law's CDF and each tail's. Both arrays are [tails, 1]."""
        lowest = np.searchsorted(self.firsts, start)  # where xmin is among the distinct values
        xmin = self.distinct[lowest]
        tail_size = self.count - start
        probed = lowest + (len(self.distinct) - lowest) * np.arange(probes) // probes
        x = self.distinct[probed]  # [tails, probes]

        # The data's CDF jumps at tied values, so it is compared on both sides of the jump.
        below = self.law.share_below(x, alpha, xmin)
        before_ties = below - (self.firsts[probed] - start) / tail_size
        if self.law.discrete:
            up_to = self.law.share_below(x + 1, alpha, xmin)
            after_ties = up_to - (self.lasts[probed] + 1 - start) / tail_size
        else:
            after_ties = below - (self.lasts[probed] - start) / tail_size
        gaps = np.maximum(np.abs(before_ties), np.abs(after_ties))
        return np.asarray(gaps.max(1))
