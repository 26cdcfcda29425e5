"""rg inspect"""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from rgcore.base.console import note, print_json
from rgcore.base.errors import InputError
from rgcore.seams.commands import (
    PATH,
    all_option,
    device_option,
    json_option,
    note_non_finite,
    note_report,
    print_summary,
    set_option,
    wants_all,
)
from rgcore.seams.specs import Draft

if TYPE_CHECKING:
    from rgcore import Run


@click.command()
@click.argument("checkpoints", metavar="CHECKPOINT...", nargs=-1, required=True)
@click.option(
    "--quick", is_flag=True, help="Only norms, tail excess and unusual layers; no spectra or fits."
)
@click.option(
    "--spectrum",
    "spectra",
    multiple=True,
    metavar="NAME",
    help="[default: weight-esd; for several checkpoints, update-esd and log-flow too]",
)
@click.option("--null", "nulls", multiple=True, metavar="NAME|none", help="[default: as in a spec]")
@click.option(
    "--matrices", "--matrix", multiple=True, metavar="GLOB", help="Only the matrices that match."
)
@click.option("--split", is_flag=True, help="Split fused q/k/v and gate/up weights.")
@click.option(
    "--layout",
    "layouts",
    multiple=True,
    metavar="GLOB=KIND",
    help="State what the tensors that match are, such as conv, experts or qkv.",
)
@click.option("--drop-largest", metavar="K|auto", help="Also fit without the top K values.")
@click.option("--seed", default=1337, show_default=True, help="The seed of the nulls.")
@device_option
@set_option
@click.option("--out", type=PATH, metavar="DIR", help="Write the tables and a report here.")
@click.option(
    "--tracker",
    "trackers",
    multiple=True,
    metavar="NAME",
    help="Also send the results to this tracker.",
)
@click.option("--overwrite", is_flag=True, help="Replace the run that is in --out.")
@click.option("--resume", is_flag=True, help="Continue the inspection in --out, or start it.")
@all_option
@json_option
def inspect(
    checkpoints: tuple[str, ...],
    changes: dict[str, Any],
    quick: bool,
    seed: int,
    split: bool,
    layouts: tuple[str, ...],
    out: Path | None,
    trackers: tuple[str, ...],
    overwrite: bool,
    resume: bool,
    as_json: bool,
    **chosen: Any,
) -> None:
    """Analyse checkpoint files, folders of them, or Hugging Face models.

    With one checkpoint, it says what is unusual in the weights. With several, it also analyses
    the change from each to the next. To see what a fine-tune changed, name the base model first,
    and then the fine-tuned model, its adapter or a quantised copy.
    """
    from .api import inspect as inspect_weights

    options = {"quick": quick, "seed": seed, "split": split, "trackers": trackers}
    analysis = _analysis_keys(chosen, changes)
    keywords: dict[str, Any] = options | {"layouts": _by_glob(layouts)} | analysis
    run = inspect_weights(*checkpoints, out=out, overwrite=overwrite, resume=resume, **keywords)

    note_non_finite(run.folder)
    if as_json:
        rows = run.rows("health" if quick else "fits")
        blank = dict.fromkeys(key for row in rows for key in row)  # so that all have every key
        print_json([blank | row for row in rows])
    else:
        print_summary(run.folder, run.rows("summary"))
    _note_skipped(run)
    if out:
        note_report(out)


def _analysis_keys(options: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """The keys of [analysis] that the options and --set give."""
    analysis: dict[str, Any] = {}
    for key, value in options.items():
        if key == "drop_largest" and re.fullmatch(r"[-+]?[0-9]{1,18}", value or ""):
            value = int(value)
        if value:
            analysis[key] = list(value) if isinstance(value, tuple) else value

    if "none" in analysis.get("nulls", ()):
        if len(analysis["nulls"]) > 1:
            raise InputError("--null none cannot go with another --null.")
        analysis["nulls"] = []
    for key in changes:
        if not key.startswith("analysis."):
            raise InputError(f"rg inspect has no {key}; --set takes only analysis.* keys here.")
        if key.removeprefix("analysis.") in analysis:
            raise InputError(f"{key} is given by an option and by --set. Keep one.")
    return dict(Draft({"analysis": analysis}, "").override(changes).table["analysis"])


def _note_skipped(run: "Run") -> None:
    """One note for each reason, with the tensors that it applies to.

    Every model has vectors, so they are only counted, unless --all is given.
    """
    from .layouts import VECTOR

    kept = {matrix.name for matrix in run.matrices}
    by_reason: dict[str, list[str]] = {}
    n_vectors = 0
    for row in run.rows("skipped"):
        if row["reason"] == VECTOR and not wants_all():
            n_vectors += 1
            continue
        opening = "Kept, though" if row["tensor"] in kept else "Skipped, because"
        by_reason.setdefault(f"{opening} {row['reason']}", []).append(row["tensor"])

    for reason, names in by_reason.items():
        note(f"{reason}: {_by_pattern(names)}")
    if n_vectors:
        note(f"Vectors and scalars, such as biases, are skipped ({n_vectors:,}). --all names them.")


def _by_glob(layouts: tuple[str, ...]) -> dict[str, str]:
    stated: dict[str, str] = {}
    for text in layouts:
        glob, _, kind = text.rpartition("=")
        if not glob or not kind:
            raise InputError(f'--layout takes GLOB=KIND, such as "*.w1=experts", not "{text}".')
        stated[glob] = f"{stated[glob]},{kind}" if glob in stated else kind
    return stated


def _by_pattern(names: list[str]) -> str:
    """Names that differ only in their block's number become one: h.*.ln.bias (12)."""
    alike: dict[str, list[str]] = {}
    for name in names:
        alike.setdefault(re.sub(r"(?<![^.])\d+(?![^.])", "*", name), []).append(name)
    return ", ".join(f"{key} ({len(x)})" if len(x) > 1 else x[0] for key, x in alike.items())
