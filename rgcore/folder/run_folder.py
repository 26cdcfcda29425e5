"""What a run folder holds, who may write to it, and its manifest."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock
import tomli_w

from ..errors import DamagedError, InputError
from .files import TEMPORARY, remove, write_bytes, write_json
from .journal import Journal

if TYPE_CHECKING:
    from .results import StoredAnalysis

FORMAT_VERSION = 1
WRITER_LOCK, RESULTS_LOCK = ".writer.lock", ".results.lock"
PATIENCE = 0.2  # seconds; outlasts a reader that holds the lock only to ask if the run is live
RESULT_TABLES = ("fits", "summary", "verdicts")
_PRODUCTS = (
    *("checkpoint.pt", "final.safetensors", "best.safetensors", "report.html", "metrics.csv"),
    *(f"{table}.csv" for table in RESULT_TABLES),
    *("captures", "analysis", "plots", "log"),
)
Manifest = dict[str, Any]


def check_version(version: int, path: Path) -> None:
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this rg reads up to {FORMAT_VERSION}. "
            "Upgrade rg to open it."
        )


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.captures = path / "captures"
        self.checkpoint = path / "checkpoint.pt"

    @classmethod
    def open(cls, path: Path) -> "RunFolder":
        """An existing run, or a message that says what is there instead."""
        run = cls(path)
        if not run.exists():
            state = "has no manifest.json from rg" if path.exists() else "does not exist"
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
            file.name in (WRITER_LOCK, RESULTS_LOCK) or file.match(f".manifest.json.*{TEMPORARY}")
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
        header = {"tool": "rg", "format_version": FORMAT_VERSION}
        write_json(self.path / "manifest.json", header | manifest)

    def write_spec(self, table: dict[str, Any]) -> None:
        write_bytes(self.path / "spec.toml", tomli_w.dumps(table).encode())

    def status(self, manifest: Manifest) -> str:
        """The manifest's, except that a run whose writer has died is "crashed"."""
        crashed = manifest["status"] == "running" and not self.is_live()
        return "crashed" if crashed else str(manifest["status"])

    def is_live(self, patience: float = 0) -> bool:
        if not (self.path / WRITER_LOCK).exists():
            return False
        try:
            with filelock.FileLock(self.path / WRITER_LOCK, timeout=patience):
                return False
        except filelock.Timeout:
            return True
        except OSError:  # a read-only copy
            return False

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Be the one writer. The system frees the lock however the process ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / WRITER_LOCK, timeout=PATIENCE)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise InputError(f"Another process is writing to {self.path}.") from None
        try:
            yield
        finally:
            lock.release()

    @contextlib.contextmanager
    def claimed(self, refusal: str | None) -> Iterator[None]:
        """Be the one writer of a folder that passes `check_claim`."""
        self.check_claim(refusal)
        with self.writing():
            self.check_claim(refusal)  # again, now that nobody else can be first
            yield

    def begin(self, manifest: Manifest) -> "StoredAnalysis":
        """Start from nothing, in place of any earlier run."""
        from .results import StoredAnalysis

        remove(self.checkpoint)  # first, so that no crash can pair it with the new manifest
        self.write_manifest(manifest)
        self._clear()
        self.write_spec(manifest["spec"])
        return StoredAnalysis.create(self.analysis_folder(1), manifest["spec"]["analysis"])

    def publishing(self) -> filelock.BaseFileLock:
        """Held while tables and the report are derived, which readers do too."""
        return filelock.FileLock(self.path / RESULTS_LOCK)

    def _clear(self) -> None:
        """Remove what rg made, apart from the manifest. A user's own files stay."""
        tables = [f"{name}.csv" for name in self.tables()]
        for name in (*tables, *_PRODUCTS):
            remove(self.path / name)
        self.remove_leftovers()

    def remove_leftovers(self) -> None:
        with self.publishing():
            for file in (
                *self.path.glob(f".*{TEMPORARY}"),
                *self.path.glob(f"plots/.*{TEMPORARY}"),
            ):
                remove(file)

    def table(self, name: str) -> Journal:
        return Journal(self.path / "log" / f"{name}.jsonl")

    def tables(self) -> list[str]:
        return sorted(file.stem for file in self.path.glob("log/*.jsonl"))

    def analysis(self, number: int) -> "StoredAnalysis":
        from .results import StoredAnalysis

        return StoredAnalysis(self.analysis_folder(number))

    def analysis_folder(self, number: int) -> Path:
        return self.path / "analysis" / str(number)

    def analyses(self, current: int) -> list["StoredAnalysis"]:
        """Newest first. A higher number than the manifest's is one that never finished."""
        numbers = (n for n in range(current, 0, -1) if self.analysis_folder(n).is_dir())
        return [self.analysis(number) for number in numbers]

    def check_claim(self, refusal: str | None) -> None:
        """Refuse a folder that holds anything but a run; a run too, if given advice to add."""
        if self.is_vacant():
            return
        if not self.exists():
            raise InputError(f"{self.path} exists and is not an rg run. Choose another folder.")
        if refusal:
            raise InputError(f"{self.path} already holds a run. {refusal}")
