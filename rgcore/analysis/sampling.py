"""Which steps the analysis samples."""

import math
from collections.abc import Iterator

import attrs

from ..base.errors import InputError
from ..plugin.analysis import Lag
from .pipeline import Pipeline

DEFAULT_EVERY = 10
MAX_SAMPLES = 10**6


@attrs.frozen
class Cadence:
    """The first whole step at or after each multiple of a period."""

    period: float

    def count(self, step: int) -> int:
        return math.floor(step / max(1.0, self.period) + 1e-9)

    def due(self, step: int) -> bool:
        return self.count(step) > self.count(step - 1)

    def steps(self, last: int) -> Iterator[int]:
        period = max(1.0, self.period)
        return (math.ceil((k - 1e-9) * period) for k in range(1, self.count(last) + 1))


@attrs.frozen
class Sampling:
    """The sampled steps of a run, and the earlier ones whose weights they need."""

    cadence: Cadence
    last: int | None  # None while the end is not known
    lags: dict[str, Lag]  # by spectrum

    @classmethod
    def of(cls, pipeline: Pipeline, last: int | None, steps_per_epoch: float | None) -> "Sampling":
        settings, lags = pipeline.settings, pipeline.lags
        period: float = settings.every or DEFAULT_EVERY
        if settings.every_epochs:
            if steps_per_epoch is None:
                raise InputError("analysis.every_epochs needs epochs; use analysis.every here.")
            period = settings.every_epochs * steps_per_epoch
        for label, lag in lags.items():
            if last is not None and isinstance(lag, int) and lag > last:
                raise InputError(f"{label} has a lag of {lag} steps, and the run only {last}.")
        if lags and last and Cadence(period).count(last) > MAX_SAMPLES:
            raise InputError(f"That is over {MAX_SAMPLES:,} sampled steps. Raise analysis.every.")
        return cls(Cadence(period), last, lags)

    def samples(self, step: int) -> bool:
        return bool(self.lags) and step > 0 and (step == self.last or self.cadence.due(step))

    def steps(self, upto: int) -> Iterator[int]:
        if self.lags:
            yield from self.cadence.steps(upto)
            if self.last and self.last <= upto and not self.cadence.due(self.last):
                yield self.last

    def needed_after(self, step: int, now: int) -> bool:
        """Whether a sample later than `now` reads the weights of `step`."""
        return any(
            step == 0 if lag == "start" else step + lag > now and self.samples(step + lag)
            for lag in self.lags.values()
        )

    def needs(self, step: int) -> bool:
        return self.samples(step) or self.needed_after(step, step)
