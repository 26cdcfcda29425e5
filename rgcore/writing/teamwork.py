"""What the ranks of a recording do together, in the same order on every one of them.

Whatever can fail runs under `Team.attempt`, and the messages between the ranks go on regardless.
So a failure on one rank reaches all of them at the next `settle`, which raises it.
"""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import attrs

from ..base.console import Row, note
from ..base.errors import InputError
from ..base.stopwatch import Stopwatch
from ..plugin.weights import GRADIENT
from ..sources.live import LiveWeights, Snapshot
from .preparation import Arguments, Preparation
from .recording import Findings, Recording
from .share import Share, divide, names_of
from .team import PATIENCE_FOR_WORK, Team

T = TypeVar("T")
_NOT_STEP_ZERO = (
    "The job's count starts here, so the weights that the recorder was given may not be those of "
    "step 0, and their sample is dropped. start= says which step they are of."
)


class Teamwork:
    """In this order: `open`, the steps, and `finish`. After any error, `abandon`."""

    def __init__(self, team: Team) -> None:
        self.team, self.steps = team, 0
        self._recording: Recording | None = None  # the leader's
        self._is_folder_sound = True
        self._opening: Snapshot | None = None  # of a resumed job, until it tells its step
        self._is_start_assumed = self._is_sampled = False

    def open(self, given: Arguments) -> None:
        team = self.team
        ready = team.attempt(Preparation, team, given)
        team.settle("the start")
        assert ready is not None
        self._recording, self._weights, self._plan = ready.recording, ready.weights, ready.plan
        self._stopwatch = ready.recording.writer.stopwatch if ready.recording else Stopwatch()
        self._share_out(ready)
        start = given.start
        is_resumed = self._ask(Recording.claim, given.overwrite, given.resume, start)
        team.settle("the claim")
        opening = self._copy(with_captures=not (is_resumed and start), with_gradients=False)
        team.settle("the first copy", PATIENCE_FOR_WORK)
        self.steps = self._ask(Recording.open, ready.settings, opening) or 0
        team.settle("the opening")
        if is_resumed and start is None:
            self._opening = opening
            return
        self.steps, self._is_start_assumed = start or 0, start is None
        if is_resumed:
            self._resume(self.steps, opening)
        else:
            self._record(self.steps, opening, self._plan.sampling.samples(self.steps))

    def _share_out(self, ready: Preparation) -> None:
        team = self.team
        if any(team.broadcast([x != ready.digest for x in team.gather(ready.digest)])):
            raise InputError(
                "The ranks gave their recorders different models or settings. Give them all the "
                "same, or give each different one a folder of its own."
            )
        are_replicas = team.broadcast(len(set(team.gather(ready.replica_digest))) == 1)
        if team.leads and not are_replicas:
            note(
                f"The ranks hold different weights, so those of rank {team.ranks[0]} are recorded."
            )
        shares = divide(self._plan.analysed, team.size if are_replicas else 1)
        self._shares = {member: share for member, share in enumerate(shares) if share or not member}
        self._share = Share(self._shares.get(team.member, []), ready.pipeline, ready.gpus)

    def needs_placing(self, step: int) -> bool:
        """Whether that step does anything else than follow the last."""
        return (
            self._opening is not None or step <= self.steps or (self._is_start_assumed and step > 1)
        )

    def place(self, step: int, is_counted: bool) -> None:
        """Make it the next step. `is_counted` says that the number is the job's own."""
        self.team.settle(f"a restart at step {step}")
        last, self.steps = step - 1, step - 1
        if self._opening is not None:
            self._resume_unstated(last, trusts_captures=is_counted)
        elif self._is_start_assumed and last > 0:
            self._share.kept = {}
            self._lead(Recording.rewind, -1)
            self._lead(Recording.announce_once, step, "start", _NOT_STEP_ZERO)
        else:
            self._wind_back(last)
            self._restore(last)

    def advance(self, step: int, row: Row) -> bool:
        """Count the step. Returns whether to `observe` it."""
        sampling, before, self.steps = self._plan.sampling, max(self.steps, 0), step
        self._is_start_assumed = False
        self._lead(Recording.advance, step, row)
        has_passed_one = sampling.cadence.count(step) > sampling.cadence.count(before)
        self._is_sampled = sampling.samples(step) or (has_passed_one and bool(sampling.lags))
        return self._is_sampled or sampling.needs(step) or self._plan.stores(step)

    def log(self, row: Row) -> None:
        self._lead(lambda recording: recording.metrics.add(self.steps, row))

    def commit(self) -> None:
        self._lead(Recording.commit)

    def observe(self) -> None:
        self.team.settle(f"step {self.steps}")
        with_gradients = self._is_sampled and GRADIENT in self._plan.published
        copies = self._copy(self._is_sampled or self._plan.stores(self.steps), with_gradients)
        self._record(self.steps, copies, self._is_sampled)

    def finish(self) -> None:
        self.team.settle(f"the end, at step {self.steps}")
        # A resumed job that took no step may hold any weights.
        if self._opening is None or self._resume_unstated(self.steps, trusts_captures=False):
            sampling = attrs.evolve(self._plan.sampling, last=self.steps)
            self._plan = attrs.evolve(self._plan, sampling=sampling)
            self._is_sampled = sampling.samples(self.steps)
            if self._ask(lambda recording: recording.last_sampled) != self.steps:
                self.observe()
            self._share.kept = {}
            self._weights.in_turn([0], self._save_final)
        self.team.settle("the final weights", PATIENCE_FOR_WORK)
        self._lead(Recording.finish, None)
        self.team.settle("the report", PATIENCE_FOR_WORK)
        self.team.leave()

    def abandon(self, error: BaseException, is_the_jobs: bool) -> None:
        """End it without a word to the other ranks, which may be anywhere."""
        self.team.leave()
        if (recording := self._recording) is None:
            return
        try:
            if recording.is_open and self._is_folder_sound:
                if is_the_jobs and self._opening is None and not self._weights.is_sharded:
                    self._save_final()
                recording.finish(error)
        finally:
            with contextlib.suppress(OSError):
                recording.release(error)

    def _resume_unstated(self, last: int, trusts_captures: bool) -> bool:
        """Returns whether the opening copy is of that step. A job may have loaded others since."""
        opening, self._opening = self._opening or {}, None
        digests = self.team.gather(self.team.attempt(self._share.digest, opening))
        if last == 0 or self._ask(Recording.has_digest, last, digests):
            self._resume(last, opening)
            return True
        self._wind_back(last)
        if trusts_captures:
            self._restore(last)
        return False

    def _resume(self, last: int, weights: Snapshot) -> None:
        if last == 0:  # the job has started afresh, perhaps from other weights
            self._wind_back(-1)
            self._record(0, weights, self._plan.sampling.samples(0))
            return
        self._wind_back(last)
        if self._plan.sampling.needed_after(last, last):
            self._share.keep(last, weights)
        self._restore(last)

    def _wind_back(self, last: int) -> None:
        self._share.kept = {at: kept for at, kept in self._share.kept.items() if at <= last}
        self._lead(Recording.rewind, last)

    def _restore(self, last: int) -> None:
        """From the captures, the earlier steps that later samples need."""
        team, needs = self.team, self._plan.sampling.needed_after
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
        team, share, needs = self.team, self._share, self._plan.sampling.needed_after

        def findings() -> Findings:
            share.keep(step, copies)
            results, missing = share.analyse(step) if is_sampled else ([], set())
            return Findings(share.digest(copies), results, missing, self._weights.without_master)

        if is_sampled or self._plan.stores(step):
            with self._stopwatch.phase("capture"):
                self._lead(lambda recording: recording.weights.capture(step, copies))
        with self._stopwatch.phase("analysis"):
            found = team.gather(team.attempt(findings), PATIENCE_FOR_WORK)
        share.kept = {at: kept for at, kept in share.kept.items() if needs(at, step)}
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
