"""Derives the tables from what a run has committed, and lets plugins derive their own files."""

from typing import Any

from ..analysis.rows import FIT_COLUMNS
from ..analysis.summary import SUMMARY_COLUMNS, first_nulls
from ..base.console import Row
from ..base.files import write_csv
from ..plugin.registry import Registry
from ..store.analyses import StoredAnalysis
from ..store.folder import RunFolder
from ..store.life import tell_plugins
from ..store.run import Results, Run


def write_log_tables(folder: RunFolder) -> None:
    """Write NAME.csv for each table that the run has logged."""
    for name in folder.tables():
        for path in folder.ledger.claim_vacant([f"{name}.csv"]).values():
            write_csv(path, folder.table(name).__iter__)


def publish(
    folder: RunFolder,
    registry: Registry,
    analysis: StoredAnalysis | None = None,
    status: str | None = None,
) -> list[Row]:
    """Write every derived file, each of them whole or not at all. Returns the summary.

    `status` is the one that the run is about to have.
    """
    with folder.publishing():
        manifest = folder.manifest()
        manifest.status = status or folder.status(manifest)
        stored = analysis or folder.analysis(manifest.analysis)
        windows = stored.verdicts(manifest.window)
        summary = first_nulls(windows[-1]) if windows else []
        verdicts = [row for window in windows for row in window]

        write_log_tables(folder)
        tables: dict[str, Any] = {
            "fits.csv": (lambda: (row.flat() for row in stored.rows()), FIT_COLUMNS),
            "summary.csv": (summary, SUMMARY_COLUMNS),
            "verdicts.csv": (verdicts, SUMMARY_COLUMNS),
        }
        for name, path in folder.ledger.claim_vacant(tables).items():
            write_csv(path, *tables[name])

        run = Run(folder, results=Results(manifest, stored, summary, verdicts))
        tell_plugins(registry, "rg_run_finished", run)
    return summary
