"""One analysis of a run on disk, in the folder analysis/N.

    settings.json      what decided its numbers
    fits.jsonl         a journal, with one line of rows for each step
    spectra/STEP.npz   the values behind those rows

A step's spectra are written before its line, so every line that is committed has its spectra.
"""

import functools
import json
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import attrs

from ..analysis import verdicts
from ..analysis.rows import FitRow, Result
from ..analysis.summary import first_nulls, summarise
from ..analysis.windows import split_at_changes, window_ends
from ..base.console import Row
from ..base.errors import DamagedError
from ..base.files import remove_if_empty, write_json
from ..base.journal import Journal
from ..contracts.analysis import Column
from ..spec.structure import Table
from . import migration
from .non_finite import non_finite_matrices
from .spectra import StoredSpectra as StoredSpectra
from .spectra import read_spectra, write_spectra

TEST_VERSION = 2
WINDOWS_VERSION = 2
_SPECTRA_FILE = re.compile(r"([0-9]+)\.npz")
_TEMPORARY_FILE = re.compile(r"\.[0-9]+\.npz\.[0-9]+\.tmp")  # of a write that was cut short


@attrs.frozen
class AnalysisRecord:
    """The contents of settings.json."""

    settings: Table  # the keys of [analysis] that decide the numbers
    code: dict[str, str]  # a digest of each plugin that took part, and is not bundled with rg
    columns: list[Column]  # those of the plugins' columns that are summarised
    test: int = TEST_VERSION  # the version of the test against a null
    windows: int = WINDOWS_VERSION  # the version of the rule for windows

    def edited(self, code: dict[str, str]) -> dict[str, str]:
        """The stored digests of the plugins that have another digest in `code`."""
        return {name: was for name, was in self.code.items() if name in code and code[name] != was}


class StoredAnalysis:
    """Reads and extends one analysis. `bundled` names the run's plugins that came with rg."""

    def __init__(self, folder: Path, bundled: Callable[[], set[str]] = set) -> None:
        self.folder = folder
        self.journal = Journal(folder / "fits.jsonl")
        self._bundled = bundled
        # The last row of each matrix and spectrum. It is read when it is first asked for.
        self._latest: dict[tuple[str, str], FitRow] | None = None

    @functools.cached_property
    def record(self) -> AnalysisRecord:
        path = self.folder / "settings.json"
        try:
            stored = dict(json.loads(path.read_bytes()))
        except (FileNotFoundError, ValueError) as error:
            raise DamagedError(f"{path} is missing or corrupt.") from error

        # The file has the settings at its top level, beside the record's other fields.
        settings = migration.upgraded_settings(stored, self._bundled)
        code = settings.pop("code")
        columns = [Column(**column) for column in settings.pop("columns")]
        test = settings.pop("test")
        windows = settings.pop("windows")
        return AnalysisRecord(settings, code, columns, test, windows)

    def write_record(self, record: AnalysisRecord) -> None:
        fields = attrs.asdict(record)
        settings = fields.pop("settings")
        write_json(self.folder / "settings.json", settings | fields)
        self.record = record

    def append(self, step: int, results: Sequence[Result]) -> None:
        """Store the samples and rows of one step."""
        if not results:
            return
        if self.record.windows != WINDOWS_VERSION:  # a run that goes on gets a new summary anyway
            self.write_record(attrs.evolve(self.record, windows=WINDOWS_VERSION))

        samples = [sample for sample, _ in results]
        rows = [row for _, row in results]
        write_spectra(self._spectra_file(step), samples)
        self.journal.append({"step": step, "rows": [row.to_record() for row in rows]})
        if self._latest is not None:
            self._latest |= {(row.matrix, row.spectrum): row for row in rows}

    def forget_after(self, step: int) -> None:
        """Remove the rows and spectra of all later steps. After -1, none is left."""
        self.journal.forget_after(step)
        self._latest = None
        for file in self.folder.glob("spectra/*"):
            spectra = _SPECTRA_FILE.fullmatch(file.name)
            is_later = spectra is not None and int(spectra[1]) > step
            if is_later or _TEMPORARY_FILE.fullmatch(file.name):
                file.unlink()
        remove_if_empty(self.folder / "spectra")

    def by_step(self) -> Iterator[tuple[int, list[FitRow]]]:
        for line in self.journal:
            yield line["step"], [FitRow.from_record(record) for record in line["rows"]]

    def rows(self) -> Iterator[FitRow]:
        for _, rows in self.by_step():
            yield from rows

    def sampled(self) -> set[tuple[int, str, str]]:
        """The step, matrix and spectrum of each row that was not lost to a damaged capture."""
        sound = (row for row in self.rows() if row.fit.status != "damaged")
        return {(row.step, row.matrix, row.spectrum) for row in sound}

    def latest(self, matrix: str, spectrum: str) -> FitRow | None:
        if self._latest is None:
            self._latest = {(row.matrix, row.spectrum): row for row in self.rows()}
        return self._latest.get((matrix, spectrum))

    def spectra(self, step: int) -> StoredSpectra:
        return read_spectra(self._spectra_file(step), step)

    def verdicts(self, window: int) -> list[list[Row]]:
        """The summary of each `window` sampled steps, against every null."""
        return [self._summarise(rows) for rows in self._windows(window)]

    def summary(self, window: int) -> list[Row]:
        """The summary of the last window, against the first null."""
        last = deque(self._windows(window), maxlen=1)
        if not last:
            return []
        return first_nulls(self._summarise(last[0]))

    def _summarise(self, rows: list[FitRow]) -> list[Row]:
        judge = verdicts.judge if self.record.test == TEST_VERSION else migration.judge_v1
        return summarise(rows, self.record.columns, judge)

    def _windows(self, size: int) -> Iterator[list[FitRow]]:
        """The rows that are summarised together, oldest first."""
        steps = [line["step"] for line in self.journal]
        if self.record.windows == 1:
            yield from self._windows_as_published(steps, size)
            return

        held_back: list[list[FitRow]] = []  # until it is known which two windows are the last
        for window in self._cut(window_ends(steps, size)):
            held_back.append(window)
            if len(held_back) > 2:
                yield from split_at_changes(held_back.pop(0))
        if len(held_back) == 2 and size > 1:
            held_back = _with_lacking_spectra(*held_back)
        for window in held_back:
            yield from split_at_changes(window)

    def _windows_as_published(self, steps: list[int], size: int) -> Iterator[list[FitRow]]:
        """A released run keeps the windows that it was published with, unless they hide NaN."""
        for window in self._cut(migration.window_ends_v1(steps, size)):
            if any(row.fit.status == "non-finite" for row in window):
                yield from split_at_changes(window)
            else:
                yield window

    def _cut(self, ends: set[int]) -> Iterator[list[FitRow]]:
        """All rows, in groups that end at these steps."""
        window: list[FitRow] = []
        for step, rows in self.by_step():
            window += rows
            if step in ends:
                yield window
                window = []

    def _spectra_file(self, step: int) -> Path:
        return self.folder / "spectra" / f"{step}.npz"


def _with_lacking_spectra(before: list[FitRow], last: list[FitRow]) -> list[list[FitRow]]:
    """Move into the last window those spectra that only the window before it has.

    A run that ends unannounced has no update or flow at its last step.
    """
    if non_finite_matrices(last):  # an earlier step no longer stands for these weights
        return [before, last]
    present = {row.spectrum for row in last}
    staying = [row for row in before if row.spectrum in present]
    moving = [row for row in before if row.spectrum not in present]
    return [staying, last + moving]
