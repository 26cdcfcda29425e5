"""Which steps the analysis samples."""

import bisect
import heapq
import math
from collections.abc import Iterable, Iterator

import attrs

from ..base.errors import InputError
from ..contracts.analysis import Lag
from ..plugin.options import chosen_step
from ..spec.sections import CADENCE_KEYS, MAX_SAMPLES, Analysis
from .pipeline import Pipeline

DEFAULT_EVERY = 10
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

    def count(self, step: int) -> int:
        return bisect.bisect_right(self._ascending, step)

    def due(self, step: int) -> bool:
        return step in self._members

    def steps(self, last: int) -> Iterator[int]:
        return iter(self._ascending[: self.count(last)])


class Combined:
    """A period's steps and further ones. It has the same methods as a `Cadence`."""

    def __init__(self, periodic: Cadence, steps: Iterable[int]) -> None:
        self._periodic = periodic
        self._further = Listed(step for step in steps if not periodic.due(step))

    def count(self, step: int) -> int:
        return self._periodic.count(step) + self._further.count(step)

    def due(self, step: int) -> bool:
        return self._periodic.due(step) or self._further.due(step)

    def steps(self, last: int) -> Iterator[int]:
        return heapq.merge(self._periodic.steps(last), self._further.steps(last))


@attrs.frozen
class Sampling:
    """The sampled steps of a run, and the earlier ones whose weights they need."""

    cadence: Cadence | Listed | Combined  # without step 0 and the last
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
            chosen = chosen_step(lag)
            if last is not None and chosen and chosen >= last:
                raise InputError(f"{label} starts after step {chosen}, and the run ends at {last}.")
        if lags and last and cadence.count(last) > MAX_SAMPLES:
            raise InputError(f"That is over {MAX_SAMPLES:,} sampled steps. Raise analysis.every.")

        # At step 0 there is no earlier step, no gradient and nothing published.
        samples_start = any(
            not lag and label not in pipeline.published for label, lag in lags.items()
        )
        return cls(cadence, last, lags, samples_start)

    @property
    def fixed_steps(self) -> set[int]:
        """The steps that some spectrum compares every later sample with."""
        steps = {0 if lag == "start" else chosen_step(lag) for lag in self.lags.values()}
        return {step for step in steps if step is not None}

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
            if isinstance(lag, str):
                if step in self.fixed_steps:
                    return True
            elif step + lag > now and self.samples(step + lag):
                return True
        return False

    def needs(self, step: int) -> bool:
        """Whether this step's weights are read, by its own sample or by a later one."""
        return self.samples(step) or self.needed_after(step, step)


def log_spaced(per_decade: int) -> list[int]:
    """The whole step nearest to each 10^(k / per_decade)."""
    return [round(10 ** (k / per_decade)) for k in range(DECADES * per_decade + 1)]


def _cadence(settings: Analysis, steps_per_epoch: float | None) -> Cadence | Listed | Combined:
    """Every step that any of the settings' keys asks for."""
    listed = list(settings.steps or ())
    if settings.per_decade:
        listed += log_spaced(settings.per_decade)
    for first, last in settings.bursts or ():
        listed += range(first, last + 1)

    period: float | None = settings.every
    if settings.every_epochs:
        if steps_per_epoch is None:
            raise InputError("analysis.every_epochs needs epochs; use analysis.every here.")
        period = settings.every_epochs * steps_per_epoch

    if period is not None:
        return Combined(Cadence(period), listed) if listed else Cadence(period)
    if all(getattr(settings, key) is None for key in CADENCE_KEYS):
        return Cadence(DEFAULT_EVERY)
    return Listed(listed)
