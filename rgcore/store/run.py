"""A run folder as DataFrames and matrices."""

import math
import os
import tempfile
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from ..analysis.rows import FIT_COLUMNS
from ..analysis.summary import SUMMARY_COLUMNS, first_nulls
from ..base.console import Row
from ..base.errors import InputError, suggest
from ..base.files import safe_name, write_bytes
from ..plugin.analysis import Sink, Unavailable
from .analyses import StoredAnalysis
from .captures import open_sink
from .folder import RESULT_TABLES, RunFolder
from .manifest import Manifest

if TYPE_CHECKING:
    from pandas import DataFrame
    from torch import Tensor

_RECORD_ENDINGS = (".jsonl", ".pt", ".safetensors")


def open_run(path: str | os.PathLike[str]) -> "Run":
    """A finished, live or crashed run."""
    return Run(RunFolder.open(path))


@attrs.frozen
class Results:
    """A run's record and its summaries, all as of one moment."""

    manifest: Manifest  # its status is the one to show
    analysis: StoredAnalysis
    summary: list[Row]
    verdicts: list[Row]


class Run:
    """A run's results. Every access reads what is committed now, not the CSV files."""

    def __init__(
        self,
        folder: RunFolder,
        scratch: tempfile.TemporaryDirectory[str] | None = None,
        *,
        results: Results | None = None,
    ) -> None:
        self.folder = folder  # private to rg
        self.path = folder.path  # the run folder
        self._results = results  # of a run that is being published, and is ahead of its folder
        self._sink: Sink | None = None
        if scratch:
            weakref.finalize(self, scratch.cleanup)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, status={self.status!r})"

    @property
    def manifest(self) -> dict[str, Any]:
        """The contents of manifest.json."""
        self.folder.manifest()  # which refuses one that lacks a key
        with self.folder.record.reading() as record:
            return record

    @property
    def status(self) -> str:
        """Such as "running", "complete", "diverged" or "crashed"."""
        if self._results:
            return self._results.manifest.status
        return self.folder.status(self.folder.manifest())

    def results(self) -> Results:
        """Private to rg."""
        if self._results:
            return self._results
        manifest = self.folder.manifest()
        manifest.status = self.folder.status(manifest)
        analysis = self.folder.analysis(manifest.analysis)
        windows = analysis.verdicts(manifest.window)
        summary = first_nulls(windows[-1]) if windows else []
        return Results(manifest, analysis, summary, [row for each in windows for row in each])

    def write_file(self, name: str, content: str | bytes) -> None:
        """Put a derived file at the top of the run folder, whole or not at all.

        It counts as rg's, so it goes when the run is overwritten. A file of that name that rg did
        not write is left as it is, with a note.
        """
        if name != safe_name(name) or name.startswith(".") or name.endswith(_RECORD_ENDINGS):
            raise InputError(f'"{name}" cannot name a derived file. Use one such as notes.txt.')
        own_tables = [f"{table}.csv" for table in (*RESULT_TABLES, *self.folder.tables())]
        if name.lower() in (
            "manifest.json",
            "spec.toml",
            "captures",
            "log",
            "analysis",
            *own_tables,
        ):
            raise InputError(f"{name} is one of rg's own files. Choose another name.")
        data = content.encode() if isinstance(content, str) else content
        for path in self.folder.ledger.claim_vacant([name]).values():
            write_bytes(path, data)

    @property
    def metrics(self) -> "DataFrame":
        """The rows of metrics.csv."""
        return _frame(self.folder.read_table("metrics"), ["step"])

    @property
    def fits(self) -> "DataFrame":
        """The rows of fits.csv: one for each step, matrix and spectrum."""
        return _frame((row.flat() for row in self._analysis.rows()), FIT_COLUMNS)

    @property
    def summary(self) -> "DataFrame":
        """The rows of summary.csv: the last window of steps, against the first null."""
        return _frame(self.folder.summary(), SUMMARY_COLUMNS)

    @property
    def verdicts(self) -> "DataFrame":
        """The summary of every window of sampled steps, against every null."""
        windows = self._analysis.verdicts(self.folder.manifest().window)
        return _frame((row for window in windows for row in window), SUMMARY_COLUMNS)

    @property
    def skipped(self) -> "DataFrame":
        """The tensors that gave no row, each with its reason."""
        return _frame(self.folder.read_table("skipped"), ["step", "tensor", "reason"])

    def table(self, name: str) -> "DataFrame":
        """A table that a plugin has logged, or "events"."""
        if name not in (names := self.folder.tables()):
            raise InputError(f'{self.path} has no table "{name}". {suggest(name, names)}')
        return _frame(self.folder.read_table(name), ["step"])

    def spectrum(
        self, matrix: str, spectrum: str = "weight-esd", step: int | None = None
    ) -> np.ndarray:
        """The values behind a fit, ascending; by default the latest."""
        rows = [row for row in self._analysis.rows() if step in (None, row.step)]
        for key, wanted in (("matrix", matrix), ("spectrum", spectrum)):
            choices = {getattr(row, key) for row in rows}
            if not (rows := [row for row in rows if getattr(row, key) == wanted]):
                when = "" if step is None else f" at step {step}"
                raise InputError(f'There is no {key} "{wanted}"{when}. {suggest(wanted, choices)}')
        values = self._analysis.spectra(rows[-1].step).sample(rows[-1]).values
        if isinstance(values, Unavailable):
            raise InputError(f"{spectrum} of {matrix} has no values: {values.reason}.")
        return values

    @property
    def captured_steps(self) -> list[int]:
        """The steps whose weights `matrix` can give."""
        sink = self._captures()
        return sorted(sink.contents()) if sink else []

    def matrix(self, name: str, step: int) -> "Tensor":
        """A captured tensor. A matrix that is stored as factors is multiplied out."""
        named = (matrix for matrix in self.folder.manifest().matrices if matrix.name == name)
        if factors := next((matrix.view.factor_names for matrix in named), ()):
            left, scales, right = (self.matrix(part, step) for part in factors)
            return (left.double() * scales @ right.double().T).to(left.dtype)  # autocast has no say
        sink = self._captures()
        held = sink.contents().get(step) if sink else None
        if sink is None or held is None:
            raise InputError(f"{self.path} did not capture step {step}; see captured_steps.")
        if name not in held:
            raise InputError(f'Step {step} has no capture of "{name}". {suggest(name, held)}')
        return sink.read(step, name)

    def weights(self, which: str = "final") -> dict[str, "Tensor"]:
        """The "final" weights, or the "best" by validation loss."""
        from safetensors.torch import load_file

        file = self.path / f"{which}.safetensors"
        if not file.is_file() or file.name not in self.folder.ledger.names():
            raise InputError(f"{self.path} has no {file.name}.")
        return load_file(file)

    @property
    def _analysis(self) -> StoredAnalysis:
        if self._results:
            return self._results.analysis
        return self.folder.analysis(self.folder.manifest().analysis)

    def _captures(self) -> Sink | None:
        self._sink = self._sink or open_sink(self.folder, self.folder.manifest().spec["capture"])
        return self._sink


def _frame(rows: Iterable[dict[str, Any]], columns: Iterable[str]) -> "DataFrame":
    """A missing value is NaN, as usual, except in a column that has a NaN of its own.

    Such a column has pandas' nullable type, in which only what is missing is <NA>.
    """
    import pandas

    rows = list(rows)
    if not rows:
        return pandas.DataFrame(columns=list(columns))
    frame = pandas.DataFrame([{k: np.nan if v is None else v for k, v in r.items()} for r in rows])
    with_nan = {k for r in rows for k, v in r.items() if isinstance(v, float) and math.isnan(v)}
    for name in with_nan:
        is_missing = np.array([row.get(name) is None for row in rows])
        if frame[name].dtype == np.float64:
            frame[name] = pandas.arrays.FloatingArray(frame[name].to_numpy(copy=True), is_missing)
        else:  # it holds text too
            frame[name] = pandas.Series([row.get(name) for row in rows], dtype=object)
    return frame
