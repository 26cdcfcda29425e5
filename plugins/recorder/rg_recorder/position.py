"""Where a job is in its count of steps, and whether its weights are needed there.

Every rank keeps a position of its own. So all of them know, without a message, at which steps they
have to meet.
"""

import enum

import attrs

from rgcore.seams.writer import CapturePlan


class State(enum.Enum):
    """A session's state. `session.py` tells how one leads to the next."""

    OPENING = enum.auto()
    WAITING = enum.auto()
    RECORDING = enum.auto()


@attrs.define
class Position:
    """The latest step, and what is due at it."""

    state: State = State.OPENING
    step: int = 0  # -1 just before a step that the job counts as 0
    is_start_assumed: bool = False  # the job has not said that it starts at step 0, nor shown it
    is_sampled: bool = False
    needs_weights: bool = False  # to sample them, to capture them, or for a later sample's lag

    @property
    def has_written(self) -> bool:
        """Whether the folder holds this job's recording."""
        return self.state is State.RECORDING

    def needs_seek(self, step: int) -> bool:
        """Whether the recording must be moved before it can take this step."""
        if self.state is State.WAITING or step <= self.step:
            return True
        return self.is_start_assumed and step > 1

    def advance(self, step: int, plan: CapturePlan) -> None:
        sampling = plan.sampling
        # If the count has passed over a step that was due, this one is sampled in its place.
        has_passed_one = sampling.cadence.count(step) > sampling.cadence.count(max(self.step, 0))

        self.step = step
        self.is_start_assumed = False
        self.is_sampled = sampling.samples(step) or (has_passed_one and bool(sampling.lags))
        self.needs_weights = self.is_sampled or sampling.needs(step) or plan.stores(step)
