"""What the analysis gets from training: the weights, and the tensors that plugins publish."""

import functools

import torch
from torch import Tensor

from ..analysis.probed import model_spectra
from ..base.errors import InputError, PluginError
from ..contracts.analysis import Spectrum
from ..contracts.step import Step
from ..contracts.weights import GRADIENT, StoredTensor
from ..kernels.threads import reserved_cores
from ..writing.observer import Observer
from ..writing.writer import RunWriter
from .experiment import Experiment
from .preserving import preserved
from .probing.stored import live_subject, state_to_capture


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
        self._hand_over(step.number, published, failures)

    def observe_start(self) -> None:
        """Capture and analyse the initial weights."""
        self._hand_over(0, {}, {})

    def _hand_over(self, step: int, others: dict[str, Tensor], failures: dict[str, str]) -> None:
        """Probe the model and copy its state, if they are due, and give the step to the writer."""
        experiment = self._experiment
        if experiment.plan.sampling.samples(step) and model_spectra(experiment.pipeline):
            with self.writer.stopwatch.phase("analysis"), reserved_cores(0):
                open_probe = functools.partial(live_subject(experiment).probe, step)
                for error in self.observer.probe(step, open_probe):
                    self._announce_once(step, error)
        if experiment.plan.stores_state(step):
            with self.writer.stopwatch.phase("capture"):
                others = others | state_to_capture(experiment, step)
        self.writer.observe(self.observer, step, others, failures)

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
                self._announce_once(step.number, str(error))
        return failures

    def _announce_once(self, step: int, message: str) -> None:
        if message not in self._announced_errors:
            self._announced_errors.add(message)
            self.log.announce(step, "error", message)
