"""spectra.csv and blocks.csv: the summaries of an arm's runs, pooled."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from rg_reports.wording import tally
from rgcore.base.console import Row
from rgcore.base.files import read_csv
from rgcore.plugin.analysis import Column
from rgcore.store.folder import RunFolder

from .gather import Trained
from .intervals import named_interval


def pooled_rows(runs: Sequence[Trained], followed: Sequence[Column]) -> Iterator[Row]:
    """By matrix, and by block; a run's figure for a block is the mean over its matrices."""
    groups: dict[Any, dict[int, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for at, member in enumerate(runs):
        for row in _summary(member.run) if member.pools_spectra else ():
            block = None if row.get("block") is None else int(row["block"])
            groups[row["spectrum"], row["matrix"], row.get("type"), block][at].append(row)
            if block is not None:
                groups[row["spectrum"], None, None, block][at].append(row)
    for key, by_run in groups.items():
        label = dict(zip(("spectrum", "matrix", "type", "block"), key, strict=True))
        yield label | _spectral_columns(list(by_run.values()), followed)


def _summary(run: RunFolder) -> list[Row]:
    """From summary.csv, which is far quicker to read than to derive."""
    if (file := run.path / "summary.csv").exists() and file.name in run.ledger.names():
        return read_csv(file, ("matrix", "spectrum", "type"))
    return run.summary()


def _spectral_columns(by_run: list[list[Row]], followed: Sequence[Column]) -> Row:
    columns: Row = {}
    last = {name: f"{name}_last" for name in ("alpha", *(column.name for column in followed))}
    windowed = {"window_alpha": "alpha_median", "null_alpha": "null_alpha_median"}
    for name, source in (last | windowed).items():
        # A window that mostly has no fits would be judged by the few steps that have.
        sound = ([r for r in rows if name in last or r["status"] == "ok"] for rows in by_run)
        present = ([row[source] for row in rows if row.get(source) is not None] for rows in sound)
        if means := [fmean(values) for values in present if values]:
            columns |= named_interval(name, means)
    rows = [row for rows in by_run for row in rows]
    statuses = Counter(row["status"] for row in rows)
    columns["status"] = ", ".join(f"{count} {status}" for status, count in statuses.most_common())
    columns["short_tails"] = sum(row.get("tail") == "short" for row in rows)
    for verdict in ("verdict", "spectrum_verdict"):
        columns[verdict] = tally([row[verdict] for row in rows])
    return columns
