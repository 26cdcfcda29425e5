"""Decides what a job does with the recording that it finds in its folder. It touches no file.

The job's first step shows where it is. There are two outcomes:

    continue    The weights are the recording's own, as far as its fingerprints can tell. It is
                wound back to the job's step, and goes on.
    begin anew  The job starts from step 0, or its weights are another job's.

Either way, what would be lost is first set aside; `set_aside.py` has the rest of that story.
"""

import math
from collections.abc import Mapping

import attrs

from .fingerprints import Fingerprint

UNSURE = "The recording goes on, though rg cannot tell whether this job is the same one."
_HOW_TO_TELL = "Load the checkpoint before you make the recorder, and pass start= or step(step=N)."


@attrs.frozen(kw_only=True)
class Evidence:
    """What a restarted job has shown of itself."""

    start: int | None  # as given to the recorder
    next_step: int | None  # as given to its first `step`
    opening: Fingerprint  # of the weights when the recorder was made
    current: Fingerprint  # after that first step; a checkpoint may have been loaded in between


@attrs.frozen(kw_only=True)
class Restart:
    """What is to become of the recording."""

    step: int  # that the job was at before its first step; -1 if it counts that one as 0
    continues: bool
    has_opening: bool = False  # the weights that the recorder was made with are of `step`
    is_verified: bool = False  # they are also the very ones that were recorded there
    cause: str  # of setting anything aside, in words for the user
    doubt: str | None = None  # what the fingerprints could not tell


def decide(recorded: Mapping[int, Fingerprint], end: int, job: Evidence) -> Restart:
    """Whether the job continues the recording, from the strongest evidence to the weakest.

    `recorded` are the recording's fingerprints by step, and `end` is its last step.
    """
    step = stated_step(job)
    if step is None:
        return _without_a_count(recorded, end, job)
    if step <= 0:
        return anew(job, "The job has started from step 0")

    if step in recorded and recorded[step].matches(job.opening):
        return _verified(step)
    if step in recorded and _is_contradicted(recorded, step, job):
        return anew(job, f"The job's weights are not those that were recorded at step {step}")

    is_related = _is_related(recorded, end, step, job.current)
    if is_related is False:
        return anew(job, f"The job's weights are unrelated to those recorded near step {step}")
    doubt = None
    if is_related is None or step > end:
        doubt = UNSURE
    has_opening = step == job.start and step not in recorded
    return Restart(
        step=step, continues=True, has_opening=has_opening, cause=went_back(step), doubt=doubt
    )


def stated_step(job: Evidence) -> int | None:
    """The step that the job says it was at. Its count may jump ahead from `start`."""
    if job.next_step is None:
        return job.start
    if job.start is None:
        return job.next_step - 1
    return min(job.start, job.next_step - 1)


def step_of(recorded: Mapping[int, Fingerprint], weights: Fingerprint) -> int | None:
    """The latest step at which these weights were recorded."""
    steps = [step for step, each in recorded.items() if each.digest == weights.digest]
    if not steps:
        steps = [step for step, each in recorded.items() if each.matches(weights)]
    return max(steps, default=None)


def anew(job: Evidence, cause: str, doubt: str | None = None) -> Restart:
    """The decision to begin a new recording."""
    step = stated_step(job) or 0
    has_opening = step in (0, job.start)
    return Restart(step=step, continues=False, has_opening=has_opening, cause=cause, doubt=doubt)


def went_back(step: int) -> str:
    return f"The job has gone on from step {step}"


def is_next_chapter(recorded: Mapping[int, Fingerprint], job: Evidence, restart: Restart) -> bool:
    """Whether the job trains on from the recording's weights, though its count starts again."""
    if _are_trained(recorded, job.current):
        return True
    if restart.step > 0 or 0 in recorded:
        return False
    # Without a sample of the untrained weights, any likeness counts.
    return any(each.is_related(job.current) for each in recorded.values())


def _are_trained(recorded: Mapping[int, Fingerprint], weights: Fingerprint) -> bool:
    """Whether they are much nearer to some later sample than to the first."""
    distances = [each.distance(weights) for each in recorded.values()]
    return len(distances) > 1 and min(distances[1:]) < distances[0] / 2


def _verified(step: int) -> Restart:
    return Restart(
        step=step, continues=True, has_opening=True, is_verified=True, cause=went_back(step)
    )


def _is_contradicted(recorded: Mapping[int, Fingerprint], step: int, job: Evidence) -> bool:
    """Whether it proves another job that the opening weights are not those recorded at `step`.

    They mean nothing if the job has loaded its checkpoint only after making the recorder. Then they
    were untrained, and the job is now much nearer to the recording than to them.
    """
    if job.start == step:
        return True
    to_recording = recorded[step].distance(job.current)
    if to_recording == math.inf:  # a bare digest
        return False
    to_opening = job.opening.distance(job.current)
    if 0 in recorded and recorded[0].matches(job.opening):
        return to_opening <= to_recording
    return _are_trained(recorded, job.opening) or to_opening <= 2 * to_recording


def _is_related(
    recorded: Mapping[int, Fingerprint], end: int, step: int, weights: Fingerprint
) -> bool | None:
    """Whether the weights resemble the samples around `step`. None if those cannot tell."""
    before = max((at for at in recorded if at <= step), default=None)
    after = min((at for at in recorded if at > step), default=None)
    answers = {at: recorded[at].is_related(weights) for at in (before, after) if at is not None}
    if any(answers.values()):
        return True
    # Over a long time, training can erase any likeness. So a distant sample is no reason to break
    # off a recording that the job would carry on without a gap.
    is_seamless = before is not None and step <= end
    for at, answer in answers.items():
        is_near = step / 2 <= at <= 2 * step
        if answer is False and (is_near or not is_seamless):
            return False
    return None


def _without_a_count(recorded: Mapping[int, Fingerprint], end: int, job: Evidence) -> Restart:
    """The job calls `step()` with no number, so only its weights can say where it is."""
    step = step_of(recorded, job.opening)
    if step:
        return _verified(step)

    # The job may have loaded its checkpoint only after it made the recorder.
    distances = {at: each.distance(job.current) for at, each in recorded.items()}
    nearest = min(distances, key=distances.__getitem__, default=0)
    # A job that is really at its start is by now near steps 1 and 2 as well.
    has_loaded = nearest > 2 and distances[nearest] < job.opening.distance(job.current) / 2
    if step == 0 and not has_loaded:
        return anew(job, "The job has started from step 0")
    if recorded and all(each.is_related(job.current) is False for each in recorded.values()):
        return anew(job, "The job's weights are unrelated to those that were recorded")

    # It is a related job at an unknown step. Only near the end is it safe to count on.
    last_sample = max(recorded, default=0)
    is_near_the_end = distances.get(last_sample, 0) <= distances.get(nearest, 0)
    if is_near_the_end and (has_loaded or end not in recorded):
        doubt = f"rg cannot tell which step the job is at, and counts on from {end}. {_HOW_TO_TELL}"
        return Restart(step=end, continues=True, cause=went_back(end), doubt=doubt)
    doubt = f"rg cannot tell which step the job is at, and counts from 0. {_HOW_TO_TELL}"
    restart = anew(job, f"The job's weights are not those of step {end}", doubt)
    return attrs.evolve(restart, has_opening=not has_loaded)
