"""The folder of a recording, which the leading rank alone writes."""

import contextlib
import errno
import time
from collections.abc import Sequence
from platform import machine

import attrs
import torch

from rgcore.base.console import Row, note
from rgcore.base.errors import InputError, describe, explain
from rgcore.base.journal import Journal
from rgcore.sources.live import Snapshot
from rgcore.store.manifest import Launch, Manifest
from rgcore.store.recipe import differences
from rgcore.writing.capture_plan import CapturePlan
from rgcore.writing.replay import replace_analysis
from rgcore.writing.writer import RunWriter, status_after

from . import restarts
from .fingerprints import DIGESTS, Fingerprint, stored_fingerprints
from .keeper import Keeper
from .metric_rows import UNLOGGED, MetricRows, unlogged_rows
from .recorded_weights import RecordedWeights
from .recorder_defaults import Settings
from .repetition import FINISHED
from .restarts import Job, Restart
from .share import Analysed

SECONDS_BETWEEN_COMMITS = 30
MANY_LAUNCHES = 20  # past these, only one with other versions or devices is listed
_BAD_PATH = (
    *(errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOENT),
    *(errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG, errno.ELOOP),
)


@attrs.frozen
class Findings:
    """What one rank has made of its share of the matrices at one step."""

    fingerprint: Fingerprint
    analysed: Analysed
    without_master: set[str]


class Recording:
    """In this order: `claim`; `begin` or `restart`; the steps; and `finish` or `release`."""

    metrics: MetricRows

    def __init__(
        self,
        writer: RunWriter,
        plan: CapturePlan,
        manifest: Manifest,
        settings: Settings,
        room: float,
    ) -> None:
        """`manifest` is that of a new run, and `room` the bytes that captures may take."""
        self.writer = writer
        self.weights = RecordedWeights(writer, plan, room)
        self.is_open = False
        self.step = 0
        self.last_sampled = -1
        self._sampling = plan.sampling
        self._new = manifest
        self._settings = settings
        self._digests = Journal(writer.folder.path / DIGESTS)
        self._keeper = Keeper(writer)
        self._opened = contextlib.ExitStack()
        self._committed_at = time.monotonic()
        self._stored: Manifest | None = None  # of the earlier launch
        self._has_advanced = False
        self._announced: set[str] = set()
        self._listed: set[str] = set()  # the tensors that were added along the way

    def claim(self, overwrite: bool, resume: bool) -> bool:
        """Whether there is a recording to go on with. It changes none of its files."""
        folder = self.writer.folder
        advice = "Pass resume=True to continue it, or overwrite=True."
        try:
            self._opened.enter_context(self.writer.claimed(None if overwrite or resume else advice))
        except OSError as error:
            raise explain(error) if error.errno in _BAD_PATH else error from None
        folder.ledger.check([DIGESTS, UNLOGGED])
        if not (resume and folder.exists()):
            return False

        stored = folder.manifest()
        objection = _objection(stored, self._new)
        if objection:
            raise InputError(
                f"{folder.path} cannot be continued: {objection}\n"
                "Choose another folder, or replace it with overwrite=True."
            )
        folder.check_record_links()
        if not folder.analyses(stored.analysis):  # its launch died before it had recorded anything
            return False
        self._stored = stored
        self.step = max(
            stored.step,
            _last_step(folder.analysis(stored.analysis).journal),
            _last_step(folder.table("metrics")),
            *unlogged_rows(folder),
        )
        return True

    def begin(self, first: Snapshot) -> None:
        """Start from nothing. `first` are weights with which to try that the folder works."""
        self._stored = None
        self.step = 0
        self.writer.begin(self._new, lambda trial: self.weights.rehearse(trial, first))
        for notice in self._settings.notices:
            self.writer.log.announce(0, "defaults", notice)
        self._open()
        self._keeper.list_copies(0)

    def presumed_step(self, opening: Fingerprint) -> int:
        """Where a resumed job seems to be, before it has taken a step."""
        return restarts.step_of(self._fingerprints(), opening) or self.step

    def decide(self, job: Job) -> Restart:
        assert self._stored
        was = {(matrix.name, matrix.shape) for matrix in self._stored.matrices}
        now = {(matrix.name, matrix.shape) for matrix in self._new.matrices}
        if was != now:
            cause = f"The job's model has other matrices, such as {min(was ^ now)[0]}"
            return restarts.anew(job, cause)
        restart = restarts.decide(self._fingerprints(), self.step, job)
        if restart.continues and not (restart.is_verified or restart.doubt):
            # The samples that it resembles may be of a job that was in doubt itself.
            events = self.writer.folder.read_table("events")
            if any(row["event"] == "restart" and row["step"] > restart.step for row in events):
                return attrs.evolve(restart, doubt=restarts.UNSURE)
        return restart

    def ends_at(self, job: Job, restart: Restart) -> bool:
        """Whether a job that takes no step has the weights of the recording's last one."""
        if restart.step != self.step:
            return False
        is_unchanged = job.current.digest == job.opening.digest
        return restart.has_opening and is_unchanged

    def restart(self, restart: Restart, job: Job, first: Snapshot) -> None:
        """Carry out the decision. Whatever it would lose is set aside first."""
        assert self._stored
        is_finished = self._stored.status in FINISHED
        if restart.continues:
            # A job that merely goes on from the end will have final weights of its own.
            loses = restart.step < self.step or (is_finished and not restart.is_verified)
            shared_step = restart.step
            is_false_start = not is_finished
        else:
            loses = True
            shared_step = -1
            # A count that starts again with each launch makes chapters, and each must stay.
            is_chapter = restarts.is_next_chapter(self._fingerprints(), job, restart)
            is_false_start = not (is_finished or is_chapter)
        if loses:
            self._keeper.keep(restart.cause, self.step, shared_step, is_false_start)

        if restart.continues:
            self._reopen(self._stored)
            self._open()
            self.rewind(restart.step)
            if restart.has_opening and _last_step(self._digests) < restart.step:
                self._digests.append({"step": restart.step} | job.opening.to_record())
        else:
            self.begin(first)
            self.step = max(restart.step, 0)
        self._keeper.bound(self.step)
        if restart.doubt:
            self.writer.log.announce(self.step, "restart", restart.doubt)

    def go_back(self, last: int) -> None:
        """The running job has counted back, as after a rollback or at the start of an epoch."""
        if last + 1 == self.step:
            self.rewind(last)
            message = f"The job has counted step {last + 1} twice. The later values are kept."
            self.announce_once(self.step, "repeated-step", message)
            return
        self.metrics.commit(self.step)
        self.writer.commit()
        # A count that starts again at 1 seldom comes with the weights of step 0.
        shared_step = last if last > 0 else -1
        cause = f"The job's count has gone back to step {last + 1}"
        self._keeper.keep(cause, self.step, shared_step, is_false_start=False)
        self.rewind(shared_step)

    def _fingerprints(self) -> dict[int, Fingerprint]:
        """A bare digest, as 0.3.0 wrote them, says nothing once other matrices are analysed."""
        assert self._stored
        recorded = stored_fingerprints(self.writer.folder)
        if self._stored.spec["analysis"]["matrices"] == list(
            self._new.spec["analysis"]["matrices"]
        ):
            return recorded
        return {step: each for step, each in recorded.items() if each.entries}

    def _open(self) -> None:
        writer = self.writer
        for name, reason in self._settings.skipped.items():
            writer.log.add("skipped", {"step": 0, "tensor": name, "reason": reason})
        writer.folder.ledger.claim(DIGESTS)
        self.metrics = MetricRows(writer)
        self._opened.callback(self.metrics.close)
        self.is_open = True

    def _reopen(self, stored: Manifest) -> None:
        writer, new, folder = self.writer, self._new, self.writer.folder
        analysis, record = folder.analysis(stored.analysis), writer.record
        is_same = (analysis.record.settings, analysis.record.test) == (record.settings, record.test)
        new.earlier_launches = _launches(stored)
        new.analysis, new.steps, new.seconds = stored.analysis, stored.steps, stored.seconds
        new.step = max(stored.step, _last_step(analysis.journal))
        if not is_same:
            new.spec = new.spec | {"analysis": stored.spec["analysis"]}  # until the other is there
        writer.rewind(new, {x: len(folder.table(x)) for x in folder.tables() if x != "skipped"})
        if not is_same:
            replace_analysis(writer, allow_gaps=True)

    def rewind(self, last: int) -> None:
        """Forget all that is later than that step. What the defaults have left out stays listed."""
        writer, folder = self.writer, self.writer.folder
        self.metrics.forget_after(last)
        counts = {
            table: sum(
                row["step"] <= last or table == "skipped" or _is_notice(table, row)
                for row in folder.table(table)
            )
            for table in folder.tables()
        }
        self._digests.forget_after(last)
        seconds = self._stored.seconds if self._stored else {}
        with self.weights.rewinding():
            writer.rewind(attrs.evolve(writer.manifest, step=last, seconds=seconds), counts)
        self.step, self.last_sampled = max(last, 0), _last_step(writer.results.journal)
        writer.save_manifest(step=self.step)
        self._keeper.list_copies(self.step)

    def advance(self, step: int, row: Row) -> None:
        """The job has taken that step."""
        if not self._has_advanced:
            self._has_advanced = True
            self._go_on(step)
        self.step = step
        self.metrics.add(step, row)
        if time.monotonic() - self._committed_at > SECONDS_BETWEEN_COMMITS:
            self.commit(wait=False)

    def _go_on(self, step: int) -> None:
        writer, end = self.writer, self._stored and self._stored.steps
        if end and end == self.last_sampled and not self._sampling.cadence.due(end):
            writer.results.forget_after(end - 1)  # it was sampled only for being the last
            writer.tracking.wound_back()
            self.last_sampled = _last_step(writer.results.journal)
        writer.manifest.steps = self._sampling.last
        if edited := writer.results.record.edited(writer.record.code):
            message = f"The code of {', '.join(edited)} has changed since this recording began."
            writer.log.announce(step, "code", message)

    def store(self, step: int, findings: Sequence[Findings | None]) -> None:
        """A step is stored whole or not at all. A rank that has failed has no findings."""
        found = [each for each in findings if each]
        if len(found) < len(findings):
            return
        self.step = step
        self.weights.commit(step)
        results = [result for each in found for result in each.analysed.results]
        if results:
            self.writer.pool.add_finished(step, results)
            self.last_sampled = step
        fingerprint = Fingerprint.joined(each.fingerprint for each in found)
        self._digests.append({"step": step} | fingerprint.to_record())
        self._announce_gaps(step, found)
        self.commit()

    def list_added(self, step: int, names: Sequence[str]) -> None:
        """Name the tensors that the model has gained since the recorder was made."""
        new = [name for name in names if name not in self._listed]
        self._listed.update(new)
        reason = "it was added to the model after the recording had begun"
        for name in new:
            self.writer.log.add("skipped", {"step": step, "tensor": name, "reason": reason})
        if new:
            message = f"The model has gained {_some(new)}, which this recording leaves out."
            self.writer.log.announce(step, "added", message)

    def moved_to(self, device: torch.device) -> None:
        """A recorder may be made before the model goes to its device."""
        manifest = self.writer.manifest
        if manifest.launch.device != str(device):
            name = torch.cuda.get_device_name(device) if device.type == "cuda" else machine()
            manifest.launch = attrs.evolve(manifest.launch, device=str(device), device_name=name)

    def _announce_gaps(self, step: int, found: Sequence[Findings]) -> None:
        missing = sorted({label for each in found for label in each.analysed.missing})
        if missing:
            self.announce_once(
                step,
                "no-earlier-step",
                f"There is no {' or '.join(missing)} here: the recorder does not hold the earlier "
                "weights. That happens at a last step that last_step= did not foretell, where "
                "steps are passed over, and after a restart without captures.",
            )
        coarse = sorted({name for each in found for name in each.without_master})
        if step and coarse:
            message = f"No float32 master was found for {_some(coarse)}; 16 bits are recorded."
            self.announce_once(step, "no-master", message)
        off_gpu = [name for each in found for name in each.analysed.off_gpu]
        if off_gpu:
            message = (
                f"The job leaves too little of its GPU's memory to analyse {_some(off_gpu)} there. "
                "Such matrices are analysed on the CPU, which takes longer."
            )
            self.announce_once(step, "gpu-memory", message)

    def announce_once(self, step: int, event: str, message: str) -> None:
        if event not in self._announced:
            self._announced.add(event)
            self.writer.log.announce(step, event, message)

    def commit(self, wait: bool = True) -> None:
        """Without `wait`, metrics that are still on the GPU are left for the next time."""
        self.writer.folder.lease.check()
        self.metrics.commit(self.step, wait=wait)
        self.writer.commit()
        self.writer.save_manifest(step=self.step)
        self._keeper.review_passed(self.step)
        self._committed_at = time.monotonic()

    def finish(self, error: BaseException | None) -> None:
        """Write the tables and the report, and let go of the folder."""
        manifest = self.writer.manifest
        self.is_open = False
        with self._opened:
            self.writer.folder.lease.check()
            self.metrics.finish()
            self.writer.commit()
            self._keeper.review_at_end(self.step, has_ended=error is None)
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
        note(f"The job in {self.writer.folder.path} has diverged. {non_finite.sentence}")
        return "diverged"

    def leave_unchanged(self) -> None:
        """Let go of a folder whose job has ended without a step."""
        note(f"The job took no step, so the recording in {self.writer.folder.path} is unchanged.")
        self._opened.close()

    def release(self, error: BaseException) -> None:
        """Let go of a folder whose files may be torn, so that only a resume may add to them."""
        self.is_open = False
        self._opened.__exit__(type(error), error, None)


def _objection(stored: Manifest, new: Manifest) -> str | None:
    def fixed(manifest: Manifest) -> dict[str, object]:
        capture = {f"capture.{key}": manifest.spec["capture"].get(key) for key in ("use", "dtype")}
        return {"seed": manifest.spec["seed"]} | capture

    if stored.kind != "recording":
        return f"it holds a run of the kind {stored.kind}, not a recording."
    changes = differences(fixed(stored), fixed(new))
    return "\n".join(["it was made with other settings.", *changes]) if changes else None


def _launches(stored: Manifest) -> list[Launch]:
    """A job that is requeued for ever would swell the manifest, and that of each copy."""
    earlier = stored.earlier_launches
    is_known = any(attrs.evolve(x, started=stored.launch.started) == stored.launch for x in earlier)
    if is_known and len(earlier) >= MANY_LAUNCHES:
        return earlier
    return [*earlier, stored.launch]


def _is_notice(table: str, row: Row) -> bool:
    return table == "events" and row["event"] == "defaults"


def _some(names: Sequence[str]) -> str:
    if len(names) == 1:
        return names[0]
    return f"{names[0]} and {len(names) - 1:,} more"


def _last_step(journal: Journal) -> int:
    return int((journal.last() or {"step": -1})["step"])
