"""What a recorder analyses when it is not told: all of a small model, and less of a large one."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
from torch import nn

from rg_inspect.api import SERIES_SPECTRA, with_row_names
from rg_inspect.found import FoundMatrices
from rgcore.base.errors import InputError
from rgcore.base.globs import select
from rgcore.plugin.registry import Registry
from rgcore.plugin.weights import MatrixRef
from rgcore.spec.keywords import Trackers, analysis_spec
from rgcore.spec.sections import CADENCE_KEYS, AnalysisSpec

# 10, 20, ... 100, 200, ... 1,000, 2,000: nine samples for each factor of ten.
STEPS = tuple(digit * 10**power for power in range(1, 9) for digit in range(1, 10))
LARGE_TABLE = 2**22  # entries
MAX_ENTRIES, MIN_BLOCKS = 2**28, 3
MAX_WORK_WITH_FLOWS = 2**33  # multiply-adds; their flows take about four seconds on one core
_ADVICE = 'Name it in matrices=, or pass matrices="*"'
_TABLE = f"it is a large embedding, or a head of its shape, and is left out by default. {_ADVICE}"
_BLOCK = f"the model is so large that by default only some blocks are recorded. {_ADVICE}"
_NO_FLOWS = (
    "log-flow and the metric traps are left out, because for matrices this large they would "
    "triple the cost of a sample. Ask for them with spectra= and metrics=."
)


@attrs.frozen
class Settings:
    """A recorder's spec, and what its defaults have left out."""

    spec: AnalysisSpec
    skipped: dict[str, str]  # why, by tensor or matrix
    notices: list[str]


@attrs.frozen
class Request:
    """What the user has asked a recorder to store and to analyse."""

    analysis: Mapping[str, Any]
    capture: str | Mapping[str, Any]
    trackers: Trackers
    seed: int

    def completed(
        self, registry: Registry, found: FoundMatrices, model: nn.Module, master_error: float
    ) -> Settings:
        """`master_error` is how many times as coarse as float32 the masters are."""
        if not found.matrices:
            reasons = Counter(found.skipped.values()).most_common(1)
            why = "".join(f" Most of its tensors are skipped because {x}." for x, _ in reasons)
            raise InputError(f"This {type(model).__name__} holds no weight matrix.{why}")
        defaults: dict[str, Any] = {"spectra": SERIES_SPECTRA}
        if not self.analysis.keys() & set(CADENCE_KEYS):
            defaults["steps"] = STEPS
        left_out, notices = dict[str, str](), []
        if "matrices" not in self.analysis:
            left_out = _too_costly(list(found.matrices.values()), model)
        if left_out:
            defaults["matrices"] = [name for name in found.matrices if name not in left_out]
            notices.append(
                f"{len(left_out):,} of {len(found.matrices):,} matrices, such as "
                f"{next(iter(left_out))}, are left out to keep samples cheap. skipped.csv has why."
            )
        first = self._spec(defaults, registry, found).analysis
        chosen = select(found.matrices, first.matrices, "matrices")
        work = sum(work_of(found.matrices[name]) for name in chosen)
        if work > MAX_WORK_WITH_FLOWS and "spectra" not in self.analysis:
            defaults |= {"spectra": ("weight-esd", "update-esd"), "metrics": ("weightwatcher",)}
            notices.append(_NO_FLOWS)
        if master_error > 1:  # the analysis takes their rounding for float32's
            defaults["max_rounding"] = float(f"{first.max_rounding / master_error:.1g}")
        return Settings(self._spec(defaults, registry, found), found.skipped | left_out, notices)

    def _spec(
        self, defaults: dict[str, Any], registry: Registry, found: FoundMatrices
    ) -> AnalysisSpec:
        """Captures are of the analysed matrices, unless the user has named others."""
        analysis, capture = defaults | dict(self.analysis), self.capture
        if "matrices" in analysis and capture != "none":
            names = analysis["matrices"]
            stored = {"matrices": [names] if isinstance(names, str) else names}
            if isinstance(capture, str):
                capture = {"use": capture} | stored
            elif isinstance(capture, Mapping) and "matrices" in defaults:
                capture = stored | dict(capture)
        spec = analysis_spec(analysis, self.seed, registry, capture, self.trackers)
        return with_row_names(spec, [found])


def work_of(matrix: MatrixRef) -> int:
    """In proportion to the time of its spectra: a Gram matrix, and the eigenvalues of that."""
    short, long = matrix.sides
    return long if matrix.is_factored else short**2 * (long + 2 * short)


def _too_costly(matrices: Sequence[MatrixRef], model: nn.Module) -> dict[str, str]:
    """By shapes alone, so that any number of ranks on any device make the same choice."""
    tables = {
        tuple(sorted((layer.num_embeddings, layer.embedding_dim)))
        for layer in model.modules()
        if isinstance(layer, nn.Embedding)
    }
    dense = [matrix for matrix in matrices if not matrix.is_factored]
    large = (matrix for matrix in dense if matrix.block is None and matrix.entries > LARGE_TABLE)
    left_out = {matrix.name: _TABLE for matrix in large if matrix.sides in tables}
    blocks = sorted({matrix.block for matrix in dense if matrix.block is not None})
    entries = sum(matrix.entries for matrix in dense if matrix.block is not None)
    count = max(MIN_BLOCKS, len(blocks) * MAX_ENTRIES // max(entries, 1))
    if count < len(blocks):
        kept = {None, *(blocks[round(k * (len(blocks) - 1) / (count - 1))] for k in range(count))}
        left_out |= {matrix.name: _BLOCK for matrix in dense if matrix.block not in kept}
    return left_out if len(left_out) < len(matrices) else {}
