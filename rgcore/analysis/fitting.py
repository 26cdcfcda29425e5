"""One array of values to the columns of a fit."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ..base.console import Row
from ..base.errors import InputError, PluginError
from ..contracts.analysis import Fit, Fitter, LawFitter
from ..plugin.registry import installed_default
from ..spec.sections import Analysis
from ..spec.structure import choose
from .rows import BOOTSTRAP, TRIMMED, fit_columns

MIN_VALUES = 5
MAX_VALUES = 10**7
EQUAL = 1e-12  # values within this share of each other count as the same
OUTLIER_COUNTS = range(2, 10)  # what drop_largest = "auto" tries, in this order


def usable(values: Any) -> np.ndarray:
    """Ascending float64, without masked values, or the zeros and negatives of no power law."""
    if hasattr(values, "cpu"):  # a tensor, on any device
        values = values.detach().cpu().double()
    if hasattr(values, "compressed"):
        values = values.compressed()
    array = np.sort(np.asarray(values, dtype=np.float64), axis=None)
    return array[(array > 0) | ~np.isfinite(array)]


def unfittable(values: np.ndarray) -> Fit | None:
    """Screens `usable` values, so that no fitter has to."""
    count = len(values)
    if count > MAX_VALUES:
        raise InputError(f"{count:,} values are more than a fit takes ({MAX_VALUES:,}).")
    if not np.isfinite(values).all():
        return Fit("non-finite", count, reason="some values are NaN or infinite")
    if count < MIN_VALUES:
        return Fit("few-values", count, reason=f"{count} positive values; a fit needs {MIN_VALUES}")
    if values[-1] - values[0] <= EQUAL * values[-1]:
        return Fit("degenerate", count, reason="all values are equal")
    return None


def law_fitter(fitter: Fitter) -> LawFitter:
    """That fitter, or the default one to answer for a plain one."""
    if isinstance(fitter, LawFitter):
        return fitter
    default = installed_default("analysis.fitter")
    return choose("fitter", f"builtin:{default}").build()


class Fitting:
    """A fitter, and the extras that the settings ask of it. `call` runs its code."""

    def __init__(
        self, fitter: Fitter, settings: Analysis, call: Callable[..., Any] = operator.call
    ) -> None:
        self._fitter = fitter
        self._settings = settings
        self._call = call
        self._uncertainty = law_fitter(fitter).uncertainty if settings.bootstrap else None

    def __call__(self, values: np.ndarray) -> Fit:
        return unfittable(values) or self._call(self._fitter, values)

    def extras(self, values: np.ndarray, fit: Fit, rng: np.random.Generator) -> Row:
        """The columns of the trimmed fit and of the bootstrap, if the settings ask for them."""
        columns: Row = {}
        if self._settings.drop_largest:
            columns |= self._trimmed(values, fit)
        if self._uncertainty and fit.xmin and fit.n_tail:
            found = self._call(self._uncertainty, values, fit, self, self._settings.bootstrap, rng)
            unknown = found.keys() - BOOTSTRAP
            if unknown:
                raise PluginError(f'The fitter gave "{min(unknown)}", no column of the bootstrap.')
            columns |= found
        return columns

    def _trimmed(self, values: np.ndarray, fit: Fit) -> Row:
        """The columns of the fit without the largest values."""
        asked = self._settings.drop_largest
        count = self._outliers(values, fit) if asked == "auto" else min(asked, len(values))
        trimmed = fit_columns(self(values[:-count]) if count else fit)
        return {f"trimmed_{key}": trimmed[key] for key in TRIMMED} | {"n_trimmed": count}

    def _outliers(self, values: np.ndarray, fit: Fit) -> int:
        """The fewest top values whose loss lowers alpha by more than 1, or else 0.

        The search ends once alpha is down to 2. This is WeightWatcher's `clip_xmax`.
        """
        if fit.alpha is None:
            return 0
        for count in OUTLIER_COUNTS:
            alpha = self(values[:-count]).alpha
            if alpha is not None and alpha + 1 < fit.alpha:
                return count
            if alpha is not None and alpha <= 2:
                break
        return 0
