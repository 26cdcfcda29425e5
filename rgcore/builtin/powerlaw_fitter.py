"""The `powerlaw` library as a fitter, with its silent failures turned into statuses."""

import numpy as np

from ..analysis.contracts import Fit
from ..analysis.powerlaw_library import quiet_powerlaw
from .clauset import candidates, outside_range


def fit(values: np.ndarray, alpha_min: float, alpha_max: float) -> Fit:
    alphas = candidates(values)[2]
    if not ((alphas >= alpha_min) & (alphas <= alpha_max)).any():
        return outside_range(len(values), alphas, alpha_min, alpha_max)
    with quiet_powerlaw() as powerlaw:
        ranges = {"alpha": [alpha_min, alpha_max]}
        result = powerlaw.Fit(values, verbose=0, parameter_ranges=ranges)
        law = result.power_law
    if result.noise_flag or not alpha_min <= law.alpha <= alpha_max:
        return Fit("at-bound", len(values), reason="powerlaw found no valid candidate")
    tail = int((values >= law.xmin).sum())
    return Fit("ok", len(values), float(law.alpha), float(law.xmin), float(law.D), tail)
