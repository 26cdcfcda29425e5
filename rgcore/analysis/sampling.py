"""Which steps the analysis samples."""

import bisect
import math
from collections.abc import Iterable, Iterator

import attrs

from ..base.errors import InputError
from ..contracts.analysis import Lag
from ..spec.sections import Analysis
from .pipeline import Pipeline

DEFAULT_EVERY = 10
MAX_SAMPLES = 10**6
DECADES = 15  # of log-spaced steps; a job may count its steps in tokens
_SLACK = 1e-9  # of a period, so that rounding cannot put a multiple one step late


@attrs.frozen
class Cadence:
    """The first whole step at or after each multiple of a period."""

    period: float

    def count(self, step: int) -> int:
        """How many steps are due, up to and including this one."""
        return math.floor(step / max(1.0, self.period) + _SLACK)

    def due(self, step: int) -> bool:
        return self.count(step) > self.count(step - 1)

    def steps(self, last: int) -> Iterator[int]:
        """The steps that are due, up to and including `last`."""
        period = max(1.0, self.period)
        return (math.ceil((k - _SLACK) * period) for k in range(1, self.count(last) + 1))


class Listed:
    """Steps that are known one by one. It has the same methods as a `Cadence`."""

    def __init__(self, steps: Iterable[int]) -> None:
        self._members = frozenset(steps) - {0}
        self._ascending = sorted(self._members)

    @classmethod
    def log_spaced(cls, per_decade: int) -> "Listed":
        """The whole step nearest to each 10^(k / per_decade)."""
        return cls(round(10 ** (k / per_decade)) for k in range(DECADES * per_decade + 1))

    def count(self, step: int) -> int:
        return bisect.bisect_right(self._ascending, step)

    def due(self, step: int) -> bool:
        return step in self._members

    def steps(self, last: int) -> Iterator[int]:
        return iter(self._ascending[: self.count(last)])


@attrs.frozen
class Sampling:
    """The sampled steps of a run, and the earlier ones whose weights they need."""

    cadence: Cadence | Listed  # without step 0 and the last
    last: int | None  # None while the end is not known
    lags: dict[str, Lag]  # by spectrum
    samples_start: bool  # whether any spectrum exists at step 0

    @classmethod
    def of(cls, pipeline: Pipeline, last: int | None, steps_per_epoch: float | None) -> "Sampling":
        """The sampling that a pipeline's settings ask for, in a run that ends at `last`."""
        cadence = _cadence(pipeline.settings, steps_per_epoch)
        lags = pipeline.lags
        for label, lag in lags.items():
            if last is not None and isinstance(lag, int) and lag > last:
                raise InputError(f"{label} has a lag of {lag} steps, and the run only {last}.")
        if lags and last and cadence.count(last) > MAX_SAMPLES:
            raise InputError(f"That is over {MAX_SAMPLES:,} sampled steps. Raise analysis.every.")

        # At step 0 there is no earlier step, no gradient and nothing published.
        samples_start = any(
            not lag and label not in pipeline.published for label, lag in lags.items()
        )
        return cls(cadence, last, lags, samples_start)

    def samples(self, step: int) -> bool:
        """Whether any spectrum is sampled at this step."""
        if step <= 0:
            return step == 0 and self.samples_start
        if not self.lags:  # there is no spectrum
            return False
        return step == self.last or self.cadence.due(step)

    def steps(self, upto: int) -> Iterator[int]:
        """The sampled steps in order, up to and including `upto`."""
        if self.samples_start:
            yield 0
        if self.lags:
            yield from self.cadence.steps(upto)
            if self.last and self.last <= upto and not self.cadence.due(self.last):
                yield self.last

    def needed_after(self, step: int, now: int) -> bool:
        """Whether a sample later than `now` reads the weights of `step`."""
        for lag in self.lags.values():
            if lag == "start":
                if step == 0:
                    return True
            elif step + lag > now and self.samples(step + lag):
                return True
        return False

    def needs(self, step: int) -> bool:
        """Whether this step's weights are read, by its own sample or by a later one."""
        return self.samples(step) or self.needed_after(step, step)


def _cadence(settings: Analysis, steps_per_epoch: float | None) -> Cadence | Listed:
    if settings.steps is not None:
        return Listed(settings.steps)
    if settings.per_decade:
        return Listed.log_spaced(settings.per_decade)
    if not settings.every_epochs:
        return Cadence(settings.every or DEFAULT_EVERY)
    if steps_per_epoch is None:
        raise InputError("analysis.every_epochs needs epochs; use analysis.every here.")
    return Cadence(settings.every_epochs * steps_per_epoch)
