"""A run's fits as the report plots them: for each spectrum, arrays of matrix by step."""

from collections import defaultdict
from collections.abc import Container, Sequence

import attrs
import numpy as np

from rgcore import Column, FitRow, Run
from rgcore.base.console import Row

from .fits import AT_BOUND, NULL_ALPHA, Fits
from .layer_types import type_names


@attrs.frozen
class Layer:
    """A matrix's place in its model."""

    name: str
    type: str  # as `type_names` calls it
    block: int | None


@attrs.define
class Landmarks:
    """The first, middle and last fits of one spectrum that have values. The page draws these."""

    first: FitRow
    middle: FitRow
    last: FitRow

    def rows(self) -> list[FitRow]:
        """Each of them once, oldest first."""
        by_step = {row.step: row for row in (self.first, self.middle, self.last)}
        return list(by_step.values())


@attrs.frozen
class History:
    """One spectrum, over all of a run's matrices and sampled steps."""

    spectrum: str
    layers: list[Layer]
    steps: np.ndarray
    values: dict[str, np.ndarray]  # by column: [layers, steps], with NaN for a gap
    landmarks: dict[str, Landmarks]  # by matrix

    def only(self, names: Container[str]) -> "History":
        """The history of these matrices alone."""
        kept = [index for index, layer in enumerate(self.layers) if layer.name in names]
        layers = [self.layers[index] for index in kept]
        values = {column: array[kept] for column, array in self.values.items()}
        return attrs.evolve(self, layers=layers, values=values)


def read_histories(run: Run, columns: Sequence[Column]) -> dict[str, History]:
    """By spectrum. Each has `NULL_ALPHA` and `AT_BOUND` too, which plots of alpha need."""
    fits = Fits([*columns, NULL_ALPHA, AT_BOUND])
    landmarks: dict[str, dict[str, Landmarks]] = defaultdict(dict)  # by spectrum and matrix
    latest_columns: dict[str, Row] = {}  # by matrix
    middle = run.n_analysed_steps // 2
    for position, (step, rows) in enumerate(run.fits_by_step()):
        fits.add(step, rows)
        for row in rows:
            latest_columns[row.matrix] = row.columns
            _update_landmarks(landmarks[row.spectrum], row, is_past_middle=position > middle)

    types = type_names(latest_columns)
    histories = {}
    for spectrum, grid in fits.grids().items():
        layers = [
            Layer(name, types[name], latest_columns[name].get("block")) for name in grid.matrices
        ]
        histories[spectrum] = History(
            spectrum, layers, grid.steps, grid.values, landmarks[spectrum]
        )
    return histories


def _update_landmarks(by_matrix: dict[str, Landmarks], row: FitRow, is_past_middle: bool) -> None:
    if not row.fit.n_values or row.fit.status == "non-finite":
        return
    if row.matrix not in by_matrix:
        by_matrix[row.matrix] = Landmarks(row, row, row)
    landmarks = by_matrix[row.matrix]
    landmarks.last = row
    if not is_past_middle:
        landmarks.middle = row
