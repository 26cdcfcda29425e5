"""The one reader of a run's fits, behind every report, figure and comparison.

A figure is a numeric column of fits.csv, such as alpha. A long run has millions of fits, so the
reader keeps only the wanted figures, as arrays, and the whole rows of the first and last steps.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import attrs
import numpy as np

from rgcore import Column, FitRow, Run

WEIGHTS = "weight-esd"  # the spectrum that findings are about, if there is a choice

ALPHA = Column("alpha", level=2)
HILL = Column("alpha_hill", "Hill exponent")
TAIL_SIZE = Column("n_tail", "tail size")
KS = Column("ks", "KS distance")
NULL_ALPHA = Column("null_alpha")
TAIL_EXCESS = Column("tail_excess", "tail excess", level=0)
SIZES = (
    Column("norm"),
    Column("spectral_norm", "spectral norm"),
    Column("stable_rank", "stable rank"),
)
# fits.csv has neither of these two. `_cell` works them out from the fit.
EFFECT = Column("spectrum_effect", "distance from null")
AT_BOUND = Column("at_bound")  # 1 where the fitter's range shuts out the best fit, and else 0

OWN_COLUMNS = (ALPHA, HILL, EFFECT, TAIL_SIZE, KS)  # plotted for every run, before the plugins'

_FIELDS_OF_FIT = frozenset(("alpha", "xmin", "ks", "n_tail", "n_values"))
_ONLY_IN_FLAT_ROW = frozenset(("step", "tail_fraction", "null_alpha"))


class FigureKey(NamedTuple):
    """One figure of one spectrum, over the matrices of a layer type or over all of them."""

    spectrum: str
    type: str | None  # as in fits.csv; None stands for all matrices
    figure: str


class Subject(NamedTuple):
    """What a fit is of."""

    matrix: str
    spectrum: str
    type: str | None


@attrs.frozen
class Grid:
    """One spectrum's figures, by matrix and step."""

    matrices: list[str]
    steps: np.ndarray  # those at which the spectrum was sampled
    values: dict[str, np.ndarray]  # by figure: [matrices, steps]; NaN unless the number is finite


@attrs.frozen
class _StepFigures:
    """The figures of one step, with a row for each of its fits."""

    subjects: list[Subject]
    numbers: np.ndarray  # [fits, figures]
    is_present: np.ndarray  # [fits, figures]; it tells a measured NaN from a missing number


class Fits:
    """Some figures of a run, at every sampled step."""

    def __init__(self, columns: Iterable[Column]) -> None:
        self.first: list[FitRow] = []  # the fits of the first step
        self.last: list[FitRow] = []  # and of the last
        self._figures = list(dict.fromkeys(column.name for column in columns))
        self._by_step: dict[int, _StepFigures] = {}
        self._subjects: list[Subject] = []

    @property
    def steps(self) -> list[int]:
        """The sampled steps, in order."""
        return list(self._by_step)

    def add(self, step: int, rows: list[FitRow]) -> None:
        """Take in the fits of the next step."""
        if not self._by_step:
            self.first = rows
        self.last = rows

        subjects = [Subject(row.matrix, row.spectrum, row.columns.get("type")) for row in rows]
        if subjects != self._subjects:  # steps with the same subjects share one list
            self._subjects = subjects

        cells = np.empty((len(rows), len(self._figures)), dtype=object)
        for index, figure in enumerate(self._figures):
            cells[:, index] = [figure_of(row, figure) for row in rows]
        is_present = np.not_equal(cells, np.array(None))
        self._by_step[step] = _StepFigures(self._subjects, cells.astype(float), is_present)

    def means(self) -> dict[FigureKey, dict[int, float]]:
        """By step, the mean of each figure over the matrices that have it at that step."""
        means: dict[FigureKey, dict[int, float]] = defaultdict(dict)
        for step, figures in self._by_step.items():
            groups: dict[tuple[str, str | None, str], list[float]] = defaultdict(list)
            for subject, figure, number in self._numbers(figures):
                groups[subject.spectrum, None, figure].append(number)
                if subject.type is not None:
                    groups[subject.spectrum, subject.type, figure].append(number)
            for key, numbers in groups.items():
                means[FigureKey(*key)][step] = sum(numbers) / len(numbers)
        return dict(means)

    def by_matrix(self, key: FigureKey, step: int) -> dict[str, float]:
        """One figure at one step, of each matrix that has it."""
        figures = self._by_step[step]
        column = self._figures.index(key.figure)
        numbers = {}
        for index in np.flatnonzero(figures.is_present[:, column]).tolist():
            subject = figures.subjects[index]
            if subject.spectrum == key.spectrum and key.type in (None, subject.type):
                numbers[subject.matrix] = float(figures.numbers[index, column])
        return numbers

    def grids(self) -> dict[str, Grid]:
        """By spectrum, in the order in which the spectra first appear."""
        # For each spectrum and step, which of the step's fits are of that spectrum.
        selections: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for step, figures in self._by_step.items():
            for index, subject in enumerate(figures.subjects):
                selections[subject.spectrum][step].append(index)
        return {spectrum: self._grid(selection) for spectrum, selection in selections.items()}

    def _grid(self, selection: dict[int, list[int]]) -> Grid:
        positions: dict[str, int] = {}  # of the matrices in the grid
        for step, indices in selection.items():
            subjects = self._by_step[step].subjects
            for index in indices:
                positions.setdefault(subjects[index].matrix, len(positions))

        values = np.full((len(self._figures), len(positions), len(selection)), np.nan)
        for step_index, (step, indices) in enumerate(selection.items()):
            figures = self._by_step[step]
            rows = [positions[figures.subjects[index].matrix] for index in indices]
            values[:, rows, step_index] = figures.numbers[indices].T
        values[np.isinf(values)] = np.nan

        by_figure = dict(zip(self._figures, values, strict=True))
        return Grid(list(positions), np.array(list(selection)), by_figure)

    def _numbers(self, figures: _StepFigures) -> Iterator[tuple[Subject, str, float]]:
        """Each number that a step has, in the order of fits.csv."""
        rows, columns = figures.is_present.nonzero()
        numbers = figures.numbers[rows, columns]
        for row, column, number in zip(
            rows.tolist(), columns.tolist(), numbers.tolist(), strict=True
        ):
            yield figures.subjects[row], self._figures[column], number


def read_fits(run: Run, columns: Iterable[Column]) -> Fits:
    """These figures of a run, from one pass over its fits."""
    fits = Fits(columns)
    for step, rows in run.fits_by_step():
        fits.add(step, rows)
    return fits


def figure_of(row: FitRow, name: str) -> float | None:
    """The number that a fit has in this column, or None if it has none there."""
    cell = _cell(row, name)
    return cell if isinstance(cell, int | float) else None


def _cell(row: FitRow, name: str) -> object:
    if name in _FIELDS_OF_FIT:
        return getattr(row.fit, name)
    if name == EFFECT.name:
        first_test = next(iter(row.nulls.values()), None)
        return first_test.distance if first_test else None
    if name == AT_BOUND.name:
        return row.fit.status == "at-bound"
    if name in _ONLY_IN_FLAT_ROW:  # making the flat row is the slowest way, so it comes last
        return row.flat()[name]
    return row.columns.get(name)


def medians(values: np.ndarray) -> np.ndarray:
    """Over the first axis, without NaN. It is ten times as quick as numpy's, and never warns."""
    ordered = np.sort(values, axis=0)  # NaN sorts last
    count = (~np.isnan(values)).sum(0, keepdims=True)
    lower = np.take_along_axis(ordered, (count - 1) // 2, 0)[0]
    upper = np.take_along_axis(ordered, count // 2, 0)[0]
    return np.asarray((lower + upper) / 2)
