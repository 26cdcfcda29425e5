"""What a recorder analyses when it is not told: all of a small model, and less of a large one.

The choice goes by shapes alone, so that any number of ranks on any device make the same one.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
from torch import nn

from rg_inspect.api import SERIES_SPECTRA, with_row_names
from rg_inspect.found import FoundMatrices
from rg_inspect.probes import with_default_spectrum
from rgcore import MatrixRef
from rgcore.base.errors import InputError
from rgcore.base.globs import select
from rgcore.seams.specs import CADENCE_KEYS, AnalysisSpec, Registry, analysis_spec

from .options import Options

# 10, 20, ... 100, 200, ... 1,000, 2,000: nine samples for each factor of ten.
STEPS = tuple(digit * 10**power for power in range(1, 9) for digit in range(1, 10))
LARGE_TABLE = 2**22  # entries
MAX_BLOCK_ENTRIES = 2**28  # of all the recorded blocks together
MIN_BLOCKS = 3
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
    skipped: dict[str, str]  # the reason, by tensor or matrix
    notices: list[str]


def choose_settings(
    options: Options, registry: Registry, found: FoundMatrices, master_error: float
) -> Settings:
    """Complete the user's keywords with defaults that suit the model.

    `master_error` is how many times as coarse as float32 the masters are.
    """
    _check_has_matrices(options.model, found)
    given = options.analysis
    notices = []
    defaults: dict[str, Any] = {"spectra": SERIES_SPECTRA}
    if not any(key in given for key in CADENCE_KEYS):
        defaults["steps"] = STEPS

    left_out: dict[str, str] = {}
    if "matrices" not in given:
        left_out = _too_costly(list(found.matrices.values()), options.model)
    if left_out:
        defaults["matrices"] = [name for name in found.matrices if name not in left_out]
        notices.append(
            f"{len(left_out):,} of {len(found.matrices):,} matrices, such as "
            f"{next(iter(left_out))}, are left out to keep samples cheap. skipped.csv has why."
        )

    # The remaining defaults depend on the matrices that the spec selects so far.
    so_far = _spec(options, defaults, registry, found).analysis
    selected = select(found.matrices, so_far.matrices, "matrices")
    work = sum(work_of(found.matrices[name]) for name in selected)
    if work > MAX_WORK_WITH_FLOWS and "spectra" not in given:
        defaults["spectra"] = ("weight-esd", "update-esd")
        defaults["metrics"] = ("weightwatcher",)
        notices.append(_NO_FLOWS)
    if master_error > 1:  # the analysis takes the masters' rounding for that of float32
        defaults["max_rounding"] = float(f"{so_far.max_rounding / master_error:.1g}")

    spec = _spec(options, defaults, registry, found)
    spec = with_default_spectrum(spec, options.probe, given, registry)
    return Settings(spec, found.skipped | left_out, notices)


def work_of(matrix: MatrixRef) -> int:
    """A number in proportion to the time of its spectra: a Gram matrix, and its eigenvalues."""
    short, long = matrix.sides
    if matrix.is_factored:
        return long
    return short**2 * (long + 2 * short)


def _check_has_matrices(model: nn.Module, found: FoundMatrices) -> None:
    if found.matrices:
        return
    message = f"This {type(model).__name__} holds no weight matrix."
    if found.skipped:
        reason, _ = Counter(found.skipped.values()).most_common(1)[0]
        message += f" Most of its tensors are skipped because {reason}."
    raise InputError(message)


def _spec(
    options: Options, defaults: Mapping[str, Any], registry: Registry, found: FoundMatrices
) -> AnalysisSpec:
    analysis = {**defaults, **options.analysis}

    # The analysed matrices are the captured ones, unless the user has named others.
    capture = options.capture
    if "matrices" in analysis and capture != "none":
        names = analysis["matrices"]
        if isinstance(names, str):
            names = [names]
        if isinstance(capture, str):
            capture = {"use": capture, "matrices": names}
        elif isinstance(capture, Mapping) and "matrices" in defaults:
            capture = {"matrices": names, **capture}

    spec = analysis_spec(analysis, options.seed, registry, capture, options.trackers)
    return with_row_names(spec, [found])


def _too_costly(matrices: Sequence[MatrixRef], model: nn.Module) -> dict[str, str]:
    """The matrices to leave out, each with its reason. It never leaves out all of them."""
    dense = [matrix for matrix in matrices if not matrix.is_factored]
    left_out = dict.fromkeys(_large_tables(dense, model), _TABLE)
    left_out |= dict.fromkeys(_in_surplus_blocks(dense), _BLOCK)
    if len(left_out) == len(matrices):
        return {}
    return left_out


def _large_tables(matrices: Sequence[MatrixRef], model: nn.Module) -> list[str]:
    """The large embeddings, and the heads of the same shape."""
    table_sides = {
        tuple(sorted((layer.num_embeddings, layer.embedding_dim)))
        for layer in model.modules()
        if isinstance(layer, nn.Embedding)
    }
    return [
        matrix.name
        for matrix in matrices
        if matrix.block is None and matrix.entries > LARGE_TABLE and matrix.sides in table_sides
    ]


def _in_surplus_blocks(matrices: Sequence[MatrixRef]) -> list[str]:
    """The matrices of all blocks but as many evenly spaced ones as fit the budget."""
    in_blocks = [matrix for matrix in matrices if matrix.block is not None]
    blocks = sorted({matrix.block for matrix in matrices if matrix.block is not None})
    entries = sum(matrix.entries for matrix in in_blocks)
    count = max(MIN_BLOCKS, len(blocks) * MAX_BLOCK_ENTRIES // max(entries, 1))
    if count >= len(blocks):
        return []

    places = [round(k * (len(blocks) - 1) / (count - 1)) for k in range(count)]
    kept = {blocks[place] for place in places}
    return [matrix.name for matrix in in_blocks if matrix.block not in kept]
