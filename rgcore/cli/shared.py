"""Options and output that several commands have in common."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from ..base.console import Row, note, print_json, print_table
from ..plugin.registry import Registry
from ..spec.draft import parse_assignments

if TYPE_CHECKING:
    from ..store.folder import RunFolder

PLAIN_COLUMNS = ("matrix", "spectrum", "status", "alpha_median", "ks_median")
PATH = click.Path(path_type=Path, readable=False)

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, and nothing else.")
all_option = click.option(
    "--all",
    is_flag=True,
    expose_value=False,
    callback=lambda context, _, value: context.meta.update(all=value),
    help="Print every table, and not only what fits on one screen.",
)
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
    help="Resume or pool runs even if your own code has changed.",
)


def registry() -> Registry:
    """The installed plugins. They are discovered once for each command line."""
    meta = click.get_current_context().meta
    if "registry" not in meta:
        meta["registry"] = Registry.discover()
    return meta["registry"]


def wants_all() -> bool:
    """Whether the command was given --all."""
    context = click.get_current_context(silent=True)
    return bool(context and context.meta.get("all"))


def note_non_finite(run: "RunFolder") -> None:
    """Warn if the run's weights or losses are not finite. Call it before printing a table."""
    from ..store.non_finite import DIVERGED, find_non_finite

    manifest = run.manifest()
    if manifest.kind == "training" and manifest.status == "diverged":
        note(DIVERGED.format(step=manifest.step))
        return
    found = find_non_finite(run)
    if found:
        note(found.sentence)


def print_summary(folder: "RunFolder", summary: list[Row]) -> None:
    """Let plugins say what the user should know of a run. With none, print the summary as it is."""
    from ..store.life import tell_plugins
    from ..store.run import Results, Run

    if not any(registry().implementations("rg_terminal_summary")):
        print_table(summary, {key: key for key in PLAIN_COLUMNS})
        return
    manifest = folder.manifest()
    manifest.status = folder.status(manifest)
    results = Results(manifest, folder.analysis(manifest.analysis), summary, verdicts=[])
    tell_plugins(registry(), "rg_terminal_summary", Run(folder, results=results))


def note_report(folder: Path) -> None:
    """Say where the page is, unless the application that writes it is switched off."""
    if (folder.expanduser() / "report.html").exists():
        note(f"Report: {folder / 'report.html'}")


def conclude(folder: Path, summary: list[Row], as_json: bool) -> None:
    """End a command that has written a run's tables again."""
    from ..store.folder import RunFolder

    note_non_finite(RunFolder(folder))
    if as_json:
        print_json(summary)
    else:
        print_summary(RunFolder(folder), summary)
    note_report(folder)
