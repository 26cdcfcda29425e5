"""One launch of a recording, from the making of the recorder to its close.

A session goes through these states:

    OPENING     It claims the folder, and copies the weights that the model has now.
    WAITING     The folder holds a recording, and the session has changed nothing in it. Only the
                job's first step shows where the job is. So a job that ends before then, perhaps
                on a mistyped path, leaves the recording as it was.
    RECORDING   The folder holds this job's recording.

An empty folder leads from OPENING straight to RECORDING. From WAITING, `restarts.py` decides
whether the recording goes on or a new one begins.

Each step calls `seek` if the count does not simply go on, then `advance`, and then `observe` if the
weights are needed. The session ends with `finish`, or after any error with `abandon`.
"""

import contextlib
import functools

import attrs

from rg_health.contract import Alert
from rg_health.log import Checkup
from rgcore.seams.writer import Snapshot

from .fingerprints import Fingerprint
from .folder import RecordingFolder
from .metric_rows import Metrics
from .options import Options
from .planning import Plan
from .position import Position, State
from .probing import probe_model
from .restarts import Evidence, Restart
from .sampler import Moment, Sampler

_NOT_STEP_ZERO = (
    "The job's count starts here, so the weights that the recorder was given may not be those of "
    "step 0, and their sample is dropped. start= says which step they are of."
)


@attrs.define
class _Opening:
    """What a session holds while it is waiting."""

    copies: Snapshot  # of the weights when the recorder was made
    fingerprint: Fingerprint  # of those copies
    metrics: Metrics = attrs.Factory(dict)  # what the job has logged meanwhile


class Session:
    """Passes a job's steps from a sampler to a folder. Any failure is raised."""

    is_leader = True  # it is the one that writes

    def __init__(self, options: Options, plan: Plan, sampler: Sampler, ranks: int = 1) -> None:
        self.position = Position()
        self.notices: dict[str, str] = {}  # by event; announced once the folder is this job's
        self.plan = plan
        self._options = options
        self._capture_plan = plan.observer.plan
        self._observer = plan.observer
        self._weights = plan.weights
        self._sampler = sampler
        self._folder = RecordingFolder(options, plan, ranks)
        self._opening: _Opening | None = None

    def open(self) -> None:
        """Claim the folder, and begin a recording unless it holds one to go on with."""
        start = self._options.start
        has_recording = self._folder.claim()
        copies = self._copy("opening", with_captures=True)

        if has_recording:
            self._opening = _Opening(copies, self._sampler.fingerprint("opening"))
            self.position.state = State.WAITING
            if start is None:
                start = self._folder.presumed_step(self._opening.fingerprint)
            self.position.step = start
            return

        self._folder.begin(copies)
        self._start_recording(start or 0)
        self.position.is_start_assumed = start is None
        if self._capture_plan.sampling.samples(self.position.step):
            self._probe()
        self._record_opening(copies)

    def seek(self, step: int, is_jobs_count: bool) -> None:
        """Move the recording to just before `step`.

        If the job has given no count, a restart puts it where the job's weights say.
        """
        if self._opening:
            evidence = self._evidence(self._opening, step if is_jobs_count else None)
            self._restart(self._opening, evidence, self._folder.decide(evidence))
            return

        last = step - 1
        if self.position.is_start_assumed:
            self._sampler.rewind(-1)
            self._folder.rewind(-1)
            if last > 0:
                self._folder.announce_once(step, "start", _NOT_STEP_ZERO)
        else:
            self._folder.count_back(last)
            if last == 0 and self.position.step > 1:  # the folder has dropped step 0 too
                self._sampler.rewind(-1)
            self._restore_lagged_steps(last)
        self.position.step = last

    def advance(self, step: int, metrics: Metrics) -> None:
        """Count the step, and note its metrics."""
        self.position.advance(step, self._capture_plan)
        self._folder.advance(step, metrics)

    def observe(self) -> None:
        """Copy the weights of the latest step, and record them."""
        is_sampled = self.position.is_sampled
        copies = self._copy(
            "current",
            with_captures=is_sampled or self._capture_plan.stores(self.position.step),
            with_published=is_sampled,
        )
        if is_sampled:
            self._probe()
        self._record("current", copies, is_sampled)

    def judge(self, checkup: Checkup) -> list[Alert]:
        """Store a reading of the latest step's health, and return its alerts."""
        return self._folder.judge(checkup)

    def log(self, metrics: Metrics) -> None:
        """Add to the latest step's row."""
        if self._opening:
            self._opening.metrics |= metrics
        else:
            self._folder.log(self.position.step, metrics)

    def commit(self) -> None:
        if not self._opening:
            self._folder.commit()

    def finish(self) -> None:
        """Sample the last step, and write the final weights, the tables and the report."""
        if self._opening and not self._restart_without_a_step(self._opening):
            self._folder.leave_unchanged()
            return

        # Only now is the last step known for certain.
        step = self.position.step
        sampling = attrs.evolve(self._capture_plan.sampling, last=step)
        self._capture_plan = attrs.evolve(self._capture_plan, sampling=sampling)
        self.position.is_sampled = sampling.samples(step)
        if self._folder.last_sampled != step:
            self.observe()

        self._sampler.rewind(-1)  # the final weights may need the memory
        self._folder.note_model_changes(step)
        self._save_final()
        self._folder.finish(error=None)

    def abandon(self, error: BaseException, is_jobs_error: bool) -> None:
        """End the recording with this error, and save as much as can safely be saved."""
        folder = self._folder
        try:
            if folder.is_open and not folder.may_be_torn:
                if is_jobs_error and not self._opening and not self._weights.is_sharded:
                    self._save_final()
                folder.finish(error)
        finally:
            with contextlib.suppress(OSError):
                folder.release(error)

    # Recording a step.

    def _copy(self, moment: Moment, with_captures: bool, with_published: bool = False) -> Snapshot:
        with_captures = with_captures and self._folder.captures.has_room()
        with self._folder.writer.stopwatch.phase("capture"):
            return self._sampler.copy(moment, with_captures, with_published)

    def _probe(self) -> None:
        """Unlike a copy, this cannot wait: an opening that is recorded later has no such rows."""
        step = self.position.step
        with self._folder.writer.stopwatch.phase("analysis"):
            errors = probe_model(self._options, self._observer, step)
        if errors:
            message = f"A spectrum that needs the model has no values: {errors[0]}"
            self._folder.announce_once(step, "probe", message)

    def _record(self, moment: Moment, copies: Snapshot, is_sampled: bool) -> None:
        step = self.position.step
        stopwatch = self._folder.writer.stopwatch
        if is_sampled or self._capture_plan.stores(step):
            with stopwatch.phase("capture"):
                self._folder.capture(step, copies)
        with stopwatch.phase("analysis"):
            findings = self._sampler.sample(moment, step, is_sampled)
        self._folder.note_model_changes(step)
        self._folder.store(step, findings)

    def _record_opening(self, copies: Snapshot) -> None:
        is_sampled = self._capture_plan.sampling.samples(self.position.step)
        self._record("opening", copies, is_sampled)

    def _save_final(self) -> None:
        size = self._weights.state_bytes
        self._folder.captures.save_final(self.position.step, size, self._sampler.state)

    def _start_recording(self, step: int) -> None:
        self.position.state = State.RECORDING
        self.position.step = step
        for event, message in self.notices.items():
            self._folder.announce_once(max(step, 0), event, message)

    # Restarting.

    def _evidence(self, opening: _Opening, next_step: int | None) -> Evidence:
        self._copy("current", with_captures=False)
        current = self._sampler.fingerprint("current")
        self._sampler.discard("current")
        return Evidence(
            start=self._options.start,
            next_step=next_step,
            opening=opening.fingerprint,
            current=current,
        )

    def _restart(self, opening: _Opening, evidence: Evidence, restart: Restart) -> None:
        self._folder.restart(restart, evidence, opening.copies)
        self._opening = None
        step = restart.step
        self._start_recording(step)

        if restart.continues:
            if restart.has_opening and self._capture_plan.sampling.needed_after(step, step):
                self._sampler.keep("opening", step)
            self._restore_lagged_steps(step)
        elif restart.has_opening:
            self._record_opening(opening.copies)
        self._sampler.discard("opening")

        if step >= 0:
            self.log(opening.metrics)

    def _restart_without_a_step(self, opening: _Opening) -> bool:
        """Go on with the recording only if the job has its end to add, or a row of metrics."""
        evidence = self._evidence(opening, next_step=None)
        restart = self._folder.decide(evidence)
        if not restart.continues:
            return False

        has_metrics = bool(opening.metrics) and self._options.start is not None
        is_unchanged = evidence.current.digest == evidence.opening.digest
        is_at_the_end = restart.step == self._folder.step and restart.has_opening and is_unchanged
        if not (has_metrics or is_at_the_end):
            return False
        self._restart(opening, evidence, restart)
        return True

    def _restore_lagged_steps(self, last: int) -> None:
        """Read from the captures the steps up to `last` that later samples need."""
        captures = self._folder.captures
        self._sampler.rewind(last)
        for step in sorted(captures.steps):
            if self._capture_plan.sampling.needed_after(step, last):
                self._sampler.restore(step, functools.partial(captures.read, step))
