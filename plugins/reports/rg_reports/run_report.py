"""The report of one run: its notes, its findings and its sections, in the page's order."""

from collections.abc import Sequence

import tomli_w

from rgcore import Run
from rgcore.base.console import Row
from rgcore.seams.runs import DIVERGED, ledger_of

from . import wording
from .findings import Evidence, findings_of
from .fits import OWN_COLUMNS
from .history import History, read_histories
from .layer_types import ABOUT_TYPES, TYPE_HEADINGS, type_table
from .overview import Overview
from .page import Page, Section, render
from .training_panels import LOSS, training_panels
from .viewer import viewer_data

MAX_EVENT_NOTES = 3
MAX_SOURCES_NAMED = 3
_FAULTS = ("non-finite", "error", "damaged")  # statuses that get a note at the top of the page
_MATRIX_HEADINGS = {
    "matrix": "matrix",  # viewer.js reads the first two columns
    "spectrum": "spectrum",
    "block": "block",
    **wording.SUMMARY_HEADINGS,
    "q": "q, exponent",
    "spectrum_q": "q, shape",
    "decades_median": "decades",
    "null_alpha_median": "null's alpha",
    "scale_ratio": "scale",
    "bound_hits": "bound hits",
    "type": "type",
}


def write_report(run: Run) -> None:
    """Write report.html and plots/ in the run's folder."""
    render_run(run.snapshot()).write(ledger_of(run))


def render_run(run: Run) -> Page:
    """The page of a run, from what it has committed."""
    summary = run.rows("summary")
    metrics = run.rows("metrics")
    events = run.rows("events")
    histories = read_histories(run, [*OWN_COLUMNS, *run.columns])

    training = training_panels(run, metrics)
    overviews = [Overview(history, summary, run.columns) for history in histories.values()]
    evidence = Evidence(
        run=run,
        summary=summary,
        metrics=metrics,
        non_finite=run.non_finite,
        overviews=overviews,
        loss_panel=next((panel for panel in training if panel.title == LOSS), None),
    )

    # The page leaves out a section that is empty.
    sections = [
        _types_section(run, summary),
        _matrices_section(run, summary, histories),
        Section("Training", panels=training),
        *(overview.section() for overview in overviews),
        Section("Events", rows=events if len(events) > MAX_EVENT_NOTES else ()),
        Section("Skipped tensors", rows=run.rows("skipped"), folded=True),
        Section("Spec", code=tomli_w.dumps(run.spec), folded=True),
    ]
    title = run.path.resolve().name
    notes = _notes(evidence, events)
    return render(title, _provenance(run), findings_of(evidence), sections, notes)


def _types_section(run: Run, summary: Sequence[Row]) -> Section:
    plugin_headings = wording.column_headings(run.columns)
    return Section(
        "Layer types",
        f"{wording.scope(summary)}. Medians and counts over each type's matrices; {ABOUT_TYPES}.",
        rows=type_table(summary, plugin_headings),
        headings=TYPE_HEADINGS | plugin_headings,
    )


def _matrices_section(run: Run, summary: Sequence[Row], histories: dict[str, History]) -> Section:
    return Section(
        "Matrices",
        f"{wording.scope(summary)}. Choose a row to see its spectrum. {_explanation(summary)}",
        rows=summary,
        headings=_MATRIX_HEADINGS | wording.column_headings(run.columns),
        spectra=viewer_data(run, summary, histories) if summary else None,
    )


def _explanation(summary: Sequence[Row]) -> str:
    """What the summary's columns mean, of those that it has."""
    text = (
        "Alpha is fitted to the tail's values; a short tail has under 50, or spans under a decade."
    )
    if any(row["spectrum_effect"] is not None for row in summary):
        text += " The effect is the distance from the null: the mean abs(log ratio), rank by rank."
    if any(row["q"] is not None for row in summary):
        text += (
            " The verdict on the exponent tests Hill's, which is steadier. A spectrum differs if "
            "its q, the share of false discoveries among the matrices, is under 0.01."
        )
    return text


def _provenance(run: Run) -> str:
    """What the run is of, and what made it, for the line under the title."""
    spec = run.spec
    launch = run.record.launch
    components = [spec[table]["use"] for table in ("data", "model", "optimizer") if table in spec]
    parts = [
        *components,
        *run.record.sources[:MAX_SOURCES_NAMED],
        f"seed {spec['seed']}",
        launch.device,
        f"rg {launch.versions['rgcore']}",
        f"torch {launch.versions['torch']}",
    ]
    return " · ".join(parts)


def _notes(evidence: Evidence, events: Sequence[Row]) -> list[str]:
    """What a reader must know before any finding."""
    record = evidence.run.record
    notes = []
    if evidence.non_finite:
        notes.append(evidence.non_finite.sentence)
    elif record.status == "diverged":  # rg run stops before it samples or logs such a step
        notes.append(DIVERGED.format(step=record.step))

    if record.status != "complete":
        cause = f" ({record.error})" if record.error else ""
        notes.append(
            f"This run's status is {record.status}{cause}, at step {record.step:,}. "
            "The page shows what it has committed."
        )

    for event in events[:MAX_EVENT_NOTES]:
        notes.append(f"Step {event['step']}: {event['message']}")
    if len(events) > MAX_EVENT_NOTES:
        notes[-1] += f" (Events, below, lists all {len(events):,}.)"

    faulty = [row for row in evidence.summary if row["status"] in _FAULTS]
    return notes + wording.unfitted(faulty)
