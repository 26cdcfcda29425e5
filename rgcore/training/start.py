"""Decides what a request to run comes to: training, resuming, another analysis, or nothing."""

import os
from typing import Any

import attrs

from ..base.console import note
from ..base.errors import InputError
from ..plugin.registry import Registry
from ..spec.draft import Draft
from ..spec.sections import AnalysisSpec, Spec
from ..spec.structure import code_of, unstructure
from ..store.folder import RunFolder
from .resume import check_identity, continuation, data_record, has_ended, wanted_analysis


def start(
    spec: Spec,
    out: str | os.PathLike[str],
    registry: Registry,
    *,
    resume: bool = False,
    overwrite: bool = False,
    allow_large: bool = False,
    allow_changed_code: bool = False,
) -> list[dict[str, Any]]:
    """Train, resume, or find that there is nothing to do. Returns the summary."""
    if resume and overwrite:
        raise InputError("Choose one of --resume and --overwrite.")
    run, spec = RunFolder(out), attrs.evolve(spec, sweep=None)
    advice = "Continue it with --resume, replace it with --overwrite, or choose another --out."
    refusal = None if resume or overwrite else advice
    run.check_claim(refusal)
    if resume and run.exists():
        spec = continuation(run, run.manifest(), spec, allow_changed_code)

    # Only now, so that a refusal is quick.
    from ..kernels.isolation import default_settings, own_generators
    from .launch import launch

    with default_settings(), own_generators():
        if resume and run.exists() and has_ended(run.manifest(), spec):
            return _revisit(run, spec, registry)
        choices = {"resume": resume, "allow_large": allow_large}
        return launch(spec, run, registry, refusal, allow_changed_code, **choices)


def pending_analysis(run: RunFolder, spec: Spec, registry: Registry) -> AnalysisSpec | None:
    """For an ended run: the analysis that this spec asks for, unless it is there already."""
    manifest = run.manifest()
    table = wanted_analysis(manifest, spec)
    wanted = Draft(unstructure(spec.for_analysis()) | {"analysis": table}, str(run.path))
    checked = wanted.check(AnalysisSpec, registry)
    made_by = run.analysis(manifest["analysis"]).code
    edited = any(
        made_by.get(name, code) != code for name, code in code_of(checked.analysis).items()
    )
    return checked if edited or table != manifest["spec"]["analysis"] else None


def _revisit(run: RunFolder, spec: Spec, registry: Registry) -> list[dict[str, Any]]:
    from ..writing.publish import final_summary
    from ..writing.replay import analyze_run

    manifest, asked = run.manifest(), unstructure(spec.analysis)
    check_identity(run, manifest, "data", data_record(spec, spec.data.build()))
    if pending := pending_analysis(run, spec, registry):
        return analyze_run(run, pending, launch_analysis=asked)
    note(f"{run.path} has already ended as {manifest['status']}; there is nothing to resume.")
    if asked != manifest["spec"]["analysis"]:
        note("It keeps the analysis that rg analyze gave it. Use rg analyze to change that.")
    return final_summary(run)
