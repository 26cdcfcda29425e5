"""Turns rows into a DataFrame, keeping a missing value apart from a measured NaN."""

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ..base.console import Row

if TYPE_CHECKING:
    from pandas import DataFrame


def to_frame(rows: Sequence[Row], columns_if_empty: Iterable[str]) -> "DataFrame":
    """A missing value is NaN, as usual, except in a column that has a NaN of its own.

    Such a column has pandas' nullable type, in which only a missing value is <NA>.
    """
    import pandas  # slow to load, and a report needs none of it

    if not rows:
        return pandas.DataFrame(columns=list(columns_if_empty))
    frame = pandas.DataFrame([_with_nan_for_none(row) for row in rows])

    for name in _columns_with_nan(rows):
        cells = [row.get(name) for row in rows]
        if frame[name].dtype == np.float64:
            is_missing = np.array([cell is None for cell in cells])
            numbers = frame[name].to_numpy(copy=True)
            frame[name] = pandas.arrays.FloatingArray(numbers, is_missing)
        else:  # the column holds text too
            frame[name] = pandas.Series(cells, dtype=object)
    return frame


def _with_nan_for_none(row: Row) -> Row:
    return {name: np.nan if cell is None else cell for name, cell in row.items()}


def _columns_with_nan(rows: Iterable[Row]) -> set[str]:
    names = set()
    for row in rows:
        for name, cell in row.items():
            if isinstance(cell, float) and math.isnan(cell):
                names.add(name)
    return names
