"""How each model's layers differ from those of the first model, which is the base."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from statistics import median
from typing import TypeVar

import attrs
import numpy as np

from rg_inspect.matching import Counterpart, Layer, match
from rg_reports.api import figure_of
from rgcore import Column, FitRow
from rgcore.base.console import Row

from .snapshots import Snapshot, shared_columns

Key = TypeVar("Key", bound=Hashable)
Item = TypeVar("Item")
OTHER = "other"  # stands for the type of a matrix that has none


@attrs.frozen
class LayerChange:
    """One spectrum of a matrix, against its counterpart's. This is a row of layers.csv."""

    model: str
    versus: str
    spectrum: str
    matrix: str
    versus_matrix: str
    matched_by: str
    type: str | None
    block: int | None
    shape: str | None
    versus_shape: str | None
    distance: float | None  # None unless the shapes are equal
    status: str
    versus_status: str
    figures: dict[str, float]
    versus_figures: dict[str, float]

    def has(self, figure: str) -> bool:
        """Whether both sides have the figure."""
        return figure in self.figures and figure in self.versus_figures

    def change(self, figure: str) -> float:
        return self.figures[figure] - self.versus_figures[figure]

    def row(self) -> Row:
        row = attrs.asdict(self, recurse=False)
        del row["figures"], row["versus_figures"]
        for figure in self.figures | self.versus_figures:
            row[figure] = self.figures.get(figure)
            row[f"versus_{figure}"] = self.versus_figures.get(figure)
            row[f"{figure}_change"] = self.change(figure) if self.has(figure) else None
        return row


@attrs.frozen
class TypeChange:
    """Medians over the matched layers of one type. This is a row of types.csv."""

    model: str
    versus: str
    spectrum: str
    type: str | None
    figure: str
    layers: int
    median: float
    versus_median: float
    median_change: float
    higher: int  # a count of layers
    lower: int


@attrs.frozen
class Unmatched:
    """A matrix of `model` that has no counterpart in `versus`. This is a row of unmatched.csv."""

    model: str
    versus: str
    spectrum: str
    matrix: str
    shape: str | None
    reason: str


class LayerComparison:
    """Each model against the first."""

    def __init__(self, models: Sequence[Snapshot]) -> None:
        self.models = models
        self.columns = shared_columns([model.run for model in models])
        self.layers: list[LayerChange] = []
        self.unmatched: list[Unmatched] = []

        base, *others = models
        for model in others:
            for spectrum in model.fits | base.fits:
                self._compare(model, base, spectrum)
        self.types = _by_type(self.layers, self.columns)

    def tables(self) -> dict[str, list[Row]]:
        """The rows of each table, by the name of its file."""
        return {
            "models": [model.row() for model in self.models],
            "layers": [layer.row() for layer in self.layers],
            "types": [attrs.asdict(each) for each in self.types],
            "unmatched": [attrs.asdict(each) for each in self.unmatched],
        }

    def _compare(self, model: Snapshot, base: Snapshot, spectrum: str) -> None:
        ours = model.fits.get(spectrum, {})
        theirs = base.fits.get(spectrum, {})
        counterparts = match(_layers(ours), _layers(theirs))

        for name, row in ours.items():
            if name in counterparts:
                self.layers.append(self._change(model, row, base, counterparts[name]))
            else:
                self.unmatched.append(_unmatched(model, row, base))

        taken = {counterpart.matrix for counterpart in counterparts.values()}
        for name, row in theirs.items():
            if name not in taken:
                self.unmatched.append(_unmatched(base, row, model))

    def _change(
        self, model: Snapshot, ours: FitRow, base: Snapshot, counterpart: Counterpart
    ) -> LayerChange:
        theirs = base.fits[ours.spectrum][counterpart.matrix]
        return LayerChange(
            model=model.name,
            versus=base.name,
            spectrum=ours.spectrum,
            matrix=ours.matrix,
            versus_matrix=theirs.matrix,
            matched_by=counterpart.matched_by,
            type=model.types.get(ours.matrix),
            block=ours.columns.get("block"),
            shape=ours.columns.get("shape"),
            versus_shape=theirs.columns.get("shape"),
            distance=_distance_between(model, ours, base, theirs),
            status=ours.fit.status,
            versus_status=theirs.fit.status,
            figures=_figures_of(ours, self.columns),
            versus_figures=_figures_of(theirs, self.columns),
        )


def _layers(rows: Mapping[str, FitRow]) -> dict[str, Layer]:
    """The matrices of some fits, as the matcher takes them."""
    return {
        name: Layer(row.columns.get("shape"), row.columns.get("type"), row.columns.get("block"))
        for name, row in rows.items()
    }


def _figures_of(row: FitRow, columns: Iterable[Column]) -> dict[str, float]:
    figures = {column.name: figure_of(row, column.name) for column in columns}
    return {name: value for name, value in figures.items() if value is not None}


def _distance_between(
    model: Snapshot, ours: FitRow, base: Snapshot, theirs: FitRow
) -> float | None:
    if ours.columns.get("shape") != theirs.columns.get("shape"):
        return None
    values = model.values.get((ours.spectrum, ours.matrix))
    base_values = base.values.get((theirs.spectrum, theirs.matrix))
    if values is None or base_values is None:
        return None
    return spectral_distance(values, base_values)


def spectral_distance(values: np.ndarray, base: np.ndarray) -> float | None:
    """The L1 distance between two ascending spectra, over the base's sum.

    The values are paired from the largest, so the shorter spectrum gets zeros in front.
    """
    count = max(len(values), len(base))
    values = np.pad(values, (count - len(values), 0))
    base = np.pad(base, (count - len(base), 0))
    total = base.sum()
    return float(np.abs(values - base).sum() / total) if total > 0 else None


def _unmatched(owner: Snapshot, row: FitRow, other: Snapshot) -> Unmatched:
    if row.spectrum not in other.fits:
        reason = f"{other.name} has no {row.spectrum}"
    elif row.matrix in other.skipped:
        reason = f"{other.name} skipped it: {other.skipped[row.matrix]}"
    else:
        reason = f"{other.name} has no counterpart among its analysed matrices"
    shape = row.columns.get("shape")
    return Unmatched(owner.name, other.name, row.spectrum, row.matrix, shape, reason)


def _by_type(layers: Sequence[LayerChange], columns: Sequence[Column]) -> list[TypeChange]:
    groups = grouped(layers, lambda layer: (layer.model, layer.spectrum, layer.type))
    summaries = []
    for of_type in groups.values():
        for column in columns:
            measured = [layer for layer in of_type if layer.has(column.name)]
            if measured:
                summaries.append(_type_change(measured, column.name))
    return summaries


def _type_change(layers: Sequence[LayerChange], figure: str) -> TypeChange:
    first = layers[0]
    changes = [layer.change(figure) for layer in layers]
    return TypeChange(
        model=first.model,
        versus=first.versus,
        spectrum=first.spectrum,
        type=first.type,
        figure=figure,
        layers=len(layers),
        median=median(layer.figures[figure] for layer in layers),
        versus_median=median(layer.versus_figures[figure] for layer in layers),
        median_change=median(changes),
        higher=sum(change > 0 for change in changes),
        lower=sum(change < 0 for change in changes),
    )


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """The items by their keys, in the order in which the keys first appear."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups
