"""Spectra, fits and nulls of weights from anywhere."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
from torch import Tensor, distributed, nn

from ..analysis.pipeline import Pipeline
from ..analysis.pool import CPU
from ..base.console import note
from ..base.errors import DamagedError, InputError
from ..base.files import user_path
from ..kernels.isolation import default_settings
from ..plugin.registry import Registry
from ..plugin.weights import Checkpoint
from ..sources.checkpoints import CheckpointSeries
from ..sources.found import FoundMatrices, row_globs
from ..sources.layouts import Layouts
from ..sources.modules import is_sharded
from ..sources.series import open_checkpoints
from ..spec.keywords import Trackers, analysis_spec
from ..spec.sections import AnalysisSpec
from ..store.folder import RunFolder
from ..store.manifest import Launch, Manifest, digest
from ..store.run import Run
from .inspection import Inspection
from .writer import RunWriter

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
    holds this very inspection unfinished, that goes on; with `resume`, it may be finished too.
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
        defaults = _defaults(len(checkpoints) > 1, bool(analysis.get("nulls", True)))
        spec = analysis_spec(defaults | analysis, seed, registry, trackers=trackers)
        found = reading.find(list(checkpoints.values()))
        spec = with_row_names(spec, found)
        writer = RunWriter(run, spec, Pipeline(spec.analysis, spec.seed))
        series = CheckpointSeries(list(checkpoints), found, spec.analysis.matrices)
        inspection = Inspection(series, writer.pipeline)
        launch = Launch.now(spec, registry, writer.gpus[0] if writer.gpus else CPU)
        manifest = Manifest.new("inspection", spec, inspection.matrices(), launch, window=1)
        manifest.sources = [reading.source(checkpoint) for checkpoint in series.checkpoints]
        manifest.fingerprint = _fingerprint(series, manifest, writer)
        stored = None if overwrite else _same_inspection(run, manifest)
        if stored and stored.status == "complete" and resume:
            note(f"{run.path} is already complete; there is nothing to resume.")
            return Run(run)
        goes_on = stored is not None and stored.status != "complete"
        advice = "It is of other files or settings. " * resume
        advice += "Replace it with --overwrite, or choose another --out."
        with writer.claimed(None if overwrite or goes_on else advice):
            if stored and run.analyses(1):
                writer.reopen(attrs.evolve(stored, step=series.steps()[-1], spec=manifest.spec), {})
            else:
                writer.begin(manifest, inspection.rehearse)
            inspection.write(writer)
            writer.manifest.step = series.steps()[-1]
            writer.finish("complete", report=not scratch)
    return Run(run, scratch)


def _defaults(is_series: bool, has_nulls: bool) -> dict[str, Any]:
    # Counting traps takes a shuffle, which costs as much as a null.
    metrics = ["weightwatcher", *["traps"] * has_nulls, *["overlap"] * is_series]
    return {"metrics": metrics} | ({"spectra": SERIES_SPECTRA} if is_series else {})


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


def _fingerprint(series: CheckpointSeries, manifest: Manifest, writer: RunWriter) -> str | None:
    """Of all that decides the rows. Weights in memory have none: they may have changed."""
    if not all(checkpoint.files for checkpoint in series.checkpoints):
        return None
    files = [
        (str(user_path(file)), file.stat().st_size, file.stat().st_mtime_ns)
        for checkpoint in series.checkpoints
        for file in checkpoint.files
    ]
    record, views = manifest.to_record(), [repr(matrix.view) for matrix in manifest.matrices]
    about = [record[key] for key in ("matrices", "sources", "versions")]
    return digest([files, about, views, manifest.spec["seed"], attrs.asdict(writer.record)])


def _same_inspection(run: RunFolder, manifest: Manifest) -> Manifest | None:
    try:
        stored = run.manifest() if manifest.fingerprint and run.exists() else None
    except DamagedError:
        return None
    same = stored and (stored.fingerprint, stored.analysis) == (manifest.fingerprint, 1)
    return stored if same else None
