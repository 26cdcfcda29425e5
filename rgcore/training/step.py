"""What an intervention can see and do during a step."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..base.errors import InputError, suggest
from ..plugin.analysis import Fit

if TYPE_CHECKING:
    from torch import Tensor

    from ..plugin.training import Model, Optimizer
    from .loop import Trainer


class Step:
    """The step under way. Interventions run without autograd, so they may edit tensors in place."""

    def __init__(self, trainer: Trainer, number: int) -> None:
        self._trainer = trainer
        self.number = number  # the first update is step 1
        self.model: Model = trainer.experiment.model
        self.optimizer: Optimizer = trainer.experiment.optimizer

    @property
    def epoch(self) -> float:
        """Epochs done once this step is."""
        return self.number / self._trainer.experiment.steps_per_epoch

    @property
    def ends_epoch(self) -> bool:
        return self._trainer.epochs.due(self.number)

    def parameter(self, name: str) -> Tensor:
        parameters = self._trainer.experiment.parameters
        if name not in parameters:
            raise InputError(f'The model has no parameter "{name}". {suggest(name, parameters)}')
        return parameters[name]

    def update(self, name: str) -> Tensor:
        """How far a trainable parameter has moved in this step, weight decay included."""
        return self.parameter(name).detach() - self._trainer.monitor.previous(name)

    def set_update(self, name: str, update: Tensor) -> None:
        """Replace that move. For `after_step`."""
        self.parameter(name).detach().copy_(self._trainer.monitor.previous(name) + update)

    def optimizer_state(self, name: str) -> dict[str, Any]:
        """A parameter's live buffers, such as "momentum_buffer". Empty before its first update."""
        return self.optimizer.state[self.parameter(name)]

    def latest_fit(self, matrix: str, spectrum: str = "weight-esd") -> Fit | None:
        """The fit at the last sampled step before this one, if there has been one."""
        plan = self._trainer.experiment.plan
        if spectrum not in plan.sampling.lags or all(m.name != matrix for m in plan.analysed):
            raise InputError(f"An intervention reads {spectrum} of {matrix}; add it to [analysis].")
        self._trainer.spectra_read.add(spectrum)
        return self._trainer.observer.latest_fit(matrix, spectrum)

    def log(self, table: str, **columns: Any) -> None:
        """Add a row to TABLE.csv in the run folder. A resume neither loses nor repeats rows."""
        if columns.get("step", self.number) != self.number:
            raise InputError(f'The column "step" of {table}.csv is taken.')
        self._trainer.writer.log.add_for_plugin(table, {"step": self.number, **columns})

    def announce(self, event: str, message: str) -> None:
        """Tell the user now, and keep it in events.csv and the report."""
        self._trainer.writer.log.announce(self.number, event, message)
