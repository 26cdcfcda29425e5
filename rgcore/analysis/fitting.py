"""One array of values to the columns of a fit."""

from typing import Any

import attrs
import numpy as np

from ..base.errors import InputError
from ..plugin.analysis import Fit, Fitter
from .laws import Law
from .rows import TRIMMED, fit_columns

MIN_VALUES = 5
MAX_VALUES = 10**7
EQUAL = 1e-12


def usable(values: Any) -> np.ndarray:
    """Ascending float64, without masked values, or the zeros and negatives of no power law."""
    if hasattr(values, "cpu"):  # a tensor, on any device
        values = values.detach().cpu().double()
    if hasattr(values, "compressed"):
        values = values.compressed()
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


@attrs.frozen
class Fitting:
    """A fitter and the extras that were asked of it."""

    fitter: Fitter
    drop_largest: int = 0
    bootstrap: int = 0
    law: Law = attrs.Factory(Law)  # the one that the fitter fits

    def __call__(self, values: np.ndarray) -> Fit:
        return fit_values(values, self.fitter)

    def extras(self, values: np.ndarray, fit: Fit, rng: np.random.Generator) -> dict[str, Any]:
        columns: dict[str, Any] = {}
        if self.drop_largest:
            trimmed = fit_columns(self(values[: -self.drop_largest]))
            columns |= {f"trimmed_{key}": trimmed[key] for key in TRIMMED}
        if self.bootstrap and fit.xmin and fit.n_tail:
            from .likelihood_ratios import likelihood_ratios
            from .uncertainty import goodness_of_fit, intervals

            columns |= intervals(values, self, self.bootstrap, rng)
            columns |= goodness_of_fit(values, fit, self.law, self, self.bootstrap, rng)
            if self.law.is_plain:
                columns |= likelihood_ratios(values[-fit.n_tail :], fit.xmin)
            else:
                columns["lr_refused"] = "likelihood ratios need a continuous law with no xmax"
        return columns
