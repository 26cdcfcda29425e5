"""A power-law fit of any array."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..analysis.fitting import Fitting, fit_columns, usable
from ..errors import InputError
from ..registry import Registry
from ..spec.sections import Analysis
from .settings import analysis_spec


def _checked(fitter: Any, bootstrap: int, drop_largest: int, seed: int) -> Analysis:
    analysis = {"fitter": fitter, "bootstrap": bootstrap, "drop_largest": drop_largest}
    return analysis_spec(analysis, seed, Registry.discover()).analysis


_checked_once = functools.lru_cache(_checked)


def fit(
    values: ArrayLike,
    *,
    fitter: str | dict[str, Any] = "clauset",
    bootstrap: int = 0,
    drop_largest: int = 0,
    seed: int = 1337,
) -> dict[str, Any]:
    """The columns of fits.csv for one array. Zeros and negatives are left out, and counted.

    With `bootstrap` resamples come intervals, the goodness of fit and likelihood ratios.
    """
    # Finding the plugins takes 30 times as long as a fit. Only a plugin's fitter can be reloaded.
    lasting = fitter == "clauset" and all(type(x) is int for x in (seed, bootstrap, drop_largest))
    check: Callable[..., Analysis] = _checked_once if lasting else _checked
    settings = check(fitter, bootstrap, drop_largest, seed)
    if hasattr(values, "detach"):
        values = values.detach().cpu().double()
    array = np.squeeze(np.asarray(values))
    if array.dtype.kind not in "iuf":
        raise InputError(f"A fit takes real numbers, not {array.dtype}.")
    if array.ndim > 1:
        raise InputError(
            f"A fit takes one list of values, not an array of shape {array.shape}. "
            "For the spectrum of a matrix, use inspect."
        )
    fitting, kept = Fitting(settings.fitter.build(), drop_largest, bootstrap), usable(array)
    result = fitting(kept)
    extras = fitting.extras(kept, result, np.random.default_rng(seed))
    return fit_columns(result) | {"n_not_positive": array.size - len(kept)} | extras
