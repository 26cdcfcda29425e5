"""A spectrum on its way to a row of fits.csv, and the columns that rg itself gives that row."""

import math
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Any

import attrs
import numpy as np

from ..base.console import Row
from ..contracts.analysis import Column, Fit, Unavailable

# The columns that every fits.csv begins with, in their order.
FIT_COLUMNS = (
    "step",
    "matrix",
    "spectrum",
    "status",
    "alpha",
    "xmin",
    "ks",
    "n_tail",
    "n_values",
    "tail_fraction",
    "null_alpha",
    "alpha_hill",
    "decades",
    "tail",
)
MIN_LONG_TAIL = 50  # values; with fewer, Clauset, Shalizi and Newman find alpha unreliable
TRIMMED = ("status", "alpha", "xmin", "ks", "n_tail")  # repeated for the fit without the largest
TRIMMED_ALPHA = Column("trimmed_alpha", "trimmed alpha", level=2)
# The only columns that a fitter's bootstrap may give.
BOOTSTRAP = (
    "bootstrap_fits",
    "alpha_low",
    "alpha_high",
    "xmin_low",
    "xmin_high",
    "gof_p",
    "lr_lognormal",
    "lr_exponential",
    "lr_truncated_power_law",
    "lr_lognormal_p",
    "lr_exponential_p",
    "lr_truncated_power_law_p",
    "lr_refused",
)
# No plugin may give a column of one of these names.
RESERVED = frozenset(
    (
        *FIT_COLUMNS,
        *(f"trimmed_{name}" for name in TRIMMED),
        "n_trimmed",
        *BOOTSTRAP,
        "type",
        "block",
        "shape",
        "dtype",
        "step_before",
        "checkpoint",
        "rounding_share",
        "reason",
        "measured",
        "nulls",
    )
)
_FIT_FIELDS = tuple(attrs.fields_dict(Fit))
_OWN_KEYS = frozenset((*FIT_COLUMNS, "reason"))


def collision(names: Iterable[str], owners: Mapping[str, str]) -> str | None:
    """Why a row cannot take these columns. `owners` says who gave it each of its others."""
    for name in names:
        if name in RESERVED:
            return f'column "{name}" is taken by rg itself'
        if name in owners:
            return f'column "{name}" is taken by {owners[name]}'
    return None


@attrs.define
class Sample:
    """One spectrum of one matrix at one step, with its null draws, before any fit."""

    step: int
    matrix: str
    spectrum: str
    columns: Row = attrs.Factory(dict)
    values: np.ndarray | Unavailable = attrs.Factory(lambda: np.empty(0))
    draws: dict[str, list[np.ndarray]] = attrs.Factory(dict)  # by null
    # By null, how many independent matrices a draw behaves like, where that is more than one.
    groups: dict[str, float] = attrs.Factory(dict)
    predictions: dict[str, np.ndarray] = attrs.Factory(dict)  # by theory
    owners: dict[str, str] = attrs.Factory(dict)  # the plugin that gave each of the columns


@attrs.frozen
class NullTest:
    """How a spectrum stands to one null's draws, at one step."""

    alphas: list[float]  # of the draws that have one
    distance: float | None = None  # the mean abs(log ratio) to the draws, matched by rank
    log_scale: float | None = None  # the median log ratio
    null_distances: list[float] | None = None  # the same distance for each draw
    draws: int = 0  # behind the lists below, which have a number for each of `steady.statistics`
    observed: list[float] | None = None
    expected: list[float] | None = None  # the draws' mean
    variance: list[float] | None = None  # among the draws
    scatter: list[float] | None = None  # of one spectrum, by the model of chance
    freedom: list[int] | None = None  # of the t distribution that each is held against


@attrs.frozen
class FitRow:
    """The fit of one spectrum of one matrix at one step."""

    step: int  # at which the matrix was sampled
    matrix: str  # its name
    spectrum: str  # its label in the spec
    fit: Fit  # the status, alpha and the tail
    columns: Row = attrs.Factory(dict)  # all others, the plugins' among them
    measured: tuple[str, ...] = ()  # those of them that needed the weights; a refit keeps these
    nulls: dict[str, NullTest] = attrs.Factory(dict)  # how it stands to each null's draws

    def flat(self) -> Row:
        """As in fits.csv: of the first null's draws, only their central alpha."""
        row = dict.fromkeys(FIT_COLUMNS) | self._head() | self.columns
        row["null_alpha"] = self._null_alpha()
        row["tail"] = tail_length(self.fit.n_tail, self.columns.get("decades"))
        return row

    def to_record(self) -> dict[str, Any]:
        """As in fits.jsonl."""
        fitted = {key: value for key, value in self.columns.items() if key not in self.measured}
        measured = {key: self.columns[key] for key in self.measured}
        nulls = {
            name: attrs.asdict(test, filter=lambda _, value: value is not None)
            for name, test in self.nulls.items()
        }
        return self._head() | fitted | {"nulls": nulls, "measured": measured}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "FitRow":
        """From a row of fits.jsonl."""
        # Each known key is taken out, which leaves the columns that came from the fit.
        rest = dict(record)
        step = rest.pop("step")
        matrix = rest.pop("matrix")
        spectrum = rest.pop("spectrum")
        fit = Fit(**{key: rest.pop(key) for key in _FIT_FIELDS})
        del rest["tail_fraction"]  # it follows from the fit
        nulls = {name: NullTest(**test) for name, test in rest.pop("nulls", {}).items()}
        stored = rest.pop("measured")

        measured = {key: value for key, value in stored.items() if key not in _OWN_KEYS}
        return cls(step, matrix, spectrum, fit, rest | measured, tuple(measured), nulls)

    def _head(self) -> Row:
        """The columns that say which row this is, and then those of its fit."""
        place = {"step": self.step, "matrix": self.matrix, "spectrum": self.spectrum}
        return place | fit_columns(self.fit)

    def _null_alpha(self) -> float | None:
        """1 plus the geometric mean of alpha - 1, over the draws of the first null."""
        first = next(iter(self.nulls.values()), None)
        if first is None or not first.alphas:
            return None
        logs = [math.log(alpha - 1) for alpha in first.alphas]
        return 1 + math.exp(fmean(logs))


def tail_length(n_tail: float | None, decades: float | None) -> str | None:
    """Whether a tail is "long" or "short", or None if that is not known.

    A tail of few values, or of less than a decade, is no evidence of a power law.
    """
    if n_tail is None:
        return None
    if n_tail < MIN_LONG_TAIL:
        return "short"
    if decades is None:
        return None
    return "short" if decades < 1 else "long"


Result = tuple[Sample, FitRow]


def fit_columns(fit: Fit) -> dict[str, Any]:
    """The columns of fits.csv that a fit gives by itself."""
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
