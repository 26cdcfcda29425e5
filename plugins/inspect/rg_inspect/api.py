"""Spectra, fits and nulls of weights from anywhere."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
from torch import Tensor, distributed, nn

from rgcore.analysis.pipeline import Pipeline
from rgcore.analysis.pool import CPU
from rgcore.base.console import note
from rgcore.base.errors import DamagedError, InputError
from rgcore.base.files import user_path
from rgcore.kernels.devices import gpu_of
from rgcore.kernels.isolation import default_settings
from rgcore.plugin.registry import Registry
from rgcore.plugin.weights import Checkpoint
from rgcore.spec.keywords import Trackers, analysis_spec
from rgcore.spec.sections import AnalysisSpec
from rgcore.spec.structure import Table, code_of, unstructure
from rgcore.store.folder import RunFolder
from rgcore.store.manifest import Launch, Manifest, digest
from rgcore.store.recipe import deciding
from rgcore.store.run import Run
from rgcore.writing.writer import RunWriter

from .checkpoints import CheckpointSeries
from .found import FoundMatrices, row_globs
from .inspection import Inspection
from .layouts import Layouts
from .modules import is_sharded
from .series import open_checkpoints

Inspected = nn.Module | Mapping[str, Any] | Tensor | str | os.PathLike[str]
SERIES_SPECTRA = ("weight-esd", "update-esd", "log-flow")


def inspect(
    *weights: Inspected | Sequence[Inspected],
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    resume: bool = False,
    seed: int = 1337,
    layouts: Mapping[str, str] | None = None,
    split: bool = False,
    trackers: Trackers = (),
    **analysis: Any,
) -> Run:
    """Analyse modules, state dicts, checkpoint files, folders or hub models, oldest first.

    Other keywords are those of [analysis]: `matrices`, `spectra`, `nulls`, `device` and so on.
    `out` keeps the tables and a report; without it, they last as long as the result does. If it
    holds this very inspection unfinished, that goes on, and takes in any later checkpoints; with
    `resume`, it may be finished too.
    `layouts` states what the tensors that match a glob are. `split` cuts fused weights into parts.
    `trackers` are sent each checkpoint's figures, and need `out`.
    Every rank must call this on sharded weights. All get the result, and rank 0 writes `out`.
    """
    if resume and (overwrite or out is None):
        raise InputError("--resume needs --out, and cannot go with --overwrite.")
    if trackers and out is None:
        raise InputError("--tracker needs --out, since a tracker keeps files in that folder.")
    registry = Registry.discover()
    reading = Layouts(registry, layouts, split)
    if is_sharded(weights) and distributed.get_rank() > 0:
        out, trackers = None, ()
    scratch = tempfile.TemporaryDirectory(prefix="rg-") if out is None else None
    run = RunFolder(scratch.name if scratch else out or ".")
    with default_settings():
        checkpoints = open_checkpoints(weights, registry)
        _check_inputs_stay(list(checkpoints.values()), run)
        is_series = len(checkpoints) > 1
        spec = analysis_spec(_with_defaults(analysis, is_series), seed, registry, trackers=trackers)
        found = reading.find(list(checkpoints.values()))
        spec = with_row_names(spec, found)
        pipeline = Pipeline(spec.analysis, spec.seed)
        writer = RunWriter(run, spec, pipeline, registry, home=gpu_of(weights))
        series = CheckpointSeries(list(checkpoints), found, spec.analysis.matrices)
        inspection = Inspection(series, writer.pipeline)
        launch = Launch.now(spec, registry, writer.gpus[0] if writer.gpus else CPU)
        manifest = Manifest.new("inspection", spec, inspection.matrices(), launch, window=1)
        manifest.sources = [reading.source(checkpoint) for checkpoint in series.checkpoints]
        settings = _settings_as_series(analysis, seed, registry)
        manifest.fingerprint = _fingerprint(series, manifest, settings, len(checkpoints))
        stored = None if overwrite else _earlier_inspection(run, series, manifest, settings)
        is_complete = stored is not None and stored.status == "complete"
        if stored and is_complete and resume and stored.fingerprint == manifest.fingerprint:
            note(f"{run.path} is already complete; there is nothing to resume.")
            return Run(run)
        advice = "Replace it with --overwrite, or choose another --out."
        if stored and stored.fingerprint != manifest.fingerprint:
            advice = f"Add the new checkpoints to it with --resume. {advice}"
        elif resume:
            advice = f"It is of other files or settings. {advice}"
        goes_on = stored is not None and (resume or not is_complete)
        with writer.claimed(None if overwrite or goes_on else advice):
            # A second checkpoint changes the default spectra, so then the first is done again.
            if stored and run.analyses(1) and run.analysis(1).record == writer.record:
                manifest.step = series.steps()[-1]
                manifest.seconds = stored.seconds
                writer.reopen(manifest, {})
            else:
                writer.begin(manifest, inspection.rehearse)
            inspection.write(writer)
            writer.manifest.step = series.steps()[-1]
            writer.finish("complete", report=not scratch)
    return Run(run, scratch)


def _with_defaults(analysis: Mapping[str, Any], is_series: bool) -> dict[str, Any]:
    metrics = ["weightwatcher"]
    if analysis.get("nulls", True):  # counting traps takes a shuffle, which costs as much as a null
        metrics.append("traps")
    defaults: dict[str, Any] = {"metrics": metrics}
    if is_series:
        metrics.append("overlap")
        defaults["spectra"] = SERIES_SPECTRA
    return defaults | dict(analysis)


def _settings_as_series(analysis: Mapping[str, Any], seed: int, registry: Registry) -> Table:
    """What decides the numbers. It stays the same when one checkpoint grows into a series."""
    chosen = analysis_spec(_with_defaults(analysis, is_series=True), seed, registry).analysis
    return {"keys": deciding(unstructure(chosen)), "code": code_of(chosen)}


def with_row_names(spec: AnalysisSpec, found: Sequence[FoundMatrices]) -> AnalysisSpec:
    if not all(each.matrices for each in found):  # which has a better message of its own
        return spec
    analysed = row_globs(found, spec.analysis.matrices, "matrices")
    captured = row_globs(found, spec.capture.matrices, "capture.matrices")
    return attrs.evolve(
        spec,
        analysis=attrs.evolve(spec.analysis, matrices=analysed),
        capture=attrs.evolve(spec.capture, matrices=captured),
    )


def _check_inputs_stay(checkpoints: Sequence[Checkpoint], run: RunFolder) -> None:
    own = {user_path(run.path / name) for name in run.ledger.names()}
    for file in (file for checkpoint in checkpoints for file in checkpoint.files):
        if user_path(file) in own:
            raise InputError(f"Writing to {run.path} would remove {file}. Choose another --out.")


def _fingerprint(
    series: CheckpointSeries, manifest: Manifest, settings: Mapping[str, Any], count: int
) -> str | None:
    """Of all that decides the rows of the first `count` checkpoints.

    Weights in memory have none: they may have changed.
    """
    if not all(checkpoint.files for checkpoint in series.checkpoints):
        return None
    parts: list[Any] = [manifest.launch.versions, manifest.spec["seed"], settings]
    each = list(zip(series.steps(), series.checkpoints, manifest.sources, strict=True))
    for step, checkpoint, source in each[:count]:
        files = [
            (str(user_path(file)), file.stat().st_size, file.stat().st_mtime_ns)
            for file in checkpoint.files
        ]
        parts.append([step, source, files, list(map(repr, series.matrices(step)))])
    return digest(parts)


def _earlier_inspection(
    run: RunFolder, series: CheckpointSeries, manifest: Manifest, settings: Mapping[str, Any]
) -> Manifest | None:
    """The folder's, if it is of this series, to which a job may have added checkpoints since."""
    if not (manifest.fingerprint and run.exists()):
        return None
    try:
        stored = run.manifest()
    except DamagedError:
        return None
    expected = _fingerprint(series, manifest, settings, len(stored.sources))
    return stored if stored.fingerprint == expected and stored.analysis == 1 else None
