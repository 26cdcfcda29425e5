"""Options and output that several commands have in common."""

from collections.abc import Sequence
from pathlib import Path

import click

from ..base.console import Row, print_table
from ..plugin.registry import Registry
from ..report.wording import SUMMARY_HEADINGS, findings, scope
from ..spec.draft import parse_assignments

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


def print_summary(summary: Sequence[Row], more: dict[str, str] | None = None) -> None:
    if summary:
        print_table(summary, SUMMARY_HEADINGS | (more or {}), scope(summary))
        click.echo(findings(summary)[0])
