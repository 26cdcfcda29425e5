"""Options and output that several commands have in common."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ..base.console import Row, note, print_table
from ..plugin.registry import Registry
from ..report.layer_types import ABOUT_TYPES, TYPE_HEADINGS, type_table
from ..report.wording import DIVERGED, SUMMARY_HEADINGS, overall, scope
from ..spec.draft import parse_assignments

if TYPE_CHECKING:
    from ..store.folder import RunFolder

MAX_ROWS_PRINTED = 1_000
PATH = click.Path(path_type=Path, readable=False)

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, and nothing else.")
set_option = click.option(
    "--set",
    "changes",
    multiple=True,
    metavar="KEY=VALUE",
    callback=lambda _, __, assignments: parse_assignments(assignments),
    help="Override a key with a TOML value or a bare word. KEY= restores its default.",
)
large_option = click.option("--allow-large-capture", is_flag=True, help="Store more than 8 GiB.")
device_option = click.option(
    "--device", metavar="auto|cpu|cuda[:N]", help="Where spectra are computed.  [default: auto]"
)
changed_code_option = click.option(
    "--allow-changed-code",
    is_flag=True,
    help="Take runs for the same although a plugin's code has changed.",
)


def registry() -> Registry:
    """Discovered once for each invocation."""
    meta = click.get_current_context().meta
    if "registry" not in meta:
        meta["registry"] = Registry.discover()
    return meta["registry"]


def note_non_finite(run: "RunFolder") -> None:
    """Before any table: that the run's weights or losses are not finite, if so."""
    from ..store.non_finite import find_non_finite

    manifest = run.manifest()
    if manifest.kind == "training" and manifest.status == "diverged":
        note(DIVERGED.format(step=manifest.step))
        return
    found = find_non_finite(run)
    if found:
        note(found.sentence)


def print_summary(summary: Sequence[Row], more: dict[str, str] | None = None) -> None:
    """Each matrix, then each type of layer, then the whole: what stays on screen is shortest."""
    if not summary:
        return
    if len(summary) <= MAX_ROWS_PRINTED:
        print_table(summary, SUMMARY_HEADINGS | (more or {}), scope(summary))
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
