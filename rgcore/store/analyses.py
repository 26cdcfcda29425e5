"""One analysis of a run on disk: its settings, its fits, and the spectra behind them."""

import functools
import io
import json
import re
import zipfile
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

import attrs
import numpy as np

from ..analysis import verdicts
from ..analysis.rows import FitRow, Result, Sample
from ..analysis.summary import first_nulls, summarise
from ..analysis.windows import split_at_changes, window_ends
from ..base.console import Row
from ..base.errors import DamagedError
from ..base.files import remove_if_empty, safe_name, write_bytes, write_json
from ..base.journal import Journal
from ..plugin.analysis import Column, Unavailable
from ..spec.structure import Table
from . import legacy, legacy_verdicts
from .non_finite import non_finite_matrices

TEST_VERSION = 2
WINDOWS_VERSION = 2
_UNREADABLE = (FileNotFoundError, ValueError, EOFError, NotImplementedError, zipfile.BadZipFile)
_SPECTRA_FILE = re.compile(r"([0-9]+)\.npz|\.[0-9]+\.npz\.[0-9]+\.tmp")


@attrs.frozen
class AnalysisRecord:
    """settings.json"""

    settings: Table  # the keys of [analysis] that decide the numbers
    code: dict[str, str]  # a digest of each plugin that took part, and is not bundled with rg
    columns: list[Column]  # those of the plugins that are summarised
    test: int = TEST_VERSION  # of the test against a null; 1 in releases up to 0.2.0
    windows: int = WINDOWS_VERSION  # of the rule for windows; 1 in releases up to 0.3.0

    def edited(self, code: dict[str, str]) -> dict[str, str]:
        """Those of its digests that these contradict."""
        return {name: was for name, was in self.code.items() if code.get(name, was) != was}


class StoredAnalysis:
    """The folder analysis/N. Its journal has a line for each step.

    `bundled` names the run's plugins that came with rg. Release 0.3.0 stored digests of those too.
    """

    def __init__(self, folder: Path, bundled: Callable[[], set[str]] = set) -> None:
        self.folder = folder
        self._bundled = bundled
        self.journal = Journal(folder / "fits.jsonl")
        self._latest: dict[tuple[str, str], FitRow] | None = None

    @functools.cached_property
    def record(self) -> AnalysisRecord:
        try:
            settings = dict(json.loads((self.folder / "settings.json").read_bytes()))
        except (FileNotFoundError, ValueError) as error:
            raise DamagedError(f"{self.folder / 'settings.json'} is missing or corrupt.") from error
        code = settings.pop("code", {})
        for name in self._bundled() if code else ():
            code.pop(name, None)
        columns = settings.pop("columns", legacy.COLUMNS)
        test = settings.pop("test", 1)
        windows = settings.pop("windows", 1)
        followed = [Column(**column) for column in columns]
        return AnalysisRecord(settings, code, followed, test, windows)

    def write_record(self, record: AnalysisRecord) -> None:
        fields = attrs.asdict(record)
        write_json(self.folder / "settings.json", fields.pop("settings") | fields)
        self.record = record

    def append(self, step: int, results: Sequence[Result]) -> None:
        if not results:
            return
        if self.record.windows != WINDOWS_VERSION:  # a run that goes on gets a new summary anyway
            self.write_record(attrs.evolve(self.record, windows=WINDOWS_VERSION))
        arrays: dict[str, np.ndarray] = {}
        for sample, _ in results:
            if isinstance(sample.values, np.ndarray):
                arrays[key := _key(sample.matrix, sample.spectrum)] = sample.values
                arrays |= {f"{key}/@{safe_name(n)}": x for n, x in sample.predictions.items()}
                for null, draws in sample.draws.items():
                    arrays |= {f"{key}/{safe_name(null)}/{i}": d for i, d in enumerate(draws)}
                for null, groups in sample.groups.items():
                    arrays[f"{key}/{safe_name(null)}/groups"] = np.array([groups])
        np.savez(buffer := io.BytesIO(), **arrays)  # type: ignore[arg-type]
        write_bytes(self._spectra_file(step), buffer.getbuffer())
        self.journal.append({"step": step, "rows": [row.to_record() for _, row in results]})
        if self._latest is not None:
            self._latest |= {(row.matrix, row.spectrum): row for _, row in results}

    def by_step(self) -> Iterator[tuple[int, list[FitRow]]]:
        for record in self.journal:
            yield record["step"], list(map(FitRow.from_record, record["rows"]))

    def rows(self) -> Iterator[FitRow]:
        return (row for _, rows in self.by_step() for row in rows)

    def sampled(self) -> set[tuple[int, str, str]]:
        """The step, matrix and spectrum of each row that was not lost to a damaged capture."""
        rows = (row for row in self.rows() if row.fit.status != "damaged")
        return {(row.step, row.matrix, row.spectrum) for row in rows}

    def latest(self, matrix: str, spectrum: str) -> FitRow | None:
        if self._latest is None:
            self._latest = {(row.matrix, row.spectrum): row for row in self.rows()}
        return self._latest.get((matrix, spectrum))

    def verdicts(self, window: int) -> list[list[Row]]:
        """The summary of each `window` sampled steps, against every null."""
        return [self._summarise(rows) for rows in self._windows(window)]

    def summary(self, window: int) -> list[Row]:
        """Of the last window, against the first null."""
        last = deque(self._windows(window), maxlen=1)
        return first_nulls(self._summarise(last[0])) if last else []

    def spectra(self, step: int) -> "StoredSpectra":
        path = self._spectra_file(step)
        try:
            with np.load(path) as archive:
                return StoredSpectra(dict(archive))
        except _UNREADABLE as error:
            raise DamagedError(f"The spectra of step {step}, in {path}, are damaged.") from error

    def forget_after(self, step: int) -> None:
        self.journal.forget_after(step)
        self._latest = None
        for file in self.folder.glob("spectra/*"):
            found = _SPECTRA_FILE.fullmatch(file.name)
            if found and (found[1] is None or int(found[1]) > step):
                file.unlink()
        remove_if_empty(self.folder / "spectra")

    def _summarise(self, rows: list[FitRow]) -> list[Row]:
        judge = verdicts.judge if self.record.test == TEST_VERSION else legacy_verdicts.judge
        return summarise(rows, self.record.columns, judge)

    def _windows(self, size: int) -> Iterator[list[FitRow]]:
        """The rows that are summarised together, oldest first."""
        steps = [line["step"] for line in self.journal]
        if self.record.windows == 1:
            # A released run keeps the summary that it was published with, unless that hides NaN.
            for window in self._cut(legacy_verdicts.window_ends(steps, size)):
                if any(row.fit.status == "non-finite" for row in window):
                    yield from split_at_changes(window)
                else:
                    yield window
            return
        latest: list[list[FitRow]] = []  # held back until it is known which two are the last
        for window in self._cut(window_ends(steps, size)):
            latest.append(window)
            if len(latest) > 2:
                yield from split_at_changes(latest.pop(0))
        if len(latest) == 2 and size > 1:
            latest = _with_lacking_spectra(*latest)
        for window in latest:
            yield from split_at_changes(window)

    def _cut(self, ends: set[int]) -> Iterator[list[FitRow]]:
        window: list[FitRow] = []
        for step, rows in self.by_step():
            window += rows
            if step in ends:
                yield window
                window = []

    def _spectra_file(self, step: int) -> Path:
        return self.folder / "spectra" / f"{step}.npz"


class StoredSpectra:
    """The arrays of one step."""

    def __init__(self, arrays: dict[str, np.ndarray]) -> None:
        self._arrays = arrays
        self._predictions: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
        for name, values in arrays.items():
            key, is_prediction, theory = name.partition("/@")
            if is_prediction:
                self._predictions[key][unquote(theory)] = values

    def sample(self, row: FitRow) -> Sample:
        """What the row was fitted from, without its draws."""
        key, problem = _key(row.matrix, row.spectrum), Unavailable(row.fit.status, row.fit.reason)
        columns = {name: row.columns[name] for name in row.measured}
        sample = Sample(row.step, row.matrix, row.spectrum, columns, self._arrays.get(key, problem))
        sample.predictions = self._predictions[key]
        return sample

    def draws(self, row: FitRow, null: str) -> list[np.ndarray]:
        prefix, draws = f"{_key(row.matrix, row.spectrum)}/{safe_name(null)}", list[np.ndarray]()
        while (draw := self._arrays.get(f"{prefix}/{len(draws)}")) is not None:
            draws.append(draw)
        return draws

    def groups(self, row: FitRow, null: str) -> float | None:
        """How many independent matrices a draw behaves like, if that is more than one."""
        stored = self._arrays.get(f"{_key(row.matrix, row.spectrum)}/{safe_name(null)}/groups")
        return None if stored is None else float(stored[0])


def _with_lacking_spectra(before: list[FitRow], last: list[FitRow]) -> list[list[FitRow]]:
    """Move into the last window those spectra that only the window before it has.

    A recording that ends unannounced has no update or flow at its last step.
    """
    if non_finite_matrices(last):  # an earlier step no longer stands for these weights
        return [before, last]
    present = {row.spectrum for row in last}
    staying = [row for row in before if row.spectrum in present]
    moving = [row for row in before if row.spectrum not in present]
    return [staying, last + moving]


def _key(matrix: str, spectrum: str) -> str:
    return f"{safe_name(matrix)}/{safe_name(spectrum)}"
