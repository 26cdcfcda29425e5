"""What rg's own applications may use to read runs, beyond the public `Run`.

Unlike `Run`, these names may change in any release.
"""

import os

from ..analysis.rows import TRIMMED_ALPHA, FitRow, tail_length
from ..base.console import Row
from ..base.files import read_csv
from ..base.ledger import Ledger
from ..contracts.analysis import DIFFERS, INCONCLUSIVE, SAME
from ..plugin.registry import Registry
from ..store import recipe as recipes
from ..store.analyses import AnalysisRecord
from ..store.folder import RunFolder
from ..store.manifest import Manifest
from ..store.non_finite import DIVERGED, NON_FINITE_VECTOR, NonFinite
from ..store.recognition import files_of_report, holds
from ..store.record import RecordFile
from ..store.run import Run

__all__ = [
    "DIFFERS",
    "DIVERGED",
    "INCONCLUSIVE",
    "NON_FINITE_VECTOR",
    "SAME",
    "TRIMMED_ALPHA",
    "AnalysisRecord",
    "Manifest",
    "NonFinite",
    "RecordFile",
    "files_of_report",
    "holds",
    "is_run",
    "last_fits",
    "latest_metrics",
    "ledger_of",
    "published_summary",
    "recipes",
    "republish",
    "tail_length",
]


def is_run(path: str | os.PathLike[str]) -> bool:
    """Whether the folder has a manifest from rg. If that is damaged, `open_run` says so."""
    return RunFolder(path).exists()


def last_fits(run: Run) -> list[FitRow]:
    """The fits of the last sampled step, read without the others."""
    line = run.folder.analysis(run.record.analysis).journal.last()
    return [FitRow.from_record(record) for record in line["rows"]] if line else []


def latest_metrics(run: Run) -> Row:
    """The last row of metrics, read without the others. It is empty if there is none yet."""
    return run.folder.table("metrics").last() or {}


def ledger_of(run: Run) -> Ledger:
    """The list of rg's files in the run's folder, for an application that writes many at once."""
    return run.folder.ledger


def published_summary(run: Run) -> list[Row]:
    """The rows of summary.csv, which is far quicker to read than to derive.

    All of the file's numbers come as floats. Without the file, the summary is derived.
    """
    file = run.path / "summary.csv"
    if file.exists() and file.name in ledger_of(run).names():
        return read_csv(file, text_columns=("matrix", "spectrum", "type"))
    return run.rows("summary")


def republish(run: Run, registry: Registry) -> list[Row]:
    """Write a run's tables and derived files again from its records. Returns the summary."""
    from ..writing.publish import publish  # those who only read need none of the writer

    run.folder.check_records_present()
    return publish(run.folder, registry)
