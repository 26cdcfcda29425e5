"""Keeps a recording that a job is about to replace or wind back, in RUN/set-aside/N.

A copy is a run folder of its own, without the tables and the report. `rg report` makes those again,
and without them no search for summary.csv takes it for another seed. It goes through these states:

    staged      It is being made or removed, under a hidden name. Whatever a crash leaves there
                is deleted later, since the recording itself is not touched until the copy is whole.
    pending     It has its number. The job may yet turn out to repeat the same steps.
    different   The job has passed the copy's last step, by another way. The copy stays.

A pending copy whose steps the job has repeated is removed. So is the shortest *false start*, once
there are too many: an unfinished recording whose steps another attempt has also been through.
That bounds the disk of a job that is requeued for ever, and never takes the same steps twice.
"""

import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import attrs

from rgcore.base.errors import RgError
from rgcore.base.files import link_or_copy, remove_if_empty, sync_folder, write_json
from rgcore.base.links import refuse_links
from rgcore.seams.writer import RunFolder, open_sink

from .fingerprints import DIGESTS, stored_fingerprints
from .metric_rows import unlogged_rows
from .repetition import FINISHED, repeats

SET_ASIDE = "set-aside"
LABEL = "set-aside.json"
MAX_FALSE_STARTS = 20
_STAGED = ".staged"
_RECORDS = ("manifest.json", "spec.toml", "final.safetensors", DIGESTS, "log/", "analysis/")


@attrs.frozen(kw_only=True)
class Copy:
    """A recording that has been set aside: the contents of its set-aside.json."""

    number: int
    cause: str
    first_step: int
    last_step: int
    shared_step: int  # the job kept the recording up to here; -1 if it kept nothing
    is_false_start: bool
    is_different: bool = False
    files: int = 0  # how many rg has put there

    @property
    def first_own_step(self) -> int:
        return max(self.first_step, self.shared_step + 1)

    def describe(self, parent: Path = Path()) -> str:
        place = (parent / SET_ASIDE / str(self.number)).as_posix()
        return f"{self.cause}, so the recording up to step {self.last_step} is kept in {place}."


class SetAside:
    """The copies of one run folder. The caller is that folder's one writer."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._root = run.path / SET_ASIDE
        # Where `captures` is a link to another disk, the copies' captures stay on that disk.
        self._far_root = run.captures / f".{SET_ASIDE}"

    def copies(self) -> list[Copy]:
        """Oldest first. Anything else that is there is not rg's to touch."""
        found = []
        for place in self._places():
            try:
                copy = Copy(**json.loads((place / LABEL).read_bytes()))
            except (OSError, ValueError, TypeError):
                continue
            if str(copy.number) == place.name and not place.is_symlink():
                found.append(copy)
        return sorted(found, key=lambda copy: copy.number)

    def folder(self, copy: Copy) -> RunFolder:
        return RunFolder(self._root / str(copy.number))

    def next_number(self) -> int:
        taken = [*self._places(), *self._far_root.glob("[0-9]*")]
        return 1 + max((int(place.name) for place in taken if place.name.isdecimal()), default=0)

    def add(
        self, number: int, cause: str, last_step: int, shared_step: int, is_false_start: bool
    ) -> Copy:
        """Copy the recording as it is on disk. After any failure the copy is whole or absent."""
        self._discard_staged()
        copy = Copy(
            number=number,
            cause=cause,
            first_step=min(stored_fingerprints(self._run), default=0),
            last_step=last_step,
            shared_step=shared_step,
            is_false_start=is_false_start,
        )
        staged = self._root / _STAGED
        try:
            staged.mkdir(parents=True)
            self._copy_records(RunFolder(staged), last_step)
            self._copy_captures(RunFolder(staged), number)
            copy = attrs.evolve(copy, files=_count_files(staged))
            write_json(staged / LABEL, attrs.asdict(copy))
            for folder, _, _ in os.walk(staged):
                sync_folder(Path(folder))
            staged.rename(self._root / str(number))
            sync_folder(self._root)
            sync_folder(self._run.path)
        finally:
            self._discard_staged()
        return copy

    def review(self, copy: Copy, step: int, has_ended: bool) -> None:
        """Decide on a pending copy, if the recording, now at `step`, has come far enough."""
        folder = self.folder(copy)
        if step < copy.last_step or copy.is_different:
            return
        try:
            is_finished = folder.manifest().status in FINISHED
            if step == copy.last_step and is_finished and not has_ended:
                return  # the copy has final weights, and the recording not yet
            is_repeated = repeats(self._run, folder, copy.shared_step)
        except RgError:  # a damaged copy is for its owner to judge
            is_repeated = False
        if is_repeated and self._is_untouched(copy):
            self.remove(copy)
        elif step > copy.last_step:
            label = attrs.asdict(attrs.evolve(copy, is_different=True))
            write_json(folder.path / LABEL, label)

    def remove(self, copy: Copy) -> None:
        """The copy is renamed first, so that a crash cannot leave half of it under its number."""
        self._discard_staged()
        self.folder(copy).path.rename(self._root / _STAGED)
        self._discard_staged()

    def surplus(self, first_step: int, last_step: int) -> Copy | None:
        """The false start to remove, if there are too many. The steps are the recording's own."""
        copies = self.copies()

        def is_covered(copy: Copy) -> bool:
            """Whether another copy, or the recording, has been through all its own steps."""
            spans = [(each.first_step, each.last_step) for each in copies if each is not copy]
            spans.append((first_step, last_step))
            return any(
                first <= copy.first_own_step and copy.last_step <= last for first, last in spans
            )

        false_starts = [copy for copy in copies if copy.is_false_start]
        if len(false_starts) <= MAX_FALSE_STARTS:
            return None
        false_starts.sort(key=lambda copy: copy.last_step - copy.first_own_step)
        # The longest are safe even where the shorter ones cannot be removed.
        for copy in false_starts[:-MAX_FALSE_STARTS]:
            if is_covered(copy) and self._is_untouched(copy):
                return copy
        return None

    def _is_untouched(self, copy: Copy) -> bool:
        """False once somebody has added a file to it, as `rg report` does. Then it stays."""
        return _count_files(self.folder(copy).path) == copy.files

    def _places(self) -> Iterator[Path]:
        if not self._root.is_symlink():
            yield from self._root.glob("[0-9]*")

    def _copy_records(self, target: RunFolder, last_step: int) -> None:
        """Copy all but the captures, with the metrics that a kill has kept out of the log."""
        run = self._run
        names = [name for name in run.ledger.names() if name.startswith(_RECORDS)]
        names = [name for name in names if (run.path / name).is_file()]
        target.ledger.claim(*names)
        spectra = [file.relative_to(run.path) for file in run.path.glob("analysis/*/spectra/*.npz")]
        for name in (*map(Path, names), *spectra):
            # A journal grows and is cut in place. Every other file is only ever replaced whole.
            link_or_copy(run.path / name, target.path / name, link=name.suffix != ".jsonl")

        rows = unlogged_rows(run)
        if rows:
            target.ledger.claim("log/metrics.jsonl")
            metrics = target.table("metrics")
            metrics.keep_first(len(metrics))  # without a line that a kill has torn
            metrics.append(*rows.values())

        manifest = target.manifest()
        manifest.step = last_step
        if manifest.status == "running":
            manifest.status = "interrupted"
        target.write_manifest(manifest)

    def _copy_captures(self, target: RunFolder, number: int) -> None:
        table = self._run.manifest().spec["capture"]
        source = open_sink(self._run, table)
        if source is None or not source.contents():
            return
        if self._run.captures.is_symlink():
            far = self._far_root / str(number)
            target.captures.symlink_to(Path("..", "..", far.relative_to(self._run.path)))
            far.mkdir(parents=True)
        sink = open_sink(target, table)
        assert sink is not None
        source.copy_to(sink)
        sink.close()

    def _discard_staged(self) -> None:
        """Delete the staged copy, with its captures on another disk if it has any there."""
        staged = self._root / _STAGED
        refuse_links(self._run.path, [staged])
        refuse_links(self._run.captures, [self._far_root])
        if (staged / "captures").is_symlink():
            far = (staged / "captures").resolve()
            if far.parent == self._far_root.resolve() and far.exists():
                shutil.rmtree(far)
        if staged.exists():
            shutil.rmtree(staged)
        remove_if_empty(self._far_root)
        remove_if_empty(self._root)


def _count_files(folder: Path) -> int:
    return sum(name != LABEL for _, _, names in os.walk(folder) for name in names)
