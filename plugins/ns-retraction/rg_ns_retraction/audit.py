"""Measures the error and the cost of each installed retraction.

A factor's *spread* is the ratio of its largest singular value to its smallest. A *drift* is a
random change to an orthonormal factor, such as a step of training makes.
"""

import time
from pathlib import Path
from statistics import median
from typing import TypedDict

import torch
from torch import Tensor

import rgcore
from rgcore import Retraction
from rgcore.factors import orthogonality_error, retract_in_place, spread

# What is measured if the user gives neither a run nor shapes.
LADDER_SHAPE = (768, 64)
COST_SHAPES = [(768, 64)] * 9 + [(2048, 64)] * 6 + [(256, 64)]

SPREADS = (1, 2, 3, 10, 100, 1000)
DRIFTS = (8e-4, 8e-2, 8e-1)  # Frobenius norms
STEP_DRIFT = 1e-4  # in each entry, before a retraction is timed
MAX_TIMINGS = 21
SECONDS_OF_TIMING = 1.0

_THREE_ITERATIONS = {"use": "ns-retraction:newton-schulz", "iterations": 3}
PUBLISHED = {
    "published: 3 iterations": _THREE_ITERATIONS,
    "published: 3 iterations, Frobenius prescale": _THREE_ITERATIONS | {"prescale": "frobenius"},
}


class FactorRow(TypedDict):
    """One of a run's factors, as the run left it."""

    factor: str
    shape: str
    error: float
    spread: float


class SpreadRow(TypedDict):
    """The error that a retraction leaves in a factor of a given spread."""

    shape: str
    method: str
    spread: int
    error: float | None  # None if the retraction refused the factor


class DriftRow(TypedDict):
    """The error that a drift causes if nothing retracts the factor."""

    shape: str
    norm: float
    error: float


class CostRow(TypedDict):
    """The time that a retraction takes for all of the factors."""

    method: str
    factors: int
    ms: float


class Audit(TypedDict):
    """The command's tables, in the form that `--json` prints."""

    factors: list[FactorRow]
    spread: list[SpreadRow]
    drift: list[DriftRow]
    cost: list[CostRow]


def factors_of(path: Path) -> dict[str, Tensor]:
    """The orthonormal factors of the run in a folder, at its last step."""
    run = rgcore.open_run(path)
    names = [matrix["name"] for matrix in run.manifest["matrices"] if matrix["role"] == "factor"]
    if not names:
        raise rgcore.InputError(f"{path} has no orthonormal factors. Use --shape instead.")
    weights = run.weights()
    return {name: weights[name] for name in names}


def audit(run_factors: dict[str, Tensor], shapes: list[tuple[int, int]], seed: int) -> Audit:
    """Measure on a run's factors, or else on random ones of the given or default shapes."""
    generator = torch.Generator().manual_seed(seed)
    starts = dict(run_factors)
    if not starts:
        for index, shape in enumerate(shapes or COST_SHAPES):
            starts[str(index)] = torch.randn(shape, generator=generator)
    orthonormal = {name: _orthonormalised(start) for name, start in starts.items()}

    # One factor of each shape is enough for the errors.
    by_shape = {_shape_label(q): q for q in orthonormal.values()}
    if not run_factors and not shapes:
        by_shape = {label: q for label, q in by_shape.items() if q.shape == LADDER_SHAPE}

    methods = _methods()
    drifted = {}
    for name, q in orthonormal.items():
        drifted[name] = q + STEP_DRIFT * torch.randn(q.shape, generator=generator)

    return Audit(
        factors=[_factor_row(name, factor) for name, factor in run_factors.items()],
        spread=_spread_rows(by_shape, methods),
        drift=_drift_rows(by_shape, generator),
        cost=[_cost_row(label, method, drifted) for label, method in methods.items()],
    )


def _methods() -> dict[str, Retraction]:
    """Every installed retraction with its defaults, and then the published forms."""
    methods = {}
    for name in rgcore.installed("retraction"):
        methods[name] = rgcore.choose("retraction", name).build()
    for label, choice in PUBLISHED.items():
        methods[label] = rgcore.choose("retraction", choice).build()
    return methods


def _orthonormalised(factor: Tensor) -> Tensor:
    return torch.linalg.qr(factor.double()).Q.float().contiguous()


def _shape_label(factor: Tensor) -> str:
    return "x".join(map(str, factor.shape))


def _factor_row(name: str, factor: Tensor) -> FactorRow:
    return FactorRow(
        factor=name,
        shape=_shape_label(factor),
        error=float(orthogonality_error(factor)),
        spread=float(spread(factor)),
    )


def _spread_rows(by_shape: dict[str, Tensor], methods: dict[str, Retraction]) -> list[SpreadRow]:
    rows = []
    for shape, q in by_shape.items():
        for label, method in methods.items():
            for ratio in SPREADS:
                error = _error_at_spread(method, q, ratio)
                rows.append(SpreadRow(shape=shape, method=label, spread=ratio, error=error))
    return rows


def _error_at_spread(method: Retraction, q: Tensor, ratio: int) -> float | None:
    """Shrink all columns but the first by `ratio`, retract, and measure the error."""
    shrunk = torch.cat([q[:, :1], q[:, 1:] / ratio], dim=1)
    try:
        retracted = method(shrunk[None])
    except rgcore.RetractionError:
        return None
    return float(orthogonality_error(retracted))


def _drift_rows(by_shape: dict[str, Tensor], generator: torch.Generator) -> list[DriftRow]:
    rows = []
    for shape, q in by_shape.items():
        for norm in DRIFTS:
            direction = torch.randn(q.shape, generator=generator)
            drifted = q + direction * (norm / direction.norm())
            error = float(orthogonality_error(drifted))
            rows.append(DriftRow(shape=shape, norm=norm, error=error))
    return rows


def _cost_row(label: str, method: Retraction, factors: dict[str, Tensor]) -> CostRow:
    """Time the retraction several times, each from the same start, and take the median."""
    seconds: list[float] = []
    copies = {name: factor.clone() for name, factor in factors.items()}
    while len(seconds) < MAX_TIMINGS and sum(seconds) < SECONDS_OF_TIMING:
        torch._foreach_copy_(list(copies.values()), list(factors.values()))
        start = time.perf_counter()
        retract_in_place(copies, method)
        seconds.append(time.perf_counter() - start)
    return CostRow(method=label, factors=len(factors), ms=1e3 * median(seconds))
