"""`Run`: all that a script, a report or a comparison reads of a run folder.

Importing this module loads neither torch nor pandas, so that opening many runs is quick.
"""

import itertools
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from ..analysis.rows import FIT_COLUMNS, FitRow
from ..analysis.summary import SUMMARY_COLUMNS
from ..base.console import Row
from ..base.errors import InputError, suggest
from ..contracts.analysis import Column, Sink, Unavailable
from ..contracts.weights import MatrixRef
from ..plugin.registry import default_spectrum
from . import derived
from .analyses import AnalysisRecord, StoredAnalysis
from .captures import open_sink
from .folder import RunFolder
from .frames import to_frame
from .manifest import Manifest
from .non_finite import NonFinite, find_non_finite

if TYPE_CHECKING:
    from pandas import DataFrame
    from torch import Tensor

# The tables that every run has, with the columns that each has even when it is empty.
_STANDARD_TABLES: dict[str, Sequence[str]] = {
    "metrics": ["step"],
    "fits": FIT_COLUMNS,
    "summary": SUMMARY_COLUMNS,
    "verdicts": SUMMARY_COLUMNS,
    "skipped": ["step", "tensor", "reason"],
}


def open_run(path: str | os.PathLike[str]) -> "Run":
    """A finished, live or crashed run."""
    return Run(RunFolder.open(path))


@attrs.frozen
class SpectrumValues:
    """The numbers behind one row of fits.csv."""

    row: FitRow  # the fit that was made of them
    values: np.ndarray  # ascending
    draws: dict[str, list[np.ndarray]]  # by null: the spectra of randomised copies of the matrix
    predictions: dict[str, np.ndarray]  # by theory


@attrs.frozen
class Results:
    """What has been read or derived of a run already, so that a `Run` need not do it again.

    While a run is being published, these are ahead of what its folder says.
    """

    manifest: Manifest  # its status is the one to show
    analysis: StoredAnalysis
    summary: Sequence[Row] = ()  # if empty, it is derived when it is asked for
    verdicts: Sequence[Row] = ()  # likewise


class Run:
    """A run's results. Every access reads what is committed now, not the CSV files.

    Get one from `open_run`, or as the argument of a hook such as `rg_run_finished`.
    """

    def __init__(
        self,
        folder: RunFolder,
        scratch: tempfile.TemporaryDirectory[str] | None = None,
        *,
        results: Results | None = None,
    ) -> None:
        self.folder = folder  # private to rg
        self.path = folder.path  # the run folder
        self._results = results
        self._sink: Sink | None = None
        self._origin: Run | None = None
        if scratch:
            weakref.finalize(self, scratch.cleanup)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r}, status={self.status!r})"

    def snapshot(self) -> "Run":
        """The same run, with its manifest read once and not at each access, which is quicker."""
        if self._results:
            return self
        record = self.record
        results = Results(record, self.folder.analysis(record.analysis))
        snapshot = Run(self.folder, results=results)
        snapshot._origin = self  # a temporary folder lasts only as long as its first Run
        return snapshot

    # What the run is.

    @property
    def manifest(self) -> dict[str, Any]:
        """The contents of manifest.json."""
        self.folder.manifest()  # refuses a manifest that lacks a key
        with self.folder.record.reading() as contents:
            return contents

    @property
    def record(self) -> Manifest:
        """The manifest with its keys as attributes, such as `step`, `steps` and `error`."""
        if self._results:
            return self._results.manifest
        record = self.folder.manifest()
        record.status = self.folder.status(record)
        return record

    @property
    def status(self) -> str:
        """Such as "running", "complete", "diverged" or "crashed"."""
        return self.record.status

    @property
    def kind(self) -> str:
        """One of "training", "recording" and "inspection"."""
        return self.record.kind

    @property
    def spec(self) -> dict[str, Any]:
        """The run's spec, with every default filled in."""
        return self.record.spec

    @property
    def matrices(self) -> list[MatrixRef]:
        """The matrices that the run follows, each with its name, shape, layer type and block."""
        return list(self.record.matrices)

    @property
    def analysis(self) -> AnalysisRecord:
        """How the fits were made. Its `settings` are the keys of [analysis] that decided them."""
        return self._stored.record

    @property
    def columns(self) -> list[Column]:
        """The plugins' columns of fits.csv that are summarised, compared and plotted."""
        return list(self.analysis.columns)

    @property
    def non_finite(self) -> NonFinite | None:
        """The `step` at which the weights or a loss became NaN or infinite, if they did."""
        return find_non_finite(self.folder, self._stored)

    # Its tables.

    @property
    def metrics(self) -> "DataFrame":
        """The rows of metrics.csv."""
        return self.table("metrics")

    @property
    def fits(self) -> "DataFrame":
        """The rows of fits.csv: one for each step, matrix and spectrum."""
        return self.table("fits")

    @property
    def summary(self) -> "DataFrame":
        """The rows of summary.csv: the last window of steps, against the first null."""
        return self.table("summary")

    @property
    def verdicts(self) -> "DataFrame":
        """The summary of every window of sampled steps, against every null."""
        return self.table("verdicts")

    @property
    def skipped(self) -> "DataFrame":
        """The tensors that gave no row, each with its reason."""
        return self.table("skipped")

    @property
    def health(self) -> "DataFrame":
        """The rows of health.csv: one for each step and layer. It is empty if none was watched."""
        return to_frame(self.rows("health"), ["step", "matrix"])

    @property
    def alerts(self) -> "DataFrame":
        """The rows of alerts.csv: one for each thing that went wrong in the job."""
        return to_frame(self.rows("alerts"), ["step", "since", "kind", "where", "message"])

    @property
    def tables(self) -> list[str]:
        """The names that `table` takes."""
        return sorted({*_STANDARD_TABLES, *self.folder.tables(), *derived.table_names(self.folder)})

    def table(self, name: str) -> "DataFrame":
        """Any table by name: one of those above, "events", or one that a plugin has added."""
        if name in _STANDARD_TABLES or name in self.folder.tables():
            return to_frame(self.rows(name), _STANDARD_TABLES.get(name, ["step"]))
        if name not in derived.table_names(self.folder):
            raise InputError(f'{self.path} has no table "{name}". {suggest(name, self.tables)}')
        columns, rows = derived.read_table(self.folder, name)
        return to_frame(rows, columns)

    def rows(self, name: str) -> list[dict[str, Any]]:
        """A table as dicts, without pandas. The list is empty if the run has no such table."""
        if name == "fits":
            return [row.flat() for row in self._stored.rows()]
        if name == "summary":
            return self._summary_rows()
        if name == "verdicts":
            return self._verdict_rows()
        if name in self.folder.tables():
            return list(self.folder.table(name))
        if name in derived.table_names(self.folder):
            _, rows = derived.read_table(self.folder, name)
            return rows
        return []

    # Its spectra.

    @property
    def n_analysed_steps(self) -> int:
        """How many steps `fits_by_step` gives. Counting them is far quicker than reading them."""
        return len(self._stored.journal)

    def fits_by_step(self) -> Iterator[tuple[int, list[FitRow]]]:
        """Each analysed step with its fits, oldest first. One step is in memory at a time."""
        return self._stored.by_step()

    def spectra(self, rows: Iterable[FitRow]) -> Iterator[SpectrumValues]:
        """The values and null draws behind these fits, leaving out a fit that has no values.

        Each step has a file, so give the rows of one step together.
        """
        stored = self._stored
        for step, rows_of_step in itertools.groupby(rows, key=lambda row: row.step):
            arrays = stored.spectra(step)
            for row in rows_of_step:
                sample = arrays.sample(row)
                if isinstance(sample.values, np.ndarray):
                    draws = {null: arrays.draws(row, null) for null in row.nulls}
                    yield SpectrumValues(row, sample.values, draws, sample.predictions)

    def spectrum(
        self, matrix: str, spectrum: str | None = None, step: int | None = None
    ) -> np.ndarray:
        """The values behind a fit, ascending; by default the latest, of the weights."""
        if spectrum is None:
            spectrum = default_spectrum()
        stored = self._stored
        rows = [row for row in stored.rows() if step is None or row.step == step]
        rows = _rows_with(rows, "matrix", matrix, step)
        rows = _rows_with(rows, "spectrum", spectrum, step)

        latest = rows[-1]
        values = stored.spectra(latest.step).sample(latest).values
        if isinstance(values, Unavailable):
            raise InputError(f"{spectrum} of {matrix} has no values: {values.reason}.")
        return values

    # Its weights.

    @property
    def captured_steps(self) -> list[int]:
        """The steps whose weights `matrix` can give."""
        sink = self._captures()
        return sorted(sink.contents()) if sink else []

    def matrix(self, name: str, step: int) -> "Tensor":
        """A captured tensor. A matrix that is stored as factors is multiplied out."""
        for matrix in self.matrices:
            if matrix.name == name and matrix.view.factor_names:
                left, scales, right = (self.matrix(part, step) for part in matrix.view.factor_names)
                product = (left.double() * scales) @ right.double().T  # autocast leaves float64 be
                return product.to(left.dtype)

        sink = self._captures()
        captured = sink.contents().get(step) if sink else None
        if sink is None or captured is None:
            raise InputError(f"{self.path} did not capture step {step}; see captured_steps.")
        if name not in captured:
            raise InputError(f'Step {step} has no capture of "{name}". {suggest(name, captured)}')
        return sink.read(step, name)

    def weights(self, which: str = "final") -> dict[str, "Tensor"]:
        """The "final" weights, or the "best" by validation loss."""
        from safetensors.torch import load_file

        file = self.path / f"{which}.safetensors"
        if not file.is_file() or file.name not in self.folder.ledger.names():
            raise InputError(f"{self.path} has no {file.name}.")
        return load_file(file)

    # What a plugin adds to it.

    def write_file(self, name: str, content: str | bytes) -> None:
        """Put a derived file at the top of the run folder, whole or not at all.

        It counts as rg's, so it goes when the run is overwritten. A file of that name that rg did
        not write is left as it is, with a note.
        """
        data = content.encode() if isinstance(content, str) else content
        derived.write_file(self.folder, name, data)

    def write_table(
        self, name: str, rows: Iterable[Mapping[str, Any]], columns: Sequence[str] = ()
    ) -> None:
        """Write a derived table as NAME.csv, which `table(name)` then gives back.

        A cell is a number, a text or None. `columns` come first, and are there even if there is
        no row. The table replaces an earlier one of its name.
        """
        derived.write_table(self.folder, name, rows, columns)

    @property
    def _stored(self) -> StoredAnalysis:
        if self._results:
            return self._results.analysis
        return self.folder.analysis(self.folder.manifest().analysis)

    def _summary_rows(self) -> list[Row]:
        if self._results and self._results.summary:
            return _copies(self._results.summary)
        return self._stored.summary(self.record.window)

    def _verdict_rows(self) -> list[Row]:
        if self._results and self._results.verdicts:
            return _copies(self._results.verdicts)
        windows = self._stored.verdicts(self.record.window)
        return list(itertools.chain.from_iterable(windows))

    def _captures(self) -> Sink | None:
        if self._sink is None:
            self._sink = open_sink(self.folder, self.spec["capture"])
        return self._sink


def _copies(rows: Iterable[Row]) -> list[Row]:
    """Plugins share one `Run`, so a change that one makes to a row must not reach the next."""
    return [dict(row) for row in rows]


def _rows_with(rows: list[FitRow], field: str, wanted: str, step: int | None) -> list[FitRow]:
    """The rows whose `field` has the wanted value. There must be one."""
    matching = [row for row in rows if getattr(row, field) == wanted]
    if not matching:
        when = "" if step is None else f" at step {step}"
        choices = {getattr(row, field) for row in rows}
        raise InputError(f'There is no {field} "{wanted}"{when}. {suggest(wanted, choices)}')
    return matching
