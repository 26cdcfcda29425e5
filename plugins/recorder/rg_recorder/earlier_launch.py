"""The recording that a resumed job finds in its folder. Nothing here changes a file."""

import attrs

from rgcore.base.errors import InputError, RgError
from rgcore.base.journal import Journal
from rgcore.seams.writer import Manifest, RunFolder, differences, open_sink

from . import restarts
from .fingerprints import Fingerprint, stored_fingerprints
from .metric_rows import unlogged_rows
from .restarts import Evidence, Restart

MANY_LAUNCHES = 20  # past these, only a launch with other versions or devices is listed


def last_step_of(journal: Journal) -> int:
    """The step of a journal's last line, or -1 if it has none."""
    line = journal.last()
    return int(line["step"]) if line else -1


class EarlierLaunch:
    """The stored recording, beside the manifest of the launch that has found it."""

    def __init__(self, folder: RunFolder, stored: Manifest, new: Manifest) -> None:
        self.manifest = stored
        self._folder = folder
        self._new = new
        # After a kill, any of these may be ahead of the others.
        self.last_step = max(
            stored.step,
            last_step_of(folder.analysis(stored.analysis).journal),
            last_step_of(folder.table("metrics")),
            *unlogged_rows(folder),
        )

    @classmethod
    def find(cls, folder: RunFolder, new: Manifest) -> "EarlierLaunch | None":
        """None if nothing was recorded. Raises InputError if `new` cannot continue what was."""
        if not folder.exists():
            return None
        stored = folder.manifest()
        objection = _objection(stored, new)
        if objection:
            raise InputError(
                f"{folder.path} cannot be continued: {objection}\n"
                "Choose another folder, or replace it with overwrite=True."
            )
        folder.check_record_links()
        if not folder.analyses(stored.analysis):  # the launch died before it had begun
            return None
        return cls(folder, stored, new)

    def fingerprints(self) -> dict[int, Fingerprint]:
        """By step. A bare digest, as 0.3.0 wrote, says nothing once other matrices are analysed."""
        recorded = stored_fingerprints(self._folder)
        matrices_then = self.manifest.spec["analysis"]["matrices"]
        matrices_now = list(self._new.spec["analysis"]["matrices"])
        if matrices_then == matrices_now:
            return recorded
        return {step: each for step, each in recorded.items() if each.entries}

    def decide(self, evidence: Evidence) -> Restart:
        """Whether the job goes on with this recording, and from which step."""
        shapes_then = {(matrix.name, matrix.shape) for matrix in self.manifest.matrices}
        shapes_now = {(matrix.name, matrix.shape) for matrix in self._new.matrices}
        if shapes_then != shapes_now:
            name, _ = min(shapes_then ^ shapes_now)
            return restarts.anew(evidence, f"The job's model has other matrices, such as {name}")

        recorded = self.fingerprints()
        restart = restarts.decide(recorded, self.last_step, evidence)
        if restart.doubt and restarts.stated_step(evidence) is not None:
            recorded |= self._from_captures(recorded, restart.step, list(evidence.opening.entries))
            restart = restarts.decide(recorded, self.last_step, evidence)

        goes_by_likeness = restart.continues and not restart.is_verified and not restart.doubt
        # The samples that the job resembles may be those of a job that was in doubt itself.
        if goes_by_likeness and self._was_in_doubt_after(restart.step):
            return attrs.evolve(restart, doubt=restarts.UNSURE)
        return restart

    def pass_on_history(self) -> None:
        """Give the new manifest what it inherits from the stored one."""
        stored = self.manifest
        new = self._new
        new.analysis = stored.analysis
        new.steps = stored.steps
        new.seconds = stored.seconds
        new.step = max(stored.step, last_step_of(self._folder.analysis(stored.analysis).journal))

        # A job that is requeued for ever would swell the manifest, and that of each copy.
        launches = list(stored.earlier_launches)
        started = stored.launch.started
        is_known = any(attrs.evolve(each, started=started) == stored.launch for each in launches)
        if not is_known or len(launches) < MANY_LAUNCHES:
            launches.append(stored.launch)
        new.earlier_launches = launches

    def _from_captures(
        self, recorded: dict[int, Fingerprint], step: int, names: list[str]
    ) -> dict[int, Fingerprint]:
        """Whole fingerprints for the bare digests of the first sample, and of those around `step`.

        It is empty unless the captures have the very weights of each of them.
        """
        before = [at for at in recorded if at <= step]
        after = [at for at in recorded if at > step]
        bare = {at for at in (*before[:1], *before[-1:], *after[:1]) if not recorded[at].entries}
        if not bare:
            return {}
        sink = open_sink(self._folder, self.manifest.spec["capture"])
        if sink is None:
            return {}

        found = {}
        try:
            contents = sink.contents()
            for at in bare:
                if not set(names) <= set(contents.get(at, ())):
                    return {}
                # One tensor at a time, since the job needs its memory.
                parts = (Fingerprint.of({name: sink.read(at, name)}, len(names)) for name in names)
                found[at] = Fingerprint.joined(parts)
        except RgError:  # damaged captures tell nothing
            return {}
        are_exact = all(found[at].digest == recorded[at].digest for at in bare)
        return found if are_exact else {}

    def _was_in_doubt_after(self, step: int) -> bool:
        events = self._folder.read_table("events")
        return any(row["event"] == "restart" and row["step"] > step for row in events)


def _objection(stored: Manifest, new: Manifest) -> str | None:
    """Why the new launch cannot continue the stored run, if it cannot."""
    if stored.kind != "recording":
        return f"it holds a run of the kind {stored.kind}, not a recording."
    changes = differences(_fixed_settings(stored), _fixed_settings(new))
    if changes:
        return "\n".join(["it was made with other settings.", *changes])
    return None


def _fixed_settings(manifest: Manifest) -> dict[str, object]:
    capture = manifest.spec["capture"]
    return {
        "seed": manifest.spec["seed"],
        "capture.use": capture.get("use"),
        "capture.dtype": capture.get("dtype"),
    }
