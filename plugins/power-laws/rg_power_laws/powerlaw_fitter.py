"""The `powerlaw` library as a fitter, with its silent failures turned into statuses."""

import threading
import warnings

import numpy as np

from rgcore import Fit

from .clauset import at_bound, binds, candidates, in_range

_ONE_AT_A_TIME = threading.Lock()  # warning filters belong to the whole process


def fit(values: np.ndarray, alpha_min: float | None, alpha_max: float | None) -> Fit:
    alphas = 1 + 1 / candidates(values)[2]
    if len(alphas) == 0:
        return Fit("degenerate", len(values), reason="there are only two distinct values")
    # The library caps alpha at 3 unless it is given a range. This one holds every candidate.
    ceiling = 2 * float(alphas.max())
    free = _library_fit(values, 1, ceiling)
    if free is None:
        return Fit("degenerate", len(values), reason="powerlaw found no valid candidate")
    if not binds(free, alpha_min, alpha_max):
        return free
    kept = None
    if in_range(alphas, alpha_min, alpha_max).any():
        kept = _library_fit(values, alpha_min or 1, alpha_max or ceiling)
    return at_bound(free, kept, alpha_min, alpha_max)


def _library_fit(values: np.ndarray, low: float, high: float) -> Fit | None:
    with _ONE_AT_A_TIME, warnings.catch_warnings(), np.errstate(all="ignore"):
        import powerlaw

        warnings.simplefilter("ignore")  # it warns twice for every candidate
        result = powerlaw.Fit(values, verbose=0, parameter_ranges={"alpha": [low, high]})
        law = result.power_law
    if result.noise_flag or not low <= law.alpha <= high:
        return None
    tail = int((values >= law.xmin).sum())
    return Fit("ok", len(values), float(law.alpha), float(law.xmin), float(law.D), tail)
