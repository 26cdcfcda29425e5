"""The `powerlaw` library as a fitter, with its silent failures turned into statuses."""

import threading
import warnings

import numpy as np

from rgcore import Fit

from .alpha_range import AlphaRange
from .clauset import find_candidates

_ONE_AT_A_TIME = threading.Lock()  # warning filters belong to the whole process


def fit(values: np.ndarray, allowed: AlphaRange) -> Fit:
    """Fit the continuous law with no xmax. The statuses are those of the fitter `clauset`."""
    alphas = find_candidates(values).continuous_alphas()
    if len(alphas) == 0:
        return Fit("degenerate", len(values), reason="there are only two distinct values")

    # The library caps alpha at 3 unless it is given a range. This one holds every candidate.
    ceiling = 2 * float(alphas.max())
    best = _library_fit(values, 1, ceiling)
    if best is None:
        return Fit("degenerate", len(values), reason="powerlaw found no valid candidate")
    if not allowed.excludes(best):
        return best

    best_in_range = None
    if allowed.contains(alphas).any():
        best_in_range = _library_fit(values, allowed.low or 1, allowed.high or ceiling)
    return allowed.at_bound(best, best_in_range)


def _library_fit(values: np.ndarray, low: float, high: float) -> Fit | None:
    """The library's best fit with an alpha from `low` to `high`, or None if it found none."""
    with _ONE_AT_A_TIME, warnings.catch_warnings(), np.errstate(all="ignore"):
        import powerlaw

        warnings.simplefilter("ignore")  # it warns twice for every candidate
        result = powerlaw.Fit(values, verbose=0, parameter_ranges={"alpha": [low, high]})
        law = result.power_law

    if result.noise_flag or not low <= law.alpha <= high:
        return None
    n_tail = int((values >= law.xmin).sum())
    return Fit("ok", len(values), float(law.alpha), float(law.xmin), float(law.D), n_tail)
