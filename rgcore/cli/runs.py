"""Commands on one spec or one run."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..base.console import Row, note, print_json, print_table
from ..base.errors import InputError
from ..base.files import safe_name
from ..spec.draft import Draft
from ..spec.loading import choose_spec, list_specs
from .shared import (
    PATH,
    all_option,
    changed_code_option,
    conclude,
    device_option,
    json_option,
    large_option,
    note_non_finite,
    note_report,
    print_summary,
    registry,
    set_option,
)

if TYPE_CHECKING:
    from ..store.folder import RunFolder

arm_option = click.option("--arm", metavar="NAME", help="One arm of the spec's [sweep].")


@click.command()
@click.argument("spec_file", metavar="SPEC", type=PATH)
@click.option("--out", type=PATH, metavar="DIR", help="The run folder.  [default: runs/SPEC]")
@set_option
@arm_option
@click.option("--resume", is_flag=True, help="Continue from the last checkpoint, if there is one.")
@click.option("--overwrite", is_flag=True, help="Replace the run that is in the folder.")
@large_option
@changed_code_option
@all_option
@json_option
def run(
    spec_file: Path,
    out: Path | None,
    changes: dict[str, Any],
    arm: str | None,
    as_json: bool,
    **choices: bool,
) -> None:
    """Train, capture, analyse and report."""
    spec = choose_spec(Draft.read(spec_file), changes, arm, registry())

    from ..store.folder import RunFolder
    from ..training.start import Permissions, start_on_every_rank

    if out is None:
        name = f"{spec_file.stem}-{arm}" if arm else spec_file.stem
        out = Path("runs", safe_name(name))
    folder = RunFolder(out)
    summary = start_on_every_rank(spec, folder, registry(), Permissions(**choices))
    if summary is None:  # under torchrun, only rank 0 reports
        return

    manifest = folder.manifest()
    status = manifest.status
    if status == "diverged":
        note_non_finite(folder)
    if as_json:
        print_json({"run": out, "status": status, "metrics": manifest.final, "summary": summary})
    elif status != "interrupted":
        _print_final_metrics(manifest.final)
        print_summary(folder, summary)
        note_report(out)

    if status != "complete":
        note(_why_incomplete(folder))
        sys.exit(1)


def _print_final_metrics(final: Row) -> None:
    shown = [key for key in final if key == "step" or key.startswith(("train_", "val_", "test_"))]
    print_table([final], {key: key for key in shown})


def _why_incomplete(folder: "RunFolder") -> str:
    manifest = folder.manifest()
    if manifest.status == "interrupted":
        return f"Interrupted at step {manifest.step}. Continue with the same command and --resume."
    if "final.safetensors" in folder.ledger.names():
        return "The run diverged. final.safetensors holds the last finite weights."
    return "The run diverged."


@click.command()
@click.argument("spec_file", metavar="SPEC", type=PATH)
@set_option
@arm_option
@json_option
def check(spec_file: Path, changes: dict[str, Any], arm: str | None, as_json: bool) -> None:
    """Validate a spec; show its steps, parameter routing and storage."""
    arms = list_specs(Draft.read(spec_file), changes, arm, registry())

    from ..training.preview import preview  # torch loads here, once the spec is known to be sound

    previews = [preview(each.spec, on_cluster=not each.runs_here) for each in arms]
    rows = [{"arm": each.name} | shown for each, shown in zip(arms, previews, strict=True)]
    first = previews[0]
    if as_json:
        print_json(first | {"arms": rows} if len(arms) > 1 else first)
        return

    print_table(first["routing"], title=f"Parameters ({arms[0].name})")
    columns = [key for key in rows[0] if key not in ("routing", "capture_bytes")]
    print_table(rows, {key: key.replace("_", " ") for key in columns})


@click.command()
@click.argument("folder", metavar="RUN", type=PATH)
@set_option
@device_option
@click.option("--skip-damaged", is_flag=True, help='Mark damaged captures "damaged", and go on.')
@click.option(
    "--trust-code",
    is_flag=True,
    help="Run the code that the run names by path or file, if a spectrum needs its model.",
)
@all_option
@json_option
def analyze(
    folder: Path,
    changes: dict[str, Any],
    device: str | None,
    skip_damaged: bool,
    trust_code: bool,
    as_json: bool,
) -> None:
    """Build other spectra or fits, without training again."""
    from ..spec.sections import CADENCE_KEYS, AnalysisSpec, check_no_cadence
    from ..store.folder import RunFolder

    run = RunFolder.open(folder)
    for key in changes:
        if key.partition(".")[0] != "analysis":
            raise InputError(f"{key} is fixed once a run is trained; only analysis.* can change.")

    # Without the rest of the spec, so the model and data plugins need not be installed.
    table = {key: run.manifest().spec[key] for key in ("seed", "capture", "analysis")}
    draft = Draft(table, str(folder)).override({"analysis.device": device}, changes)
    spec = draft.check(AnalysisSpec, registry())

    from ..training.probing.stored import StoredModel
    from ..writing.replay import analyze_run

    sets_cadence = any(f"analysis.{key}" in changes for key in CADENCE_KEYS)
    if sets_cadence and run.manifest().kind == "inspection":
        check_no_cadence(spec.analysis)
    model = StoredModel(run, registry(), is_trusted=trust_code)
    summary = analyze_run(run, spec, registry(), skip_damaged=skip_damaged, model=model)
    conclude(folder, summary, as_json)
