"""Which tensors are stored when, and whether that serves the analysis and fits the disk."""

import itertools
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

import attrs
import torch

from ..analysis.limits import analysed_matrices
from ..analysis.pipeline import Pipeline
from ..analysis.sampling import Sampling
from ..base.errors import InputError
from ..base.globs import select
from ..base.memory import in_binary_units
from ..plugin.weights import MatrixRef
from ..sources.source import earlier_steps
from ..spec.sections import Capture

LARGE_CAPTURE = 8 * 2**30
FILE_OVERHEAD = 4096
SAMPLES_CHECKED = 10_000  # against capture.every, where the end is not known


@attrs.frozen
class CapturePlan:
    """Which of a live model's matrices are copied at each step, to store or to analyse."""

    settings: Capture
    sampling: Sampling
    captured: list[MatrixRef]
    analysed: list[MatrixRef]
    published: frozenset[str]  # the tensors beside the weights that the analysis reads

    @classmethod
    def of(
        cls,
        settings: Capture,
        pipeline: Pipeline,
        sampling: Sampling,
        matrices: Mapping[str, MatrixRef],
        *,
        runs_here: bool = True,
    ) -> "CapturePlan":
        analysed = analysed_matrices(pipeline, matrices, runs_here=runs_here)
        names = select(matrices, settings.matrices, "capture.matrices") if settings.sink else []
        captured = [matrices[name] for name in names]
        plan = cls(settings, sampling, captured, analysed, frozenset(pipeline.published.values()))
        if settings.sink:
            plan._check_needs()
        return plan

    @property
    def dtype(self) -> torch.dtype | None:
        """What the analysis sees too, so that a later one of the captures agrees with it."""
        return getattr(torch, self.settings.dtype) if self.settings.sink else None

    def stores(self, step: int) -> bool:
        every = self.settings.every
        on_cadence = step in (0, self.sampling.last) or (every != "analysis" and step % every == 0)
        return bool(self.captured) and (on_cadence or self.sampling.needs(step))

    def count(self, last: int) -> int:
        """How many steps a run of that length stores."""
        if not self.captured:
            return 0
        every, sampling = self.settings.every, self.sampling
        lags = {lag for lag in sampling.lags.values() if isinstance(lag, int)} | {0}
        needed = {step - lag for step in sampling.steps(last + max(lags)) for lag in lags}
        steps = {step for step in needed if 0 <= step <= last} | {0, last}
        if every == "analysis":
            return len(steps)
        return last // every + 1 + sum(step % every != 0 for step in steps)

    def estimate(self, last: int, sizes: Mapping[str, int]) -> int:
        """Bytes on disk; `sizes` has the number of entries of each tensor."""
        if self.dtype is None:
            return 0
        tensors = {name for matrix in self.captured for name in matrix.captured_as}
        width = self.dtype.itemsize
        total = self.count(last) * sum(sizes[name] * width + FILE_OVERHEAD for name in tensors)
        if self.published:  # each is taken to be of its matrix's size
            dense = sum(
                m.entries * width + FILE_OVERHEAD for m in self.analysed if not m.is_factored
            )
            total += len(self.published) * dense * (self.sampling.cadence.count(last) + 1)
        return total

    def _check_needs(self) -> None:
        if not self.sampling.lags:
            return
        captured = {matrix.name for matrix in self.captured}
        for matrix in self.analysed:
            if matrix.name not in captured:
                raise InputError(f"{matrix.name} is analysed, so capture.matrices must include it.")
        every = self.settings.every
        if every == "analysis" or every == 1:
            return
        last = self.sampling.last
        limit = None if last else SAMPLES_CHECKED
        for step in itertools.islice(self.sampling.cadence.steps(last or sys.maxsize), limit):
            for label, earlier in earlier_steps(range(step + 1), step, self.sampling.lags).items():
                if missing := [at for at in (step, earlier) if at and at % every]:
                    raise InputError(
                        f"{label} at step {step} needs the weights of step {missing[0]}, which "
                        f'capture.every = {every} does not store. Set capture.every = "analysis" '
                        'to store what it needs, or capture.use = "none" to store nothing.'
                    )


def check_storage(size: int, folder: Path, *, allow_large: bool, reclaimed: int = 0) -> None:
    advice = 'Store less with capture.every = "analysis", or nothing with capture.use = "none"'
    existing = next(
        path for path in (folder.absolute(), *folder.absolute().parents) if path.exists()
    )
    free = shutil.disk_usage(existing).free + reclaimed
    if size > free:
        raise InputError(
            f"The captures would take {in_binary_units(size)}, and the disk of {folder} has "
            f"{in_binary_units(free)} free. {advice}."
        )
    if size > LARGE_CAPTURE and not allow_large:
        raise InputError(
            f"The captures would take {in_binary_units(size)}, which is over 8 GiB. {advice}, "
            "or pass --allow-large-capture."
        )
