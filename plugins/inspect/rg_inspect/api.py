"""`rgcore.inspect`: the spectra, fits and nulls of weights from anywhere."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
from torch import Tensor, distributed, nn

from rgcore import InputError, Run, note
from rgcore.base.files import user_path
from rgcore.seams.specs import (
    AnalysisSpec,
    Registry,
    Table,
    Trackers,
    analysis_spec,
    code_of,
    unstructure,
)
from rgcore.seams.writer import Manifest, RunWriter, deciding, default_settings, gpu_of

from .alignment import aligned
from .found import FoundMatrices, row_globs
from .inspection import FILES, Inspection
from .layouts import Layouts
from .modules import is_sharded
from .probes import ProbeArgument, with_default_spectrum
from .resuming import Identity
from .series import open_checkpoints
from .series_source import CheckpointSeries

Inspected = nn.Module | Mapping[str, Any] | Tensor | str | os.PathLike[str]
QUICK_KEYS = ("matrices", "device")  # of [analysis]
SERIES_SPECTRA = ("weight-esd", "update-esd", "log-flow")


def inspect(
    *weights: Inspected | Sequence[Inspected],
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    resume: bool = False,
    quick: bool = False,
    seed: int = 1337,
    layouts: Mapping[str, str] | None = None,
    split: bool = False,
    trackers: Trackers = (),
    probe: ProbeArgument = None,
    **analysis: Any,
) -> Run:
    """Analyse modules, state dicts, checkpoint files, folders or hub models, oldest first.

    Other keywords are those of [analysis]: `matrices`, `spectra`, `nulls`, `device` and so on.
    `out` is a folder for the tables and the report. Without it, they are temporary.
    An interrupted inspection in `out` continues. `resume` adds new checkpoints to a finished one.
    `quick` gives no fits, only `run.health`, with each matrix's norms and tail excess.
    `layouts` states what the tensors that match a glob are. `split` cuts fused weights into parts.
    `trackers` are sent each checkpoint's figures, and need `out`.
    `probe()` returns one module's loss on a fixed batch, for spectra such as "hessian".
    Every rank must call this on sharded weights. All get the result, and rank 0 writes `out`.
    """
    if resume and (overwrite or out is None):
        raise InputError("--resume needs --out, and cannot go with --overwrite.")
    if trackers and out is None:
        raise InputError("--tracker needs --out, since a tracker keeps files in that folder.")
    if quick:
        analysis = _for_a_quick_look(analysis, trackers)
    registry = Registry.discover()
    reading = Layouts(registry, layouts, split)

    if is_sharded(weights) and distributed.get_rank() > 0:
        out = None
        trackers = ()
    scratch = None
    if out is None:
        scratch = tempfile.TemporaryDirectory(prefix="rg-")
        out = scratch.name

    with default_settings():
        # Find the matrices.
        checkpoints = open_checkpoints(weights, registry)
        keys = _with_defaults(analysis, is_series=len(checkpoints) > 1)
        spec = analysis_spec(keys, seed, registry, trackers=trackers)
        found = aligned(reading.find(list(checkpoints.values())))
        spec = with_row_names(spec, found)
        spec = with_default_spectrum(spec, probe, analysis, registry)
        series = CheckpointSeries(list(checkpoints), found, spec.analysis.matrices)

        # Check that they can be analysed, and describe the run.
        writer = RunWriter.at(out or ".", spec, registry, gpu_of(weights), FILES)
        _check_inputs_stay(series, writer)
        inspection = Inspection(series, writer, quick)
        series.attach_probe(weights[0] if len(weights) == 1 else None, probe, writer.pipeline)
        manifest = writer.new_manifest("inspection", inspection.matrices(), window=1)
        manifest.sources = [reading.source(checkpoint) for checkpoint in series.checkpoints]
        identity = Identity(series, manifest, _settings_as_series(analysis, seed, registry))
        manifest.fingerprint = identity.fingerprint()

        # Decide what becomes of a run that the folder holds already.
        earlier = None if overwrite else _earlier_launch(writer, identity)
        if resume and _is_all_done(earlier, manifest):
            note(f"{writer.run().path} is already complete; there is nothing to resume.")
            return writer.run()
        refusal = None if overwrite else _refusal(writer, earlier, manifest, resume)

        last_step = series.steps()[-1]
        with writer.claimed(refusal):
            # A second checkpoint changes the default spectra, so then the first is done again.
            if earlier and writer.can_add_to(earlier):
                manifest.step = last_step
                manifest.seconds = earlier.seconds
                writer.rewind(manifest, rows={})  # it keeps the fits; the logs are written again
            else:
                writer.begin(manifest, inspection.rehearse)
            inspection.write()
            manifest.step = last_step
            writer.finish("complete", report=scratch is None)
    return writer.run(scratch)


def with_row_names(spec: AnalysisSpec, found: Sequence[FoundMatrices]) -> AnalysisSpec:
    """The spec, with the rows spelled out that its globs choose through their tensors' names."""
    if not all(each.matrices for each in found):  # that is refused later, with a better message
        return spec
    analysed = row_globs(found, spec.analysis.matrices, "matrices")
    captured = row_globs(found, spec.capture.matrices, "capture.matrices")
    return attrs.evolve(
        spec,
        analysis=attrs.evolve(spec.analysis, matrices=analysed),
        capture=attrs.evolve(spec.capture, matrices=captured),
    )


def _for_a_quick_look(analysis: Mapping[str, Any], trackers: Trackers) -> dict[str, Any]:
    """The user's [analysis] keys, with no spectrum. A key that only fits would use is refused."""
    unused = [key for key in analysis if key not in QUICK_KEYS]
    if analysis.get("nulls") in ([], ()):  # it asks for no more than a quick look does
        unused.remove("nulls")
    if trackers:
        unused.append("trackers")
    if unused:
        raise InputError(
            f"--quick computes no spectra or fits, so it has no use for {', '.join(unused)}. "
            "Leave one or the other out."
        )
    return {**analysis, "spectra": [], "nulls": [], "metrics": []}


def _with_defaults(analysis: Mapping[str, Any], is_series: bool) -> dict[str, Any]:
    """The user's [analysis] keys, over those in which an inspection differs from a spec."""
    metrics = ["weightwatcher"]
    defaults: dict[str, Any] = {"metrics": metrics}
    if analysis.get("nulls", True):  # counting traps takes a shuffle, which costs as much as a null
        metrics.append("traps")
    if is_series:
        metrics += ["overlap", "change"]
        defaults["spectra"] = SERIES_SPECTRA
    return defaults | dict(analysis)


def _settings_as_series(analysis: Mapping[str, Any], seed: int, registry: Registry) -> Table:
    """What decides the numbers. It stays the same when one checkpoint grows into a series."""
    keys = _with_defaults(analysis, is_series=True)
    chosen = analysis_spec(keys, seed, registry).analysis
    return {"keys": deciding(unstructure(chosen)), "code": code_of(chosen)}


def _check_inputs_stay(series: CheckpointSeries, writer: RunWriter) -> None:
    """Refuse to replace a run whose weights are the very ones being inspected."""
    replaced = writer.own_files()
    for checkpoint in series.checkpoints:
        for file in checkpoint.files:
            if user_path(file) in replaced:
                out = writer.run().path
                raise InputError(f"Writing to {out} would remove {file}. Choose another --out.")


def _earlier_launch(writer: RunWriter, identity: Identity) -> Manifest | None:
    """The manifest in the writer's folder, if it is of this inspection."""
    if identity.manifest.fingerprint is None:
        return None
    stored = writer.stored_manifest()
    if stored is not None and identity.continues(stored):
        return stored
    return None


def _is_all_done(earlier: Manifest | None, manifest: Manifest) -> bool:
    if earlier is None:
        return False
    return earlier.status == "complete" and earlier.fingerprint == manifest.fingerprint


def _refusal(
    writer: RunWriter, earlier: Manifest | None, manifest: Manifest, resume: bool
) -> str | None:
    """What to advise if the folder holds a run. None if that run is to go on."""
    stored = writer.stored_manifest()
    if stored is not None and stored.kind != "inspection":
        # An inspection can be made again from its checkpoints, and a job's weights cannot.
        return "It is a training job's, and --overwrite would delete it. Choose another --out."
    advice = "Replace it with --overwrite, or choose another --out."
    if earlier is None:
        return f"It is of other files or settings. {advice}" if resume else advice
    if resume or earlier.status != "complete":
        return None
    if earlier.fingerprint != manifest.fingerprint:
        return f"Add the new checkpoints to it with --resume. {advice}"
    return advice
