"""The part of a run that a paper's figure is of. A choice that the run lacks is refused here."""

from collections.abc import Sequence

import attrs
import numpy as np

from rgcore import Column, InputError, Run, select, suggest

from .fits import ALPHA, OWN_COLUMNS
from .history import History, read_histories
from .layer_panels import LayerPanels
from .spectrum_panels import Curves, read_curves


@attrs.frozen
class Choice:
    """What a figure is of, as `figure` describes it. None stands for the default."""

    column: str | None
    spectrum: str | None
    matrices: Sequence[str]  # globs; none stands for all matrices
    step: int | None


class Selection:
    """The chosen column, spectrum, matrices and step of one run."""

    def __init__(self, run: Run, choice: Choice) -> None:
        self.run = run
        self.column = _column(run, choice.column or ALPHA.name)
        self.history = _history(run, self.column, choice.spectrum)
        if choice.matrices:
            self.history = _only_matching(run, self.history, choice.matrices)
        self.step = _step(run, self.history, choice.step)
        self.panels = LayerPanels(self.history)

    def values(self) -> np.ndarray:
        """The chosen column as [layers, steps]. It must have a finite number."""
        name = self.column.name
        values = self.history.values[name]
        if np.isfinite(values).any():
            return values

        numeric = self._numeric_columns()
        hint = "" if name in numeric else suggest(name, numeric)
        raise InputError(
            f'{self.run.path} has no "{name}" for {self.history.spectrum} of these matrices. {hint}'
        )

    def at_step(self, values: np.ndarray) -> np.ndarray:
        """The part of [layers, steps] that is of the chosen step."""
        return values[:, self.history.steps.searchsorted(self.step)]

    def curves(self) -> list[Curves]:
        """The spectra of the chosen matrices, of those that have values at the step."""
        spectrum = self.history.spectrum
        matrices = {layer.name for layer in self.history.layers}
        rows = next(rows for step, rows in self.run.fits_by_step() if step == self.step)
        chosen = [row for row in rows if row.spectrum == spectrum and row.matrix in matrices]
        return list(read_curves(self.run, chosen))

    def _numeric_columns(self) -> set[str]:
        names: set[str] = set()
        for row in self.run.rows("fits"):
            if row["spectrum"] == self.history.spectrum:
                names.update(name for name, cell in row.items() if isinstance(cell, int | float))
        return names


Selections = dict[str, Selection]  # by the run's label


def _column(run: Run, name: str) -> Column:
    """With its title and level, if it is one that the run follows."""
    followed = {column.name: column for column in (*OWN_COLUMNS, *run.columns)}
    return followed.get(name, Column(name))


def _history(run: Run, column: Column, spectrum: str | None) -> History:
    histories = read_histories(run, [column])
    if not histories:
        raise InputError(f"{run.path} has analysed no spectrum.")
    if not spectrum:
        spectrum = "weight-esd" if "weight-esd" in histories else next(iter(histories))
    if spectrum not in histories:
        raise InputError(f'{run.path} has no spectrum "{spectrum}". {suggest(spectrum, histories)}')
    return histories[spectrum]


def _only_matching(run: Run, history: History, globs: Sequence[str]) -> History:
    """A glob may match a matrix's name or its type."""
    candidates = []
    for layer in history.layers:
        candidates += [layer.name, layer.type]
    matched = set(select(dict.fromkeys(candidates), globs, str(run.path)))
    names = {each.name for each in history.layers if each.name in matched or each.type in matched}
    return history.only(names)


def _step(run: Run, history: History, wanted: int | None) -> int:
    steps: list[int] = history.steps.tolist()
    if wanted is None:
        return steps[-1]
    if wanted not in steps:
        nearest = min(steps, key=lambda step: abs(step - wanted))
        raise InputError(
            f"{run.path} has no {history.spectrum} at step {wanted}. The nearest is {nearest}."
        )
    return wanted
