"""One rank's share of a recording's analysis."""

import functools
import itertools
from collections.abc import Sequence

import torch

from ..analysis.pipeline import Pipeline
from ..analysis.pool import MAX_ENTRIES_AT_ONCE, AnalysisPool, Job
from ..analysis.rows import Result, Sample
from ..base.errors import describe
from ..plugin.analysis import Unavailable
from ..plugin.weights import GRADIENT, MatrixRef
from ..sources.captured import Captured
from ..sources.live import Snapshot
from ..sources.source import Measurement, measurements
from .recorder_defaults import work_of
from .team_weights import digest_of

# The job needs the memory, so however many cores there are, few large matrices are worked at once.
JOBS_AT_ONCE, FEW_ENTRIES = 2, 2**22


def divide(matrices: Sequence[MatrixRef], count: int) -> list[list[MatrixRef]]:
    """Into runs of about equal work. Neighbours stay together, since they may share a tensor."""
    works = list(map(work_of, matrices))
    shares, total = [list[MatrixRef]() for _ in range(count)], sum(works)
    for matrix, work, end in zip(matrices, works, itertools.accumulate(works), strict=True):
        shares[count * (2 * end - work) // (2 * total)].append(matrix)
    return shares


def names_of(matrices: Sequence[MatrixRef]) -> list[str]:
    return [name for matrix in matrices for name in matrix.captured_as]


class Share:
    """Keeps its matrices' copies for as long as a lag needs them, and analyses them."""

    def __init__(
        self, matrices: Sequence[MatrixRef], pipeline: Pipeline, gpus: Sequence[torch.device]
    ) -> None:
        self.matrices, self._pipeline, self._gpus = matrices, pipeline, gpus
        self.kept: dict[int, Snapshot] = {}

    def keep(self, step: int, copies: Snapshot) -> None:
        gradients = (matrix.published_as(GRADIENT) for matrix in self.matrices)
        own = (*names_of(self.matrices), *gradients)
        self.kept[step] = {name: copies[name] for name in own if name in copies}

    def digest(self, copies: Snapshot) -> int:
        return digest_of((name, copies[name]) for name in names_of(self.matrices))

    def analyse(self, step: int) -> tuple[list[Result], set[str]]:
        """Also gives the spectra that lack their earlier step."""
        kept, results = self.kept, list[Result]()
        source = Captured(range(step + 1), self.matrices, kept, lambda at, name: kept[at][name])
        found = list(measurements(source, self._pipeline, step))
        jobs = [Job(x.matrix.entries, functools.partial(_samples, x)) for x in found if x.earlier]
        largest = max((job.entries for job in jobs), default=0)
        room = min(max(JOBS_AT_ONCE * largest, FEW_ENTRIES), MAX_ENTRIES_AT_ONCE)
        with AnalysisPool(self._pipeline, lambda _, x: results.extend(x), self._gpus, room) as pool:
            pool.submit(step, jobs)
            pool.drain()
        return results, {label for each in found for label in each.missing}


def _samples(each: Measurement, device: torch.device) -> list[Sample]:
    """A failure, such as a lack of memory, costs only this matrix's rows at this step."""
    try:
        return each.samples(device)
    except Exception as error:
        place, failure = (each.step, each.matrix.name), Unavailable("error", describe(error))
        return [Sample(*place, label, each.columns(label), failure) for label in each.earlier]
