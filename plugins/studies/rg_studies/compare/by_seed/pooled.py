"""The summaries of an arm's runs, pooled over its seeds, for spectra.csv and blocks.csv."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import attrs

from rg_reports.api import tally
from rgcore import Column
from rgcore.base.console import Row
from rgcore.seams.runs import published_summary

from ...stats.intervals import Interval, t_interval
from ..members import Trained


class Subject(NamedTuple):
    """One spectrum of a matrix or, if `matrix` is None, of a whole block."""

    spectrum: str
    matrix: str | None
    type: str | None
    block: int | None


@attrs.frozen
class PooledSummary:
    """How one spectrum ends in one arm."""

    arm: str
    subject: Subject
    figures: dict[str, Interval]  # over the seeds; only those that some run has
    status: str  # this and the verdicts are tallies, such as "3 ok"
    short_tails: int
    verdict: str
    spectrum_verdict: str

    def mean_of(self, figure: str) -> float | None:
        interval = self.figures.get(figure)
        return interval.mean if interval else None

    def row(self) -> Row:
        row: Row = {"arm": self.arm, **self.subject._asdict()}
        if self.subject.matrix is None:
            del row["matrix"], row["type"]
        for name, interval in self.figures.items():
            row |= interval.named_columns(name)
        return row | {
            "status": self.status,
            "short_tails": self.short_tails,
            "verdict": self.verdict,
            "spectrum_verdict": self.spectrum_verdict,
        }


def pool_summaries(
    arm: str, runs: Sequence[Trained], columns: Sequence[Column]
) -> list[PooledSummary]:
    """By matrix, and by block. A run's figure for a block is the mean over its matrices."""
    # For each subject, the rows of summary.csv that each seed has of it.
    groups: dict[Subject, dict[int, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for member in runs:
        if not member.pools_spectra:
            continue
        for row in published_summary(member.run):
            block = None if row.get("block") is None else int(row["block"])
            matrix = Subject(row["spectrum"], row["matrix"], row.get("type"), block)
            groups[matrix][member.seed].append(row)
            if block is not None:
                groups[Subject(row["spectrum"], None, None, block)][member.seed].append(row)

    return [
        _pool(arm, subject, list(by_seed.values()), columns) for subject, by_seed in groups.items()
    ]


def _pool(
    arm: str, subject: Subject, by_run: list[list[Row]], columns: Sequence[Column]
) -> PooledSummary:
    figures = {}
    for name in ["alpha", *(column.name for column in columns)]:
        figures[name] = _over_runs(by_run, f"{name}_last")

    # A window that mostly has no fits would be judged by the few steps that have.
    sound = [[row for row in rows if row["status"] == "ok"] for rows in by_run]
    figures["window_alpha"] = _over_runs(sound, "alpha_median")
    figures["null_alpha"] = _over_runs(sound, "null_alpha_median")

    every_row = [row for rows in by_run for row in rows]
    statuses = Counter(row["status"] for row in every_row)
    return PooledSummary(
        arm,
        subject,
        figures={name: interval for name, interval in figures.items() if interval.n},
        status=", ".join(f"{count} {status}" for status, count in statuses.most_common()),
        short_tails=sum(row.get("tail") == "short" for row in every_row),
        verdict=tally([row["verdict"] for row in every_row]),
        spectrum_verdict=tally([row["spectrum_verdict"] for row in every_row]),
    )


def _over_runs(by_run: list[list[Row]], column: str) -> Interval:
    """Averages a column within each run first, since the run is the unit of replication."""
    means = []
    for rows in by_run:
        values = [row[column] for row in rows if row.get(column) is not None]
        if values:
            means.append(fmean(values))
    return t_interval(means)
