"""What the analysis gets from training: the weights, and the tensors that plugins publish."""

import torch
from torch import Tensor

from ..base.errors import InputError, PluginError
from ..contracts.analysis import Spectrum
from ..contracts.step import Step
from ..contracts.weights import GRADIENT, StoredTensor
from ..writing.observer import Observer
from ..writing.writer import RunWriter
from .experiment import Experiment
from .preserving import preserved


class Observation:
    """Hands each step that is due to the run's observer. Only rank 0 has one."""

    def __init__(self, experiment: Experiment, writer: RunWriter) -> None:
        self._experiment = experiment
        tensors = {name: StoredTensor.of(each) for name, each in experiment.parameters.items()}
        self.writer = writer
        self.observer = Observer(experiment.plan, writer.pipeline, tensors)
        self.log = writer.log
        self.spectra_read: set[str] = set()  # those whose fits an intervention has asked for

        self._published: dict[str, Tensor] = {}  # in this step, by the name in the captures
        self._published_shapes: dict[str, tuple[int, ...]] = {}  # in any step
        self._announced_errors: set[str] = set()

    def is_due(self, step: int) -> bool:
        """Whether the weights after this step are to be captured or analysed."""
        return self.observer.wants(step)

    def observe(self, step: Step) -> None:
        """Capture and analyse the model as the step has left it."""
        experiment = self._experiment
        failures = self._let_spectra_publish(step) if step.is_sampled else {}
        if GRADIENT not in experiment.plan.published:
            experiment.model.module.zero_grad()  # which makes room for the copies

        published = self._published
        self._published = {}
        self.writer.observe(self.observer, step.number, published, failures)

    def publish(self, name: str, values: Tensor) -> None:
        """Keep a copy of a tensor until this step is observed."""
        shape = self._published_shapes.setdefault(name, tuple(values.shape))
        if shape != values.shape:
            raise InputError(f"{name} was published as {shape}, and now as {tuple(values.shape)}.")

        copy = self.observer.copy(values)
        # Two spectra of one tensor may each publish it.
        first = self._published.setdefault(name, copy)
        if first is not copy and not first.allclose(copy, rtol=0, atol=0, equal_nan=True):
            raise InputError(f"{name} was published twice in one step, with other values.")

    def _let_spectra_publish(self, step: Step) -> dict[str, str]:
        """Give the live model to each spectrum that uses it, and undo whatever that changes.

        Returns the error of each spectrum that failed, under the name of the tensor that it reads.
        """
        experiment = self._experiment
        failures = {}
        for chosen, spectrum in experiment.pipeline.spectra:
            if type(spectrum).publish is Spectrum.publish:  # it does nothing, so it needs no copy
                continue
            try:
                with (
                    torch.no_grad(),
                    preserved(experiment.model, experiment.device, parameters=True),
                ):
                    chosen.call(spectrum.publish, step)
            except PluginError as error:  # it costs that spectrum's rows, and not the run
                failures[spectrum.reads] = str(error)
                self._announce_once(step, str(error))
        return failures

    def _announce_once(self, step: Step, message: str) -> None:
        if message not in self._announced_errors:
            self._announced_errors.add(message)
            step.announce("error", message)
