"""rg figure and rg report."""

from pathlib import Path
from typing import Any

import click

import rgcore
from rgcore import InputError, note
from rgcore.seams.commands import PATH, all_option, conclude, json_option, registry


@click.command()
@click.argument("runs", metavar="RUN_OR_SWEEP...", type=PATH, nargs=-1, required=True)
@click.option("--out", type=PATH, metavar="FILE", required=True, help="A .pdf, .svg or .png.")
@click.option(
    "--kind",
    multiple=True,
    metavar="KIND",
    help="depth, steps, types, map, tail, density or metric; several go side by side. A sweep "
    "has metric and steps, and with --across also rates, best-rate and coordinates.  "
    "[default: the first that suits the runs]",
)
@click.option(
    "--column",
    metavar="NAME",
    help="Of fits.csv, or of metrics.csv.  [default: alpha, or val_loss]",
)
@click.option("--spectrum", metavar="NAME", help="[default: weight-esd, or else the run's first]")
@click.option(
    "--matrices", "--matrix", multiple=True, metavar="GLOB", help="Only these names or layer types."
)
@click.option("--step", type=int, help="[default: the last]")
@click.option("--across", metavar="KEY", help="For a sweep: a key to draw the rates across.")
@click.option("--label", "labels", multiple=True, metavar="TEXT", help="One for each run.")
@click.option("--width", default=5.5, show_default=True, help="In inches.")
def figure(runs: tuple[Path, ...], labels: tuple[str, ...], out: Path, **chosen: Any) -> None:
    """Draw a figure for a paper, of chosen runs and layers or of a sweep's arms."""
    has_repeats = len(set(labels)) < len(labels)
    if labels and (has_repeats or len(labels) != len(runs)):
        raise InputError(f"Give each of the {len(runs)} runs a --label of its own, or give none.")

    from . import paper  # matplotlib loads here, not at discovery

    if labels:
        paper.figure(dict(zip(labels, runs, strict=True)), out=out, **chosen)
    else:
        paper.figure(runs, out=out, **chosen)
    note(f"Figure: {out}")


@click.command()
@click.argument("folder", metavar="RUN", type=PATH)
@all_option
@json_option
def report(folder: Path, as_json: bool) -> None:
    """Write a run's tables and report again, even while it is running."""
    from rgcore.seams.runs import republish  # numpy loads here, not at discovery

    summary = republish(rgcore.open_run(folder), registry())
    conclude(folder, summary, as_json)
