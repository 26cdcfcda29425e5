"""One rank's share of a recording's analysis."""

import functools
import itertools
from collections.abc import Sequence

import attrs
import torch

from rgcore.analysis.pipeline import Pipeline
from rgcore.analysis.pool import JOBS_ON_A_GPU, MAX_ENTRIES_AT_ONCE, AnalysisPool, Job
from rgcore.analysis.rows import Result, Sample
from rgcore.base.errors import describe
from rgcore.kernels import devices
from rgcore.plugin.analysis import Unavailable
from rgcore.plugin.weights import GRADIENT, MatrixRef
from rgcore.sources.captured import Captured
from rgcore.sources.live import Snapshot
from rgcore.sources.source import Measurement, measurements

from .fingerprints import Fingerprint
from .recorder_defaults import work_of

# The job needs the memory, so however many cores there are, few large matrices are worked at once.
JOBS_AT_ONCE = 2
FEW_ENTRIES = 2**22
GPU_BYTES_PER_ENTRY = 48  # of a matrix under analysis: about six float64 arrays of its size


def divide(matrices: Sequence[MatrixRef], count: int) -> list[list[MatrixRef]]:
    """Into runs of about equal work. Neighbours stay together, since they may share a tensor."""
    works = list(map(work_of, matrices))
    shares, total = [list[MatrixRef]() for _ in range(count)], sum(works)
    for matrix, work, end in zip(matrices, works, itertools.accumulate(works), strict=True):
        shares[count * (2 * end - work) // (2 * total)].append(matrix)
    return shares


def names_of(matrices: Sequence[MatrixRef]) -> list[str]:
    return [name for matrix in matrices for name in matrix.captured_as]


@attrs.frozen
class Analysed:
    """What has come of a share at one step."""

    results: list[Result] = attrs.Factory(list)
    missing: set[str] = attrs.Factory(set)  # the spectra that lack their earlier step
    off_gpu: list[str] = attrs.Factory(list)  # the matrices that the GPU had no room for


class Share:
    """Keeps its matrices' copies for as long as a lag needs them, and analyses them."""

    def __init__(
        self, matrices: Sequence[MatrixRef], pipeline: Pipeline, tensors_on_all_ranks: int
    ) -> None:
        self.matrices = matrices
        self.kept: dict[int, Snapshot] = {}
        self._pipeline = pipeline
        self._tensors_on_all_ranks = tensors_on_all_ranks

    def keep(self, step: int, copies: Snapshot) -> None:
        gradients = (matrix.published_as(GRADIENT) for matrix in self.matrices)
        own = (*names_of(self.matrices), *gradients)
        self.kept[step] = {name: copies[name] for name in own if name in copies}

    def fingerprint(self, copies: Snapshot) -> Fingerprint:
        own = {name: copies[name] for name in names_of(self.matrices)}
        return Fingerprint.of(own, self._tensors_on_all_ranks)

    def analyse(self, step: int, home: torch.device) -> Analysed:
        """`home` is the device that the model is on now."""
        kept = self.kept
        source = Captured(range(step + 1), self.matrices, kept, lambda at, name: kept[at][name])
        found = list(measurements(source, self._pipeline, step))
        missing = {label for each in found for label in each.missing}
        due = [each for each in found if each.earlier]

        gpus = devices.analysis_gpus(self._pipeline.settings.device, home)
        if not gpus:
            return Analysed(self._run(step, due, []), missing)
        largest = min(map(_free_memory, gpus)) // (JOBS_ON_A_GPU * GPU_BYTES_PER_ENTRY)
        fitting = [each for each in due if each.matrix.entries <= largest]
        too_large = [each for each in due if each.matrix.entries > largest]
        results = self._run(step, fitting, gpus) + self._run(step, too_large, [])
        order = {each.matrix.name: place for place, each in enumerate(due)}
        results.sort(key=lambda result: order[result[0].matrix])
        return Analysed(results, missing, [each.matrix.name for each in too_large])

    def _run(
        self, step: int, due: Sequence[Measurement], gpus: Sequence[torch.device]
    ) -> list[Result]:
        results: list[Result] = []
        jobs = [Job(each.matrix.entries, functools.partial(_samples, each)) for each in due]
        largest = max((job.entries for job in jobs), default=0)
        room = min(max(JOBS_AT_ONCE * largest, FEW_ENTRIES), MAX_ENTRIES_AT_ONCE)
        with AnalysisPool(self._pipeline, lambda _, rows: results.extend(rows), gpus, room) as pool:
            pool.submit(step, jobs)
            pool.drain()
        return results


def _free_memory(gpu: torch.device) -> int:
    """In bytes. Between two steps, what torch has cached for the job's activations is free too."""
    unclaimed, _ = torch.cuda.mem_get_info(gpu)
    return unclaimed + torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)


def _samples(each: Measurement, device: torch.device) -> list[Sample]:
    """A failure, such as a lack of memory, costs only this matrix's rows at this step."""
    try:
        return each.samples(device)
    except Exception as error:
        place, failure = (each.step, each.matrix.name), Unavailable("error", describe(error))
        return [Sample(*place, label, each.columns(label), failure) for label in each.earlier]
