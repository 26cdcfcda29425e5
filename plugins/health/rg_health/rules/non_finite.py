"""The rule for NaNs and infinities."""

import math
from collections.abc import Iterator

from ..contract import LayerHealth, Reading, Rule, Symptom
from .memory import figure

SKIPPED_READINGS = 5
LARGEST_NORM = 2.0**64  # its square overflows float32, which is where `rg run` gives up
_ADVICE = "roll back, and then lower the learning rate or raise the precision"


class NonFinite(Rule):
    """A NaN or an infinity, with the first layer that had one."""

    order = 0
    sees_non_finite = True

    def __init__(self) -> None:
        self._last_good_step: int | None = None
        self._last_loss: float | None = None
        self._skipped = 0  # readings in a row

    def check(self, reading: Reading) -> Iterator[Symptom]:
        job = reading.job
        # A GradScaler lets a step overflow now and then, and skips it. That is no fault by itself.
        self._skipped = self._skipped + 1 if job.is_skipped else 0
        is_stuck = self._skipped >= SKIPPED_READINGS
        if job.is_skipped and not is_stuck and _is_finite(job.loss):
            return
        if reading.is_finite and not is_stuck:
            huge = [each for each in reading.matrices.values() if (each.norm or 0) >= LARGEST_NORM]
            if huge:
                yield self._too_large(reading.step, huge)
                return
            self._last_good_step = reading.step
            self._last_loss = job.loss
            return

        where = job.non_finite_layer or ""
        if where:
            # A member of an nn.Sequential may have a bare number for its name.
            name = f"layer {where}" if where.isdecimal() else where
            finding = f"{name} is the first layer seen with a NaN or an infinity"
        elif not _is_finite(job.loss):
            finding = "the loss has been NaN or infinite"
        elif not _is_finite(job.val_loss):
            finding = "the validation loss is NaN or infinite"
        elif is_stuck:
            finding = f"the gradient has overflowed at each of the last {self._skipped} readings"
        else:
            finding = "a NaN or an infinity has appeared in the model"
        if self._last_loss is not None:
            finding += f", after a mean loss of {figure(self._last_loss)} at the last reading"
        since = reading.step if self._last_good_step is None else self._last_good_step
        if job.finite_loss_step is not None and not is_stuck:
            # A step's loss vouches for the update before it, and not for its own.
            since = max(since, job.finite_loss_step - 1)
        yield Symptom(where=where, since=since, finding=finding, advice=_ADVICE)

    def _too_large(self, step: int, matrices: list[LayerHealth]) -> Symptom:
        worst = max(matrices, key=lambda matrix: matrix.norm or 0)
        norm = figure(worst.norm or 0)
        finding = f"the norm of {worst.name} has reached {norm}, whose square overflows float32"
        since = step if self._last_good_step is None else self._last_good_step
        return Symptom(where=worst.name, since=since, finding=finding, advice=_ADVICE)


def _is_finite(value: float | None) -> bool:
    return value is None or math.isfinite(value)
