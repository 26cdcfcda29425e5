"""Decides what a request to run comes to. A refusal needs no torch, so it is quick."""

from pathlib import Path
from typing import Any

import attrs

from ..console import note
from ..errors import InputError
from ..folder.run_folder import PATIENCE, RunFolder
from ..registry import Registry
from ..spec.sections import Spec
from ..spec.structure import unstructure
from .resume import check_recipe, has_ended


def start(
    spec: Spec,
    out: Path,
    registry: Registry,
    *,
    resume: bool = False,
    overwrite: bool = False,
    allow_large: bool = False,
) -> list[dict[str, Any]]:
    """Train, resume, or find that there is nothing to do. Returns the summary."""
    if resume and overwrite:
        raise InputError("Choose one of --resume and --overwrite.")
    run, spec = RunFolder(out), attrs.evolve(spec, sweep=None)
    advice = "Continue it with --resume, replace it with --overwrite, or choose another --out."
    refusal = None if resume or overwrite else advice
    if run.is_live(PATIENCE):
        raise InputError(f"Another process is writing to {out}.")
    run.check_claim(refusal)
    if resume and run.exists():
        manifest = run.manifest()
        check_recipe(run, manifest, spec)
        if has_ended(manifest, spec):
            return _revisit(run, spec)

    from .launch import launch

    return launch(spec, run, registry, refusal=refusal, resume=resume, allow_large=allow_large)


def _revisit(run: RunFolder, spec: Spec) -> list[dict[str, Any]]:
    manifest = run.manifest()
    if unstructure(spec.analysis) != manifest["spec"]["analysis"]:
        from ..analysis.again import analyze_run

        return analyze_run(run, spec.for_analysis())

    from ..folder.publish import final_summary

    note(f"{run.path} has already ended as {manifest['status']}; there is nothing to resume.")
    return final_summary(run)
