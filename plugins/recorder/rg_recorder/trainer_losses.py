"""Sees the losses that the Trainer of transformers hides.

Under `logging_nan_inf_filter`, which is on by default, the Trainer replaces a loss that is NaN or
infinite by a made-up one, and may log a mean of 0. No callback is shown the real loss, so the
Trainer's `training_step` is wrapped while the job runs. The filter waits for each loss to arrive
from the GPU, so reading it here adds no wait.
"""

import functools
import math
from typing import Any


class TrainerLosses:
    """The true losses of this rank's steps since the Trainer last logged."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._own_method = vars(trainer).get("training_step")  # if the user has replaced it too
        self._running_loss = 0.0  # of the step under way; the Trainer has scaled each batch's part
        self._losses: list[float] = []
        self._was_finite = True  # the loss of the previous step
        training_step = trainer.training_step

        @functools.wraps(training_step)
        def watched(*args: Any, **kwargs: Any) -> Any:
            loss = training_step(*args, **kwargs)
            self._running_loss += loss.item()
            return loss

        trainer.training_step = watched

    def end_step(self) -> dict[str, float]:
        """The metrics to record for the step that has just ended.

        They hold its loss if that is not finite, or is the first to be finite again. The Trainer
        may never log again, and a job whose last recorded loss is NaN counts as diverged.
        """
        loss = self._running_loss
        self._running_loss = 0.0
        self._losses.append(loss)

        is_ordinary = self._was_finite and math.isfinite(loss)
        self._was_finite = math.isfinite(loss)
        return {} if is_ordinary else {"train_loss": loss}

    def corrected(self, logged: float) -> float:
        """What to record when the Trainer logs this mean loss.

        A step whose loss is not finite keeps that loss. A later step gets the mean of the finite
        ones, so that a job which has recovered is not taken to have diverged.
        """
        losses = self._losses
        self._losses = []
        finite = [loss for loss in losses if math.isfinite(loss)]
        if len(finite) == len(losses):
            return logged
        if not math.isfinite(losses[-1]):
            return losses[-1]
        return sum(finite) / len(finite)

    def close(self) -> None:
        """Give the Trainer its own method back."""
        if self._own_method is None:
            vars(self._trainer).pop("training_step", None)
        else:
            self._trainer.training_step = self._own_method
