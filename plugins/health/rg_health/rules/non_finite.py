"""The rule for NaNs and infinities."""

import math
from collections.abc import Iterator

from ..contract import Reading, Rule, Symptom
from .memory import figure

_ADVICE = "go back to a checkpoint from before then, and lower the rate or raise the precision"


class NonFinite(Rule):
    """A NaN or an infinity, with the first layer that had one."""

    order = 0
    sees_non_finite = True

    def __init__(self) -> None:
        self._last_good_step: int | None = None
        self._last_loss: float | None = None

    def check(self, reading: Reading) -> Iterator[Symptom]:
        job = reading.job
        where = job.non_finite_layer or ""
        if where:
            finding = f"{where} is the first layer seen with a NaN or an infinity"
        elif not _is_finite(job.loss) or not _is_finite(job.max_loss):
            finding = "the loss has been NaN or infinite"
        elif not _is_finite(job.val_loss):
            finding = "the validation loss is NaN or infinite"
        elif job.non_finite_step is not None:
            finding = f"a NaN or an infinity has been seen, first at step {job.non_finite_step:,}"
        else:
            # A gradient that overflows is no fault by itself: a GradScaler skips such steps.
            self._last_good_step = reading.step
            self._last_loss = job.loss
            return

        if self._last_loss is not None:
            finding += f", after a loss of {figure(self._last_loss)}"
        since = reading.step if self._last_good_step is None else self._last_good_step
        yield Symptom(where=where, since=since, finding=finding, advice=_ADVICE)


def _is_finite(value: float | None) -> bool:
    return value is None or math.isfinite(value)
