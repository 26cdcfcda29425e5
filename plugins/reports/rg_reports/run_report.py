"""The report of one run: its notes, its findings and its sections, in the page's order."""

from collections.abc import Sequence

import tomli_w

from rgcore import Run
from rgcore.base.console import Row
from rgcore.seams.runs import DIVERGED, ledger_of

from . import wording
from .changes import change_section
from .findings import Claim, Evidence, findings_of, write_tables
from .findings.unusual import find_outliers
from .fits import OWN_COLUMNS, WEIGHTS
from .health import health_sections
from .history import History, read_histories
from .layer_types import TYPE_HEADINGS, type_table
from .overview import Overview
from .page import Finding, Page, Section, render
from .titles import comparison_address, page_title
from .training_panels import other_metric_panels, training_panels
from .viewer import viewer_data
from .weight_table import WEIGHT_HEADINGS, weight_table

MAX_EVENT_NOTES = 3
MAX_SOURCES_NAMED = 3
_MATRIX_HEADINGS = {
    "matrix": "matrix",  # viewer.js reads the first two columns
    "spectrum": "spectrum",
    "block": "block",
    "unusual": "unusual",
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
    """Write findings.csv, unusual.csv, report.html and plots/ in the run's folder."""
    evidence = Evidence(run.snapshot())
    claims = findings_of(evidence)
    write_tables(evidence, claims)
    render_run(evidence, claims).write(ledger_of(run))


def render_run(evidence: Evidence, claims: Sequence[Claim]) -> Page:
    """The page of a run, from what it has committed."""
    run = evidence.run
    summary = evidence.summary
    metrics = evidence.metrics
    events = run.rows("events")
    histories = read_histories(run, [*OWN_COLUMNS, *run.columns])
    overviews = [Overview(history, summary, run.columns) for history in histories.values()]

    # The page leaves out a section that is empty.
    sections = [
        change_section(evidence.changes, run.rows("matches")),
        _types_section(evidence),
        _matrices_section(evidence, histories),
        *health_sections(run, has_fits=bool(summary)),
        Section(
            "Training",
            panels=training_panels(run, metrics),
            browser_panels=other_metric_panels(metrics),
        ),
        *(overview.section() for overview in overviews),
        Section("Events", rows=events if len(events) > MAX_EVENT_NOTES else ()),
        Section("Skipped tensors", rows=run.rows("skipped"), folded=True),
        Section("Spec", code=tomli_w.dumps(run.spec), folded=True),
    ]
    findings = [
        Finding(claim.text, claim.panel, is_alert=claim.kind == "alert") for claim in claims
    ]
    notes = _notes(evidence, events)
    parent = comparison_address(run)
    return render(page_title(run), _provenance(run), findings, sections, notes, parent=parent)


def _types_section(evidence: Evidence) -> Section:
    summary = evidence.summary
    if not summary:  # a quick look
        rows = weight_table(evidence.weights, summary)
        return Section("Layer types", "Medians over each type's matrices.", rows, WEIGHT_HEADINGS)

    plugin_headings = wording.column_headings(evidence.run.columns)
    return Section(
        "Layer types",
        f"{wording.scope(summary)}. Medians and counts over each type's matrices.",
        rows=type_table(summary, plugin_headings),
        headings=TYPE_HEADINGS | plugin_headings,
    )


def _matrices_section(evidence: Evidence, histories: dict[str, History]) -> Section:
    run = evidence.run
    summary = evidence.summary
    marks: dict[tuple[str, str], str] = {}  # the most unusual figure of each matrix
    for outlier in find_outliers(evidence.weights):
        mark = f"{wording.number(outlier.ratio, digits=2)} x {outlier.figure.title}"
        marks.setdefault((outlier.matrix.name, WEIGHTS), mark)

    return Section(
        "Matrices",
        f"{wording.scope(summary)}. Choose a row to see its spectrum.",
        rows=[row | {"unusual": marks.get((row["matrix"], row["spectrum"]))} for row in summary],
        headings=_MATRIX_HEADINGS | wording.column_headings(run.columns),
        spectra=viewer_data(run, summary, histories) if summary else None,
    )


def _provenance(run: Run) -> str:
    """What the run is of, and what made it, for the line under the title."""
    spec = run.spec
    launch = run.record.launch
    components = [spec[table]["use"] for table in ("data", "model", "optimizer") if table in spec]
    # Unless rg has trained the model, its seed is not the one that the weights came from.
    seed_name = "seed" if run.record.kind == "training" else "analysis seed"
    parts = [
        *components,
        *run.record.sources[:MAX_SOURCES_NAMED],
        f"{seed_name} {spec['seed']}",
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
            "The page shows the results that were saved up to then."
        )

    for event in events[:MAX_EVENT_NOTES]:
        notes.append(f"Step {event['step']}: {event['message']}")
    if len(events) > MAX_EVENT_NOTES:
        notes[-1] += f" (Events, below, lists all {len(events):,}.)"

    faulty = [row for row in evidence.summary if wording.is_faulty(row)]
    return notes + wording.unfitted(faulty)
