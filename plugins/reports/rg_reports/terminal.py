"""What the terminal shows of a run."""

from collections.abc import Sequence

import click

from rgcore import Run, print_table
from rgcore.base.console import Row

from .layer_types import ABOUT_TYPES, TYPE_HEADINGS, type_table
from .wording import SUMMARY_HEADINGS, column_headings, overall, scope

MAX_ROWS_PRINTED = 1_000


def print_run(run: Run) -> None:
    more = {}
    if run.kind == "inspection":
        more = column_headings(run.columns)
    _print_summary(run.rows("summary"), more)


def _print_summary(summary: Sequence[Row], more: dict[str, str]) -> None:
    """Each matrix, then each type of layer, then the whole: what stays on screen is shortest."""
    if not summary:
        return
    if len(summary) <= MAX_ROWS_PRINTED:
        print_table(summary, SUMMARY_HEADINGS | more, scope(summary))
    else:
        click.echo(f"{scope(summary)}. --json prints all {len(summary):,} rows.\n")
    if types := type_table(summary):
        headings, title = dict(TYPE_HEADINGS), "Medians and counts by type"
        if len({row["spectrum"] for row in types}) == 1:
            title += f", of {types[0]['spectrum']}"
            del headings["spectrum"]
        about = f"; {ABOUT_TYPES}" if any(row["alpha_early"] for row in types) else ""
        print_table(types, headings, title + about)
    click.echo(overall(summary))
