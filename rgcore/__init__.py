"""rg: how optimizers shape the spectra of weight matrices.

The public API is what this module exports, and the modules `kernels`, `optim`, `flows`,
`factors` and `testing`. Importing it loads neither torch nor numpy.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import applications
from .base.console import note, print_json, print_table, progress
from .base.errors import DamagedError, InputError, RgError, first_line, is_out_of_memory, suggest
from .base.extras import require
from .base.files import safe_name, sync_folder, write_bytes
from .base.globs import select
from .base.journal import Journal
from .base.memory import check_memory
from .plugin.analysis import (
    Column,
    Fit,
    Fitter,
    LawFitter,
    Metric,
    Null,
    SampledFit,
    Sink,
    Spectrum,
    Unavailable,
)
from .plugin.hooks import API_VERSION, hookimpl
from .plugin.kinds import Kind
from .plugin.options import REQUIRED, Component, Lagged, check_floor, component, option
from .plugin.registry import installed
from .plugin.trackers import Tracker
from .plugin.training import (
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
    Schedule,
    Split,
)
from .plugin.weights import (
    Checkpoint,
    Factors,
    MatrixRef,
    StoredTensor,
    Tensors,
    View,
    Weights,
    Whole,
    dtype_name,
)
from .spec.structure import choose
from .training.step import Step

if TYPE_CHECKING:
    from .analysis.fit_array import fit
    from .analysis.rows import FitRow
    from .applications import (
        Executor,
        Inventory,
        JobIds,
        Layout,
        Reader,
        Recorder,
        Skipped,
        Slice,
        SweepInfo,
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
    "JobIds",
    "Journal",
    "Kind",
    "Lagged",
    "LawFitter",
    "Layout",
    "Matrix",
    "MatrixInfo",
    "MatrixRef",
    "Metric",
    "Model",
    "Null",
    "Optimizer",
    "Pair",
    "Reader",
    "Recorder",
    "Retraction",
    "RetractionError",
    "RgError",
    "Run",
    "SampledFit",
    "Schedule",
    "Sink",
    "Skipped",
    "Slice",
    "Spectrum",
    "SpectrumValues",
    "Split",
    "Step",
    "StoredTensor",
    "SweepInfo",
    "Task",
    "Tensors",
    "Tracker",
    "Unavailable",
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
