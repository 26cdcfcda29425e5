"""The training loop: backward, clip, step, interventions, capture, always in that order."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..analysis.method import blame
from ..analysis.sampling import Cadence
from ..base.errors import InputError
from ..base.stopwatch import Stopwatch
from ..kernels.threads import sparing
from ..optim import gradients
from ..plugin.training import Batch
from ..store.log import Log
from ..writing.observer import Observer
from .device import autocast, move, rng_state, set_rng_state
from .evaluation import Evaluation, is_host_column
from .experiment import Experiment
from .step import Step
from .vitals import Vitals

STEPS_BETWEEN_GPU_CHECKS = 50


def _passes(batches: list[Batch], size: int) -> Iterator[tuple[Batch, float]]:
    """Batches joined `size` at a time, each with its share of the step's examples."""
    examples = sum(len(targets) for _, targets in batches)
    for start in range(0, len(batches), size):
        group = batches[start : start + size]
        inputs, targets = map(torch.cat, zip(*group, strict=True)) if group[1:] else group[0]
        yield (inputs, targets), len(targets) / examples


def restore(experiment: Experiment, state: dict[str, Any]) -> None:
    """The components' part of a checkpoint."""
    experiment.model.module.load_state_dict(state["model"])
    experiment.optimizer.load_state_dict(state["optimizer"])
    for each, saved in zip(experiment.interventions, state["interventions"], strict=True):
        each.load_state_dict(saved)


class Trainer:
    def __init__(
        self, experiment: Experiment, observer: Observer, log: Log, stopwatch: Stopwatch
    ) -> None:
        self.experiment, self.observer, self.log = experiment, observer, log
        self.stopwatch, self.settings = stopwatch, experiment.spec.train
        self.epochs = Cadence(experiment.steps_per_epoch)
        self.evaluation = Evaluation(experiment)
        self.vitals = Vitals(experiment.model.module, 0)
        self.step = 0
        self.latest: dict[str, Any] = {}  # the last row of metrics
        self.spectra_read: set[str] = set()  # by interventions

    def run(
        self, save: Callable[[], None], stop: Callable[[], bool], advance: Callable[..., None]
    ) -> str:
        """Train to the end, or until `stop()`. Returns the run's status."""
        with sparing(self.experiment.spare_cores()):
            return self._run(save, stop, advance)

    def _run(
        self, save: Callable[[], None], stop: Callable[[], bool], advance: Callable[..., None]
    ) -> str:
        experiment, settings = self.experiment, self.settings
        start = self.step * settings.accumulate
        batches = experiment.dataset.batches(experiment.spec.seed, settings.batch_size, start)
        check_every = 1 if experiment.device.type == "cpu" else STEPS_BETWEEN_GPU_CHECKS
        if self.step == 0:
            self.observer.observe(0, experiment.parameters)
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
            if (looking or self.step % check_every == 0) and not self.vitals.alive():
                self.step = self.vitals.restore()
                break
            if observing:
                self.observer.observe(self.step, experiment.parameters)
            if saving:
                save()
            if stopping and not last:
                return "interrupted"
            advance(self.step, f"val loss {self.latest['val_loss']:.4f}" if self.latest else "")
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
                    blame(chosen, intervention.before_step, step)
                blame(experiment.spec.optimizer, optimizer.step)
                for chosen, intervention in acting:
                    blame(chosen, intervention.after_step, step)
            except Exception:
                self.vitals.record(loss, norm, settings.clip_norm)
                if self.vitals.alive():  # otherwise it only choked on a run that had diverged
                    raise
            else:
                self.vitals.record(loss, norm, settings.clip_norm)

    def _rates(self) -> list[float]:
        """Of the update that produces the current step."""
        schedule, groups = self.experiment.schedule, self.experiment.groups
        update = min(self.step, self.experiment.horizon) - 1
        return [schedule(update, peak, floor) for _, peak, floor in groups]

    def _evaluate(self) -> bool:
        """Add a row of metrics if one is due. False if the model has diverged."""
        if not self.evaluation.due(self.step):
            return True
        with self.stopwatch.phase("evaluate"), sparing(0):
            names = (f"lr_{name}" for name, _, _ in self.experiment.groups)
            rates = dict(zip(names, self._rates(), strict=True)) if self.step else {}
            columns = rates | self.vitals.take_row()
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
            self.log.add("metrics", self.latest)
        return math.isfinite(self.latest["val_loss"])

    def state_dict(self) -> dict[str, Any]:
        """Everything but the position in the data, which follows from the step."""
        experiment = self.experiment
        self.observer.commit()
        return {
            "step": self.step,
            "model": experiment.model.module.state_dict(),
            "optimizer": experiment.optimizer.state_dict(),
            "interventions": [each.state_dict() for each in experiment.interventions],
            "rng": rng_state(experiment.device),
            "vitals": self.vitals.state_dict(),
            "best": self.evaluation.state_dict(),
            "observer": self.observer.state_dict(),
            "log": self.log.commit(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Call `restore` first."""
        experiment = self.experiment
        self.step = state["step"]
        set_rng_state(state["rng"], experiment.device)
        self.vitals = Vitals(experiment.model.module, self.step)
        self.vitals.load_state_dict(state["vitals"])
        self.evaluation.load_state_dict(state["best"])
        self.observer.load_state_dict(state["observer"], self.step)
