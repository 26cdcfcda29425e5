"""Spectra, fits and nulls of weights from anywhere."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from ..base.errors import InputError
from ..base.files import user_path
from ..kernels.isolation import default_settings
from ..plugin.registry import Registry
from ..sources.formats import memory_entries
from ..sources.layouts import Checkpoint
from ..sources.series import find_sources
from ..spec.keywords import analysis_spec
from ..store.folder import RunFolder
from ..store.run import Run
from .inspection import Inspection
from .publish import publish

Weights = nn.Module | Mapping[str, Any] | Tensor | str | os.PathLike[str]
SERIES_SPECTRA = ("weight-esd", "update-esd", "log-flow")


def inspect(
    *weights: Weights,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    seed: int = 1337,
    **analysis: Any,
) -> Run:
    """Analyse modules, state dicts, checkpoint files, folders or hub models, oldest first.

    Other keywords are those of [analysis]: `matrices`, `spectra`, `nulls`, `fitter` and so on.
    `out` keeps the tables and a report; without it, they last as long as the result does.
    """
    registry = Registry.discover()
    scratch = tempfile.TemporaryDirectory(prefix="rg-") if out is None else None
    run = RunFolder(scratch.name if scratch else out or ".")
    with default_settings():
        checkpoints = _checkpoints(weights, run)
        defaults: dict[str, Any] = {"spectra": SERIES_SPECTRA} if len(checkpoints) > 1 else {}
        if "nulls" in analysis and not analysis["nulls"]:
            defaults["metrics"] = ("weightwatcher",)  # counting traps takes a shuffle too
        inspection = Inspection(checkpoints, analysis_spec(defaults | analysis, seed, registry))
        advice = "Replace it with --overwrite, or choose another --out."
        with run.claimed(None if overwrite else advice):
            if run.exists():
                inspection.rehearse()
            inspection.write(run, registry)
            if not scratch:
                publish(run, status="complete")
            run.write_manifest(run.manifest() | {"status": "complete"})
    return Run(run, scratch)


def _checkpoints(weights: Sequence[Weights], out: RunFolder) -> list[Checkpoint]:
    if not weights:
        raise InputError("inspect needs a module, a state dict, a path or a model id.")
    paths = [os.fspath(each) for each in weights if isinstance(each, str | os.PathLike)]
    if len(paths) == len(weights):
        sources = find_sources(paths)
        own = {user_path(out.path / name) for name in out.ledger.names()}
        for file in (file for source in sources for file in source.files):
            if user_path(file) in own:
                raise InputError(
                    f"Writing to {out.path} would remove {file}. Choose another --out."
                )
        return [source.open() for source in sources]
    checkpoints = []
    for index, each in enumerate(weights):
        if isinstance(each, str | os.PathLike):
            checkpoints += _checkpoints([each], out)
        else:
            label = type(each).__name__ + (f" {index}" if weights[1:] else "")
            state = each.state_dict() if isinstance(each, nn.Module) else each
            checkpoints.append(Checkpoint(label, memory_entries(state)))
    return checkpoints
