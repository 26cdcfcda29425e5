"""The commands sweep, compare and qualify. Each imports its work only when it is called."""

import math
import sys
import tomllib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from rgcore import Component, InputError, choose, note, print_json, print_table, safe_name
from rgcore.base.console import printable
from rgcore.base.links import refuse_links, refuse_links_in
from rgcore.seams.commands import (
    PATH,
    all_option,
    changed_code_option,
    json_option,
    large_option,
    registry,
    set_option,
    wants_all,
)
from rgcore.seams.specs import Draft

from .arms import arms_of

if TYPE_CHECKING:
    from .compare.output import Output

MAX_SHORT_ROWS = 12


def _executor(_: object, __: object, text: str) -> Component | None:
    """Reads --executor, a name or an inline table. The local one is no component, so it is None."""
    if text == "local":
        return None
    try:
        value = tomllib.loads(f"table = {text}")["table"] if text.startswith("{") else text
        return choose("executor", value, registry())
    except tomllib.TOMLDecodeError:
        raise InputError(f"--executor takes a name or a TOML table, not {text}") from None
    except InputError as error:
        raise InputError(f'{error} The default executor is "local".') from None


@click.command()
@click.argument("spec_file", metavar="SPEC", type=PATH)
@click.option("--out", type=PATH, metavar="DIR", help="The sweep's folder.  [default: runs/SPEC]")
@set_option
@click.option(
    "--jobs",
    type=click.IntRange(1, 1024),
    metavar="N",
    help="Runs at a time.  [default: 1 locally; on Slurm, 256]",
)
@click.option(
    "--executor",
    default="local",
    metavar="NAME",
    callback=_executor,
    help="Where the runs go: local, slurm, or a plugin's executor.  [default: local]",
)
@large_option
@changed_code_option
@json_option
def sweep(
    spec_file: Path, out: Path | None, changes: dict[str, Any], as_json: bool, **choices: Any
) -> None:
    """Run every arm on every seed. Run it again to finish or extend it."""
    from .sweep.board import by_arm
    from .sweep.sweep import run_sweep

    study = arms_of(Draft.read(spec_file), changes, registry())
    out = out or Path("runs", safe_name(spec_file.stem))
    states = run_sweep(study, out, registry(), **choices)
    if as_json:
        print_json([state.row() for state in states])
    else:
        print_table(by_arm(states))

    incomplete = [state for state in states if state.status != "complete"]
    for state in incomplete:
        cause = f": {state.error}" if state.error else "."
        note(f"{state.arm}, seed {state.seed}, is {state.status}{cause}")

    if any(state.status != "diverged" for state in incomplete):
        note("The same command continues the runs that have not ended.")
    else:
        next_command = "qualify" if study.settings.stage else "compare"
        note(f"Next: rg {next_command} {out}")
    sys.exit(bool(incomplete))


@click.command()
@click.argument("folders", metavar="DIR...", type=PATH, nargs=-1, required=True)
@click.option(
    "--out",
    type=PATH,
    metavar="DIR",
    help="For the tables and report.  [default: DIR/comparison for one sweep, or runs/comparison]",
)
@click.option(
    "--target",
    type=float,
    metavar="LOSS",
    help="Also give the steps and seconds to reach this validation loss, and the speed-ups.",
)
@click.option(
    "--across",
    metavar="KEY",
    help="Tune the rate at each value of this key, such as model.width, and test if it moves.",
)
@changed_code_option
@all_option
@json_option
def compare(
    folders: tuple[Path, ...],
    out: Path | None,
    target: float | None,
    across: str | None,
    allow_changed_code: bool,
    as_json: bool,
) -> None:
    """Compare sweeps or runs seed by seed, or recordings and inspections layer by layer."""
    from .compare.across.report import report_across
    from .compare.across.study import Across
    from .compare.by_layer.changes import LayerComparison
    from .compare.by_layer.report import report_models
    from .compare.by_layer.snapshots import are_models, read_snapshots
    from .compare.by_seed.comparison import Comparison
    from .compare.by_seed.report import report_arms
    from .compare.grouping import group_into_arms
    from .compare.members import find
    from .compare.output import check_out
    from .sweep.folder import SweepFolder

    if target is not None and not math.isfinite(target):
        raise InputError(f"--target takes a validation loss, not {target}.")

    sweeps = [folder for folder in folders if SweepFolder(folder).exists()]
    if out is None:
        beside = sweeps[0] if len(sweeps) == len(folders) == 1 else Path("runs")
        out = beside / "comparison"
        refuse_links(beside, [out])
    check_out(out)

    members = find(folders)
    refuse_links_in([*sweeps, *(member.path for member in members)], out)
    if not are_models(members):
        arms = group_into_arms(members, allow_changed_code)
        if across is None:
            output = report_arms(Comparison(arms, target))
        else:
            output = report_across(Across(arms, across, target))
    elif target is None and across is None:
        output = report_models(LayerComparison(read_snapshots(members)))
    else:
        option = "--across" if target is None else "--target"
        raise InputError(f"{option} needs runs that rg has trained, not recordings or inspections.")

    output.write(out)
    if as_json:
        print_json(output.to_json())
    else:
        _print_comparison(output)
    note(f"Report: {out / 'report.html'}")
    sys.exit(output.is_empty)


def _print_comparison(output: "Output") -> None:
    """With --all, every table comes first, so that the findings are what stays on the screen."""
    from rg_reports.api import print_findings

    from .compare.phrases import cut_title

    if wants_all():
        for title, rows in output.printed.items():
            print_table(rows, title=title)
    print_findings(output.sentences)
    if not wants_all():
        rows = output.printed[output.short_table]
        title = cut_title(output.short_table, MAX_SHORT_ROWS, len(rows), "rows")
        print_table(rows[:MAX_SHORT_ROWS], title=f"{title}. --all prints every table.")


def _print_findings(sentences: list[str]) -> None:
    for number, sentence in enumerate(sentences, 1):
        click.echo(printable(f"{number}. {sentence}\n"))


@click.command()
@click.argument("folder", metavar="DIR", type=PATH)
@click.option("--out", type=PATH, metavar="FILE", help="The next spec.  [default: DIR/STAGE.toml]")
@click.option(
    "--max-drift",
    type=click.FloatRange(0),
    default=0.25,
    show_default=True,
    help="Reject a run whose last validation loss exceeds its lowest by more than this.",
)
@click.option(
    "--max-jump",
    type=click.FloatRange(1),
    default=5.0,
    show_default=True,
    help="Reject a run whose update-to-weight ratio jumps by more than this factor.",
)
@changed_code_option
@json_option
def qualify(folder: Path, out: Path | None, as_json: bool, **choices: Any) -> None:
    """Judge a sweep by validation loss alone, and write the next stage's spec."""
    from .compare.by_seed.tables import winner_table
    from .qualify.qualification import qualify as judge_sweep

    result = judge_sweep(folder, out, registry(), **choices)
    if as_json:
        print_json(result.to_json())
    else:
        _print_findings(result.findings)
        print_table(result.table(), title=f"Stage: {result.stage}")
        if result.contest:
            print_table(winner_table(result.contest.results), title="On the fresh seeds")

    tried = {candidate.optimizer for candidate in result.candidates}
    passed = {candidate.optimizer for candidate in result.candidates if candidate.passed}
    for optimizer in sorted(tried - passed):
        note(f"No candidate for {optimizer} has passed.")

    if result.next_spec:
        next_folder = f"{folder.resolve()}-{result.next_spec.stem}"
        note(f"Next: rg sweep {result.next_spec} --out {next_folder}")
    elif result.stage == "replicate":
        note(f"This was the last stage. Next: rg compare {folder}")
    sys.exit(not passed)
