"""The spread and drift ladders, and the cost of each installed retraction."""

import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor

import rgcore
from rgcore.factors import orthogonality_error, retract_in_place, spread

LADDER_SHAPE = (768, 64)
COST_SHAPES = [(768, 64)] * 9 + [(2048, 64)] * 6 + [(256, 64)]
SPREADS = (1, 2, 3, 10, 100, 1000)
DRIFTS = (8e-4, 8e-2, 8e-1)
STEP_DRIFT = 1e-4  # in each entry
PUBLISHED: dict[str, dict[str, Any]] = {
    "published: 3 iterations": {"iterations": 3},
    "published: 3 iterations, Frobenius prescale": {"iterations": 3, "prescale": "frobenius"},
}
MAX_TIMINGS, SECONDS_OF_TIMING = 21, 1.0
Row = dict[str, Any]


def factors_of(path: Path) -> dict[str, Tensor]:
    run = rgcore.open_run(path)
    names = [matrix["name"] for matrix in run.manifest["matrices"] if matrix["role"] == "factor"]
    if not names:
        raise rgcore.InputError(f"{path} has no orthonormal factors. Use --shape instead.")
    weights = run.weights()
    return {name: weights[name] for name in names}


def audit(
    own: dict[str, Tensor] | None, shapes: list[tuple[int, int]], seed: int
) -> dict[str, list[Row]]:
    generator = torch.Generator().manual_seed(seed)

    def noise(shape: tuple[int, ...]) -> Tensor:
        return torch.randn(shape, generator=generator)

    starts = own or {str(i): noise(shape) for i, shape in enumerate(shapes or COST_SHAPES)}
    exact = {
        name: torch.linalg.qr(start.double()).Q.float().contiguous()
        for name, start in starts.items()
    }
    by_shape = {"x".join(map(str, q.shape)): q for q in exact.values()}
    if not (own or shapes):
        by_shape = {key: q for key, q in by_shape.items() if q.shape == LADDER_SHAPE}
    choices: dict[str, Any] = {name: name for name in rgcore.installed("retraction")}
    choices |= {label: {"use": "ns-retraction:newton-schulz"} | x for label, x in PUBLISHED.items()}
    methods = {label: rgcore.choose("retraction", x).build() for label, x in choices.items()}
    drifted = {name: q + STEP_DRIFT * noise(q.shape) for name, q in exact.items()}
    return {
        "factors": [
            {"factor": name, "shape": "x".join(map(str, factor.shape))}
            | {"error": float(orthogonality_error(factor)), "spread": float(spread(factor))}
            for name, factor in (own or {}).items()
        ],
        "spread": [
            {"shape": shape, "method": label} | row
            for shape, q in by_shape.items()
            for label, method in methods.items()
            for row in _spread_ladder(q, method)
        ],
        "drift": [
            {"shape": shape, "norm": norm, "error": _drift_error(q, noise(q.shape), norm)}
            for shape, q in by_shape.items()
            for norm in DRIFTS
        ],
        "cost": [
            {"method": label, "factors": len(drifted), "ms": 1e3 * _seconds(drifted, method)}
            for label, method in methods.items()
        ],
    }


def _spread_ladder(exact: Tensor, method: rgcore.Retraction) -> Iterator[Row]:
    for ratio in SPREADS:
        shrunk = torch.cat([exact[:, :1], exact[:, 1:] / ratio], dim=1)
        try:
            yield {"spread": ratio, "error": float(orthogonality_error(method(shrunk[None])))}
        except rgcore.RetractionError:
            yield {"spread": ratio, "error": None}


def _drift_error(exact: Tensor, direction: Tensor, norm: float) -> float:
    return float(orthogonality_error(exact + direction * (norm / direction.norm())))


def _seconds(factors: dict[str, Tensor], method: rgcore.Retraction) -> float:
    times: list[float] = []
    copies = {name: f.clone() for name, f in factors.items()}
    while len(times) < MAX_TIMINGS and sum(times) < SECONDS_OF_TIMING:
        torch._foreach_copy_(list(copies.values()), list(factors.values()))
        start = time.perf_counter()
        retract_in_place(copies, method)
        times.append(time.perf_counter() - start)
    return median(times)
