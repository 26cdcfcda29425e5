"""Derives the tables and the report from what a run has committed."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from ..analysis import summary
from ..base.files import write_csv
from ..store.analyses import StoredAnalysis
from ..store.folder import Manifest, RunFolder

Row = dict[str, Any]


def write_log_tables(run: RunFolder) -> None:
    for name in run.tables():
        for path in run.ledger.claim_vacant([f"{name}.csv"]).values():
            write_csv(path, run.table(name).__iter__)


def window_summaries(analysis: StoredAnalysis, manifest: Manifest) -> list[list[Row]]:
    return [summary.summarise(rows) for rows in analysis.windows(manifest["window"])]


def final_summary(run: RunFolder) -> list[Row]:
    manifest = run.manifest()
    last = deque(run.analysis(manifest["analysis"]).windows(manifest["window"]), maxlen=1)
    return summary.first_nulls(summary.summarise(last[0])) if last else []


def publish(
    run: RunFolder, analysis: StoredAnalysis | None = None, status: str | None = None
) -> list[Row]:
    """Write every derived file, each of them whole or not at all. Returns the summary.

    `status` is the one that the run is about to have.
    """
    from ..report.run_report import render_run

    with run.publishing():
        manifest = run.manifest()
        manifest["status"] = status or run.status(manifest)
        stored = analysis or run.analysis(manifest["analysis"])
        windows = window_summaries(stored, manifest)
        final = summary.first_nulls(windows[-1]) if windows else []
        verdicts = [row for window in windows for row in window]
        # Drawn first: if anything stored is damaged, the earlier tables stay as they were.
        report = render_run(run, manifest, stored, final, verdicts)

        def fits() -> Iterator[Row]:
            return map(summary.flat, stored.rows())

        write_log_tables(run)
        tables: dict[str, Any] = {
            "fits.csv": (fits, summary.FIT_COLUMNS),
            "summary.csv": (final, summary.SUMMARY_COLUMNS),
            "verdicts.csv": (verdicts, summary.SUMMARY_COLUMNS),
        }
        for name, path in run.ledger.claim_vacant(tables).items():
            write_csv(path, *tables[name])
        report.write(run.ledger)
    return final
