"""Derives the tables and the report from what a run has committed."""

from typing import Any

from ..analysis.rows import FIT_COLUMNS
from ..analysis.summary import SUMMARY_COLUMNS, first_nulls
from ..base.console import Row
from ..base.files import write_csv
from ..store.analyses import StoredAnalysis
from ..store.folder import RunFolder


def write_log_tables(run: RunFolder) -> None:
    for name in run.tables():
        for path in run.ledger.claim_vacant([f"{name}.csv"]).values():
            write_csv(path, run.table(name).__iter__)


def publish(
    run: RunFolder, analysis: StoredAnalysis | None = None, status: str | None = None
) -> list[Row]:
    """Write every derived file, each of them whole or not at all. Returns the summary.

    `status` is the one that the run is about to have.
    """
    from ..report.run_report import render_run

    with run.publishing():
        manifest = run.manifest()
        manifest.status = status or run.status(manifest)
        stored = analysis or run.analysis(manifest.analysis)
        windows = stored.verdicts(manifest.window)
        final = first_nulls(windows[-1]) if windows else []
        verdicts = [row for window in windows for row in window]
        # Drawn first: if anything stored is damaged, the earlier tables stay as they were.
        report = render_run(run, manifest, stored, final, verdicts)
        write_log_tables(run)
        tables: dict[str, Any] = {
            "fits.csv": (lambda: (row.flat() for row in stored.rows()), FIT_COLUMNS),
            "summary.csv": (final, SUMMARY_COLUMNS),
            "verdicts.csv": (verdicts, SUMMARY_COLUMNS),
        }
        for name, path in run.ledger.claim_vacant(tables).items():
            write_csv(path, *tables[name])
        report.write(run.ledger)
    return final
