"""rg: how optimizers shape the spectra of weight matrices.

The public API is what this module exports, and the modules `kernels`, `optim`, `flows`,
`factors` and `testing`. Importing it loads neither torch nor numpy.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import (
    applications,
    hookspecs,  # noqa: F401 - it declares the hooks to the registry
)
from .base.console import note, print_json, print_table, progress
from .base.errors import DamagedError, InputError, RgError, first_line, is_out_of_memory, suggest
from .base.extras import require
from .base.files import safe_name, sync_folder, write_bytes
from .base.globs import select
from .base.journal import Journal
from .base.memory import check_memory
from .contracts.analysis import (
    Column,
    Fit,
    Fitter,
    Lag,
    LawFitter,
    Metric,
    Null,
    SampledFit,
    Sink,
    Spectrum,
    Status,
    Subject,
    Unavailable,
)
from .contracts.probes import WHOLE_MODEL, ModelSpectrum, Probe, ProbePart, Values
from .contracts.step import Step
from .contracts.trackers import Tracker
from .contracts.training import (
    Batch,
    Chart,
    DataInfo,
    Dataset,
    Intervention,
    MatrixInfo,
    Model,
    Optimizer,
    Retraction,
    RetractionError,
    Role,
    Schedule,
    Split,
)
from .contracts.weights import (
    Factors,
    MatrixRef,
    StoredTensor,
    Tensors,
    View,
    Weights,
    Whole,
    dtype_name,
)
from .plugin.hooks import API_VERSION, hookimpl
from .plugin.kinds import Kind
from .plugin.options import REQUIRED, Component, Lagged, check_floor, component, option
from .plugin.registry import installed
from .spec.structure import choose

if TYPE_CHECKING:
    from .analysis.fit_array import fit
    from .analysis.rows import FitRow
    from .applications import (
        Alert,
        Checkpoint,
        Executor,
        Inventory,
        JobHealth,
        JobIds,
        LayerHealth,
        Layout,
        Reader,
        Reading,
        Recorder,
        Rule,
        Skipped,
        Slice,
        SweepInfo,
        Symptom,
        Task,
        figure,
        inspect,
    )
    from .kernels.matrices import Matrix, Pair
    from .store.run import Run, SpectrumValues, open_run
    from .training.start import run

# Where each name is that is imported only when it is first used.
_LAZY = {
    "FitRow": "rgcore.analysis.rows",
    "Matrix": "rgcore.kernels.matrices",
    "Pair": "rgcore.kernels.matrices",
    "Run": "rgcore.store.run",
    "SpectrumValues": "rgcore.store.run",
    "fit": "rgcore.analysis.fit_array",
    "open_run": "rgcore.store.run",
    "run": "rgcore.training.start",
    **applications.HOMES,
}

__all__ = [
    "API_VERSION",
    "REQUIRED",
    "WHOLE_MODEL",
    "Alert",
    "Batch",
    "Chart",
    "Checkpoint",
    "Column",
    "Component",
    "DamagedError",
    "DataInfo",
    "Dataset",
    "Executor",
    "Factors",
    "Fit",
    "FitRow",
    "Fitter",
    "InputError",
    "Intervention",
    "Inventory",
    "JobHealth",
    "JobIds",
    "Journal",
    "Kind",
    "Lag",
    "Lagged",
    "LawFitter",
    "LayerHealth",
    "Layout",
    "Matrix",
    "MatrixInfo",
    "MatrixRef",
    "Metric",
    "Model",
    "ModelSpectrum",
    "Null",
    "Optimizer",
    "Pair",
    "Probe",
    "ProbePart",
    "Reader",
    "Reading",
    "Recorder",
    "Retraction",
    "RetractionError",
    "RgError",
    "Role",
    "Rule",
    "Run",
    "SampledFit",
    "Schedule",
    "Sink",
    "Skipped",
    "Slice",
    "Spectrum",
    "SpectrumValues",
    "Split",
    "Status",
    "Step",
    "StoredTensor",
    "Subject",
    "SweepInfo",
    "Symptom",
    "Task",
    "Tensors",
    "Tracker",
    "Unavailable",
    "Values",
    "View",
    "Weights",
    "Whole",
    "check_floor",
    "check_memory",
    "choose",
    "component",
    "dtype_name",
    "figure",
    "first_line",
    "fit",
    "hookimpl",
    "inspect",
    "installed",
    "is_out_of_memory",
    "note",
    "open_run",
    "option",
    "print_json",
    "print_table",
    "progress",
    "require",
    "run",
    "safe_name",
    "select",
    "suggest",
    "sync_folder",
    "write_bytes",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'rgcore' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
