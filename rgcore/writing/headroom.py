"""Analyses one step beside a job that is not rg's own, and that needs the machine's memory.

Few large matrices are worked on at once, however many cores there are. A matrix goes to the GPU
only if the job leaves room for it there. A failure costs the rows of one matrix, and no more.
"""

import functools
from collections.abc import Sequence

import attrs
import torch

from ..analysis.pipeline import Pipeline
from ..analysis.pool import JOBS_ON_A_GPU, MAX_ENTRIES_AT_ONCE, AnalysisPool, Job
from ..analysis.rows import Result, Sample
from ..base.errors import describe
from ..contracts.analysis import Unavailable
from ..kernels import devices
from ..sources.source import Measurement

LARGEST_AT_ONCE = 2  # how many matrices of the largest size the CPU works on together
FEW_ENTRIES = 2**22  # so many may always be worked on together
GPU_BYTES_PER_ENTRY = 48  # of a matrix under analysis: about six float64 arrays of its size


@attrs.frozen
class Analysed:
    """What has come of some matrices at one step."""

    results: list[Result] = attrs.Factory(list)
    missing: set[str] = attrs.Factory(set)  # the spectra that lack their earlier step
    off_gpu: list[str] = attrs.Factory(list)  # the matrices that the GPU had no room for


def analyse_within_headroom(
    measurements: Sequence[Measurement], pipeline: Pipeline, step: int, home: torch.device
) -> Analysed:
    """Run the measurements, and return their results in the same order."""
    missing: set[str] = set()
    for measurement in measurements:
        missing.update(measurement.missing)
    possible = [each for each in measurements if each.earlier]

    gpus = devices.analysis_gpus(pipeline.settings.device, home)
    if not gpus:
        return Analysed(_run(possible, pipeline, step, gpus=[]), missing)

    free_bytes = min(_free_memory(gpu) for gpu in gpus)
    max_entries = free_bytes // (JOBS_ON_A_GPU * GPU_BYTES_PER_ENTRY)
    fitting = [each for each in possible if each.matrix.entries <= max_entries]
    too_large = [each for each in possible if each.matrix.entries > max_entries]
    results = _run(fitting, pipeline, step, gpus) + _run(too_large, pipeline, step, gpus=[])

    order = {each.matrix.name: place for place, each in enumerate(possible)}
    results.sort(key=lambda result: order[result[0].matrix])
    return Analysed(results, missing, [each.matrix.name for each in too_large])


def _run(
    measurements: Sequence[Measurement], pipeline: Pipeline, step: int, gpus: Sequence[torch.device]
) -> list[Result]:
    jobs = [Job(each.matrix.entries, functools.partial(_samples, each)) for each in measurements]
    largest = max((job.entries for job in jobs), default=0)
    max_entries = min(max(LARGEST_AT_ONCE * largest, FEW_ENTRIES), MAX_ENTRIES_AT_ONCE)

    results: list[Result] = []
    with AnalysisPool(pipeline, lambda _, rows: results.extend(rows), gpus, max_entries) as pool:
        pool.submit(step, jobs)
        pool.drain()
    return results


def _free_memory(gpu: torch.device) -> int:
    """In bytes. Between two steps, what torch has cached for the job's activations is free too."""
    unclaimed, _ = torch.cuda.mem_get_info(gpu)
    return unclaimed + torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)


def _samples(measurement: Measurement, device: torch.device) -> list[Sample]:
    """The matrix's samples, which are all errors after a failure such as a lack of memory."""
    try:
        return measurement.samples(device)
    except Exception as error:
        failure = Unavailable("error", describe(error))
        name = measurement.matrix.name
        return [
            Sample(measurement.step, name, label, measurement.columns(label), failure)
            for label in measurement.earlier
        ]
