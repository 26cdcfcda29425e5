"""What the analysis asks of anything that holds weights."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence

import attrs
import torch
from torch import Tensor

from ..analysis.pipeline import Pipeline
from ..analysis.probed import model_spectra
from ..analysis.rows import Sample
from ..base.console import Row
from ..contracts.analysis import Lag
from ..contracts.weights import MatrixRef, Weights
from ..plugin.options import chosen_step


class WeightSource(ABC):
    """A model's matrices over time. It is read from several threads at once."""

    @abstractmethod
    def steps(self) -> Sequence[int]:
        """All steps, ascending. A lag counts these, whether or not their weights are held."""

    @abstractmethod
    def matrices(self, step: int) -> Sequence[MatrixRef]:
        """The matrices to analyse at that step."""

    @abstractmethod
    def holds(self, step: int, matrix: MatrixRef) -> bool:
        """Whether `read` can give the matrix at that step."""

    @abstractmethod
    def read(self, step: int, matrix: MatrixRef) -> Weights:
        """The matrix at that step: whole, or as its factors."""

    def quantisation(self, step: int, matrix: MatrixRef) -> float:
        """As in `MatrixRef`, for the matrix as it is stored at that step."""
        return matrix.quantisation

    def shares_rounding(self, earlier: int, step: int, matrix: MatrixRef) -> bool:
        """As in `Pair`, for the matrix at those two steps."""
        return False

    def published(self, step: int, matrix: MatrixRef, tensor: str) -> Tensor | None:
        """A tensor that goes with the matrix at that step, such as its gradient."""
        return None

    def probed(self, step: int, pipeline: Pipeline) -> list[Sample]:
        """The samples of the spectra that need the model, if the source can run it."""
        return []

    def columns(self, step: int) -> Row:
        """Further columns for that step's rows."""
        return {}


def earlier_steps(
    steps: Sequence[int], step: int, lags: Mapping[str, Lag]
) -> dict[str, int | None]:
    """For each spectrum that exists by this step, the step that it compares with, if any."""
    position = steps.index(step)
    earlier: dict[str, int | None] = {}
    for label, lag in lags.items():
        chosen = steps[0] if lag == "start" else chosen_step(lag)
        if not lag:
            earlier[label] = None
        elif chosen is not None and chosen < step:
            earlier[label] = chosen
        elif isinstance(lag, int) and lag <= position:
            earlier[label] = steps[position - lag]
    return earlier


@attrs.frozen
class Measurement:
    """The spectra of one matrix at one step, sorted by whether the source can give them."""

    source: WeightSource
    pipeline: Pipeline
    step: int
    matrix: MatrixRef
    earlier: dict[str, int | None]  # for each spectrum that it can give, the step to compare with
    missing: list[str]  # the other spectra

    def samples(self, device: torch.device) -> list[Sample]:
        """Measure the spectra that the source can give. Each step's weights are read once."""
        source = self.source
        matrix = self.matrix
        loaded = {self.step: _on(device, source.read(self.step, matrix))}

        before: dict[str, Weights | None] = dict.fromkeys(self.earlier)
        quantisation = {}
        shared_rounding = []
        for label, earlier in self.earlier.items():
            if earlier is None:
                continue
            if earlier not in loaded:
                loaded[earlier] = _on(device, source.read(earlier, matrix))
            before[label] = loaded[earlier]
            if source.shares_rounding(earlier, self.step, matrix):
                shared_rounding.append(label)
                continue
            # The two steps were rounded apart, so their errors add in quadrature.
            errors = [source.quantisation(step, matrix) for step in (earlier, self.step)]
            quantisation[label] = math.hypot(*errors)

        samples = self.pipeline.measure(
            self.step,
            matrix.name,
            loaded[self.step],
            before,
            self._published(device),
            quantisation,
            shared_rounding,
        )
        for sample in samples:
            sample.columns = (
                self.columns(sample.spectrum) | sample.columns | source.columns(self.step)
            )
        return samples

    def columns(self, spectrum: str) -> Row:
        """The columns that describe the matrix, in that spectrum's row."""
        matrix = self.matrix
        return {
            "type": matrix.type or None,
            "block": matrix.block,
            "shape": "x".join(map(str, matrix.shape)),
            "dtype": matrix.encoding or matrix.dtype,
            "step_before": self.earlier[spectrum],
        }

    def _published(self, device: torch.device) -> dict[str, Tensor]:
        """The other tensors that these spectra read, such as the gradient, where they are held."""
        names = {name for label, name in self.pipeline.published.items() if label in self.earlier}
        tensors = {}
        for name in names:
            tensor = self.source.published(self.step, self.matrix, name)
            if tensor is not None:
                tensors[name] = tensor.to(device)
        return tensors


def measurements(source: WeightSource, pipeline: Pipeline, step: int) -> Iterator[Measurement]:
    """One for each matrix of the step, unless no spectrum exists yet. No weights are read."""
    wanted = earlier_steps(source.steps(), step, pipeline.lags)
    for chosen, _ in model_spectra(pipeline):  # which no matrix alone can give
        del wanted[chosen.label]
    if step == 0:  # no step has yet given a gradient or published anything
        wanted = {label: at for label, at in wanted.items() if label not in pipeline.published}
    if not wanted:
        return

    for matrix in source.matrices(step):
        possible = {}
        missing = []
        for label, earlier in wanted.items():
            holds_earlier = earlier is None or source.holds(earlier, matrix)
            if holds_earlier and source.holds(step, matrix):
                possible[label] = earlier
            else:
                missing.append(label)
        yield Measurement(source, pipeline, step, matrix, possible, missing)


def _on(device: torch.device, weights: Weights) -> Weights:
    if isinstance(weights, Tensor):
        return weights.to(device)
    return [factor.to(device) for factor in weights]
