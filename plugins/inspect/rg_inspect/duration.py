"""Tells the user at the start if a full inspection will take long, and names the quick look.

The work is counted from the matrices' shapes. Where it could be long, one decomposition is timed on
this machine to turn that count into minutes. The timing decides the notice, and no result.
"""

import math
import time

import torch

from rgcore import Matrix, note
from rgcore.seams.writer import RunWriter

from .series_source import CheckpointSeries

LONG_MINUTES = 10
# Even a slow laptop does this much work in ten minutes, so less is not worth a timing.
_SURELY_SHORT = 2e12
_TRIAL_SIDES = (2048, 4096)
# Costs, where that of a 16-bit matrix's spectrum is 1.
_WIDE_TYPE_COST = 2.0  # of the spectrum of a matrix in 32 bits, which needs float64
_COMPARISON_COST = 4.0  # of a spectrum that compares two checkpoints


def note_if_long(series: CheckpointSeries, writer: RunWriter) -> None:
    work = _total_work(series, writer)
    if work < _SURELY_SHORT:
        return
    device = writer.gpus[0] if writer.gpus else torch.device("cpu")
    minutes = work / _work_per_second(device) / max(1, len(writer.gpus)) / 60
    if minutes > LONG_MINUTES:
        note(
            f"A full inspection will take roughly {_in_words(minutes)} here. --quick (quick=True "
            "in Python) gives each matrix's norms, tail excess and change in a small part of that."
        )


def _total_work(series: CheckpointSeries, writer: RunWriter) -> float:
    analysis = writer.spec.analysis
    copies = 2 if analysis.nulls else 1  # the matrix, and a draw of its null
    counts_traps = any(metric.use.endswith("traps") for metric in analysis.metrics)

    total = 0.0
    for position, step in enumerate(series.steps()):
        for matrix in series.matrices(step):
            if matrix.is_factored:
                continue
            cost = 1.0 if counts_traps else 0.0
            for spectrum in writer.needs():
                if not spectrum.lag:
                    cost += copies
                elif position > 0:
                    cost += copies * _COMPARISON_COST
            if matrix.dtype in ("float32", "float64"):
                cost += _WIDE_TYPE_COST - 1
            total += cost * _work(*matrix.sides)
    return total


def _work(short: int, long: int) -> float:
    """In proportion to the time of one spectrum: its Gram matrix, eigenvalues and reading."""
    return short**2 * long + 2 * short**3 + 200 * short * long


def _work_per_second(device: torch.device) -> float:
    generator = torch.Generator().manual_seed(0)
    weights = torch.randn(_TRIAL_SIDES, generator=generator).bfloat16().to(device)
    seconds = math.inf
    for _ in range(2):  # the first also loads the libraries
        start = time.perf_counter()
        Matrix(weights).singular_values.cpu()
        seconds = min(seconds, time.perf_counter() - start)
    return _work(*_TRIAL_SIDES) / seconds


def _in_words(minutes: float) -> str:
    if minutes < 100:
        return f"{5 * round(minutes / 5)} minutes"
    return f"{minutes / 60:,.0f} hours"
