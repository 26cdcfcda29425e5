"""The report of one run."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import tomli_w

from rgcore import Run
from rgcore.base.console import Row
from rgcore.plugin.training import Chart
from rgcore.store.analyses import StoredAnalysis
from rgcore.store.folder import RunFolder
from rgcore.store.manifest import Manifest
from rgcore.store.non_finite import DIVERGED, NonFinite, find_non_finite

from . import findings, wording
from .figures import Panel, Series
from .history import OWN_COLUMNS, read_histories
from .layer_types import ABOUT_TYPES, TYPE_HEADINGS, type_table
from .overview import Overview
from .page import MAX_FINDINGS, Finding, Page, Section, render
from .viewer import Snapshots, viewer_data

MAX_EVENT_NOTES = 3
_FAULTS = ("non-finite", "error", "damaged")
_HEADINGS = (
    {"matrix": "matrix", "spectrum": "spectrum", "block": "block"}  # the viewer reads two of these
    | wording.SUMMARY_HEADINGS
    | {
        "q": "q, exponent",
        "spectrum_q": "q, shape",
        "decades_median": "decades",
        "null_alpha_median": "null's alpha",
        "scale_ratio": "scale",
        "bound_hits": "bound hits",
        "type": "type",
    }
)


def write_report(run: Run) -> None:
    stored = run._stored
    page = render_run(run.folder, run.record, stored, run.rows("summary"), run.rows("verdicts"))
    page.write(run.folder.ledger)


def render_run(
    run: RunFolder,
    manifest: Manifest,
    stored: StoredAnalysis,
    final: Sequence[Row],
    verdicts: Sequence[Row],
) -> Page:
    """`final` is the summary of the last window of steps, and `verdicts` that of every window."""
    metrics = list(run.read_table("metrics"))
    events = list(run.read_table("events"))
    non_finite = find_non_finite(run, stored)
    training = [_panel(chart, metrics) for chart in _training_charts(metrics)]
    training += [_panel(chart, run.read_table(chart.table)) for chart in manifest.charts]
    training = [panel for panel in training if panel.series]

    followed = stored.record.columns
    columns = [*OWN_COLUMNS, *followed]
    more = wording.column_headings(followed)
    histories = read_histories(stored, columns)
    overviews = [Overview(history, final, followed) for history in histories.values()]
    best = findings.best_tail(final)
    snapshots = Snapshots(stored, histories, (best["matrix"], best["spectrum"]) if best else None)

    found: list[Finding | None] = findings.about_layers(overviews)
    found.append(findings.about_nulls(final, overviews))
    if best and snapshots.latest:
        found.append(findings.about_tail(final, best, snapshots.latest))
    place = len(found) if manifest.kind == "inspection" else 0
    found.insert(place, findings.about_loss(metrics, training))
    if non_finite and non_finite.lasts:
        found = [findings.about_non_finite(non_finite.step, training)]

    scope = wording.scope(final)
    sections = [
        Section(
            "Layer types",
            f"{scope}. Medians and counts over each type's matrices; {ABOUT_TYPES}.",
            type_table(final, more),
            TYPE_HEADINGS | more,
        ),
        Section(
            "Matrices",
            f"{scope}. Choose a row to see its spectrum. {_about_summary(final)}",
            final,
            _HEADINGS | more,
            spectra=viewer_data(final, verdicts, histories, snapshots, columns) if final else None,
        ),
        Section("Training", panels=training),
        *(overview.section() for overview in overviews),
        Section("Events", rows=events if len(events) > MAX_EVENT_NOTES else ()),
        Section("Skipped tensors", rows=list(run.read_table("skipped")), folded=True),
        Section("Spec", code=tomli_w.dumps(manifest.spec), folded=True),
    ]
    opening = list(filter(None, found))[:MAX_FINDINGS]
    notes = _notes(manifest, non_finite, events, final)
    opening.sort(key=lambda finding: finding.panel is None)  # it would leave a gap among the others
    return render(run.path.resolve().name, _provenance(manifest), opening, sections, notes)


def _about_summary(final: Sequence[Row]) -> str:
    text = (
        "Alpha is fitted to the tail's values; a short tail has under 50, or spans under a decade."
    )
    if any(row["spectrum_effect"] is not None for row in final):
        text += " The effect is the distance from the null: the mean abs(log ratio), rank by rank."
    if any(row["q"] is not None for row in final):
        text += (
            " The verdict on the exponent tests Hill's, which is steadier. A spectrum differs if "
            "its q, the share of false discoveries among the matrices, is under 0.01."
        )
    return text


def _provenance(manifest: Manifest) -> str:
    spec, versions = manifest.spec, manifest.launch.versions
    parts = [spec[key]["use"] for key in ("data", "model", "optimizer") if key in spec]
    parts += [*manifest.sources[:3], f"seed {spec['seed']}", manifest.launch.device]
    return " · ".join([*parts, f"rg {versions['rgcore']}", f"torch {versions['torch']}"])


def _notes(
    manifest: Manifest, non_finite: NonFinite | None, events: Sequence[Row], final: Sequence[Row]
) -> list[str]:
    notes = []
    if non_finite:
        notes.append(non_finite.sentence)
    elif manifest.status == "diverged":  # rg run stops before it samples or logs such a step
        notes.append(DIVERGED.format(step=manifest.step))
    if manifest.status != "complete":
        cause = f" ({manifest.error})" if manifest.error else ""
        notes.append(
            f"This run's status is {manifest.status}{cause}, at step {manifest.step:,}. "
            "The page shows what it has committed."
        )
    notes += [f"Step {event['step']}: {event['message']}" for event in events[:MAX_EVENT_NOTES]]
    if len(events) > MAX_EVENT_NOTES:
        notes[-1] += f" (Events, below, lists all {len(events):,}.)"
    return notes + wording.unfitted([row for row in final if row["status"] in _FAULTS])


def _training_charts(metrics: Sequence[Row]) -> list[Chart]:
    groups: dict[str, list[str]] = defaultdict(list)
    for key in dict.fromkeys(key for row in metrics for key in row):
        split, _, quantity = key.partition("_")
        if split == "lr":
            groups["learning rate"].append(key)
        elif split in ("train", "val", "test") and quantity != "perplexity":
            groups[quantity].append(key)
        elif key in ("loss", "accuracy"):
            groups[key].append(key)
    return [
        Chart(title, "metrics", tuple(keys), log_scale=title == "loss")
        for title, keys in groups.items()
    ]


def _panel(chart: Chart, rows: Iterable[Row]) -> Panel:
    lines: dict[str, tuple[list[int], list[Any]]] = defaultdict(lambda: ([], []))
    for row in rows:
        for column in chart.columns:
            if findings.is_finite(row.get(column)):
                parts = [str(row.get(chart.by))] if chart.by else []
                if len(chart.columns) > 1 or not parts:
                    parts.append(column)
                label = " ".join(parts)
                lines[label][0].append(row["step"])
                lines[label][1].append(row[column])
    series = [Series(label, *points) for label, points in lines.items()]
    return Panel(chart.title, series, log_y=chart.log_scale, level=chart.threshold)
