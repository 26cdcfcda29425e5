"""Which matrices are analysed, and whether that can be done here."""

from collections.abc import Iterable, Mapping

import torch

from ..base.errors import InputError
from ..base.globs import select
from ..base.memory import check_memory
from ..contracts.weights import MatrixRef
from ..kernels.matrices import too_large
from .pipeline import Pipeline


def analysed_matrices(
    pipeline: Pipeline, matrices: Mapping[str, MatrixRef], *, runs_here: bool = True
) -> list[MatrixRef]:
    """They must be within the limits, and fit in memory if this machine is to do the work."""
    names = select(matrices, pipeline.settings.matrices, "analysis.matrices")
    analysed = [matrices[name] for name in names] if pipeline.spectra else []
    for matrix in analysed:
        reason = None if matrix.is_factored else too_large(*matrix.sides)
        if reason:
            raise InputError(f"{matrix.name} cannot be analysed: {reason}.")
    if runs_here:
        check_analysis_memory(pipeline, analysed)
    return analysed


def check_analysis_memory(pipeline: Pipeline, matrices: Iterable[MatrixRef]) -> None:
    """Refuse to start if the largest matrix cannot fit. Factors are never multiplied out."""
    spectra = [spectrum for _, spectrum in pipeline.spectra]
    tested = [s for s in spectra if any(s.subject in null.subjects for _, null in pipeline.nulls)]

    def least_bytes(matrix: MatrixRef) -> int:
        width = getattr(torch, matrix.dtype).itemsize
        working = 4 if width <= 2 else 8  # bytes to a number, at the least, while computing
        # The weights, two shuffled copies for a null, a Gram matrix, and the solver's copy of that.
        alone = matrix.entries * width * (3 if tested else 1) + 2 * working * matrix.sides[0] ** 2
        if not any(spectrum.lag for spectrum in spectra):
            return int(alone)
        # Both matrices widened, and their difference. A null adds two matrices in float64.
        drawn = 16 if any(spectrum.lag for spectrum in tested) else 0
        return int(max(alone, matrix.entries * (2 * width + 3 * working + drawn)))

    dense = [matrix for matrix in matrices if not matrix.is_factored]
    if dense:
        largest = max(dense, key=least_bytes)
        check_memory(
            least_bytes(largest),
            f"Analysing {largest.name} ({'x'.join(map(str, largest.shape))})",
            "Leave it out of the matrices to analyse, or give rg more memory.",
        )
