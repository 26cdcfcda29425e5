"""A power-law fit of any array."""

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..base.errors import InputError
from ..builtin import clauset, clauset_laws
from ..builtin.analysis_configs import Clauset
from ..plugin.analysis import Fitter
from ..plugin.options import Component
from ..plugin.registry import Registry
from ..spec.keywords import analysis_spec
from ..spec.sections import Analysis
from .arrays import real_numbers
from .fitting import Fitting, fit_values, usable
from .laws import Law
from .rows import fit_columns

# Whole numbers pass as continuous if no step of 1 holds more than this share of the fitted tail.
# Such a step moves alpha - 1 by about half that share.
FINE_ENOUGH = 0.005


def _checked(fitter: Any, bootstrap: int, drop_largest: int, seed: int) -> Analysis:
    analysis = {"fitter": fitter, "bootstrap": bootstrap, "drop_largest": drop_largest}
    return analysis_spec(analysis, seed, Registry.discover()).analysis


_checked_once = functools.lru_cache(_checked)


def fit(
    values: ArrayLike,
    *,
    fitter: str | dict[str, Any] = "clauset",
    xmax: float | None = None,
    discrete: bool | None = None,
    bootstrap: int = 0,
    drop_largest: int = 0,
    seed: int = 1337,
) -> dict[str, Any]:
    """The columns of fits.csv for one array, and which `law` was fitted.

    Masked and missing values are left out. So are zeros, negatives and values above `xmax`, where
    the law then ends; those are counted. Whole numbers get the discrete law where that matters,
    unless `discrete` decides. With `bootstrap` resamples come intervals, the goodness of fit and,
    for a continuous law with no `xmax`, likelihood ratios.
    """
    options = [
        x.item() if isinstance(x, np.integer) else x for x in (bootstrap, drop_largest, seed)
    ]
    # Finding the plugins takes 30 times as long as a fit. Only a plugin's fitter can be reloaded.
    lasting = fitter == "clauset" and all(type(x) is int for x in options)
    check: Callable[..., Analysis] = _checked_once if lasting else _checked
    settings = check(fitter, *options)
    limit, array = _upper_limit(xmax), real_numbers(values)
    kept = usable(array)
    counts: dict[str, Any] = {"n_not_positive": array.size - len(kept)}
    if xmax is not None:
        counts |= {"xmax": limit, "n_above_xmax": int((kept > limit).sum())}
        kept = kept[~(kept > limit)]  # which keeps NaN, for the status to report
    law = Law(_is_discrete(kept, limit, discrete), limit)
    fitting = Fitting(_fitter(settings.fitter, law), settings.drop_largest, settings.bootstrap, law)
    result = fitting(kept)
    extras = fitting.extras(kept, result, np.random.default_rng(seed))
    name = "discrete" if law.discrete else "continuous"
    return fit_columns(result) | {"law": name} | counts | extras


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


def _is_discrete(values: np.ndarray, xmax: float, choice: object) -> bool:
    if choice is not None:
        if not isinstance(choice, bool | np.bool_):
            raise InputError(f"discrete must be True, False or None, not {choice!r}.")
        if choice and len(fractions := values[values > np.floor(values)]):
            raise InputError(f"A discrete fit takes whole numbers, not {fractions[0]}.")
        return bool(choice)
    if len(values) == 0 or not values[0].is_integer() or (values > np.floor(values)).any():
        return False
    law = Law(xmax=xmax)
    rough = fit_values(values, _clauset(law))
    if rough.alpha is None or rough.xmin is None:
        return False
    # The law's densest step is its first or, if it rises towards xmax, its last.
    step = np.array([0, 1]) + (rough.xmin if rough.alpha > 0 else xmax - 1)
    below, above = law.share_below(step, rough.alpha, rough.xmin)
    return bool(above - below > FINE_ENOUGH)


def _clauset(law: Law, alpha_min: float | None = None, alpha_max: float | None = None) -> Fitter:
    if law.is_plain:
        return functools.partial(clauset.fit, alpha_min=alpha_min, alpha_max=alpha_max)
    return functools.partial(clauset_laws.fit, law=law, alpha_min=alpha_min, alpha_max=alpha_max)


def _fitter(chosen: Component, law: Law) -> Fitter:
    if law.is_plain:
        built: Fitter = chosen.build()
        return built
    if isinstance(chosen.config, Clauset):
        return _clauset(law, chosen.config.alpha_min, chosen.config.alpha_max)
    if law.xmax < math.inf:
        raise InputError(f'The fitter "{chosen.label}" cannot take an xmax. "clauset" can.')
    raise InputError(
        f'These whole numbers need a discrete fit, which "clauset" has and "{chosen.label}" lacks. '
        "--continuous, or discrete=False, fits them as if they were not whole."
    )
