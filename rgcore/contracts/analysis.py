"""What the analysis asks of sinks, spectra, nulls, fitters and metrics.

Spectra, nulls, fitters and metrics are called from several threads at once.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, cast

import attrs

from ..base.errors import DamagedError
from ..plugin.registry import default_spectrum

if TYPE_CHECKING:
    from numpy import ndarray
    from numpy.random import Generator
    from torch import Tensor

    from ..kernels.matrices import Pair
    from .step import Step

# Of a row of fits.csv: "ok", or why it has no fit that can be trusted.
Status = Literal[
    "ok",
    "at-bound",
    "few-values",
    "degenerate",
    "rank-deficient",
    "below-precision",
    "unconverged",
    "non-finite",
    "error",
    "damaged",
]
# What a spectrum is made from, and so what a null has to randomise in order to test it.
Subject = Literal["weights", "update", "flow", "gradient"]
# How many steps back a spectrum looks; or "start" for step 0, or "from:100" for step 100.
Lag = int | str

# The verdicts of a spectrum against a null.
SAME = "same-as-null"
DIFFERS = "differs-from-null"
INCONCLUSIVE = "inconclusive"


class Sink(ABC):
    """Stores tensors by step. Building one writes nothing, so it can read beside a writer."""

    @abstractmethod
    def append(self, step: int, tensors: Mapping[str, Tensor]) -> None:
        """Start storing a later step. The caller will not change these CPU tensors."""

    @abstractmethod
    def commit(self) -> None:
        """Return once everything appended would survive a power cut."""

    @abstractmethod
    def contents(self) -> dict[int, list[str]]:
        """The names held for each step that is stored whole."""

    @abstractmethod
    def read(self, step: int, name: str) -> Tensor:
        """The very bits that were appended, or DamagedError."""

    @abstractmethod
    def forget_after(self, step: int) -> None:
        """Drop later steps, which a resumed run will append again; with -1, all of them.

        Files that the sink did not write must stay.
        """

    def copy_to(self, other: Sink) -> None:
        """Give every step to an empty sink with the same options, as when a run is set aside.

        A sink that never changes a file in place can do this faster, with hard links.
        """
        for step, names in self.contents().items():
            try:
                tensors = {name: self.read(step, name) for name in names}
            except DamagedError:  # it is lost already
                continue
            other.append(step, tensors)
        other.commit()

    def close(self) -> None:
        """Commit, and let go of what it holds."""
        self.commit()


@attrs.frozen
class Unavailable:
    """Why a spectrum has no values."""

    status: Status  # of the row
    reason: str  # in words for the user


@attrs.frozen
class Column:
    """Declares a plugin's column of fits.csv, so that it is summarised, compared and plotted."""

    name: str  # in fits.csv
    title: str = attrs.Factory(lambda self: self.name, takes_self=True)  # in plots
    level: float | None = None  # plots have a dotted line here


class Spectrum(ABC):
    """Turns a pair of matrices into positive values. The attributes declare its needs."""

    lag: Lag = 0  # `pair.before` is this many steps back, or a fixed step; with 0 there is none
    needs_gradient: bool = False  # whether it reads `pair.gradient`
    reads: str = ""  # a published tensor, which is `pair.after` in place of the weights; no lag
    nulls: Sequence[str] = ()  # the names of those that hold for what it `reads`; no other applies
    singular_values_only: bool = False  # of `pair.update` alone, so rotating it changes nothing
    columns: Sequence[Column] = ()  # those from `describe` that are worth following
    min_values: int = 0  # with fewer values than this, no power law is fitted

    @property
    def subject(self) -> Subject:
        """What a null has to randomise in order to test this spectrum."""
        if self.lag:
            return "update" if self.singular_values_only else "flow"
        return "gradient" if self.needs_gradient else "weights"

    @abstractmethod
    def compute(self, pair: Pair) -> Tensor | ndarray | Unavailable:
        """The values, in any order. Zeros and negatives are dropped."""

    def publish(self, step: Step) -> None:
        """Called at each sampled step of training, to `step.publish` what this spectrum `reads`.

        It may leave that to an intervention. It must not change the model or the optimizer.
        """
        return

    def describe(self, pair: Pair) -> dict[str, float]:
        """Further columns for fits.csv. Not asked of null draws."""
        return {}

    def predictions(self, pair: Pair) -> dict[str, Tensor | ndarray]:
        """The values that a theory expects, by its name. Plots draw them beside the real ones."""
        return {}


class Null(ABC):
    """Makes randomised copies of a pair, whose spectra show what chance alone gives."""

    subjects: tuple[Subject, ...]  # the spectra that it applies to
    redraws_factors: bool = False  # whether it holds for an adapter, by using `pair.redrawn`

    @abstractmethod
    def draw(self, pair: Pair, index: int) -> Pair:
        """A randomised pair. Take all randomness from `pair.rng(name, index)`."""


@attrs.frozen
class Fit:
    """A power law p(x) ~ x^-alpha for x >= xmin.

    An ok fit has all four numbers. An at-bound one, whose best alpha lay outside a range that the
    user gave, has those of the best tail inside the range, if there is one. No other has any.
    """

    status: Status  # "ok", or why not
    n_values: int = 0  # how many it was given
    alpha: float | None = None  # the exponent
    xmin: float | None = None  # where the tail begins
    ks: float | None = None  # the Kolmogorov-Smirnov distance from the tail to the law
    n_tail: int | None = None  # how many values the tail has
    reason: str = ""  # for any status but "ok"


@attrs.frozen(kw_only=True)
class SampledFit(Fit):
    """A fit, with the step that it is of and its other columns of fits.csv."""

    step: int  # the sampled one
    columns: Mapping[str, Any]  # by name, with the metrics' among them


class Fitter(Protocol):
    """Fits a power law to the tail of some values."""

    def __call__(self, values: ndarray) -> Fit:
        """Fit float64 values that are ascending, positive, finite and not all equal."""


class LawFitter(ABC):
    """A fitter that also has the discrete and the truncated law, and can bootstrap a fit.

    For a plain `Fitter`, rg takes `needs_discrete` and `uncertainty` from its default fitter.
    """

    @abstractmethod
    def __call__(self, values: ndarray) -> Fit:
        """As a `Fitter`. As built, it fits the continuous law with no upper end."""

    @abstractmethod
    def for_law(self, discrete: bool, xmax: float) -> LawFitter:
        """The same fitter, for a law on the whole numbers or one that ends at a finite `xmax`."""

    @abstractmethod
    def needs_discrete(self, values: ndarray, xmax: float) -> bool:
        """Whether these whole numbers are too coarse for a continuous law."""

    @abstractmethod
    def uncertainty(
        self, values: ndarray, fit: Fit, refit: Fitter, resamples: int, rng: Generator
    ) -> dict[str, float | str]:
        """Any of the bootstrap's columns of fits.csv. `refit` gave `fit`, and takes any sample."""


class _DefaultSpectrum:
    """A class attribute that reads as the default spectrum's name, which a plugin gives."""

    def __get__(self, instance: object, owner: type) -> str:
        return default_spectrum()


class Metric:
    """Adds columns to the rows of one spectrum."""

    # The spectrum whose rows get the columns. By default it is the first of a default analysis.
    spectrum: str = cast(str, _DefaultSpectrum())
    columns: Sequence[Column] | None = None  # those worth following; by default, all
    tolerates_rounding: bool = False  # so `of_matrix` is asked of a below-precision row too

    def of_matrix(self, pair: Pair) -> dict[str, float]:
        """Columns that need the weights. They are kept with the spectra."""
        return {}

    def of_fit(self, values: ndarray, fit: Fit, columns: Mapping[str, float]) -> dict[str, float]:
        """Columns that need a fit that has an alpha. A refit computes them again."""
        return {}
