"""What the ranks of a recording do together, in the same order on every one of them.

Whatever can fail runs under `Team.attempt`, and the messages between the ranks go on regardless.
So a failure on one rank reaches all of them at the next `settle`, which raises it.
"""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import attrs

from rgcore.base.console import Row
from rgcore.base.errors import InputError
from rgcore.base.stopwatch import Stopwatch
from rgcore.plugin.weights import GRADIENT
from rgcore.sources.live import LiveWeights, Snapshot

from .fingerprints import Fingerprint
from .preparation import AddedParameters, Arguments, Preparation, device_of
from .recording import Findings, Recording
from .restarts import Job, Restart
from .share import Analysed, Share, divide, names_of
from .team import PATIENCE_FOR_WORK, Team

T = TypeVar("T")
_NOT_STEP_ZERO = (
    "The job's count starts here, so the weights that the recorder was given may not be those of "
    "step 0, and their sample is dropped. start= says which step they are of."
)


@attrs.define
class _Waiting:
    """A job that has found a recording in its folder, until its first step. See restarts.py."""

    start: int | None
    opening: Snapshot  # the weights when the recorder was made
    fingerprint: Fingerprint  # of them
    row: Row = attrs.Factory(dict)  # what it has logged meanwhile


class Teamwork:
    """In this order: `open`, the steps, and `finish`. After any error, `abandon`."""

    def __init__(self, team: Team) -> None:
        self.team = team
        self.steps = 0
        self.has_written = False  # whether the folder holds this job's recording
        self._recording: Recording | None = None  # the leader's
        self._waiting: _Waiting | None = None
        self._is_folder_sound = True
        self._is_start_assumed = False
        self._is_sampled = False

    def open(self, given: Arguments) -> None:
        team = self.team
        ready = team.attempt(Preparation, team, given)
        team.settle("the start")
        assert ready is not None
        self._model = given.model
        self._added = AddedParameters(given.model)
        self._recording = ready.recording
        self._weights = ready.weights
        self._plan = ready.plan
        self._stopwatch = ready.recording.writer.stopwatch if ready.recording else Stopwatch()
        self._share_out(ready)
        has_recording = self._ask(Recording.claim, given.overwrite, given.resume)
        team.settle("the claim")
        opening = self._copy(with_captures=True, with_gradients=False)
        team.settle("the first copy", PATIENCE_FOR_WORK)

        if has_recording:
            fingerprint = self._fingerprint(opening)
            presumed = self._ask(Recording.presumed_step, fingerprint)
            team.settle("the opening")
            self.steps = (presumed or 0) if given.start is None else given.start
            self._waiting = _Waiting(given.start, opening, fingerprint)
            return
        self._lead(Recording.begin, opening)
        team.settle("the opening", PATIENCE_FOR_WORK)
        self._take_folder(given.start or 0)
        self._is_start_assumed = given.start is None
        self._record(self.steps, opening, self._plan.sampling.samples(self.steps))

    def _take_folder(self, step: int) -> None:
        self.steps = step
        self.has_written = True
        if not self._are_replicas:
            first = self.team.ranks[0]
            message = f"The ranks hold different weights, so those of rank {first} are recorded."
            self._lead(Recording.announce_once, max(step, 0), "ranks", message)

    def _share_out(self, ready: Preparation) -> None:
        team = self.team
        if any(team.broadcast([x != ready.digest for x in team.gather(ready.digest)])):
            raise InputError(
                "The ranks gave their recorders different models or settings. Give them all the "
                "same, or give each different one a folder of its own."
            )
        are_replicas = team.broadcast(len(set(team.gather(ready.replica_digest))) == 1)
        self._are_replicas = are_replicas
        shares = divide(self._plan.analysed, team.size if are_replicas else 1)
        self._shares = {member: share for member, share in enumerate(shares) if share or not member}
        tensors = len(names_of(self._plan.analysed))
        self._share = Share(self._shares.get(team.member, []), ready.pipeline, tensors)

    def needs_placing(self, step: int) -> bool:
        """Whether that step does anything else than follow the last."""
        return (
            self._waiting is not None or step <= self.steps or (self._is_start_assumed and step > 1)
        )

    def place(self, step: int, is_counted: bool) -> int:
        """Prepare for that step, and return its number, which a restart may have corrected.

        `is_counted` says that the number is the job's own.
        """
        self.team.settle(f"a restart at step {step}")
        if self._waiting:
            job, restart = self._decide(self._waiting, step if is_counted else None)
            self._restart(self._waiting, job, restart)
            return step if is_counted else self.steps + 1

        last = step - 1
        if self._is_start_assumed:
            self._share.kept = {}
            self._lead(Recording.rewind, -1)
            if last > 0:
                self._lead(Recording.announce_once, step, "start", _NOT_STEP_ZERO)
        else:
            self._lead(Recording.go_back, last)
            if last == 0 and self.steps > 1:  # it has dropped step 0 too
                self._share.kept = {}
            self._restore(last)
        self.steps = last
        return step

    def advance(self, step: int, row: Row) -> bool:
        """Count the step. Returns whether to `observe` it."""
        sampling, before, self.steps = self._plan.sampling, max(self.steps, 0), step
        self._is_start_assumed = False
        self._lead(Recording.advance, step, row)
        has_passed_one = sampling.cadence.count(step) > sampling.cadence.count(before)
        self._is_sampled = sampling.samples(step) or (has_passed_one and bool(sampling.lags))
        return self._is_sampled or sampling.needs(step) or self._plan.stores(step)

    def log(self, row: Row) -> None:
        if self._waiting:
            self._waiting.row |= row
        else:
            self._lead(lambda recording: recording.metrics.add(self.steps, row))

    def commit(self) -> None:
        if not self._waiting:
            self._lead(Recording.commit)

    def observe(self) -> None:
        self.team.settle(f"step {self.steps}")
        with_gradients = self._is_sampled and GRADIENT in self._plan.published
        copies = self._copy(self._is_sampled or self._plan.stores(self.steps), with_gradients)
        self._record(self.steps, copies, self._is_sampled)

    def finish(self) -> None:
        team = self.team
        team.settle(f"the end, at step {self.steps}")
        if self._waiting and not self._take_up_without_a_step(self._waiting):
            self._lead(Recording.leave_unchanged)
        else:
            self._record_the_end()
            team.settle("the final weights", PATIENCE_FOR_WORK)
            self._lead(Recording.finish, None)
        team.settle("the report", PATIENCE_FOR_WORK)
        team.leave()

    def _record_the_end(self) -> None:
        sampling = attrs.evolve(self._plan.sampling, last=self.steps)
        self._plan = attrs.evolve(self._plan, sampling=sampling)
        self._is_sampled = sampling.samples(self.steps)
        if self._ask(lambda recording: recording.last_sampled) != self.steps:
            self.observe()
        self._share.kept = {}
        self._lead(self._note_the_model)
        self._weights.in_turn([0], self._save_final)

    def abandon(self, error: BaseException, is_the_jobs: bool) -> None:
        """End it without a word to the other ranks, which may be anywhere."""
        self.team.leave()
        if (recording := self._recording) is None:
            return
        try:
            if recording.is_open and self._is_folder_sound:
                if is_the_jobs and self._waiting is None and not self._weights.is_sharded:
                    self._save_final()
                recording.finish(error)
        finally:
            with contextlib.suppress(OSError):
                recording.release(error)

    def _decide(self, waiting: _Waiting, next_step: int | None) -> tuple[Job, Restart]:
        current = self._copy(with_captures=False, with_gradients=False)
        job = Job(
            start=waiting.start,
            next_step=next_step,
            opening=waiting.fingerprint,
            current=self._fingerprint(current),
        )
        restart = self._ask(Recording.decide, job)
        self.team.settle("the restart", PATIENCE_FOR_WORK)
        assert restart is not None
        return job, restart

    def _take_up_without_a_step(self, waiting: _Waiting) -> bool:
        """Whether the job has something to add: the end of the recording, or a row of metrics."""
        job, restart = self._decide(waiting, None)
        has_row = bool(waiting.row) and waiting.start is not None
        has_more = self._ask(
            lambda recording: restart.continues and (has_row or recording.ends_at(job, restart))
        )
        if has_more:
            self._restart(waiting, job, restart)
        return bool(has_more)

    def _restart(self, waiting: _Waiting, job: Job, restart: Restart) -> None:
        self._lead(Recording.restart, restart, job, waiting.opening)
        self.team.settle("the setting aside", PATIENCE_FOR_WORK)
        self._waiting = None
        self._take_folder(restart.step)
        sampling = self._plan.sampling
        if restart.continues:
            if restart.has_opening and sampling.needed_after(self.steps, self.steps):
                self._share.keep(self.steps, waiting.opening)
            self._restore(self.steps)
        elif restart.has_opening:
            self._record(self.steps, waiting.opening, sampling.samples(self.steps))
        if self.steps >= 0:
            self.log(waiting.row)

    def _fingerprint(self, copies: Snapshot) -> Fingerprint:
        """Only the leader's is of the whole model."""
        own = self.team.attempt(self._share.fingerprint, copies)
        return Fingerprint.joined(filter(None, self.team.gather(own, PATIENCE_FOR_WORK)))

    def _note_the_model(self, recording: Recording) -> None:
        recording.list_added(self.steps, self._added.names())
        recording.moved_to(device_of(self._model))

    def _restore(self, last: int) -> None:
        """From the captures, the earlier steps that later samples need."""
        team = self.team
        needs = self._plan.sampling.needed_after
        self._share.kept = {at: kept for at, kept in self._share.kept.items() if at <= last}
        captured = self._ask(lambda recording: sorted(recording.weights.steps)) or []
        for at in (at for at in captured if needs(at, last) and at not in self._share.kept):
            own: Snapshot | None = None
            for member, share in self._shares.items():
                copies = self._lead(_read_captures, at, names_of(share))
                if member == team.member:
                    own = copies if team.leads else team.receive(0, PATIENCE_FOR_WORK)
                elif team.leads:
                    team.send(member, copies)
            self._share.keep(at, own or {})
        team.settle("the rewinding", PATIENCE_FOR_WORK)

    def _copy(self, with_captures: bool, with_gradients: bool) -> Snapshot:
        plan, live = self._plan, LiveWeights(self._weights.tensors, self._plan.dtype)
        stores = with_captures and self._lead(lambda recording: recording.weights.can_capture())

        def read() -> Snapshot:
            copies = live.copy([*(plan.captured if stores else ()), *self._share.matrices])
            if with_gradients:
                copies |= live.copy_gradients(plan.analysed if stores else self._share.matrices)
            return copies

        with self._stopwatch.phase("capture"):
            return self._weights.in_turn(self._shares, read) or {}

    def _record(self, step: int, copies: Snapshot, is_sampled: bool) -> None:
        team = self.team
        share = self._share
        needs = self._plan.sampling.needed_after

        def findings() -> Findings:
            share.keep(step, copies)
            analysed = share.analyse(step, device_of(self._model)) if is_sampled else Analysed()
            return Findings(share.fingerprint(copies), analysed, self._weights.without_master)

        if is_sampled or self._plan.stores(step):
            with self._stopwatch.phase("capture"):
                self._lead(lambda recording: recording.weights.capture(step, copies))
        with self._stopwatch.phase("analysis"):
            found = team.gather(team.attempt(findings), PATIENCE_FOR_WORK)
        share.kept = {at: kept for at, kept in share.kept.items() if needs(at, step)}
        self._lead(self._note_the_model)
        self._lead(Recording.store, step, found)
        team.settle(f"the end of step {step}", PATIENCE_FOR_WORK)

    def _save_final(self) -> None:
        assert self._recording
        self._recording.weights.save_final(self.steps, self._weights.size, self._weights.state)

    def _lead(self, work: Callable[..., T], *arguments: Any) -> T | None:
        """`work(recording, *arguments)` on the leader, and None on the others."""
        if self._recording is None or self.team.problem:
            return None
        result = self.team.attempt(work, self._recording, *arguments)
        self._is_folder_sound = self.team.problem is None
        return result

    def _ask(self, work: Callable[..., T], *arguments: Any) -> T | None:
        """The same, and every member gets the result."""
        return self.team.broadcast(self._lead(work, *arguments), PATIENCE_FOR_WORK)


def _read_captures(recording: Recording, step: int, names: list[str]) -> Snapshot:
    return recording.weights.read(step, names)
