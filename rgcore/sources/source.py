"""What the analysis asks of anything that holds weights."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence

import attrs
import torch
from torch import Tensor

from ..analysis.pipeline import Pipeline
from ..analysis.rows import Sample
from ..base.console import Row
from ..plugin.analysis import Lag
from ..plugin.weights import MatrixRef, Weights


class WeightSource(ABC):
    """A model's matrices over time. It is read from several threads at once."""

    @abstractmethod
    def steps(self) -> Sequence[int]:
        """Ascending. A lag counts these, whether or not their weights are held."""

    @abstractmethod
    def matrices(self, step: int) -> Sequence[MatrixRef]: ...

    @abstractmethod
    def holds(self, step: int, matrix: MatrixRef) -> bool: ...

    @abstractmethod
    def read(self, step: int, matrix: MatrixRef) -> Weights: ...

    def quantisation(self, step: int, matrix: MatrixRef) -> float:
        """As in `MatrixRef`, for the matrix as it is stored at that step."""
        return matrix.quantisation

    def published(self, step: int, matrix: MatrixRef, tensor: str) -> Tensor | None:
        """A tensor that goes with the matrix at that step, such as its gradient."""
        return None

    def columns(self, step: int) -> Row:
        """Further columns for that step's rows."""
        return {}


def earlier_steps(
    steps: Sequence[int], step: int, lags: Mapping[str, Lag]
) -> dict[str, int | None]:
    """For each spectrum that exists by this step, the step that it compares with, if any."""
    now, earlier = steps.index(step), dict[str, int | None]()
    for label, lag in lags.items():
        then = 0 if lag == "start" else now - lag
        if not lag or 0 <= then < now:
            earlier[label] = steps[then] if lag else None
    return earlier


@attrs.frozen
class Measurement:
    """The spectra of one matrix at one step, sorted by whether the source can give them."""

    source: WeightSource
    pipeline: Pipeline
    step: int
    matrix: MatrixRef
    earlier: dict[str, int | None]  # by spectrum, for those that it can give
    missing: list[str]  # the others

    def samples(self, device: torch.device) -> list[Sample]:
        """Reads each step's weights once, onto that device."""
        source, step, matrix = self.source, self.step, self.matrix
        steps = {step, *self.earlier.values()}
        loaded = {at: _on(device, source.read(at, matrix)) for at in steps if at is not None}
        before = {label: None if at is None else loaded[at] for label, at in self.earlier.items()}
        wanted = {name for label, name in self.pipeline.published.items() if label in self.earlier}
        found = {name: source.published(step, matrix, name) for name in wanted}
        published = {name: x.to(device) for name, x in found.items() if x is not None}
        quantisation = {
            label: math.hypot(source.quantisation(at, matrix), source.quantisation(step, matrix))
            for label, at in self.earlier.items()
            if at is not None
        }
        samples = self.pipeline.measure(
            step, matrix.name, loaded[step], before, published, quantisation
        )
        for sample in samples:
            sample.columns = self.columns(sample.spectrum) | sample.columns | source.columns(step)
        return samples

    def columns(self, spectrum: str) -> Row:
        matrix = self.matrix
        return {
            "type": matrix.type or None,
            "block": matrix.block,
            "shape": "x".join(map(str, matrix.shape)),
            "dtype": matrix.encoding or matrix.dtype,
            "step_before": self.earlier[spectrum],
        }


def measurements(source: WeightSource, pipeline: Pipeline, step: int) -> Iterator[Measurement]:
    wanted = earlier_steps(source.steps(), step, pipeline.lags)
    if step == 0:  # no step has yet given a gradient or published anything
        wanted = {label: at for label, at in wanted.items() if label not in pipeline.published}
    for matrix in source.matrices(step) if wanted else ():
        held = {
            label: earlier
            for label, earlier in wanted.items()
            if all(source.holds(at, matrix) for at in (step, earlier) if at is not None)
        }
        missing = [label for label in wanted if label not in held]
        yield Measurement(source, pipeline, step, matrix, held, missing)


def _on(device: torch.device, weights: Weights) -> Weights:
    return weights.to(device) if isinstance(weights, Tensor) else [x.to(device) for x in weights]
