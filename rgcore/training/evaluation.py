"""Rows of metrics.csv, and the weights with the lowest validation loss."""

import math
from pathlib import Path
from typing import Any

import torch

from ..analysis.sampling import Cadence
from ..base.errors import InputError
from ..plugin.training import Split
from ..store.weights import KeptWeights, weights_of
from .batches import move
from .device import autocast
from .earlier import is_large
from .experiment import Experiment
from .monitor import COLUMNS
from .preserving import preserved


def is_host_column(name: str) -> bool:
    """Whether metrics.csv has, or may come to have, a column of its own by that name."""
    return name in ("step", "epoch", *COLUMNS) or name.startswith(
        ("train_", "val_", "test_", "lr_")
    )


class Evaluation:
    """Scores the model on its probes, and remembers its best weights."""

    def __init__(self, experiment: Experiment, folder: Path) -> None:
        self._experiment, train = experiment, experiment.spec.train
        self._rows = Cadence(train.eval_every)
        epochs = train.test_every_epochs
        self._tests = Cadence(epochs * experiment.steps_per_epoch) if epochs else self._rows
        self.best: dict[str, Any] = {}  # its row
        self.best_weights = KeptWeights(folder if is_large(experiment.model.module) else None)

    def due(self, step: int) -> bool:
        return self._rows.due(step) or self._tests_due(step)

    def _tests_due(self, step: int) -> bool:
        return self._tests.due(step) or step in (0, self._experiment.steps)

    def row(self, step: int, extra: dict[str, float]) -> dict[str, Any]:
        experiment = self._experiment
        model = experiment.model
        with (
            torch.no_grad(),
            # How often we look must not change the run.
            preserved(model, experiment.device, parameters=False),
            autocast(experiment.spec.train, experiment.device),
        ):
            model.module.eval()
            row = {"step": step, "epoch": step / experiment.steps_per_epoch}
            row |= self._probe("train") | self._probe("val")
            improved = row["val_loss"] < self.best.get("val_loss", math.inf)
            if improved or self._tests_due(step):  # so the selected checkpoint always has them
                row |= self._probe("test")
                for key, value in model.monitor(experiment.dataset).items():
                    if f"test_{key}" in row:
                        raise InputError(f'{experiment.spec.model} gives "{key}" twice.')
                    row[f"test_{key}"] = float(value)
        model.module.train()
        row |= extra
        if improved:
            self.best = row
            self.best_weights.keep(weights_of(model.module, copy=False))
        return row

    def _probe(self, split: Split) -> dict[str, float]:
        experiment = self._experiment
        batches = (move(batch, experiment.device) for batch in experiment.dataset.probe(split))
        return {f"{split}_{k}": float(v) for k, v in experiment.model.evaluate(batches).items()}

    def state_dict(self) -> dict[str, Any]:
        return {"row": self.best, "weights": self.best_weights.read()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best = state["row"]
        self.best_weights.keep(state["weights"])
