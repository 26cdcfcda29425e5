"""The files of a run folder, and the checks that come before writing to it.

    manifest.json, spec.toml   what the run is; a folder without a manifest is no run
    log/TABLE.jsonl            journals of metrics, events and plugins' rows
    analysis/N/                the fits and spectra of each analysis
    captures/                  the weights, in the format of the run's sink
    *.csv                      derived from the journals, and so can be made again

Users may keep their own files here. The ledger lists which files are rg's, and rg replaces or
removes no others. `RunFolder` is the host's view of the files; users get a `Run`.
"""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tomli_w

from ..base.console import Row
from ..base.errors import DamagedError, InputError
from ..base.files import user_path, write_bytes
from ..base.journal import Journal
from ..base.lease import Lease, locked
from ..base.ledger import Ledger, is_ledger_file
from ..base.links import refuse_links
from . import migration, recognition
from .manifest import Manifest
from .record import RecordFile

if TYPE_CHECKING:
    from .analyses import AnalysisRecord, StoredAnalysis

RESULTS_LOCK = ".results.lock"
RESULT_TABLES = ("fits", "summary", "verdicts")


class RunFolder:
    """The files of one run. Any number may read it; a `RunWriter` writes it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = user_path(path)
        self.record = RecordFile(self.path / "manifest.json", "rg")
        self.captures = self.path / "captures"
        self.checkpoint = self.path / "checkpoint.pt"
        self.lease = Lease(self.path)
        self.ledger = Ledger(self.path, lambda: recognition.files_of_run(self.path))

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "RunFolder":
        """An existing run, or a message that says what is there instead."""
        folder = cls(path)
        if not folder.exists():
            state = "has no manifest.json from rg" if folder.path.exists() else "does not exist"
            raise InputError(f"{path} is not a run: it {state}.")
        folder.manifest()  # which refuses one that is damaged, or of a later format
        return folder

    def exists(self) -> bool:
        """Whether it holds a run, even a damaged one."""
        return self.record.exists()

    def check_claim(self, refusal: str | None) -> None:
        """Refuse a folder that is neither vacant nor a run.

        With a `refusal`, a run is refused too, with that text as advice.
        """
        if self._is_vacant():
            return
        if not self.exists():
            raise InputError(f"{self.path} exists and is not an rg run. Choose another folder.")
        if refusal:
            raise InputError(f"{self.path} already holds a run. {refusal}")

    def _is_vacant(self) -> bool:
        """Whether it is absent, empty, or left by a launch that died before it had a manifest."""
        if not self.path.exists():
            return True
        if not self.path.is_dir():
            return False
        return all(self._precedes_manifest(file) for file in self.path.iterdir())

    def _precedes_manifest(self, file: Path) -> bool:
        """Whether a launch makes this file or folder before it writes the manifest."""
        if self.record.is_preceded_by(file):
            return True
        if file.name == RESULTS_LOCK or is_ledger_file(file.name):
            return True
        return file == self.captures and file.is_dir() and not any(file.iterdir())

    def check_analysis_links(self) -> None:
        """Refuse to write an analysis if the way to any stored one, or to the next, has a link."""
        places = [self.path / "analysis"]
        for folder in self.path.glob("analysis/*"):
            if folder.name.isdecimal():
                places += [folder / "spectra", folder / "fits.jsonl"]
        refuse_links(self.path, places)

    def check_record_links(self) -> None:
        """Refuse to train or record here if a link is among the files that this would change.

        `captures` itself may be a link. Derived files are left out one by one, as they are written.
        """
        records = [name for name in self.ledger.names() if not _is_derived(name)]
        refuse_links(self.path, (self.path / name for name in sorted(records)))
        refuse_links(self.captures, _links_under(self.captures))

    def check_records_present(self) -> None:
        """Refuse to derive a table from a record that is gone: the table is now the only copy."""
        records = {f"{name}.csv": self.table(name).path for name in self.tables()}
        records["fits.csv"] = self.analysis(self.manifest().analysis).journal.path
        for name in sorted(records.keys() & self.ledger.names()):
            if not records[name].exists() and _has_rows(self.path / name):
                raise DamagedError(
                    f"{records[name]} is missing, so {name} is the only copy of its rows. "
                    f"Restore it, or move {name} out of the folder to go on without them."
                )

    def manifest(self) -> Manifest:
        with self.record.reading() as record:
            return Manifest.from_record(migration.upgraded_manifest(record))

    def write_manifest(self, manifest: Manifest) -> None:
        self.lease.check()
        self.record.write(manifest.to_record())

    def write_spec(self, table: dict[str, Any]) -> None:
        write_bytes(self.path / "spec.toml", tomli_w.dumps(table).encode())

    def status(self, manifest: Manifest) -> str:
        """The manifest's, except that a run whose writer has died is "crashed"."""
        crashed = manifest.status == "running" and not self.lease.is_taken()
        return "crashed" if crashed else manifest.status

    def claim_file(self, name: str) -> Path:
        """The path to write to, unless somebody else's file is there."""
        self.ledger.claim(name)
        return self.path / name

    def publishing(self) -> contextlib.AbstractContextManager[None]:
        """Held while tables and the report are derived, which readers do too."""
        return locked(self.path / RESULTS_LOCK)

    def remove_leftovers(self) -> None:
        """Remove the temporary files of writes that a crash cut short."""
        with self.publishing():
            self.ledger.remove_leftovers()

    def table(self, name: str) -> Journal:
        """The journal of a logged table, which need not exist yet."""
        if Path(name).name != name:  # a checkpoint names its tables, and may come from anyone
            raise DamagedError(f'"{name}" cannot be a table of {self.path}.')
        return Journal(self.path / "log" / f"{name}.jsonl")

    def read_table(self, name: str) -> Iterable[Row]:
        """The rows of a table, or none if the run has no such table."""
        if name not in self.tables():
            return ()
        return self.table(name)

    def tables(self) -> list[str]:
        """The names of the tables that the run has logged."""
        matches = (re.fullmatch(r"log/(.+)\.jsonl", name) for name in self.ledger.names())
        return sorted(match[1] for match in matches if match)

    def analysis(self, number: int) -> "StoredAnalysis":
        from .analyses import StoredAnalysis  # numpy loads here

        return StoredAnalysis(self.path / "analysis" / str(number), self._bundled_plugins)

    def _bundled_plugins(self) -> set[str]:
        return self.manifest().launch.bundled

    def summary(self) -> list[Row]:
        """The summary of the current analysis, derived from its journal."""
        manifest = self.manifest()
        return self.analysis(manifest.analysis).summary(manifest.window)

    def new_analysis(self, number: int, record: "AnalysisRecord") -> "StoredAnalysis":
        """An empty analysis, in place of any that a crash has left under that number."""
        self.ledger.claim(*analysis_files(number))
        stored = self.analysis(number)
        stored.forget_after(-1)
        stored.write_record(record)
        return stored

    def remove_analysis(self, number: int) -> None:
        if number in self.analysis_numbers():
            self.analysis(number).forget_after(-1)
            self.ledger.remove(*analysis_files(number))

    def analyses(self, current: int) -> dict[int, "StoredAnalysis"]:
        """The finished analyses by number, newest first.

        Number 0, and any above the manifest's `current` one, are work that never finished.
        """
        finished = {}
        for number in sorted(self.analysis_numbers(), reverse=True):
            stored = self.analysis(number)
            if 0 < number <= current and (stored.folder / "settings.json").exists():
                finished[number] = stored
        return finished

    def analysis_numbers(self) -> set[int]:
        """The numbers of all analyses that the ledger lists, finished or not."""
        matches = (re.match(r"analysis/([0-9]+)/", name) for name in self.ledger.names())
        return {int(match[1]) for match in matches if match}


def _has_rows(table: Path) -> bool:
    if not table.is_file():
        return False
    with table.open("rb") as file:
        file.readline()  # the header
        return bool(file.readline())


def _is_derived(name: str) -> bool:
    return name.startswith("plots/") or name.endswith((".csv", ".html"))


def _links_under(folder: Path) -> Iterator[Path]:
    """All links at any depth. `scandir` needs no system call for each of a long run's chunks."""
    if not folder.is_dir():
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_symlink():
                yield Path(entry.path)
            elif entry.is_dir():
                yield from _links_under(Path(entry.path))


def analysis_files(number: int) -> list[str]:
    """The files that the ledger lists for an analysis. Its spectra go with its journal."""
    return [f"analysis/{number}/{name}" for name in ("settings.json", "fits.jsonl")]
