"""The disk's side of a recording. In a distributed job, only rank 0 has one.

A folder goes through these states:

    claimed     After `claim`. This process is its one writer, and has changed nothing yet.
    open        After `begin` or `restart`. It takes steps, and can be rewound.
    released    After `finish`, `leave_unchanged` or `release`.

If a write fails, the files may be torn. Then nothing more is added to them, not even a report,
until a later launch resumes the recording and rewinds them.
"""

import contextlib
import errno
import functools
import platform
import time
from collections.abc import Callable
from typing import Any, TypeVar, cast

import attrs
import torch

from rg_health.contract import Alert
from rg_health.log import Checkup, HealthLog
from rg_health.triage import installed_rules
from rgcore.base.console import note
from rgcore.base.errors import describe, explain
from rgcore.base.journal import Journal
from rgcore.seams.writer import RunFolder, RunWriter, Snapshot, replace_analysis, status_after

from . import restarts
from .captures import Captures
from .earlier_launch import EarlierLaunch, last_step_of
from .fingerprints import DIGESTS, Fingerprint
from .metric_rows import UNLOGGED, MetricRows, Metrics
from .notices import Notices
from .options import Options
from .planning import Plan
from .repetition import FINISHED
from .restarts import Evidence, Restart
from .retention import Retention
from .sampler import Findings
from .weights import device_of

Method = TypeVar("Method", bound=Callable[..., Any])

SECONDS_BETWEEN_COMMITS = 30
_LOGS = ("log/metrics.jsonl", "log/skipped.jsonl", "log/events.jsonl")
# These mean that the user's path is wrong, and not that the disk has failed.
_BAD_PATH = (
    errno.EACCES,
    errno.EPERM,
    errno.EROFS,
    errno.ENOENT,
    errno.ENOTDIR,
    errno.EEXIST,
    errno.ENAMETOOLONG,
    errno.ELOOP,
)


def _writes(method: Method) -> Method:
    """Marks a method whose failure may leave the files torn."""

    @functools.wraps(method)
    def guarded(self: "RecordingFolder", *args: Any, **kwargs: Any) -> Any:
        try:
            return method(self, *args, **kwargs)
        except Exception:
            self.may_be_torn = True
            raise

    return cast(Method, guarded)


class RecordingFolder:
    """Writes the steps of a recording, and rewinds or replaces them after a restart."""

    _metrics: MetricRows  # once it is open

    def __init__(self, options: Options, plan: Plan, ranks: int) -> None:
        self._options = options
        self._settings = plan.settings
        self._sampling = plan.observer.plan.sampling
        self._run = RunFolder(options.out)

        device = device_of(options.model)
        self.writer = RunWriter(
            self._run, plan.settings.spec, plan.observer.pipeline, plan.registry, device, _LOGS
        )
        manifest = self.writer.new_manifest(
            "recording", plan.found.matrices.values(), device, steps=options.last_step
        )
        manifest.launch = attrs.evolve(manifest.launch, ranks=ranks)
        if options.layouts or options.split:
            manifest.sources = [plan.layouts.source(plan.found.checkpoint)]
        self._new_manifest = manifest

        self.captures = Captures(self.writer, plan.observer.plan, options.max_capture_bytes)
        self._digests = Journal(self._run.path / DIGESTS)
        self._retention = Retention(self.writer)
        self._notices = Notices(self.writer, options.model)
        self._rules = installed_rules(plan.registry, options.watch.ignore)
        self._health: HealthLog | None = None  # from the first reading after any rewind
        self._held = contextlib.ExitStack()  # the lease, and the open files

        self.is_open = False
        self.may_be_torn = False
        self.step = 0
        self.last_sampled = -1
        self._earlier: EarlierLaunch | None = None
        self._has_advanced = False
        self._committed_at = time.monotonic()

    # Claimed. These change no file of the recording.

    def claim(self) -> bool:
        """Become the folder's writer. Returns whether it holds a recording to go on with."""
        refusal = None
        if not (self._options.overwrite or self._options.resume):
            refusal = "Pass resume=True to continue it, or overwrite=True."
        try:
            self._held.enter_context(self.writer.claimed(refusal))
        except OSError as error:
            if error.errno in _BAD_PATH:
                raise explain(error) from None
            raise
        self._run.ledger.check([DIGESTS, UNLOGGED])

        if self._options.resume:
            self._earlier = EarlierLaunch.find(self._run, self._new_manifest)
        if self._earlier is None:
            return False
        self.step = self._earlier.last_step
        return True

    def presumed_step(self, opening: Fingerprint) -> int:
        """Where a resumed job seems to be, before it has taken a step."""
        assert self._earlier
        return restarts.step_of(self._earlier.fingerprints(), opening) or self.step

    def decide(self, evidence: Evidence) -> Restart:
        assert self._earlier
        return self._earlier.decide(evidence)

    # Opening.

    @_writes
    def begin(self, copies: Snapshot) -> None:
        """Start from nothing. An earlier run goes only once `copies` could be stored in a trial."""

        def rehearse(trial: RunWriter) -> None:
            if trial.sink and copies:
                trial.sink.append(0, copies)
            trial.commit()

        self._earlier = None
        self.step = 0
        self.writer.begin(self._new_manifest, rehearse)
        for notice in self._settings.notices:
            self.writer.log.announce(0, "defaults", notice)
        self._open()
        self._retention.list_copies(0)

    @_writes
    def restart(self, restart: Restart, evidence: Evidence, opening: Snapshot) -> None:
        """Carry out the decision. Whatever it would lose is set aside first."""
        earlier = self._earlier
        assert earlier
        self._set_aside_losses(earlier, restart, evidence)

        if restart.continues:
            self._reopen(earlier)
            self.rewind(restart.step)
            if restart.has_opening and last_step_of(self._digests) < restart.step:
                self._add_fingerprint(restart.step, evidence.opening)
        else:
            self.begin(opening)
            self.step = max(restart.step, 0)

        self._retention.remove_surplus(self.step)
        if restart.doubt:
            self.writer.log.announce(self.step, "restart", restart.doubt)

    def _set_aside_losses(
        self, earlier: EarlierLaunch, restart: Restart, evidence: Evidence
    ) -> None:
        is_finished = earlier.manifest.status in FINISHED
        if restart.continues:
            # A job that verifiably goes on from the end will have final weights of its own.
            loses_final_weights = is_finished and not restart.is_verified
            if restart.step < self.step or loses_final_weights:
                self._retention.set_aside(
                    restart.cause, self.step, restart.step, is_false_start=not is_finished
                )
            return

        # A count that starts again with each launch makes chapters, and each must stay.
        is_chapter = restarts.is_next_chapter(earlier.fingerprints(), evidence, restart)
        self._retention.set_aside(
            restart.cause, self.step, shared_step=-1, is_false_start=not (is_finished or is_chapter)
        )

    def _reopen(self, earlier: EarlierLaunch) -> None:
        """Take the recording up at its end, and analyse it again if the settings have changed."""
        stored = self._run.analysis(earlier.manifest.analysis).record
        wanted = self.writer.record
        has_changed = stored.settings != wanted.settings or stored.test != wanted.test

        manifest = self._new_manifest
        earlier.pass_on_history()
        if has_changed:  # the manifest describes the old analysis until the new one is there
            manifest.spec = manifest.spec | {"analysis": earlier.manifest.spec["analysis"]}

        tables = [table for table in self._run.tables() if table != "skipped"]  # listed anew
        self.writer.rewind(manifest, {table: len(self._run.table(table)) for table in tables})
        if has_changed:
            replace_analysis(self.writer, allow_gaps=True)
        self._open()

    def _open(self) -> None:
        for name, reason in self._settings.skipped.items():
            self.writer.log.add("skipped", {"step": 0, "tensor": name, "reason": reason})
        self._run.ledger.claim(DIGESTS)
        self._metrics = MetricRows(self.writer)
        self._held.callback(self._metrics.close)
        self.is_open = True

    # Going back.

    @_writes
    def count_back(self, last: int) -> None:
        """The running job's next step follows `last`, as after a rollback or in a new epoch."""
        if last + 1 == self.step:
            self.rewind(last)
            message = f"The job has counted step {last + 1} twice. The later values are kept."
            self.announce_once(self.step, "repeated-step", message)
            return

        self._metrics.commit(self.step)
        self.writer.commit()
        # A count that starts again at 1 seldom comes with the weights of step 0.
        shared_step = last if last > 0 else -1
        cause = f"The job's count has gone back to step {last + 1}"
        self._retention.set_aside(cause, self.step, shared_step, is_false_start=False)
        self.rewind(shared_step)

    @_writes
    def rewind(self, last: int) -> None:
        """Forget all that is later than step `last`."""
        self._health = None
        self._metrics.forget_after(last)
        counts = {table: self._count_rows_to_keep(table, last) for table in self._run.tables()}
        self._digests.forget_after(last)

        seconds = self._earlier.manifest.seconds if self._earlier else {}
        manifest = attrs.evolve(self.writer.manifest, step=last, seconds=seconds)
        with self.captures.rewinding():
            self.writer.rewind(manifest, counts)

        self.step = max(last, 0)
        self.last_sampled = last_step_of(self.writer.results.journal)
        self.writer.save_manifest(step=self.step)
        self._retention.list_copies(self.step)

    def _count_rows_to_keep(self, table: str, last: int) -> int:
        """What the defaults have left out stays listed, even if step 0 goes."""
        count = 0
        for row in self._run.table(table):
            is_notice = table == "events" and row["event"] == "defaults"
            if row["step"] <= last or table == "skipped" or is_notice:
                count += 1
        return count

    # Going forward.

    @_writes
    def advance(self, step: int, metrics: Metrics) -> None:
        """The job has taken this step."""
        if not self._has_advanced:
            self._has_advanced = True
            self._on_first_step(step)
        self.step = step
        self._metrics.add(step, metrics)
        if time.monotonic() - self._committed_at > SECONDS_BETWEEN_COMMITS:
            self.commit(wait=False)

    def _on_first_step(self, step: int) -> None:
        writer = self.writer
        # An earlier launch's end was sampled only for being the last step, which it no longer is.
        end = self._earlier.manifest.steps if self._earlier else None
        if end and end == self.last_sampled and not self._sampling.cadence.due(end):
            writer.results.forget_after(end - 1)
            writer.tracking.wound_back()
            self.last_sampled = last_step_of(writer.results.journal)
        writer.manifest.steps = self._sampling.last

        edited = writer.results.record.edited(writer.record.code)
        if edited:
            message = f"The code of {', '.join(edited)} has changed since this recording began."
            writer.log.announce(step, "code", message)

    @_writes
    def log(self, step: int, metrics: Metrics) -> None:
        self._metrics.add(step, metrics)

    @_writes
    def judge(self, checkup: Checkup) -> list[Alert]:
        """Add a reading of the job's health. Its alerts are put on disk before the job acts."""
        if self._health is None:
            self._health = HealthLog(self.writer, self._rules, self._options.watch.every)
        alerts = self._health.add(self.step, checkup)
        if alerts:
            self.commit()
        return alerts

    @_writes
    def announce_once(self, step: int, event: str, message: str) -> None:
        self._notices.announce_once(step, event, message)

    @_writes
    def capture(self, step: int, copies: Snapshot) -> None:
        self.captures.append(step, copies)

    @_writes
    def store(self, step: int, findings: Findings) -> None:
        """Add a step's fits and its fingerprint, and commit."""
        self.step = step
        self.captures.commit(step)
        if findings.analysed.results:
            self.writer.pool.add_finished(step, findings.analysed.results)
            self.last_sampled = step
        self._add_fingerprint(step, findings.fingerprint)
        self._notices.announce_gaps(step, findings)
        self.commit()

    def _add_fingerprint(self, step: int, fingerprint: Fingerprint) -> None:
        self._digests.append({"step": step} | fingerprint.to_record())

    @_writes
    def note_model_changes(self, step: int) -> None:
        """The model may have gained tensors, or gone to its device, since the recorder was made."""
        self._notices.list_added(step)

        manifest = self.writer.manifest
        device = device_of(self._options.model)
        if manifest.launch.device != str(device):
            is_gpu = device.type == "cuda"
            name = torch.cuda.get_device_name(device) if is_gpu else platform.machine()
            manifest.launch = attrs.evolve(manifest.launch, device=str(device), device_name=name)

    @_writes
    def commit(self, wait: bool = True) -> None:
        """Put all on disk. Without `wait`, metrics that are still on the GPU are left for later."""
        self._run.lease.check()
        self._metrics.commit(self.step, wait=wait)
        self.writer.commit()
        self.writer.save_manifest(step=self.step)
        self._retention.review_passed(self.step)
        self._committed_at = time.monotonic()

    # Letting go.

    def finish(self, error: BaseException | None) -> None:
        """Write the tables and the report, and let go of the folder."""
        manifest = self.writer.manifest
        self.is_open = False
        with self._held:
            self._run.lease.check()
            self._metrics.finish()
            self.writer.commit()
            self._retention.review_at_end(self.step, has_ended=error is None)

            manifest.step = self.step
            if error:
                manifest.error = describe(error)
                self.writer.finish(status_after(error))
            else:
                manifest.error = None
                manifest.steps = self.step or None
                self.writer.finish(self._status_at_end())

    def _status_at_end(self) -> str:
        """A job that ends without an error has still diverged if its last values are not finite."""
        non_finite = self.writer.non_finite()
        if non_finite is None or not non_finite.lasts:
            return "complete"
        note(f"The job in {self._run.path} has diverged. {non_finite.sentence}")
        return "diverged"

    def leave_unchanged(self) -> None:
        """Let go of a folder whose job has ended without a step."""
        note(f"The job took no step, so the recording in {self._run.path} is unchanged.")
        self._held.close()

    def release(self, error: BaseException) -> None:
        """Let go of the folder after an error. Only the manifest's status is written."""
        self.is_open = False
        self._held.__exit__(type(error), error, None)
