"""The folder of a recording, which the leading rank alone writes."""

import contextlib
import errno
import time
from collections.abc import Sequence

import attrs

from ..analysis.rows import Result
from ..base.console import Row
from ..base.errors import InputError, describe, explain
from ..base.journal import Journal
from ..sources.live import Snapshot
from ..store.manifest import Manifest
from ..store.recipe import differences
from .capture_plan import CapturePlan
from .metric_rows import UNLOGGED, MetricRows
from .recorded_weights import RecordedWeights
from .recorder_defaults import Settings
from .replay import replace_analysis
from .writer import RunWriter, status_after

DIGESTS = "digests.jsonl"
SECONDS_BETWEEN_COMMITS = 30
_BAD_PATH = (
    *(errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOENT),
    *(errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG, errno.ELOOP),
)


@attrs.frozen
class Findings:
    """What one rank has made of its share of the matrices at one step."""

    digest: int
    results: list[Result]
    missing: set[str]  # the spectra whose earlier step was not held
    without_master: set[str]


class Recording:
    """In this order: `claim`, `open`, the steps, and `finish` or `release`."""

    metrics: MetricRows

    def __init__(
        self, writer: RunWriter, plan: CapturePlan, manifest: Manifest, room: float
    ) -> None:
        """`manifest` is that of a new run, and `room` the bytes that captures may take."""
        self.writer, self._sampling, self._new = writer, plan.sampling, manifest
        self.weights = RecordedWeights(writer, plan, room)
        self._digests = Journal(writer.folder.path / DIGESTS)
        self._opened, self._committed_at = contextlib.ExitStack(), time.monotonic()
        self._stored: Manifest | None = None  # of the earlier launch
        self._has_advanced = False
        self._announced: set[str] = set()
        self.is_open = False
        self.step, self.last_sampled = 0, -1

    def claim(self, overwrite: bool, resume: bool, start: int | None) -> bool:
        """Whether there is a recording to go on with. It changes none of its files."""
        folder, advice = self.writer.folder, "Pass resume=True to continue it, or overwrite=True."
        try:
            self._opened.enter_context(self.writer.claimed(None if overwrite or resume else advice))
        except OSError as error:
            raise explain(error) if error.errno in _BAD_PATH else error from None
        folder.ledger.check([DIGESTS, UNLOGGED])
        if resume and folder.exists():
            stored = folder.manifest()
            if objection := _objection(stored, self._new, start):
                raise InputError(
                    f"{folder.path} cannot be continued: {objection}\n"
                    "Choose another folder, or replace it with overwrite=True."
                )
            self._stored = stored if folder.analyses(stored.analysis) else None
        return self._stored is not None

    def open(self, settings: Settings, first: Snapshot) -> int:
        """Returns the last step that the folder has anything of."""
        writer = self.writer
        if self._stored:
            self._reopen(self._stored)
        else:
            writer.begin(self._new, lambda trial: self.weights.rehearse(trial, first))
            for notice in settings.notices:
                writer.log.announce(0, "defaults", notice)
        for name, reason in settings.skipped.items():
            writer.log.add("skipped", {"step": 0, "tensor": name, "reason": reason})
        writer.folder.ledger.claim(DIGESTS)
        self.metrics, self.is_open = MetricRows(writer), True
        self._opened.callback(self.metrics.close)
        self.step = max(writer.manifest.step, self.metrics.last_step)
        return self.step

    def _reopen(self, stored: Manifest) -> None:
        writer, new, folder = self.writer, self._new, self.writer.folder
        analysis, record = folder.analysis(stored.analysis), writer.record
        is_same = (analysis.record.settings, analysis.record.test) == (record.settings, record.test)
        new.earlier_launches = [*stored.earlier_launches, stored.launch]
        new.analysis, new.steps, new.seconds = stored.analysis, stored.steps, stored.seconds
        new.step = max(stored.step, _last_step(analysis.journal))
        if not is_same:
            new.spec = new.spec | {"analysis": stored.spec["analysis"]}  # until the other is there
        writer.reopen(new, {x: len(folder.table(x)) for x in folder.tables() if x != "skipped"})
        if not is_same:
            replace_analysis(writer, allow_gaps=True)

    def has_digest(self, step: int, digests: Sequence[int | None]) -> bool:
        """Whether the ranks' digests are of the weights that were recorded at that step."""
        recorded = {line["step"]: line["digest"] for line in self._digests}
        return None not in digests and recorded.get(step) == _joined(digests)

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
            writer.reopen(attrs.evolve(writer.manifest, step=last, seconds=seconds), counts)
        self.step, self.last_sampled = max(last, 0), _last_step(writer.results.journal)
        writer.save_manifest(step=self.step)

    def advance(self, step: int, row: Row) -> None:
        """The job has taken that step."""
        if not self._has_advanced:
            self._has_advanced = True
            self._go_on(step)
        self.step = step
        self.metrics.add(step, row)
        if time.monotonic() - self._committed_at > SECONDS_BETWEEN_COMMITS:
            self.commit()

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
        if len(found := [each for each in findings if each]) < len(findings):
            return
        self.step = step
        self.weights.commit(step)
        if results := [result for each in found for result in each.results]:
            self.writer.pool.add_finished(step, results)
            self.last_sampled = step
        self._digests.append({"step": step, "digest": _joined([each.digest for each in found])})
        if missing := sorted({label for each in found for label in each.missing}):
            self.announce_once(
                step,
                "no-earlier-step",
                f"There is no {' or '.join(missing)} here: the recorder does not hold the earlier "
                "weights. That happens at a last step that last_step= did not foretell, where "
                "steps are passed over, and after a restart without captures.",
            )
        if step and (coarse := sorted({name for each in found for name in each.without_master})):
            more = f" or for {len(coarse) - 1:,} more" * (len(coarse) > 1)
            message = f"No float32 master was found for {coarse[0]}{more}; 16 bits are recorded."
            self.announce_once(step, "no-master", message)
        self.commit()

    def announce_once(self, step: int, event: str, message: str) -> None:
        if event not in self._announced:
            self._announced.add(event)
            self.writer.log.announce(step, event, message)

    def commit(self) -> None:
        self.writer.folder.lease.check()
        self.metrics.commit(self.step)
        self.writer.commit()
        self.writer.save_manifest(step=self.step)
        self._committed_at = time.monotonic()

    def finish(self, error: BaseException | None) -> None:
        """Write the tables and the report, and let go of the folder."""
        manifest, self.is_open = self.writer.manifest, False
        with self._opened:
            self.writer.folder.lease.check()
            self.metrics.finish()
            manifest.step, manifest.error = self.step, describe(error) if error else None
            manifest.steps = manifest.steps if error else self.step or None
            self.writer.finish(status_after(error) if error else "complete")

    def release(self, error: BaseException) -> None:
        """Let go of a folder whose files may be torn, so that only a resume may add to them."""
        self.is_open = False
        self._opened.__exit__(type(error), error, None)


def _objection(stored: Manifest, new: Manifest, start: int | None) -> str | None:
    def fixed(manifest: Manifest) -> dict[str, object]:
        capture = {f"capture.{key}": manifest.spec["capture"].get(key) for key in ("use", "dtype")}
        return {"seed": manifest.spec["seed"]} | capture

    if stored.kind != "recording":
        return f"it holds a run of the kind {stored.kind}, not a recording."
    if start == 0 and stored.status == "complete" and stored.step:
        return "its recording is complete, and this job starts from step 0."
    was, now = ({(m.name, m.shape) for m in each.matrices} for each in (stored, new))
    if was != now:
        return f"it is of a model with other matrices, such as {min(was ^ now)[0]}."
    changes = differences(fixed(stored), fixed(new))
    return "\n".join(["it was made with other settings.", *changes]) if changes else None


def _is_notice(table: str, row: Row) -> bool:
    return table == "events" and row["event"] == "defaults"


def _joined(digests: Sequence[int | None]) -> str:
    return f"{sum(filter(None, digests)) % 2**64:016x}"


def _last_step(journal: Journal) -> int:
    return int((journal.last() or {"step": -1})["step"])
