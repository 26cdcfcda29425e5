"""Which tensors are stored at which steps, and whether that serves the analysis and fits the disk.

A *capture* is the stored copy of one step's weights. `rg analyze` works from captures, so they
must hold every step that a sample reads, with the earlier steps that its lags need.
"""

import itertools
import shutil
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Self

import attrs
import torch

from ..analysis.limits import analysed_matrices
from ..analysis.pipeline import Pipeline
from ..analysis.sampling import Sampling
from ..base.errors import InputError
from ..base.globs import select
from ..base.memory import in_binary_units
from ..contracts.weights import MatrixRef
from ..sources.source import earlier_steps
from ..spec.sections import Capture

LARGE_CAPTURE = 8 * 2**30  # bytes; more than this needs the user's permission
FILE_OVERHEAD = 4096  # bytes, for each stored tensor
SAMPLES_CHECKED = 10_000  # against capture.every, where the run's end is not known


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
    ) -> Self:
        """Make the plan. Raises InputError if the captures would lack what the analysis reads."""
        analysed = analysed_matrices(pipeline, matrices, runs_here=runs_here)
        captured = []
        if settings.sink:
            names = select(matrices, settings.matrices, "capture.matrices")
            captured = [matrices[name] for name in names]

        plan = cls(settings, sampling, captured, analysed, frozenset(pipeline.published.values()))
        if settings.sink and sampling.lags:
            plan._check_matrices()
            plan._check_steps()
        return plan

    @property
    def dtype(self) -> torch.dtype | None:
        """The captures' type. The live analysis sees it too, so a later one agrees with it."""
        if not self.settings.sink:
            return None
        return getattr(torch, self.settings.dtype)

    def stores(self, step: int) -> bool:
        """Whether this step is captured."""
        if not self.captured:
            return False
        if step in (0, self.sampling.last) or self.stores_state(step):
            return True
        every = self.settings.every
        if every != "analysis" and step % every == 0:
            return True
        return self.sampling.needs(step)

    def stores_state(self, step: int) -> bool:
        """Whether the model's and the optimizer's whole state is captured at this step."""
        is_on_cadence = step in (0, self.sampling.last) or self.sampling.cadence.due(step)
        return bool(self.settings.state) and is_on_cadence

    def count(self, last: int) -> int:
        """How many steps are captured in a run that ends at step `last`."""
        if not self.captured:
            return 0

        lags = {0} | {lag for lag in self.sampling.lags.values() if isinstance(lag, int)}
        needed = {0, last}
        needed.update(step for step in self.sampling.fixed_steps if step <= last)
        if self.settings.state:
            needed.update(self.sampling.cadence.steps(last))
        # A sample past the end counts too, since the run may be extended.
        for sampled in self.sampling.steps(last + max(lags)):
            needed.update(sampled - lag for lag in lags if 0 <= sampled - lag <= last)

        every = self.settings.every
        if every == "analysis":
            return len(needed)
        on_cadence = last // every + 1
        off_cadence = sum(step % every != 0 for step in needed)
        return on_cadence + off_cadence

    def estimate(self, last: int, sizes: Mapping[str, int]) -> int:
        """The bytes on disk after step `last`. `sizes` has the number of entries of each tensor."""
        if self.dtype is None:
            return 0
        width = self.dtype.itemsize

        names = set(tensor_names(self.captured))
        step_bytes = sum(sizes[name] * width + FILE_OVERHEAD for name in names)
        total = self.count(last) * step_bytes

        if self.published:  # each such tensor is taken to be of its matrix's size
            dense = [matrix for matrix in self.analysed if not matrix.is_factored]
            dense_bytes = sum(matrix.entries * width + FILE_OVERHEAD for matrix in dense)
            samples = self.sampling.cadence.count(last) + 1
            total += len(self.published) * dense_bytes * samples
        return total

    def _check_matrices(self) -> None:
        captured = {matrix.name for matrix in self.captured}
        for matrix in self.analysed:
            if matrix.name not in captured:
                raise InputError(f"{matrix.name} is analysed, so capture.matrices must include it.")

    def _check_steps(self) -> None:
        every = self.settings.every
        if every == "analysis" or every == 1:
            return

        cadence = self.sampling.cadence
        if self.sampling.last:
            samples = cadence.steps(self.sampling.last)
        else:
            samples = itertools.islice(cadence.steps(sys.maxsize), SAMPLES_CHECKED)

        for step in samples:
            for label, earlier in earlier_steps(range(step + 1), step, self.sampling.lags).items():
                missing = [needed for needed in (step, earlier) if needed and needed % every]
                if missing:
                    raise InputError(
                        f"{label} at step {step} needs the weights of step {missing[0]}, which "
                        f'capture.every = {every} does not store. Set capture.every = "analysis" '
                        'to store what it needs, or capture.use = "none" to store nothing.'
                    )


def tensor_names(matrices: Iterable[MatrixRef]) -> list[str]:
    """The names under which these matrices are captured. A factored matrix has several."""
    return [name for matrix in matrices for name in matrix.captured_as]


def check_storage(size: int, folder: Path, *, allow_large: bool, reclaimed: int = 0) -> None:
    """Refuse captures of `size` bytes that do not fit. `reclaimed` bytes will be freed first."""
    advice = 'Store less with capture.every = "analysis", or nothing with capture.use = "none"'
    absolute = folder.absolute()
    existing = next(path for path in (absolute, *absolute.parents) if path.exists())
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
