"""What the terminal shows of a run: its findings and a short table, on one screen."""

import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence

import click

from rgcore import Run, print_table
from rgcore.base.console import Row, printable
from rgcore.seams.commands import wants_all

from . import wording
from .changes import CHANGE_HEADINGS, change_rows, change_table
from .findings import Evidence, findings_of
from .layer_types import TYPE_HEADINGS, type_table
from .weight_table import WEIGHT_HEADINGS, weight_table

MAX_ROWS = 10  # of the short table
MAX_LINE = 100  # characters
_SPECTRUM_HEADINGS = {
    "matrix": "matrix",
    "spectrum": "spectrum",
    "problem": "status",
    "tail_excess_median": "tail excess",
    "alpha_median": "alpha",
    "tail": "tail",
    "sharpness_median": "sharpness",
    "verdict": "verdict",
}
_HEADINGS_WITHOUT_WEIGHTS = {
    "matrix": "matrix",
    "type": "type",
    "spectrum": "spectrum",
    "matrices": "matrices",
    "alpha_median": "alpha",
    "spectrum_effect": "distance from null",
    "sharpness_median": "sharpness",
}


def print_run(run: Run) -> None:
    """With --all, every row comes first, so that the findings are what stays on the screen."""
    evidence = Evidence(run)
    if wants_all():
        _print_everything(evidence)

    if "findings" in run.tables:
        print_findings(row["text"] for row in run.rows("findings"))
    else:  # as in a run that an earlier release has finished
        print_findings(claim.text for claim in findings_of(evidence))

    if not wants_all():
        _print_short_table(evidence)


def print_findings(texts: Iterable[str]) -> None:
    """As a list. In a file each stays on one line, so that it can be searched for."""
    width = min(shutil.get_terminal_size().columns, MAX_LINE)
    for text in texts:
        line = f"- {printable(text)}"
        if sys.stdout.isatty():
            line = textwrap.fill(
                line, width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
            )
        click.echo(line)
    click.echo()


def _print_short_table(evidence: Evidence) -> None:
    """A row for each spectrum if they are few, and otherwise for each type of layer."""
    summary = evidence.summary
    if len(evidence.changes.steps) == 2 and evidence.changes.moved:
        _print_first(change_table(evidence.changes.moved), CHANGE_HEADINGS)
    elif 0 < len(summary) <= MAX_ROWS:
        title = f"{wording.scope(summary)}. --all prints more columns."
        print_table(_with_problems(summary), _SPECTRUM_HEADINGS, title)
    elif evidence.weights:
        _print_first(weight_table(evidence.weights, summary), WEIGHT_HEADINGS)
    else:
        _print_first(type_table(summary) or _with_problems(summary), _HEADINGS_WITHOUT_WEIGHTS)

    if len(summary) > MAX_ROWS:
        for sentence in wording.unfitted([row for row in summary if wording.is_faulty(row)]):
            click.echo(printable(sentence))


def _with_problems(summary: Sequence[Row]) -> list[Row]:
    """A column that is empty in every row is left out, so "ok" takes no room."""
    return [row | {"problem": "" if row["status"] == "ok" else row["status"]} for row in summary]


def _print_first(rows: Sequence[Row], headings: dict[str, str]) -> None:
    title = "Medians by layer type"
    if len(rows) > MAX_ROWS:
        title += f" ({MAX_ROWS} of {len(rows):,})"
    print_table(rows[:MAX_ROWS], headings, f"{title}. --all prints every matrix.")


def _print_everything(evidence: Evidence) -> None:
    summary = evidence.summary
    if evidence.changes.moved:
        print_table(change_rows(evidence.changes.moved), CHANGE_HEADINGS, "What changed")
    if not summary:  # a quick look
        print_table(evidence.last_rows)
        print_table(weight_table(evidence.weights, summary), WEIGHT_HEADINGS)
        return
    columns = wording.column_headings(evidence.run.columns)
    print_table(summary, wording.SUMMARY_HEADINGS | columns, wording.scope(summary))
    print_table(type_table(summary, columns), TYPE_HEADINGS | columns, "Medians and counts by type")
