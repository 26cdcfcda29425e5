"""A run folder as DataFrames and matrices."""

import math
import os
import tempfile
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from ..analysis.rows import FIT_COLUMNS
from ..analysis.summary import SUMMARY_COLUMNS
from ..base.errors import InputError, suggest
from ..plugin.analysis import Sink, Unavailable
from .analyses import StoredAnalysis
from .captures import open_sink
from .folder import RunFolder

if TYPE_CHECKING:
    from pandas import DataFrame
    from torch import Tensor


def open_run(path: str | os.PathLike[str]) -> "Run":
    """A finished, live or crashed run."""
    return Run(RunFolder.open(path))


class Run:
    """A run's results. Every access reads what is committed now, not the CSV files."""

    def __init__(
        self, folder: RunFolder, scratch: tempfile.TemporaryDirectory[str] | None = None
    ) -> None:
        self.folder, self.path = folder, folder.path  # private to rg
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
        return self.folder.status(self.folder.manifest())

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
