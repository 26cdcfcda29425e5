"""Commands on many runs."""

import sys
import tomllib
from pathlib import Path
from typing import Any

import click

from ..base.console import note, print_json, print_table, printable
from ..base.errors import InputError
from ..plugin.options import Component
from ..spec.arms import arms_of
from ..spec.draft import Draft
from ..spec.structure import choose
from .shared import PATH, changed_code_option, json_option, large_option, registry, set_option

MAX_SPECTRUM_ROWS = 60


def _executor(_: object, __: object, text: str) -> Component | None:
    """From a name or an inline table. The local one is the host's own, and no component."""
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
    from ..base.files import safe_name
    from ..studies.sweep.board import by_arm
    from ..studies.sweep.sweep import run_sweep

    study = arms_of(Draft.read(spec_file), changes, registry())
    out = out or Path("runs", safe_name(spec_file.stem))
    states = run_sweep(study, out, registry(), **choices)
    if as_json:
        print_json(states)
    else:
        print_table(by_arm(states))
    for state in states:
        if state["status"] != "complete":
            cause = f": {state['error']}" if state.get("error") else "."
            note(f"{state['arm']}, seed {state['seed']}, is {state['status']}{cause}")
    if any(state["status"] not in ("complete", "diverged") for state in states):
        note("The same command continues the runs that have not ended.")
    else:
        note(f"Next: rg {'qualify' if study.settings.stage else 'compare'} {out}")
    sys.exit(any(state["status"] != "complete" for state in states))


@click.command()
@click.argument("folders", metavar="DIR...", type=PATH, nargs=-1, required=True)
@click.option(
    "--out",
    type=PATH,
    metavar="DIR",
    help="For the tables and report.  [default: DIR/comparison for one sweep, or runs/comparison]",
)
@changed_code_option
@json_option
def compare(
    folders: tuple[Path, ...], out: Path | None, allow_changed_code: bool, as_json: bool
) -> None:
    """Compare the arms of sweeps, or any runs, seed by seed."""
    from ..studies.compare import wording
    from ..studies.compare.comparison import Comparison
    from ..studies.compare.gather import gather
    from ..studies.compare.report import check_out, write_comparison
    from ..studies.sweep.folder import SweepFolder

    one_sweep = len(folders) == 1 and SweepFolder(folders[0]).exists()
    out = out or (folders[0] if one_sweep else Path("runs")) / "comparison"
    check_out(out)
    comparison = Comparison(gather(folders, allow_changed_code))
    tables = comparison.tables()
    findings = wording.findings(comparison, tables)
    result = {"findings": findings, "seeds": comparison.seeds} | tables
    write_comparison(comparison, result, out)
    if as_json:
        print_json(result)
    else:
        many = len(comparison.members) > wording.MAX_ARMS_AS_COLUMNS
        spectra = wording.spectrum_table(tables["blocks"] or tables["spectra"], comparison.columns)
        if not many:
            print_table(wording.difference_table(tables), title="What differs between the specs")
        print_table(wording.outcome_table(tables, brief=many), title="Outcomes")
        contrasts = wording.contrast_table(tables, ("val_loss",))
        leading = [row for row in contrasts if not many or row["arm"] == comparison.ranking[0]]
        print_table(leading, title="Paired contrasts")
        print_table(spectra if len(spectra) <= MAX_SPECTRUM_ROWS else [], title="Spectra")
        print_table(wording.left_out_table(tables), title="Runs left out")
        click.echo(printable("\n".join(findings)))
    note(f"Report: {out / 'report.html'}")
    sys.exit(not comparison.ranking)


@click.command()
@click.argument("folder", metavar="DIR", type=PATH)
@click.option("--out", type=PATH, metavar="FILE", help="The next spec.  [default: DIR/STAGE.toml]")
@click.option(
    "--max-drift",
    type=click.FloatRange(0),
    default=0.25,
    show_default=True,
    help="Reject a run that ends further above its lowest validation loss.",
)
@click.option(
    "--max-jump",
    type=click.FloatRange(1),
    default=5.0,
    show_default=True,
    help="Or whose update-to-weight ratio grows more than this between rows.",
)
@changed_code_option
@json_option
def qualify(folder: Path, out: Path | None, as_json: bool, **choices: Any) -> None:
    """Judge a sweep by validation loss alone, and write the next stage's spec."""
    from ..studies.compare.qualify import qualify as judge_sweep

    result = judge_sweep(folder, out, registry(), **choices)
    rows = result["candidates"]
    if as_json:
        print_json(result)
    else:
        shown = [row | {"passed": "yes" if row["passed"] else "no"} for row in rows]
        keys = ("arm", "passed", "rank", "mean_best", "worst_seed", "deviation", "drift", "reason")
        print_table(
            shown, {key: key.replace("_", " ") for key in keys}, f"Stage: {result['stage']}"
        )
    for name in sorted(
        {r["optimizer"] for r in rows} - {r["optimizer"] for r in rows if r["passed"]}
    ):
        note(f"No candidate for {name} has passed.")
    if result["next_spec"]:
        stage = f"{folder.resolve()}-{result['next_spec'].stem}"
        note(f"Next: rg sweep {result['next_spec']} --out {stage}")
    elif result["stage"] == "replicate":
        note(f"This was the last stage. Next: rg compare {folder}")
    sys.exit(not any(row["passed"] for row in rows))
