"""A power-law fit of any array."""

import functools
import math
import numbers
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from ..base.errors import InputError
from ..contracts.analysis import Fitter, LawFitter
from ..plugin.registry import Registry, installed_default
from ..spec.keywords import analysis_spec
from ..spec.sections import Analysis
from .arrays import real_numbers
from .fitting import Fitting, law_fitter, unfittable, usable
from .rows import fit_columns


def _checked(fitter: Any, bootstrap: int, drop_largest: int | str, seed: int) -> Analysis:
    analysis = {"fitter": fitter, "bootstrap": bootstrap, "drop_largest": drop_largest}
    return analysis_spec(analysis, seed, Registry.discover()).analysis


_checked_once = functools.lru_cache(_checked)


def fit(
    values: ArrayLike,
    *,
    fitter: str | dict[str, Any] | None = None,
    xmax: float | None = None,
    discrete: bool | None = None,
    bootstrap: int = 0,
    drop_largest: int | Literal["auto"] = 0,
    seed: int = 1337,
) -> dict[str, Any]:
    """The columns of fits.csv for one array, and which `law` was fitted.

    Masked and missing values are left out. So are zeros, negatives and values above `xmax`, where
    the law then ends; those are counted. Whole numbers get the discrete law where that matters,
    unless `discrete` decides. With `bootstrap` resamples come intervals, the goodness of fit and,
    for a continuous law with no `xmax`, likelihood ratios.
    """
    settings = _settings(fitter, bootstrap, drop_largest, seed)
    limit = _upper_limit(xmax)
    array = real_numbers(values)
    kept = usable(array)
    counts: dict[str, Any] = {"n_not_positive": array.size - len(kept)}
    if xmax is not None:
        counts |= {"xmax": limit, "n_above_xmax": int((kept > limit).sum())}
        kept = kept[~(kept > limit)]  # which keeps NaN, for the status to report

    built = settings.fitter.build()
    discrete = _is_discrete(built, kept, limit, discrete)
    fitting = Fitting(_for_law(built, settings.fitter.label, discrete, limit), settings)
    result = fitting(kept)
    extras = fitting.extras(kept, result, np.random.default_rng(seed))
    name = "discrete" if discrete else "continuous"
    return fit_columns(result) | {"law": name} | counts | extras


def _settings(fitter: Any, *given: Any) -> Analysis:
    """The checked options. The `given` ones are those of `_checked`, and may be numpy's."""
    options = [number.item() if isinstance(number, np.integer) else number for number in given]
    default = installed_default("analysis.fitter")
    if fitter is None:
        fitter = default
    # Finding the plugins takes 30 times as long as a fit. Any other fitter may be reloaded.
    if fitter == default and all(type(option) in (int, str) for option in options):
        return _checked_once(fitter, *options)
    return _checked(fitter, *options)


def _upper_limit(xmax: object) -> float:
    if xmax is None:
        return math.inf
    if (
        isinstance(xmax, bool)
        or not isinstance(xmax, numbers.Real)
        or not 0 < float(xmax) < math.inf
    ):
        raise InputError(f"xmax must be a finite number above 0, not {xmax!r}.")
    return float(xmax)


def _is_discrete(fitter: Fitter, values: np.ndarray, xmax: float, choice: object) -> bool:
    """The user's choice or, if there is none, whether whole numbers need the discrete law."""
    fractions = values[values > np.floor(values)]
    if choice is None:
        whole = len(fractions) == 0 and unfittable(values) is None
        return whole and law_fitter(fitter).needs_discrete(values, xmax)
    if not isinstance(choice, bool | np.bool_):
        raise InputError(f"discrete must be True, False or None, not {choice!r}.")
    if choice and len(fractions):
        raise InputError(f"A discrete fit takes whole numbers, not {fractions[0]}.")
    return bool(choice)


def _for_law(fitter: Fitter, label: str, discrete: bool, xmax: float) -> Fitter:
    """The fitter for that law. A plain fitter has only the continuous law with no upper end."""
    if not discrete and xmax == math.inf:
        return fitter
    if isinstance(fitter, LawFitter):
        return fitter.for_law(discrete, xmax)
    default = installed_default("analysis.fitter")
    if xmax < math.inf:
        raise InputError(f'The fitter "{label}" cannot take an xmax. "{default}" can.')
    raise InputError(
        f'These whole numbers need a discrete fit, which "{default}" has and "{label}" '
        "lacks. --continuous, or discrete=False, fits them as if they were not whole."
    )
