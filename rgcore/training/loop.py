"""The training loop: backward, clip, step, interventions, capture, always in that order."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..analysis.sampling import Cadence
from ..base.console import Row, progress
from ..base.errors import InputError
from ..kernels.threads import reserved_cores
from ..optim import gradients
from ..plugin.training import Batch
from ..plugin.weights import StoredTensor
from ..writing.observer import Observer
from ..writing.writer import RunWriter
from .device import autocast, move, rng_state, set_rng_state
from .evaluation import Evaluation, is_host_column
from .experiment import Experiment
from .monitor import StepMonitor
from .step import Step

STEPS_BETWEEN_GPU_CHECKS = 50


def _passes(batches: list[Batch], size: int) -> Iterator[tuple[Batch, float]]:
    """Batches joined `size` at a time, each with its share of the step's examples."""
    examples = sum(len(targets) for _, targets in batches)
    for start in range(0, len(batches), size):
        group = batches[start : start + size]
        inputs, targets = map(torch.cat, zip(*group, strict=True)) if len(group) > 1 else group[0]
        yield (inputs, targets), len(targets) / examples


class Trainer:
    """Steps an experiment, and shows its weights to a run's writer."""

    def __init__(self, experiment: Experiment, writer: RunWriter) -> None:
        self.experiment, self.writer, self.settings = experiment, writer, experiment.spec.train
        tensors = {name: StoredTensor.of(each) for name, each in experiment.parameters.items()}
        self.observer = Observer(writer, experiment.plan, tensors)
        self.epochs = Cadence(experiment.steps_per_epoch)
        self.evaluation = Evaluation(experiment)
        self.monitor = StepMonitor(experiment.model.module, 0)
        self.step = 0
        self.latest: Row = {}  # of metrics.csv
        self.spectra_read: set[str] = set()  # by interventions

    def run(self, save: Callable[[], None], stop: Callable[[], bool]) -> str:
        """Train to the end, or until `stop()`. Returns the run's status."""
        with (
            progress("training", self.experiment.steps, self.step) as advance,
            self.writer.stopwatch.phase("train"),
            reserved_cores(self.experiment.spare_cores()),
        ):
            return self._run(save, stop, advance)

    def _run(
        self, save: Callable[[], None], stop: Callable[[], bool], advance: Callable[..., None]
    ) -> str:
        experiment, settings = self.experiment, self.settings
        start = self.step * settings.accumulate
        batches = experiment.dataset.batches(experiment.spec.seed, settings.batch_size, start)
        check_every = 1 if experiment.device.type == "cpu" else STEPS_BETWEEN_GPU_CHECKS
        if self.step == 0:
            self.observer.observe(0)
        # A step's checkpoint comes before its evaluation, so a run that is extended goes on
        # exactly as if it had never had a last step.
        while self._evaluate():
            if self.step == experiment.steps:
                return "complete"
            self.step += 1
            self._update([next(batches) for _ in range(settings.accumulate)])
            stopping, last = stop(), self.step == experiment.steps
            saving = stopping or last or self.step % settings.checkpoint_every == 0
            observing = self.observer.wants(self.step)
            looking = saving or observing or self.evaluation.due(self.step)
            if (looking or self.step % check_every == 0) and not self.monitor.alive():
                self.step = self.monitor.restore()
                break
            if observing:
                self.observer.observe(self.step)
            if saving:
                save()
            if stopping and not last:
                return "interrupted"
            loss = f", val loss {self.latest['val_loss']:.4f}" if self.latest else ""
            advance(self.step, f"step {self.step:,}{loss}")
        return "diverged"

    def _update(self, batches: list[Batch]) -> None:
        experiment, settings = self.experiment, self.settings
        model, optimizer, device = experiment.model, experiment.optimizer, experiment.device
        for group, rate in zip(optimizer.param_groups, self._rates(), strict=True):
            group["lr"] = rate
        model.module.zero_grad()
        loss = torch.zeros((), device=device)
        for batch, weight in _passes(batches, model.batches_per_pass(batches[0])):
            with autocast(settings, device):
                share = model.loss(move(batch, device)) * weight
            share.backward()
            loss += share.detach()
        with torch.no_grad():
            parameters = [p for p in model.module.parameters() if p.grad is not None]
            norm = torch.nn.utils.get_total_norm(gradients(parameters)).to(device)
            if settings.clip_norm:
                torch.nn.utils.clip_grads_with_norm_(parameters, settings.clip_norm, norm)
            step = Step(self, self.step)
            acting = list(zip(experiment.spec.interventions, experiment.interventions, strict=True))
            try:
                for chosen, intervention in acting:
                    chosen.call(intervention.before_step, step)
                experiment.spec.optimizer.call(optimizer.step)
                for chosen, intervention in acting:
                    chosen.call(intervention.after_step, step)
            except Exception:
                self.monitor.record(loss, norm, settings.clip_norm)
                if self.monitor.alive():  # otherwise it only choked on a run that had diverged
                    raise
            else:
                self.monitor.record(loss, norm, settings.clip_norm)

    def _rates(self) -> list[float]:
        """Of the update that produces the current step."""
        schedule, groups = self.experiment.schedule, self.experiment.groups
        update = min(self.step, self.experiment.horizon) - 1
        return [schedule(update, peak, floor) for _, peak, floor in groups]

    def _evaluate(self) -> bool:
        """Add a row of metrics if one is due. False if the model has diverged."""
        if not self.evaluation.due(self.step):
            return True
        with self.writer.stopwatch.phase("evaluate"), reserved_cores(0):
            names = (f"lr_{name}" for name, _, _ in self.experiment.groups)
            rates = dict(zip(names, self._rates(), strict=True)) if self.step else {}
            columns = rates | self.monitor.take_row()
            experiment = self.experiment
            for chosen, each in zip(
                experiment.spec.interventions, experiment.interventions, strict=True
            ):
                own = {key: float(value) for key, value in each.metrics().items()}
                for key in own:
                    if key in columns or is_host_column(key):
                        raise InputError(f'{chosen} gives the column "{key}", which is taken.')
                columns |= own
            self.latest = self.evaluation.row(self.step, columns)
            self.writer.log.add("metrics", self.latest)
        return math.isfinite(self.latest["val_loss"])

    def state_dict(self) -> dict[str, Any]:
        """Everything but the position in the data, which follows from the step."""
        experiment = self.experiment
        rows = self.observer.commit()
        return {
            "step": self.step,
            "model": experiment.model.module.state_dict(),
            "optimizer": experiment.optimizer.state_dict(),
            "interventions": [each.state_dict() for each in experiment.interventions],
            "rng": rng_state(experiment.device),
            "vitals": self.monitor.state_dict(),
            "best": self.evaluation.state_dict(),
            "observer": self.observer.state_dict(),
            "log": rows,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """All but the observer's part, which needs the run folder to be wound back first."""
        experiment = self.experiment
        self.step = state["step"]
        experiment.model.module.load_state_dict(state["model"])
        experiment.optimizer.load_state_dict(state["optimizer"])
        for each, saved in zip(experiment.interventions, state["interventions"], strict=True):
            each.load_state_dict(saved)
        set_rng_state(state["rng"], experiment.device)
        self.monitor = StepMonitor(experiment.model.module, self.step)
        self.monitor.load_state_dict(state["vitals"])
        self.evaluation.load_state_dict(state["best"])
