"""The training loop of a run's leader: step, capture, checkpoint, evaluate."""

import math
from collections.abc import Callable
from typing import Any

import torch

from ..base.console import Row, note, progress
from ..base.errors import InputError, PluginError
from ..kernels.threads import reserved_cores
from ..plugin.analysis import Spectrum
from ..plugin.weights import GRADIENT, StoredTensor
from ..writing.observer import Observer
from ..writing.writer import RunWriter
from .earlier import is_large
from .evaluation import Evaluation, is_host_column
from .experiment import Experiment
from .learner import Learner
from .preserving import preserved
from .ranks import Order, Ranks
from .step import Step, Watcher

STEPS_BETWEEN_GPU_CHECKS = 50


class Trainer:
    """Steps an experiment, and shows its weights to a run's writer."""

    def __init__(self, experiment: Experiment, writer: RunWriter, ranks: Ranks) -> None:
        self.experiment, self.writer, self.ranks = experiment, writer, ranks
        tensors = {name: StoredTensor.of(each) for name, each in experiment.parameters.items()}
        self.observer = Observer(writer, experiment.plan, tensors)
        self.watcher = Watcher(self.observer, writer.log)
        self.learner = Learner(experiment, ranks, self.watcher)
        self.evaluation = Evaluation(experiment, writer.folder.path)
        self.latest: Row = {}  # of metrics.csv
        self.has_finite_weights = True
        self._earlier_seconds = 0.0  # of training alone, up to the checkpoint that it began from
        self._complaints: set[str] = set()

    @property
    def step(self) -> int:
        return self.learner.step

    def run(self, save: Callable[[], None], stop: Callable[[], bool]) -> str:
        """Train to the end, or until `stop()`. Returns the run's status."""
        self._earlier_seconds = self.writer.manifest.seconds.get("train", 0.0)
        with (
            progress("training", self.experiment.steps, self.step) as advance,
            self.writer.stopwatch.phase("train"),
            reserved_cores(self.experiment.spare_cores()),
        ):
            status = self._run(save, stop, advance)
        self.ranks.exchange(Order.END)
        return status

    def _run(
        self, save: Callable[[], None], stop: Callable[[], bool], advance: Callable[..., None]
    ) -> str:
        experiment, learner = self.experiment, self.learner
        can_wait = experiment.device.type == "cpu" or is_large(experiment.model.module)
        check_every = 1 if can_wait else STEPS_BETWEEN_GPU_CHECKS
        if self.step == 0:
            self._list_skipped()
            self.observer.observe(0)
        self._announce_lost_attributes()
        # A step's checkpoint comes before its evaluation, so a run that is extended goes on
        # exactly as if it had never had a last step.
        while self._evaluate():
            if self.step == experiment.steps:
                return "complete"
            _, others_stop = self.ranks.exchange(Order.STEP)
            step = learner.advance()
            stopping, last = stop() or others_stop, self.step == experiment.steps
            saving = stopping or last or self.step % experiment.spec.train.checkpoint_every == 0
            observing = self.observer.wants(self.step)
            looking = saving or observing or self.evaluation.due(self.step)
            if (looking or self.step % check_every == 0) and not learner.monitor.alive():
                self.has_finite_weights = learner.monitor.earlier.restore()
                learner.step = learner.monitor.good_step
                break
            if observing:
                self._observe(step)
            if looking:  # so that any copy of the weights takes the gradient's memory
                experiment.model.module.zero_grad()
            if saving:
                self._compare_ranks()
                save()
            if stopping and not last:
                return "interrupted"
            loss = f", val loss {self.latest['val_loss']:.4f}" if self.latest else ""
            advance(self.step, f"step {self.step:,}{loss}")
        return "diverged"

    def _list_skipped(self) -> None:
        for name, reason in self.experiment.skipped.items():
            note(f"Skipped {name}: {reason}.")
            self.writer.log.add("skipped", {"step": 0, "tensor": name, "reason": reason})

    def _announce_lost_attributes(self) -> None:
        if self.learner.lost_attributes:
            self.writer.log.announce(
                self.step,
                "resume",
                f"The checkpoint could not hold {', '.join(self.learner.lost_attributes)}. If "
                "training depends on that, the weights will differ from an unbroken run's.",
            )

    def _observe(self, step: Step) -> None:
        experiment = self.experiment
        with self.learner.at_evaluation_point():
            failures = self._let_spectra_publish(step) if step.is_sampled else {}
            if GRADIENT not in experiment.plan.published:
                experiment.model.module.zero_grad()
            self.observer.observe(self.step, self.watcher.take_published(), failures)

    def _let_spectra_publish(self, step: Step) -> dict[str, str]:
        """Each sees the model as the step has left it. Returns their errors, by `reads`."""
        experiment = self.experiment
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
                if str(error) not in self._complaints:
                    self._complaints.add(str(error))
                    step.announce("error", str(error))
        return failures

    def _compare_ranks(self) -> None:
        if self.ranks.count > 1:
            self.ranks.exchange(Order.COMPARE)
            self.learner.compare_ranks()

    def _evaluate(self) -> bool:
        """Add a row of metrics if one is due. False if the model has diverged."""
        if not self.evaluation.due(self.step):
            return True
        experiment, learner = self.experiment, self.learner
        with self.writer.stopwatch.phase("evaluate"), reserved_cores(0):
            names = (f"lr_{name}" for name, _, _ in experiment.groups)
            rates = dict(zip(names, learner.rates(), strict=True)) if self.step else {}
            columns = rates | learner.monitor.take_row()
            for chosen, each in zip(
                experiment.spec.interventions, experiment.interventions, strict=True
            ):
                own = {key: float(value) for key, value in each.metrics().items()}
                for key in own:
                    if key in columns or is_host_column(key):
                        raise InputError(f'{chosen} gives the column "{key}", which is taken.')
                columns |= own
            with learner.at_evaluation_point():
                self.latest = self.evaluation.row(self.step, columns)
            self.writer.log.add("metrics", self.latest)
            # In a table of their own, so that metrics.csv repeats bit for bit.
            seconds = self._earlier_seconds + self.writer.stopwatch.seconds["train"]
            self.writer.log.add("timing", {"step": self.step, "seconds": round(seconds, 3)})
        return math.isfinite(self.latest["val_loss"])

    def state_dict(self) -> dict[str, Any]:
        rows = self.observer.commit()
        own = {"best": self.evaluation.state_dict(), "observer": self.observer.state_dict()}
        return self.learner.state_dict() | own | {"log": rows}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """All but the observer's part, which needs the run folder to be wound back first."""
        self.learner.load_state_dict(state)
        self.evaluation.load_state_dict(state["best"])
