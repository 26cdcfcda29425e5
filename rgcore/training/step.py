"""What an intervention can see and do during a step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal

import attrs

from ..base.errors import InputError, suggest
from ..plugin.analysis import SampledFit
from ..plugin.weights import GRADIENT
from .batches import move

if TYPE_CHECKING:
    from torch import Tensor

    from ..plugin.training import Batch, Model, Optimizer, Split
    from ..store.log import Log
    from ..writing.observer import Observer
    from .learner import Learner


@attrs.define
class Watcher:
    """What a step reaches the run folder through."""

    observer: Observer
    log: Log
    spectra_read: set[str] = attrs.Factory(set)  # by interventions
    published: dict[str, Tensor] = attrs.Factory(dict)  # in this step, by the name in captures
    shapes: dict[str, tuple[int, ...]] = attrs.Factory(dict)  # of all that has been published

    def publish(self, name: str, values: Tensor) -> None:
        shape = self.shapes.setdefault(name, tuple(values.shape))
        if shape != values.shape:
            raise InputError(f"{name} was published as {shape}, and now as {tuple(values.shape)}.")
        copy = self.observer.copy(values)
        # Two spectra of one tensor may each publish it.
        first = self.published.setdefault(name, copy)
        if first is not copy and not first.allclose(copy, rtol=0, atol=0, equal_nan=True):
            raise InputError(f"{name} was published twice in one step, with other values.")

    def take_published(self) -> dict[str, Tensor]:
        published, self.published = self.published, {}
        return published


class Step:
    """The step under way. Interventions run without autograd, so they may edit tensors in place.

    Under torchrun every rank runs them, and they must all end with the same weights.
    """

    def __init__(self, learner: Learner, number: int, batches: Sequence[Batch]) -> None:
        self._learner, self._batches, self._watcher = learner, batches, learner.watcher
        self._experiment = learner.experiment
        self.number = number  # the first update is step 1
        self.model: Model = learner.experiment.model  # that is being trained
        self.optimizer: Optimizer = learner.experiment.optimizer  # that updates it

    @property
    def batches(self) -> list[Batch]:
        """Those that this step trains on, on the model's device. Every rank gets them all."""
        return [move(batch, self._experiment.device) for batch in self._batches]

    def probe(self, split: Split) -> Iterator[Batch]:
        """The data set's fixed batches for evaluation, on the model's device."""
        experiment = self._experiment
        return (move(batch, experiment.device) for batch in experiment.dataset.probe(split))

    @property
    def is_sampled(self) -> bool:
        """Whether the analysis will take the weights that this step ends with."""
        return self._experiment.plan.sampling.samples(self.number)

    def rate(self, name: str) -> float:
        """The learning rate of a parameter in this step; 0 if it is not trained."""
        parameter, groups = self.parameter(name), self.optimizer.param_groups
        own = (group for group in groups if any(p is parameter for p in group["params"]))
        return float(next(own, {"lr": 0.0})["lr"])

    def wanted(self, tensor: str) -> list[str]:
        """The matrices for which the analysis would read a tensor of that name at this step."""
        plan = self._experiment.plan
        is_read = self._watcher and self.is_sampled and tensor in plan.published
        return [matrix.name for matrix in plan.analysed] if is_read else []

    def publish(self, tensor: str, matrix: str, values: Tensor) -> None:
        """Hand the analysis a copy of a tensor that goes with a matrix, such as its "momentum".

        It is captured, and fitted by each spectrum that `reads` it. It needs two axes or more, and
        the same shape at every step. Unless it is `wanted`, nothing happens.
        """
        matrices = self._experiment.matrices
        if matrix not in self.model.matrices:
            raise InputError(f'The model has no matrix "{matrix}". {suggest(matrix, matrices)}')
        if tensor == GRADIENT or values.ndim < 2:
            raise InputError(f'"{tensor}" cannot be published: it is taken, or has under two axes.')
        if values.is_complex():
            raise InputError(f'"{tensor}" is complex, and rg analyses only real matrices.')
        if self._watcher and matrix in self.wanted(tensor):
            self._watcher.publish(matrices[matrix].published_as(tensor), values)

    @property
    def epoch(self) -> float:
        """Epochs done once this step is."""
        return self.number / self._experiment.steps_per_epoch

    @property
    def ends_epoch(self) -> bool:
        """Whether an epoch is done once this step is."""
        return self._experiment.epochs.due(self.number)

    def parameter(self, name: str) -> Tensor:
        """The live parameter of that name."""
        parameters = self._experiment.parameters
        if name not in parameters:
            raise InputError(f'The model has no parameter "{name}". {suggest(name, parameters)}')
        return parameters[name]

    def update(self, name: str) -> Tensor:
        """How far a trainable parameter has moved in this step, weight decay included."""
        return self.parameter(name).detach() - self._previous(name)

    def set_update(self, name: str, update: Tensor) -> None:
        """Replace that move. For `after_step`."""
        self.parameter(name).detach().copy_(self._previous(name) + update)

    def optimizer_state(self, name: str) -> dict[str, Any]:
        """A parameter's live buffers, such as "momentum_buffer". Empty before its first update."""
        return self.optimizer.state[self.parameter(name)]

    def latest_fit(self, matrix: str, spectrum: str = "weight-esd") -> SampledFit | None:
        """The fit at the last sampled step before this one, if there has been one."""
        plan = self._experiment.plan
        if spectrum not in plan.sampling.lags or all(m.name != matrix for m in plan.analysed):
            raise InputError(f"An intervention reads {spectrum} of {matrix}; add it to [analysis].")
        fit = None
        if self._watcher:
            self._watcher.spectra_read.add(spectrum)
            fit = self._watcher.observer.latest_fit(matrix, spectrum)
        return self._learner.ranks.from_leader(fit)

    def reduce(self, tensor: Tensor, how: Literal["sum", "max"]) -> Tensor:
        """Over the ranks, for what a hook has seen of one rank's examples. All must call it."""
        return self._learner.ranks.reduce(tensor, how)

    def log(self, table: str, **columns: Any) -> None:
        """Add a row to TABLE.csv in the run folder. A resume neither loses nor repeats rows."""
        if columns.get("step", self.number) != self.number:
            raise InputError(f'The column "step" of {table}.csv is taken.')
        if self._watcher:
            self._watcher.log.add_for_plugin(table, {"step": self.number, **columns})

    def announce(self, event: str, message: str) -> None:
        """Tell the user now, and keep it in events.csv and the report."""
        if self._watcher:
            self._watcher.log.announce(self.number, event, message)

    def _previous(self, name: str) -> Tensor:
        return self._learner.monitor.earlier.previous(self.parameter(name))
