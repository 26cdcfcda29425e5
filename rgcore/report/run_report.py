"""The report of one run."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import tomli_w

from ..base.console import Row
from ..plugin.training import Chart
from ..store.analyses import StoredAnalysis
from ..store.folder import RunFolder
from ..store.manifest import Manifest
from .figures import Panel, Series
from .page import Page, Section, render
from .spectrum_panels import spectrum_sections
from .wording import SUMMARY_HEADINGS, column_headings, findings, scope

MAX_EVENTS = 20
_HEADINGS = SUMMARY_HEADINGS | {
    "q": "q, exponent",
    "spectrum_q": "q, shape",
    "decades_median": "decades",
    "null_alpha_median": "null's alpha",
    "scale_ratio": "scale",
    "bound_hits": "bound hits",
}
_ABOUT_SUMMARY = (
    "Alpha is fitted to the tail's values; a short tail has under 50, or spans under a decade. The "
    "verdict on the exponent tests Hill's, which is steadier. The effect is the mean abs(log "
    "ratio) between the spectrum and its null's, matched by rank. A spectrum differs if its q, the "
    "share of false discoveries among the matrices, is under 0.01."
)


def render_run(
    run: RunFolder,
    manifest: Manifest,
    stored: StoredAnalysis,
    final: Sequence[Row],
    verdicts: Sequence[Row],
) -> Page:
    metrics, events = list(run.read_table("metrics")), list(run.read_table("events"))
    panels = [_panel(chart, metrics) for chart in _training_charts(metrics)]
    panels += [_panel(chart, run.read_table(chart.table)) for chart in manifest.charts]
    sentences = _outcome(manifest, metrics)
    sentences += [f"Step {event['step']}: {event['message']}" for event in events[:MAX_EVENTS]]
    sections = [
        Section(
            "Summary",
            f"{scope(final)}. {_ABOUT_SUMMARY}",
            final,
            _HEADINGS | column_headings(stored.record.columns),
        ),
        Section("Training", panels=[panel for panel in panels if panel.series]),
        *spectrum_sections(stored, final, verdicts),
        Section("Skipped tensors", rows=list(run.read_table("skipped")), folded=True),
        Section("Spec", code=tomli_w.dumps(manifest.spec), folded=True),
    ]
    title = run.path.resolve().name
    return render(title, _provenance(manifest), sentences + findings(final), sections)


def _provenance(manifest: Manifest) -> str:
    spec, versions = manifest.spec, manifest.launch.versions
    parts = [spec[key]["use"] for key in ("data", "model", "optimizer") if key in spec]
    parts += [*manifest.sources[:3], f"seed {spec['seed']}", manifest.launch.device]
    return " · ".join([*parts, f"rg {versions['rgcore']}", f"torch {versions['torch']}"])


def _outcome(manifest: Manifest, metrics: Sequence[Row]) -> list[str]:
    sentences = []
    if manifest.status != "complete":
        cause = f" ({manifest.error})" if manifest.error else ""
        sentences.append(
            f"This run's status is {manifest.status}{cause}, at step {manifest.step:,}. "
            "The page shows what it has committed."
        )
    rows = [row for row in metrics if isinstance(row.get("val_loss"), int | float)]
    if rows:
        last = rows[-1]
        share = last.get("val_accuracy")
        is_share = isinstance(share, int | float) and 0 < share <= 1
        accuracy = f" and accuracy {share:.2%}" if is_share else ""
        sentences.append(
            f"At step {last['step']:,}, validation loss is {last['val_loss']:.4g}{accuracy}."
        )
    return sentences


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
            if isinstance(row.get(column), int | float):
                parts = [str(row.get(chart.by))] if chart.by else []
                label = " ".join(parts + [column] * (len(chart.columns) > 1 or not parts))
                lines[label][0].append(row["step"])
                lines[label][1].append(row[column])
    series = [Series(label, *points) for label, points in lines.items()]
    return Panel(chart.title, series, log_y=chart.log_scale, level=chart.threshold)
