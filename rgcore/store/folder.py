"""What a run folder holds, who may write to it, and its manifest."""

import contextlib
import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tomli_w

from ..base.errors import DamagedError, InputError
from ..base.files import TEMPORARY, remove_if_empty, user_path, write_bytes, write_json
from ..base.journal import Journal
from ..base.lease import LEASE_FILE, LOCK_FILE, Lease, locked
from ..base.ledger import LEDGER, Ledger
from . import legacy as unmarked

if TYPE_CHECKING:
    from ..plugin.analysis import Sink
    from .analyses import StoredAnalysis

FORMAT_VERSION = 1
RESULTS_LOCK = ".results.lock"
RESULT_TABLES = ("fits", "summary", "verdicts")
_ALWAYS_WRITTEN = (
    *("manifest.json", "spec.toml", "report.html", *(f"{table}.csv" for table in RESULT_TABLES)),
    *("analysis/1/settings.json", "analysis/1/fits.jsonl"),
)
_WRITTEN_BY_KIND = {
    "training": (
        *("checkpoint.pt", "final.safetensors", "best.safetensors"),
        *("log/metrics.jsonl", "metrics.csv"),
    ),
    "recording": ("log/metrics.jsonl", "log/skipped.jsonl", "log/events.jsonl"),
    "inspection": ("log/skipped.jsonl",),
}
Manifest = dict[str, Any]


def check_version(version: int, path: Path) -> None:
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this rg reads up to {FORMAT_VERSION}. "
            "Upgrade rg to open it."
        )


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = path = user_path(path)
        self.captures = path / "captures"
        self.checkpoint = path / "checkpoint.pt"
        self.lease = Lease(path)
        self.ledger = Ledger(path, lambda: unmarked.files_of_run(path))

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "RunFolder":
        """An existing run, or a message that says what is there instead."""
        run = cls(path)
        if not run.exists():
            state = "has no manifest.json from rg" if run.path.exists() else "does not exist"
            raise InputError(f"{path} is not a run: it {state}.")
        run.manifest()
        return run

    def exists(self) -> bool:
        file = self.path / "manifest.json"
        # Not parsed, so that a damaged run is still known for one.
        return file.is_file() and b'"tool": "rg"' in file.read_bytes()

    def is_vacant(self) -> bool:
        """Absent, empty, or left by a launch that died before it had a manifest."""
        if not self.path.exists():
            return True
        return self.path.is_dir() and all(
            file.name in (LOCK_FILE, LEASE_FILE, RESULTS_LOCK, LEDGER)
            or file.match(f".manifest.json.*{TEMPORARY}")
            or (file == self.captures and file.is_dir() and not any(file.iterdir()))
            for file in self.path.iterdir()
        )

    def manifest(self) -> Manifest:
        file = self.path / "manifest.json"
        try:
            manifest: Manifest = json.loads(file.read_bytes())
            check_version(manifest["format_version"], self.path)
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedError(f"{file} is damaged: {error}") from error
        return manifest

    def write_manifest(self, manifest: Manifest) -> None:
        self.lease.check()
        header = {"tool": "rg", "format_version": FORMAT_VERSION}
        write_json(self.path / "manifest.json", header | manifest)

    def write_spec(self, table: dict[str, Any]) -> None:
        write_bytes(self.path / "spec.toml", tomli_w.dumps(table).encode())

    def status(self, manifest: Manifest) -> str:
        """The manifest's, except that a run whose writer has died is "crashed"."""
        crashed = manifest["status"] == "running" and not self.lease.is_taken()
        return "crashed" if crashed else str(manifest["status"])

    @contextlib.contextmanager
    def claimed(self, refusal: str | None) -> Iterator[None]:
        """Be the one writer of a folder that passes `check_claim`."""
        self.check_claim(refusal)
        with self.lease.held():
            self.check_claim(refusal)  # again, now that nobody else can be first
            yield

    @contextlib.contextmanager
    def rehearsal(self) -> Iterator["RunFolder"]:
        """A scratch folder on the same disk, where new work shows that it can start."""
        with tempfile.TemporaryDirectory(prefix=".rehearsal-", dir=self.path) as scratch:
            yield RunFolder(scratch)

    def begin(
        self, manifest: Manifest, code: Mapping[str, str], sink: "Sink | None"
    ) -> "StoredAnalysis":
        """Start from nothing, in place of any earlier run. `code` is that of the analysis."""
        from .captures import check_no_other_captures, forget_captures

        self.ledger.check([*_ALWAYS_WRITTEN, *_WRITTEN_BY_KIND[manifest["kind"]]])
        check_no_other_captures(self, use := manifest["spec"]["capture"]["use"], sink)
        if self.exists():
            self.ledger.remove("checkpoint.pt")  # first, so that no crash can leave it resumable
            with contextlib.suppress(DamagedError):
                self.write_manifest(self.manifest() | {"status": "failed", "error": "overwritten"})
            forget_captures(self, use, sink)
            remove_if_empty(self.captures)
            for number in self._analysis_numbers():
                self.remove_analysis(number)
            self.remove_leftovers()
            self.ledger.remove(*self.ledger.names() - {"manifest.json"})
        self.ledger.claim("manifest.json", "spec.toml")
        self.write_manifest(manifest)
        self.write_spec(manifest["spec"])
        return self.new_analysis(1, manifest["spec"]["analysis"], code)

    def claim_file(self, name: str) -> Path:
        """The path to write to, unless somebody else's file is there."""
        self.ledger.claim(name)
        return self.path / name

    def publishing(self) -> contextlib.AbstractContextManager[bool]:
        """Held while tables and the report are derived, which readers do too."""
        return locked(self.path / RESULTS_LOCK)

    def remove_leftovers(self) -> None:
        with self.publishing():
            self.ledger.remove_leftovers()

    def table(self, name: str) -> Journal:
        return Journal(self.path / "log" / f"{name}.jsonl")

    def read_table(self, name: str) -> Iterable[dict[str, Any]]:
        return self.table(name) if name in self.tables() else ()

    def tables(self) -> list[str]:
        found = (re.fullmatch(r"log/(.+)\.jsonl", name) for name in self.ledger.names())
        return sorted(match[1] for match in found if match)

    def analysis(self, number: int) -> "StoredAnalysis":
        from .analyses import StoredAnalysis

        return StoredAnalysis(self.path / "analysis" / str(number))

    def new_analysis(
        self, number: int, settings: Mapping[str, Any], code: Mapping[str, str]
    ) -> "StoredAnalysis":
        self.ledger.claim(*_analysis_files(number))
        return (stored := self.analysis(number)).create(stored.folder, settings, code)

    def remove_analysis(self, number: int) -> None:
        if number in self._analysis_numbers():
            self.analysis(number).forget_after(-1)
            self.ledger.remove(*_analysis_files(number))

    def analyses(self, current: int) -> dict[int, "StoredAnalysis"]:
        """Newest first. A higher number than the manifest's is one that never finished."""
        numbers = sorted((n for n in self._analysis_numbers() if n <= current), reverse=True)
        stored = {number: self.analysis(number) for number in numbers}
        return {n: each for n, each in stored.items() if (each.folder / "settings.json").exists()}

    def _analysis_numbers(self) -> set[int]:
        found = (re.match(r"analysis/([0-9]+)/", name) for name in self.ledger.names())
        return {int(match[1]) for match in found if match}

    def check_claim(self, refusal: str | None) -> None:
        """Refuse a folder that holds anything but a run; a run too, if given advice to add."""
        if self.is_vacant():
            return
        if not self.exists():
            raise InputError(f"{self.path} exists and is not an rg run. Choose another folder.")
        if refusal:
            raise InputError(f"{self.path} already holds a run. {refusal}")


def _analysis_files(number: int) -> list[str]:
    return [f"analysis/{number}/{name}" for name in ("settings.json", "fits.jsonl")]
