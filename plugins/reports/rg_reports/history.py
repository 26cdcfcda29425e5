"""A run's fits as arrays of matrix by step, from one pass over its journal."""

import math
from collections import defaultdict
from collections.abc import Container, Sequence

import attrs
import numpy as np

from rgcore.analysis.rows import FitRow
from rgcore.base.console import Row
from rgcore.plugin.analysis import Column
from rgcore.store.analyses import StoredAnalysis

from .layer_types import type_names

ALPHA = Column("alpha", level=2)
HILL = Column("alpha_hill", "Hill exponent")
EFFECT = Column("spectrum_effect", "distance from the null")
OWN_COLUMNS = (ALPHA, HILL, EFFECT, Column("n_tail", "tail size"), Column("ks", "KS distance"))


@attrs.frozen
class Layer:
    """A matrix's place in its model."""

    name: str
    type: str
    block: int | None


@attrs.frozen
class History:
    """One spectrum, over all of a run's matrices and sampled steps."""

    spectrum: str
    layers: list[Layer]
    steps: np.ndarray
    # [layers, steps] for each column, with NaN for a gap; "null_alpha" and "at_bound" too
    values: dict[str, np.ndarray]
    landmarks: dict[str, list[FitRow]]  # by matrix: its first, middle and last rows with values

    def only(self, names: Container[str]) -> "History":
        """Without the other matrices."""
        kept = [index for index, layer in enumerate(self.layers) if layer.name in names]
        values = {column: array[kept] for column, array in self.values.items()}
        return attrs.evolve(self, layers=[self.layers[index] for index in kept], values=values)


def read_histories(stored: StoredAnalysis, columns: Sequence[Column]) -> dict[str, History]:
    """By spectrum."""
    keys = list(dict.fromkeys([*(column.name for column in columns), "null_alpha", "at_bound"]))
    places: dict[str, dict[str, int]] = defaultdict(dict)
    pieces: dict[str, list[tuple[int, list[int], np.ndarray]]] = defaultdict(list)
    landmarks: dict[str, dict[str, list[FitRow]]] = defaultdict(dict)
    latest: dict[str, Row] = {}
    middle = len(stored.journal) // 2
    for position, (step, rows) in enumerate(stored.by_step()):
        by_spectrum = defaultdict(list)
        for row in rows:
            by_spectrum[row.spectrum].append(row)
            latest[row.matrix] = row.columns
            if row.fit.n_values and row.fit.status != "non-finite":
                first, mid, _ = landmarks[row.spectrum].get(row.matrix, [row] * 3)
                landmarks[row.spectrum][row.matrix] = [
                    first,
                    mid if position > middle else row,
                    row,
                ]
        for spectrum, members in by_spectrum.items():
            place = places[spectrum]
            indices = [place.setdefault(row.matrix, len(place)) for row in members]
            numbers = np.array([_numbers(row, keys) for row in members], dtype=float)
            pieces[spectrum].append((step, indices, numbers))
    types = type_names(latest)
    histories = {}
    for spectrum, place in places.items():
        values = np.full((len(keys), len(place), len(pieces[spectrum])), np.nan)
        for position, (_, indices, numbers) in enumerate(pieces[spectrum]):
            values[:, indices, position] = numbers.T
        histories[spectrum] = History(
            spectrum,
            [Layer(name, types[name], latest[name].get("block")) for name in place],
            np.array([step for step, _, _ in pieces[spectrum]]),
            dict(zip(keys, values, strict=True)),
            {
                name: list({row.step: row for row in three}.values())
                for name, three in landmarks[spectrum].items()
            },
        )
    return histories


def _numbers(row: FitRow, keys: Sequence[str]) -> list[float]:
    flat = row.flat()
    flat[EFFECT.name] = next((test.distance for test in row.nulls.values()), None)
    flat["at_bound"] = row.fit.status == "at-bound"
    cells = (flat.get(key) for key in keys)
    return [x if isinstance(x, int | float) and math.isfinite(x) else np.nan for x in cells]


def medians(values: np.ndarray) -> np.ndarray:
    """Over the first axis, without NaN. It is ten times as quick as numpy's, and never warns."""
    ordered, count = np.sort(values, axis=0), (~np.isnan(values)).sum(0, keepdims=True)
    low, high = (np.take_along_axis(ordered, at, 0)[0] for at in ((count - 1) // 2, count // 2))
    return np.asarray((low + high) / 2)
