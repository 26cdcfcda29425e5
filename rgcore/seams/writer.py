"""What an application may use to write a run.

    writer = RunWriter.at(out, spec, registry)
    manifest = writer.new_manifest("inspection", matrices)
    with writer.claimed():
        writer.begin(manifest, rehearse)     # or writer.rewind(manifest, rows), to go on
        writer.analyse(source)               # or writer.observe(observer, step), for live weights
        writer.log.add("metrics", row)
        writer.finish("complete")
    return writer.run()

These names are for rg's own applications, and may change in any release.
"""

from ..analysis.pipeline import Pipeline
from ..analysis.probed import ProbeError, model_spectra, probed_samples
from ..analysis.rows import Sample
from ..contracts.weights import GRADIENT, Index
from ..kernels.devices import gpu_of
from ..kernels.isolation import default_settings
from ..kernels.matrices import too_large
from ..kernels.tail_windows import tail_excess
from ..kernels.threads import worker_pool
from ..sources.source import WeightSource
from ..store.captures import open_sink
from ..store.folder import RunFolder
from ..store.manifest import Manifest, digest
from ..store.recipe import deciding, differences
from ..training.probing.optimizers import OptimizerView
from ..training.probing.probe import LossFunction, ProbeSubject
from ..writing.capture_plan import LARGE_CAPTURE, CapturePlan, tensor_names
from ..writing.headroom import Analysed
from ..writing.observer import Observer, Snapshot
from ..writing.replay import replace_analysis
from ..writing.source_analysis import UNFINISHED_FILES
from ..writing.writer import RunWriter, status_after

__all__ = [  # noqa: RUF022 - grouped by job
    # The writer
    "RunWriter",
    "Manifest",
    "UNFINISHED_FILES",
    "status_after",
    "default_settings",
    # Telling whether an earlier run is the same one
    "deciding",
    "differences",
    "digest",
    # Going on with it, or copying it
    "RunFolder",
    "open_sink",
    "replace_analysis",
    # Live weights
    "Observer",
    "Snapshot",
    "Analysed",
    "CapturePlan",
    "LARGE_CAPTURE",
    "tensor_names",
    # Spectra that need the model
    "LossFunction",
    "OptimizerView",
    "Pipeline",
    "ProbeError",
    "ProbeSubject",
    "Sample",
    "model_spectra",
    "probed_samples",
    # The weights that it is given
    "WeightSource",
    "GRADIENT",
    "Index",
    "gpu_of",
    "too_large",
    # Measuring them without the pipeline
    "tail_excess",
    "worker_pool",
]
