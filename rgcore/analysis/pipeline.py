"""One matrix at one step: first its spectra and their null draws, then the fits of both."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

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
from .rows import TRIMMED_ALPHA, FitRow, NullTest, Sample, collision
from .steady import hill_alpha

# Rounding spoils a flow's largest values, but only the smallest of an update's own spectrum.
UPDATE_TOLERANCE = 5


class ColumnTakenError(PluginError):
    """A plugin's column would overwrite another."""


class Pipeline:
    """The components that an [analysis] table names, built: weights to `Sample` to `FitRow`."""

    def __init__(self, settings: Analysis, seed: int) -> None:
        self.settings, self.seed = settings, seed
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
        self.columns = list({column.name: column for column in self._try_columns()}.values())

    def _try_columns(self) -> Iterator[Column]:
        """The columns to follow. A small matrix shows them all, so a clash stops a run at once."""
        if self.settings.drop_largest:
            yield TRIMMED_ALPHA
        entries = torch.from_numpy(seeded_rng().standard_normal((3, 16, 24)))
        before, after, gradient = map(
            Matrix, (entries[0], entries[0] + entries[1] / 99, entries[2])
        )
        pair, values = Pair(after, before, gradient), usable(after.singular_values**2)
        fit = Fit("ok", len(values), 3.0, float(values[-8]), 0.1, 8)
        for chosen, spectrum in self.spectra:
            columns: Row = {}
            owners: dict[str, str] = {}
            metrics = list(self._metrics_of(chosen))
            calls: list[tuple[Any, ...]] = [(chosen, spectrum.describe, pair)]
            calls += [(owner, metric.of_matrix, pair) for owner, metric in metrics]
            calls += [(owner, metric.of_fit, values, fit, columns) for owner, metric in metrics]
            for call in calls:
                # Any other failure may be this matrix's fault, and is left for the real rows.
                with contextlib.suppress(PluginError):
                    try:
                        columns |= _claim(owners, *call)
                    except ColumnTakenError as error:
                        raise InputError(f"{error}. Rename the column in the plugin.") from None
            yield from spectrum.columns
            for owner, metric in metrics:
                given = (Column(name) for name in owners if owners[name] == str(owner))
                yield from given if metric.columns is None else metric.columns

    def measure(
        self,
        step: int,
        name: str,
        after: Weights,
        earlier: Mapping[str, Weights | None],
        published: Mapping[str, Tensor] | None = None,
        quantisation: Mapping[str, float] | None = None,
    ) -> list[Sample]:
        """The spectra named in `earlier`, which holds the matrix that each is compared with.

        `quantisation` is as in `Pair`, for each spectrum that compares two matrices.
        """
        latest = Matrix(after) if isinstance(after, Tensor) else None
        others = {key: Matrix(tensor) for key, tensor in (published or {}).items()}
        slope = others.get(GRADIENT)
        shared: dict[Any, tuple[Pair, list[Measured]]] = {}
        samples = []
        for chosen, spectrum in self.spectra:
            if chosen.label not in earlier:
                continue
            before = earlier[chosen.label]
            sample = Sample(step, name, chosen.label)
            samples.append(sample)
            if spectrum.reads and spectrum.reads not in others:
                reason = f'nothing was published as "{spectrum.reads}" for this matrix'
                sample.values = Unavailable("degenerate", reason)
                continue
            if spectrum.reads and published:
                sample.columns["shape"] = "x".join(map(str, published[spectrum.reads].shape))
            jointly = latest is None and spectrum.subject == "update"
            key = (id(before), jointly, spectrum.reads)
            if key not in shared:
                if spectrum.reads:
                    pair = Pair(others[spectrum.reads], name=name, step=step, seed=self.seed)
                else:
                    pair = self._pair(step, name, latest or after, before, slope, jointly)
                pair.quantisation = (quantisation or {}).get(chosen.label, 0.0)
                shared[key] = pair, []
            _, members = shared[key]
            members.append(Measured(chosen, spectrum, sample))
        for pair, members in shared.values():
            for member in members:
                self._measure_real(pair, *member)
            for chosen, null in self.nulls:
                drawing.add_draws(chosen, null, pair, members, self.settings.null_draws, _compute)
        return samples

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

    def _measure_real(
        self, pair: Pair, chosen: Component, spectrum: Spectrum, sample: Sample
    ) -> None:
        if problem := self._screen(pair, spectrum, sample):
            sample.values = problem
        try:
            if not problem:
                sample.values = chosen.call(_compute, spectrum, pair)
                sample.columns |= _claim(sample.owners, chosen, spectrum.describe, pair)
                predicted = chosen.call(spectrum.predictions, pair)
                sample.predictions = {name: usable(values) for name, values in predicted.items()}
            for owner, metric in self._metrics_of(chosen):
                if not problem or (
                    problem.status == "below-precision" and metric.tolerates_rounding
                ):
                    sample.columns |= _claim(sample.owners, owner, metric.of_matrix, pair)
        except PluginError as error:
            sample.values = Unavailable("error", str(error))

    def _screen(self, pair: Pair, spectrum: Spectrum, sample: Sample) -> Unavailable | None:
        """What no spectrum should have to check for itself."""
        inputs = [pair.after, *([pair.before] if spectrum.lag else [])]
        if spectrum.needs_gradient:
            if not hasattr(pair, "gradient"):
                return Unavailable("degenerate", "the matrix had no gradient at this step")
            inputs.append(pair.gradient)
        if not all(math.isfinite(matrix.norm) for matrix in inputs):
            return Unavailable("non-finite", "the matrix holds NaN or infinity")
        if not spectrum.lag:
            return None
        if pair.update.norm == 0:
            return Unavailable("degenerate", "the matrix did not change")
        share = sample.columns["rounding_share"] = pair.rounding / pair.update.norm
        limit = self.settings.max_rounding * (
            UPDATE_TOLERANCE if spectrum.subject == "update" else 1
        )
        if share > limit:
            remedy = "compare steps further apart (lag)"
            if pair.quantisation:
                remedy += ", or weights that are not quantised"
            elif pair.before.is_coarse or pair.after.is_coarse:
                remedy += ", or keep float32 weights"
            return Unavailable(
                "below-precision",
                f"rounding is about {share:.1%} of the update, and {limit:.2%} is allowed; "
                + remedy,
            )
        return None

    def fit(self, sample: Sample) -> FitRow:
        place, measured = (sample.step, sample.matrix, sample.spectrum), tuple(sample.columns)
        problem = sample.values
        if not isinstance(problem, Unavailable):
            try:
                fit, columns, nulls = self._fit_values(sample, problem)
                return FitRow(*place, fit, columns | sample.columns, measured, nulls)
            except PluginError as error:
                problem = Unavailable("error", str(error))
        return FitRow(*place, Fit(problem.status, reason=problem.reason), sample.columns, measured)

    def _fit_values(
        self, sample: Sample, values: np.ndarray
    ) -> tuple[Fit, Row, dict[str, NullTest]]:
        fit, nulls = self.fitting(values), {}
        rng = seeded_rng(self.seed, sample.step, sample.matrix, sample.spectrum)
        source, spectrum = next(each for each in self.spectra if each[0].label == sample.spectrum)
        columns = self.fitting.extras(values, fit, rng)
        if fit.status in ("ok", "at-bound"):
            columns["alpha_hill"] = hill_alpha(values)
        if fit.alpha is not None and fit.xmin:
            columns["decades"] = math.log10(values[-1] / fit.xmin)
        if fit.alpha is not None:
            # A sample that was read back from disk no longer knows who gave its columns.
            owners = dict.fromkeys(sample.columns, "the stored spectrum") | sample.owners
            for chosen, metric in self._metrics_of(source):
                columns |= _claim(owners, chosen, metric.of_fit, values, fit, sample.columns)
        for null, draws in sample.draws.items() if fit.status in ("ok", "at-bound") else ():
            alphas = [each.alpha for each in map(self.fitting, draws) if each.alpha is not None]
            nulls[null] = drawing.compare(sample, spectrum, null, alphas)
        return fit, columns, nulls

    def _metrics_of(self, spectrum: Component) -> Iterator[tuple[Component, Metric]]:
        name = spectrum.use.rpartition(":")[2]
        return (member for member in self.metrics if member[1].spectrum == name)


def _build(components: Sequence[Component]) -> list[tuple[Component, Any]]:
    return [(chosen, chosen.call(chosen.build)) for chosen in components]


def _compute(spectrum: Spectrum, pair: Pair) -> np.ndarray | Unavailable:
    values = spectrum.compute(pair)
    if values is None:
        raise TypeError("compute() returned nothing")
    return values if isinstance(values, Unavailable) else usable(values)


def _claim(
    owners: dict[str, str], chosen: Component, function: Callable[..., Any], *arguments: Any
) -> dict[str, Any]:
    """A plugin's columns, which are entered in `owners` as its own, unless one is taken."""
    columns: dict[str, Any] = chosen.call(_numbers, function, *arguments)
    if problem := collision(columns, owners):
        raise ColumnTakenError(f"{chosen}: its {problem}")
    owners |= dict.fromkeys(columns, str(chosen))
    return columns


def _numbers(function: Callable[..., Mapping[str, Any]], *arguments: Any) -> dict[str, Any]:
    """A plugin's columns as plain numbers, whether it gave those, numpy's or torch's."""
    found = function(*arguments).items()
    return {key: (x if isinstance(x, Tensor) else np.asarray(x)).item() for key, x in found}
