"""One matrix at one step, from its weights to its rows of fits.csv.

There are two stages. `measure` needs the weights, and gives a `Sample` for each spectrum: its
values and the draws of its nulls. `fit` needs only a sample, and gives a `FitRow`. They are apart
so that stored samples can be fitted again without the weights.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np
import torch
from torch import Tensor

from ..base.console import Row
from ..base.errors import InputError, PluginError
from ..contracts.analysis import Column, Fit, Lag, Metric, Null, Spectrum, Unavailable
from ..contracts.weights import GRADIENT, Weights
from ..kernels.matrices import Matrix, Pair, seeded_rng
from ..plugin.options import Component
from ..spec.sections import Analysis
from . import drawing
from .drawing import Measured
from .factored import FactoredPair
from .fitting import Fitting, usable
from .plugin_columns import ColumnTakenError, claim_columns, release_common_columns
from .rows import TRIMMED_ALPHA, FitRow, NullTest, Sample
from .screening import screen
from .steady import hill_alpha

# With any other status of its fit, a spectrum has no shape that a null could be held against.
_TESTABLE = ("ok", "at-bound")


class _Inputs(NamedTuple):
    """What a pair is made from. Spectra with equal inputs share a pair and its factorisations."""

    before_id: int  # the id() of the earlier weights
    in_joint_basis: bool  # whether both steps' factors go into one basis, as an update needs
    reads: str | None  # the published tensor that takes the place of the weights


class Pipeline:
    """The built components of an [analysis] table: weights to `Sample` to `FitRow`."""

    def __init__(self, settings: Analysis, seed: int) -> None:
        self.settings = settings
        self.seed = seed
        self.spectra: list[tuple[Component, Spectrum]] = _build(settings.spectra)
        self.nulls: list[tuple[Component, Null]] = _build(settings.nulls)
        self.metrics: list[tuple[Component, Metric]] = _build(settings.metrics)
        fitter = settings.fitter
        self.fitting = Fitting(fitter.call(fitter.build), settings, fitter.call)

        self.lags: dict[str, Lag] = {chosen.label: each.lag for chosen, each in self.spectra}
        # By spectrum, the tensor that it needs beside the weights. Only a step of training has it.
        self.published: dict[str, str] = {}
        for chosen, spectrum in self.spectra:
            if spectrum.reads and (spectrum.lag or spectrum.needs_gradient):
                raise InputError(f"{chosen} reads a published tensor, so it can need nothing else.")
            if spectrum.reads or spectrum.needs_gradient:
                self.published[chosen.label] = spectrum.reads or GRADIENT

        # The columns that summaries and plots follow. Several spectra may give the same one.
        by_name = {column.name: column for column in self._followed_columns()}
        self.columns = list(by_name.values())

    def measure(
        self,
        step: int,
        name: str,
        after: Weights,
        earlier: Mapping[str, Weights | None],
        published: Mapping[str, Tensor] | None = None,
        quantisation: Mapping[str, float] | None = None,
        shared_rounding: Collection[str] = (),
    ) -> list[Sample]:
        """A sample of each spectrum whose label is in `earlier`.

        `earlier` holds the weights that each spectrum compares `after` with, or None if it has no
        lag. `quantisation` is as in `Pair`, for each spectrum that compares two matrices.
        `shared_rounding` has the labels of those for which `Pair.shares_rounding` holds.
        """
        published = published or {}
        quantisation = quantisation or {}
        dense = Matrix(after) if isinstance(after, Tensor) else None
        others = {key: Matrix(tensor) for key, tensor in published.items()}
        gradient = others.get(GRADIENT)

        samples = []
        pairs: dict[_Inputs, Pair] = {}
        members: dict[_Inputs, list[Measured]] = {}
        for chosen, spectrum in self.spectra:
            if chosen.label not in earlier:
                continue
            sample = Sample(step, name, chosen.label)
            samples.append(sample)
            if spectrum.reads:
                if spectrum.reads not in published:
                    reason = f'nothing was published as "{spectrum.reads}" for this matrix'
                    sample.values = Unavailable("degenerate", reason)
                    continue
                sample.columns["shape"] = "x".join(map(str, published[spectrum.reads].shape))

            before = earlier[chosen.label]
            jointly = dense is None and spectrum.subject == "update"
            inputs = _Inputs(id(before), jointly, spectrum.reads)
            if inputs not in pairs:
                if spectrum.reads:
                    pair = Pair(others[spectrum.reads], name=name, step=step, seed=self.seed)
                else:
                    pair = self._pair(step, name, dense or after, before, gradient, jointly)
                pair.quantisation = quantisation.get(chosen.label, 0.0)
                pair.shares_rounding = chosen.label in shared_rounding
                pairs[inputs] = pair
                members[inputs] = []
            members[inputs].append(Measured(chosen, spectrum, sample))

        for inputs, pair in pairs.items():
            self._measure_pair(pair, members[inputs])
        return samples

    def fit(self, sample: Sample) -> FitRow:
        """The sample's row. If a plugin fails, the row has the status `error` and says why."""
        if isinstance(sample.values, Unavailable):
            return _row_without_fit(sample, sample.values)
        try:
            return self._fit_values(sample, sample.values)
        except PluginError as error:
            return _row_without_fit(sample, Unavailable("error", str(error)))

    def _pair(
        self, step: int, name: str, after: Any, before: Any, gradient: Matrix | None, jointly: bool
    ) -> Pair:
        """`after` is a `Matrix`, or else both it and `before` are factors."""
        if not isinstance(after, Matrix):
            return FactoredPair(
                after, before, gradient, jointly=jointly, name=name, step=step, seed=self.seed
            )
        earlier = None if before is None else Matrix(before)
        return Pair(after, earlier, gradient, name=name, step=step, seed=self.seed)

    def _measure_pair(self, pair: Pair, members: Sequence[Measured]) -> None:
        """Fill the samples of the spectra that share a pair: the real values, then the draws."""
        for chosen, spectrum, sample in members:
            self._measure_real(pair, chosen, spectrum, sample)
        for chosen, null in self.nulls:
            drawing.add_draws(chosen, null, pair, members, self.settings.null_draws, _compute)

    def _measure_real(
        self, pair: Pair, chosen: Component, spectrum: Spectrum, sample: Sample
    ) -> None:
        """Give the sample its values and its columns, or the reason why it has none."""
        problem = screen(pair, spectrum, sample, self.settings.max_rounding)
        try:
            if problem is None:
                _fill_from_spectrum(sample, chosen, spectrum, pair)
            else:
                sample.values = problem
            for owner, metric in self._metrics_of(chosen):
                if _can_measure(metric, problem):
                    sample.columns |= claim_columns(sample.owners, owner, metric.of_matrix, pair)
        except PluginError as error:
            sample.values = Unavailable("error", str(error))

    def _fit_values(self, sample: Sample, values: np.ndarray) -> FitRow:
        chosen, spectrum = self._spectrum_labelled(sample.spectrum)
        if len(values) < spectrum.min_values and np.isfinite(values).all():
            reason = f"{len(values)} values are no tail; a fit needs {spectrum.min_values}"
            few = Fit("few-values", len(values), reason=reason)
            return attrs.evolve(_row_without_fit(sample, Unavailable(few.status, reason)), fit=few)
        fit = self.fitting(values)
        rng = seeded_rng(self.seed, sample.step, sample.matrix, sample.spectrum)

        columns = self.fitting.extras(values, fit, rng)
        if fit.status in _TESTABLE:
            columns["alpha_hill"] = hill_alpha(values)
        if fit.alpha is not None and fit.xmin:
            columns["decades"] = math.log10(values[-1] / fit.xmin)
        if fit.alpha is not None:
            # A sample that was read back from disk no longer knows who gave its columns.
            owners = dict.fromkeys(sample.columns, "the stored spectrum") | sample.owners
            for owner, metric in self._metrics_of(chosen):
                columns |= claim_columns(owners, owner, metric.of_fit, values, fit, sample.columns)

        nulls = self._test_nulls(sample, spectrum) if fit.status in _TESTABLE else {}
        return FitRow(
            step=sample.step,
            matrix=sample.matrix,
            spectrum=sample.spectrum,
            fit=fit,
            columns=columns | sample.columns,
            measured=tuple(sample.columns),
            nulls=nulls,
        )

    def _test_nulls(self, sample: Sample, spectrum: Spectrum) -> dict[str, NullTest]:
        """Fit every draw, and hold the sample against the draws of each null."""
        tests = {}
        for null, draws in sample.draws.items():
            fits = [self.fitting(draw) for draw in draws]
            alphas = [fit.alpha for fit in fits if fit.alpha is not None]
            tests[null] = drawing.compare(sample, spectrum, null, alphas)
        return tests

    def _spectrum_labelled(self, label: str) -> tuple[Component, Spectrum]:
        return next((chosen, each) for chosen, each in self.spectra if chosen.label == label)

    def _metrics_of(self, spectrum: Component) -> list[tuple[Component, Metric]]:
        """The metrics that add columns to this spectrum's rows."""
        name = spectrum.use.rpartition(":")[2]  # without the "plugin:" that may come first
        return [(owner, metric) for owner, metric in self.metrics if metric.spectrum == name]

    def _followed_columns(self) -> Iterator[Column]:
        """The columns that spectra and metrics declare, or else those that a trial shows."""
        if self.settings.drop_largest:
            yield TRIMMED_ALPHA
        pair = _trial_pair()
        for chosen, spectrum in self.spectra:
            owners = self._try_columns(pair, chosen, spectrum)
            yield from spectrum.columns
            for owner, metric in self._metrics_of(chosen):
                if metric.columns is None:
                    yield from (Column(name) for name in owners if owners[name] == str(owner))
                else:
                    yield from metric.columns

    def _try_columns(self, pair: Pair, chosen: Component, spectrum: Spectrum) -> dict[str, str]:
        """Who gives each column of the spectrum's rows. A clash stops the run before it starts."""
        values = usable(pair.after.singular_values**2)
        fit = Fit("ok", n_values=len(values), alpha=3.0, xmin=float(values[-8]), ks=0.1, n_tail=8)
        columns: Row = {}
        owners: dict[str, str] = {}

        def attempt(owner: Component, function: Callable[..., Any], *arguments: Any) -> None:
            try:
                columns.update(claim_columns(owners, owner, function, *arguments))
            except ColumnTakenError as error:
                raise InputError(f"{error}. Rename the column in the plugin.") from None
            except PluginError:
                pass  # It may be the trial matrix's fault, so it is left for the real rows.

        attempt(chosen, spectrum.describe, pair)
        release_common_columns(owners)
        for owner, metric in self._metrics_of(chosen):
            attempt(owner, metric.of_matrix, pair)
        for owner, metric in self._metrics_of(chosen):
            attempt(owner, metric.of_fit, values, fit, columns)
        return owners


def _build(components: Sequence[Component]) -> list[tuple[Component, Any]]:
    return [(chosen, chosen.call(chosen.build)) for chosen in components]


def _trial_pair() -> Pair:
    """A small random matrix, with a small update and a gradient."""
    start, change, gradient = torch.from_numpy(seeded_rng().standard_normal((3, 16, 24)))
    return Pair(Matrix(start + change / 99), Matrix(start), Matrix(gradient))


def _compute(spectrum: Spectrum, pair: Pair) -> np.ndarray | Unavailable:
    values = spectrum.compute(pair)
    if values is None:
        raise TypeError("compute() returned nothing")
    return values if isinstance(values, Unavailable) else usable(values)


def _fill_from_spectrum(sample: Sample, chosen: Component, spectrum: Spectrum, pair: Pair) -> None:
    """Give the sample the spectrum's values, its own columns and its predictions."""
    sample.values = chosen.call(_compute, spectrum, pair)
    sample.columns |= claim_columns(sample.owners, chosen, spectrum.describe, pair)
    release_common_columns(sample.owners)
    predicted = chosen.call(spectrum.predictions, pair)
    sample.predictions = {theory: usable(values) for theory, values in predicted.items()}


def _can_measure(metric: Metric, problem: Unavailable | None) -> bool:
    """Whether the metric holds for a matrix in which the screening found this problem."""
    if problem is None:
        return True
    return problem.status == "below-precision" and metric.tolerates_rounding


def _row_without_fit(sample: Sample, problem: Unavailable) -> FitRow:
    return FitRow(
        step=sample.step,
        matrix=sample.matrix,
        spectrum=sample.spectrum,
        fit=Fit(problem.status, reason=problem.reason),
        columns=sample.columns,
        measured=tuple(sample.columns),
    )
