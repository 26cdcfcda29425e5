"""What the terminal shows of a run."""

from collections.abc import Sequence

import click

from rgcore import Run, print_table
from rgcore.base.console import Row

from . import wording
from .layer_types import ABOUT_TYPES, TYPE_HEADINGS, type_table

MAX_ROWS_PRINTED = 1_000


def print_run(run: Run) -> None:
    """Each matrix, then each type of layer, then the whole: what stays on screen is shortest."""
    summary = run.rows("summary")
    if not summary:
        return

    headings = dict(wording.SUMMARY_HEADINGS)
    if run.kind == "inspection":
        headings |= wording.column_headings(run.columns)
    _print_matrices(summary, headings)
    _print_types(summary)
    click.echo(wording.overall(summary))


def _print_matrices(summary: Sequence[Row], headings: dict[str, str]) -> None:
    scope = wording.scope(summary)
    if len(summary) <= MAX_ROWS_PRINTED:
        print_table(summary, headings, scope)
    else:
        click.echo(f"{scope}. --json prints all {len(summary):,} rows.\n")


def _print_types(summary: Sequence[Row]) -> None:
    rows = type_table(summary)
    if not rows:
        return

    title = "Medians and counts by type"
    headings = dict(TYPE_HEADINGS)
    if len({row["spectrum"] for row in rows}) == 1:
        title += f", of {rows[0]['spectrum']}"
        del headings["spectrum"]
    if any(row["alpha_early"] for row in rows):
        title += f"; {ABOUT_TYPES}"
    print_table(rows, headings, title)
