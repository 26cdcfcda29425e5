"""rg: how optimizers shape the spectra of weight matrices.

The public API is what this module exports, and the modules `kernels`, `optim`, `flows`,
`factors` and `testing`. Importing it loads neither torch nor numpy.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .analysis.contracts import Fit, Fitter, Metric, Null, Sink, Spectrum, Unavailable
from .configs import Lagged, check_floor
from .console import note, print_json, print_table, progress
from .errors import DamagedError, InputError, RgError, first_line, suggest
from .extras import require
from .hooks import API_VERSION, hookimpl
from .options import REQUIRED, Component, component, option
from .registry import installed
from .spec.structure import choose
from .training.contracts import (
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
    select,
)
from .training.step import Step

if TYPE_CHECKING:
    from .analysis.matrices import Matrix, Pair
    from .api.fit import fit
    from .api.inspect import inspect
    from .api.recorder import Recorder
    from .api.results import Run, open_run
    from .api.run import run

_HEAVY = {
    "Matrix": "analysis.matrices",
    "Pair": "analysis.matrices",
    "Recorder": "api.recorder",
    "Run": "api.results",
    "fit": "api.fit",
    "inspect": "api.inspect",
    "open_run": "api.results",
    "run": "api.run",
}

__all__ = [
    "API_VERSION",
    "REQUIRED",
    "Batch",
    "Chart",
    "Component",
    "DamagedError",
    "DataInfo",
    "Dataset",
    "Fit",
    "Fitter",
    "InputError",
    "Intervention",
    "Lagged",
    "Matrix",
    "MatrixInfo",
    "Metric",
    "Model",
    "Null",
    "Optimizer",
    "Pair",
    "Recorder",
    "Retraction",
    "RetractionError",
    "RgError",
    "Run",
    "Schedule",
    "Sink",
    "Spectrum",
    "Split",
    "Step",
    "Unavailable",
    "check_floor",
    "choose",
    "component",
    "first_line",
    "fit",
    "hookimpl",
    "inspect",
    "installed",
    "note",
    "open_run",
    "option",
    "print_json",
    "print_table",
    "progress",
    "require",
    "run",
    "select",
    "suggest",
]


def __getattr__(name: str) -> Any:
    if name not in _HEAVY:
        raise AttributeError(f"module 'rgcore' has no attribute {name!r}")
    return getattr(import_module(f".{_HEAVY[name]}", __name__), name)
