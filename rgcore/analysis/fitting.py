"""One array of values to the columns of a fit."""

from typing import Any

import attrs
import numpy as np

from ..errors import InputError
from .contracts import Fit, Fitter

MIN_VALUES = 5
MAX_VALUES = 10**7
EQUAL = 1e-12


def usable(values: Any) -> np.ndarray:
    """Ascending float64, without the zeros and negatives that no power law holds."""
    array = np.sort(np.asarray(values, dtype=np.float64), axis=None)
    return array[(array > 0) | ~np.isfinite(array)]


def fit_values(values: np.ndarray, fitter: Fitter) -> Fit:
    """Screen `usable` values, so that no fitter has to."""
    count = len(values)
    if count > MAX_VALUES:
        raise InputError(f"{count:,} values are more than a fit takes ({MAX_VALUES:,}).")
    if not np.isfinite(values).all():
        return Fit("non-finite", count, reason="some values are NaN or infinite")
    if count < MIN_VALUES:
        return Fit("few-values", count, reason=f"{count} positive values; a fit needs {MIN_VALUES}")
    if values[-1] - values[0] <= EQUAL * values[-1]:
        return Fit("degenerate", count, reason="all values are equal")
    return fitter(values)


def fit_columns(fit: Fit) -> dict[str, Any]:
    return {
        "status": fit.status,
        "alpha": fit.alpha,
        "xmin": fit.xmin,
        "ks": fit.ks,
        "n_tail": fit.n_tail,
        "n_values": fit.n_values,
        "tail_fraction": fit.n_tail / fit.n_values if fit.n_tail else None,
        "reason": fit.reason,
    }


@attrs.frozen
class Fitting:
    """A fitter and the extras that were asked of it."""

    fitter: Fitter
    drop_largest: int = 0
    bootstrap: int = 0

    def __call__(self, values: np.ndarray) -> Fit:
        return fit_values(values, self.fitter)

    def extras(self, values: np.ndarray, fit: Fit, rng: np.random.Generator) -> dict[str, Any]:
        columns: dict[str, Any] = {}
        if self.drop_largest:
            trimmed = fit_columns(self(values[: -self.drop_largest]))
            keys = ("status", "alpha", "xmin", "ks", "n_tail")
            columns |= {f"trimmed_{key}": trimmed[key] for key in keys}
        if self.bootstrap and fit.status == "ok":
            from . import uncertainty

            columns |= uncertainty.intervals(values, self, self.bootstrap, rng)
            columns |= uncertainty.goodness_of_fit(values, fit, self, self.bootstrap, rng)
            columns |= uncertainty.likelihood_ratios(values, fit)
        return columns
