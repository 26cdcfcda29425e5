"""Writes a comparison's files: its tables, and a page with curves and forest plots."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ...base.console import Row
from ...base.errors import InputError
from ...base.files import user_path, write_csv, write_json
from ...base.ledger import Ledger
from ...plugin.analysis import Column
from ...report.figures import GREY, Panel, Series, colour
from ...report.page import Section, render
from ...store import legacy
from . import wording
from .comparison import Comparison
from .gather import Trained
from .intervals import interval, interval_keys

MAX_ARMS_DRAWN = 8
MAX_FOREST_ROWS = 28
MAX_SPECTRUM_PANELS = 48
MAX_TABLE_ROWS = 400
# With the columns that say what a row is about, so that an empty table has a header too.
TABLES = {
    "runs": ("arm", "seed"),
    "differences": ("key", "arm"),
    "arms": ("arm", "checkpoint", "metric"),
    "contrasts": ("arm", "versus", "checkpoint", "metric"),
    "spectra": ("arm", "spectrum", "matrix"),
    "blocks": ("arm", "spectrum", "block"),
}
FILES = ("comparison.json", "report.html", *(f"{name}.csv" for name in TABLES))


def check_out(out: Path) -> Ledger:
    """The folder must be empty, or hold a comparison whose files these will replace."""
    ledger = Ledger(out := user_path(out), lambda: legacy.files_of_comparison(out))
    if out.is_file() or (any(out.glob("[!.]*")) and "comparison.json" not in ledger.names()):
        raise InputError(f"{out} holds something other than a comparison. Choose another --out.")
    ledger.check(FILES)
    return ledger


def write_comparison(comparison: Comparison, result: dict[str, Any], out: Path) -> None:
    (ledger := check_out(out)).claim(*FILES)
    write_json(ledger.folder / "comparison.json", result)
    for name, first_columns in TABLES.items():
        write_csv(ledger.folder / f"{name}.csv", result[name], first_columns)
    drawn = [arm for arm in comparison.complete if arm in comparison.ranking[:MAX_ARMS_DRAWN]]
    some = ""
    if len(drawn) < len(comparison.complete):
        some = f" The {len(drawn)} arms of lowest loss are drawn."
    spectra, blocks, columns = result["spectra"], result["blocks"], comparison.columns
    sections = [
        Section("Runs left out", rows=wording.left_out_table(result)),
        Section(
            "Outcomes",
            '"best" is the checkpoint of lowest validation loss; drift is final minus best.',
            wording.outcome_table(result),
        ),
        Section("What differs between the specs", rows=wording.difference_table(result)),
        Section(
            "Curves",
            f"Means over each arm's seeds, with 95% bands.{some}",
            panels=list(_curves({arm: comparison.complete[arm] for arm in drawn})),
        ),
        Section(
            "Paired contrasts",
            "Matched by seed. A bar that crosses zero is no detectable difference.",
            wording.contrast_table(result, ("val_loss", "test_loss"))[:MAX_TABLE_ROWS],
            panels=list(_forests(result["contrasts"])),
        ),
        Section(
            "Spectra",
            "Figures are of the last sampled step, and the dotted line is alpha = 2. Verdicts are "
            "of each run's last ten sampled steps; the table counts those that leave the null.",
            wording.spectrum_table([r for r in blocks or spectra if r["arm"] in drawn], columns),
            panels=list(_spectra(spectra, drawn, columns))[:MAX_SPECTRUM_PANELS],
        ),
        Section(
            "Spectra by matrix",
            "spectra.csv has every row.",
            wording.spectrum_table(spectra, columns)[:MAX_TABLE_ROWS] if blocks else [],
            folded=True,
        ),
    ]
    subtitle = f"{len(comparison.members)} arms · seeds {', '.join(map(str, comparison.seeds))}"
    render("Comparison", subtitle, result["findings"], sections).write(ledger)


def _shown(metrics: Iterable[str], prefixes: Sequence[str]) -> list[str]:
    """In the order of the prefixes. A perplexity says nothing that its loss does not."""
    names = [name for name in dict.fromkeys(metrics) if "_perplexity" not in name]
    return [name for prefix in prefixes for name in names if name.startswith(prefix)]


def _band(
    label: str, x: Sequence[Any], rows: Sequence[Row], shade: str, key: str = "mean"
) -> Series:
    mean, low, high = ([row.get(name) for row in rows] for name in interval_keys(key))
    return Series(label, x, mean, "line", shade, low, high)


def _curves(arms: dict[str, list[Trained]]) -> Iterator[Panel]:
    keys = (key for runs in arms.values() for key in runs[0].metrics[-1])
    for metric in [*_shown(keys, ("val_", "train_", "test_")), "update_ratio"]:
        series = []
        for index, (arm, runs) in enumerate(arms.items()):
            by_step = defaultdict(list)
            for row in (row for run in runs for row in run.metrics):
                if row.get(metric) is not None and row["step"]:  # step 0 would squash the rest
                    by_step[row["step"]].append(row[metric])
            if steps := sorted(step for step, found in by_step.items() if len(found) == len(runs)):
                rows = [interval(by_step[step]) for step in steps]
                series.append(_band(arm, steps, rows, colour(index)))
        if series:
            yield Panel(metric, series, log_y=metric == "update_ratio")


def _forest(
    title: str, labels: list[str], rows: list[Row], level: float | None, key: str = "mean"
) -> Panel:
    band = _band("", range(len(rows)), rows, colour(0), key)
    series = [Series("", band.y, band.x, "intervals", band.colour, band.low, band.high)]
    if key == "alpha" and any(nulls := [row.get("null_alpha") for row in rows]):
        series.append(Series("null", nulls, band.x, "crosses", GREY))
    return Panel(title, series, "difference" if key == "mean" else key, level=level, rows=labels)


def _forests(contrasts: Sequence[Row]) -> Iterator[Panel]:
    for metric in _shown((row["metric"] for row in contrasts), ("val_loss", "test_")):
        for checkpoint in ("best", "final"):
            rows = [r for r in contrasts if (r["checkpoint"], r["metric"]) == (checkpoint, metric)]
            if rows := rows[:MAX_FOREST_ROWS]:
                labels = [f"{row['arm']} - {row['versus']}" for row in rows]
                yield _forest(f"{checkpoint} {metric}", labels, rows, 0)


def _spectra(
    rows: Sequence[Row], arms: Sequence[str], columns: Sequence[Column]
) -> Iterator[Panel]:
    groups = defaultdict(list)
    for column in (Column("alpha", level=2), *columns):
        for row in rows:
            if row["arm"] in arms and column.name in row:
                place = row["matrix"] if row["block"] is None else row["type"]
                groups[column, row["spectrum"], place].append(row)
    for (column, spectrum, place), members in groups.items():
        title, level, key = f"{place} {spectrum}: {column.title}", column.level, column.name
        if len({row["block"] for row in members}) == 1:
            yield _forest(title, [row["arm"] for row in members], members, level, key)
            continue
        series = []
        for index, arm in enumerate(arms):
            own = [row for row in members if row["arm"] == arm]
            series.append(_band(arm, [row["block"] for row in own], own, colour(index), key))
        yield Panel(title, series, "block", level=level)
