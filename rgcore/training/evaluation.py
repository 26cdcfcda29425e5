"""Rows of metrics.csv, and the weights with the lowest validation loss."""

import math
from typing import Any

import torch

from ..analysis.sampling import Cadence
from ..base.errors import InputError
from ..contracts.training import Split
from ..kernels.threads import reserved_cores
from ..store.weights import KeptWeights, weights_of
from ..writing.writer import RunWriter
from .batches import move
from .device import autocast
from .learner import Learner
from .monitor import COLUMNS
from .preserving import preserved
from .snapshots import is_large

Metrics = dict[str, Any]  # a row of metrics.csv; the model and the interventions name its columns
_HOST_COLUMNS = ("step", "epoch", *COLUMNS)
_HOST_PREFIXES = ("train_", "val_", "test_", "lr_")


def is_host_column(name: str) -> bool:
    """Whether metrics.csv has, or may come to have, a column of its own by that name."""
    return name in _HOST_COLUMNS or name.startswith(_HOST_PREFIXES)


class Evaluation:
    """Scores the model on its probes, logs the scores, and remembers its best weights."""

    def __init__(self, learner: Learner, writer: RunWriter) -> None:
        experiment = learner.experiment
        train = experiment.spec.train
        self._learner = learner
        self._experiment = experiment
        self._writer = writer

        self._row_cadence = Cadence(train.eval_every)
        self._test_cadence = self._row_cadence
        if train.test_every_epochs:
            self._test_cadence = Cadence(train.test_every_epochs * experiment.steps_per_epoch)

        self.latest: Metrics = {}
        self.best: Metrics = {}
        # A large model's best weights are kept in the run folder, and not in memory.
        folder = writer.folder.path if is_large(experiment.model.module) else None
        self.best_weights = KeptWeights(folder)
        self.earlier_seconds = 0.0  # of training, up to the checkpoint that this launch began from

    def is_due(self, step: int) -> bool:
        """Whether this step gets a row of metrics."""
        return self._row_cadence.due(step) or self._test_is_due(step)

    def add_row(self) -> Metrics:
        """Evaluate the current step, and log its row."""
        learner = self._learner
        writer = self._writer
        with writer.stopwatch.phase("evaluate"), reserved_cores(0):
            columns = self._training_columns()
            with learner.at_evaluation_point():
                scores = self._score(learner.step)
                self.latest = scores | columns
                if self._is_best(scores):
                    self.best = self.latest
                    self.best_weights.keep(weights_of(self._experiment.model.module, copy=False))
            writer.log.add("metrics", self.latest)

            # The time has a table of its own, so that metrics.csv repeats bit for bit.
            seconds = self.earlier_seconds + writer.stopwatch.seconds["train"]
            writer.log.add("timing", {"step": learner.step, "seconds": round(seconds, 3)})
        return self.latest

    def _test_is_due(self, step: int) -> bool:
        return self._test_cadence.due(step) or step in (0, self._experiment.steps)

    def _is_best(self, scores: Metrics) -> bool:
        return bool(scores["val_loss"] < self.best.get("val_loss", math.inf))

    def _training_columns(self) -> dict[str, float]:
        """The learning rates, the statistics of recent steps, and the interventions' metrics."""
        learner = self._learner
        columns = {}
        if learner.step > 0:
            rates = learner.rates.at(learner.step)
            for group, rate in zip(self._experiment.groups, rates, strict=True):
                columns[f"lr_{group.name}"] = rate
        columns |= learner.monitor.take_columns()

        for chosen, intervention in self._experiment.chosen_interventions():
            for key, value in intervention.metrics().items():
                if key in columns or is_host_column(key):
                    raise InputError(f'{chosen} gives the column "{key}", which is taken.')
                columns[key] = float(value)
        return columns

    def _score(self, step: int) -> Metrics:
        """The model's metrics on the probes of the data set."""
        experiment = self._experiment
        model = experiment.model
        with (
            torch.no_grad(),
            # How often we look must not change the run.
            preserved(model, experiment.device, parameters=False),
            autocast(experiment.spec.train, experiment.device),
        ):
            model.module.eval()
            scores: Metrics = {"step": step, "epoch": step / experiment.steps_per_epoch}
            scores |= self._probe("train")
            scores |= self._probe("val")
            # The best checkpoint always has test metrics, whatever their cadence.
            if self._is_best(scores) or self._test_is_due(step):
                scores |= self._test_scores()
        model.module.train()
        return scores

    def _test_scores(self) -> dict[str, float]:
        experiment = self._experiment
        scores = self._probe("test")
        for key, value in experiment.model.monitor(experiment.dataset).items():
            if f"test_{key}" in scores:
                raise InputError(f'{experiment.spec.model} gives "{key}" twice.')
            scores[f"test_{key}"] = float(value)
        return scores

    def _probe(self, split: Split) -> dict[str, float]:
        experiment = self._experiment
        batches = (move(batch, experiment.device) for batch in experiment.dataset.probe(split))
        scores = experiment.model.evaluate(batches)
        return {f"{split}_{key}": float(value) for key, value in scores.items()}

    def state_dict(self) -> dict[str, Any]:
        return {"row": self.best, "weights": self.best_weights.read()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best = state["row"]
        self.best_weights.keep(state["weights"])
