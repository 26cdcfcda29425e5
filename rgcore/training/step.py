"""The `Step` that the training loop gives to plugins. The contract says what each member does."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal

from torch import Tensor

from ..base.errors import InputError, suggest
from ..contracts.analysis import SampledFit
from ..contracts.step import Step
from ..contracts.training import Batch, Split
from ..contracts.weights import GRADIENT
from ..plugin.registry import default_spectrum
from .batches import move
from .own_groups import group_of

if TYPE_CHECKING:
    from .learner import Learner


class LiveStep(Step):
    """A step of a learner. Only rank 0 has an observation, so the others write nothing."""

    def __init__(self, learner: Learner, number: int, batches: Sequence[Batch]) -> None:
        self.number = number
        self.model = learner.experiment.model
        self.optimizer = learner.experiment.optimizer
        self._learner = learner
        self._experiment = learner.experiment
        self._observation = learner.observation
        self._batches = batches

    # The position in the run, and the data.

    @property
    def epoch(self) -> float:
        return self.number / self._experiment.steps_per_epoch

    @property
    def ends_epoch(self) -> bool:
        return self._experiment.epochs.due(self.number)

    @property
    def batches(self) -> list[Batch]:
        return [move(batch, self._experiment.device) for batch in self._batches]

    def probe(self, split: Split) -> Iterator[Batch]:
        experiment = self._experiment
        return (move(batch, experiment.device) for batch in experiment.dataset.probe(split))

    # Parameters and their updates.

    def parameter(self, name: str) -> Tensor:
        parameters = self._experiment.parameters
        if name not in parameters:
            raise InputError(f'The model has no parameter "{name}". {suggest(name, parameters)}')
        return parameters[name]

    def rate(self, name: str) -> float:
        group = group_of(self.optimizer, self.parameter(name))
        return float(group["lr"]) if group else 0.0

    def set_rate(self, name: str, rate: float) -> None:
        group = group_of(self.optimizer, self.parameter(name))
        if group is None or name not in self._experiment.own_rates:
            raise InputError(f"To set the rate of {name}, list it in needs_rates.")
        self._learner.rates.override(group, float(rate))

    def update(self, name: str) -> Tensor:
        return self.parameter(name).detach() - self._previous(name)

    def set_update(self, name: str, update: Tensor) -> None:
        self.parameter(name).detach().copy_(self._previous(name) + update)

    def optimizer_state(self, name: str) -> dict[str, Any]:
        return self.optimizer.state[self.parameter(name)]

    def _previous(self, name: str) -> Tensor:
        return self._learner.monitor.snapshot.previous(self.parameter(name))

    # The analysis.

    @property
    def is_sampled(self) -> bool:
        return self._experiment.plan.sampling.samples(self.number)

    def wanted(self, tensor: str) -> list[str]:
        plan = self._experiment.plan
        if self._observation and self.is_sampled and tensor in plan.published:
            return [matrix.name for matrix in plan.analysed]
        return []

    def publish(self, tensor: str, matrix: str, values: Tensor) -> None:
        matrices = self._experiment.matrices
        if matrix not in self.model.matrices:
            raise InputError(f'The model has no matrix "{matrix}". {suggest(matrix, matrices)}')
        if tensor == GRADIENT or values.ndim < 2:
            raise InputError(f'"{tensor}" cannot be published: it is taken, or has under two axes.')
        if values.is_complex():
            raise InputError(f'"{tensor}" is complex, and rg analyses only real matrices.')

        if self._observation and matrix in self.wanted(tensor):
            self._observation.publish(matrices[matrix].published_as(tensor), values)

    def latest_fit(self, matrix: str, spectrum: str | None = None) -> SampledFit | None:
        if spectrum is None:
            spectrum = default_spectrum()

        plan = self._experiment.plan
        is_analysed = any(each.name == matrix for each in plan.analysed)
        if spectrum not in plan.sampling.lags or not is_analysed:
            raise InputError(f"An intervention reads {spectrum} of {matrix}; add it to [analysis].")

        fit = None
        if self._observation:
            self._observation.spectra_read.add(spectrum)
            fit = self._observation.writer.latest_fit(matrix, spectrum)
        return self._learner.ranks.broadcast(fit)

    # The other ranks, and the run folder.

    def reduce(self, tensor: Tensor, how: Literal["sum", "max"]) -> Tensor:
        return self._learner.ranks.all_reduce(tensor, how)

    def log(self, table: str, **columns: Any) -> None:
        if columns.get("step", self.number) != self.number:
            raise InputError(f'The column "step" of {table}.csv is taken.')
        if self._observation:
            self._observation.log.add_for_plugin(table, {"step": self.number, **columns})

    def announce(self, event: str, message: str) -> None:
        if self._observation:
            self._observation.log.announce(self.number, event, message)
