"""Whether a run's weights or losses have become NaN or infinite, and how to say so.

It is read from the fits and metrics that a run stores anyway, so it holds for any run folder.
"""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import attrs

from ..analysis.rows import FitRow
from ..base.console import Row, note

if TYPE_CHECKING:
    from .analyses import StoredAnalysis
    from .folder import RunFolder

# Other metrics prove nothing: a gradient's norm overflows now and then in sound float16 training.
_PART = "(train|training|val|valid|validation|eval|total)"
_LOSS = re.compile(rf"({_PART}[_/])?loss([_/]{_PART})?(_step|_epoch)?", re.IGNORECASE)
_OF_THE_MATRIX = "the matrix holds NaN or infinity"  # the reason in fits.csv

# The reason in an inspection's skipped.csv, for a bias or a norm's scale of the last checkpoint.
NON_FINITE_VECTOR = "it is a vector that holds NaN or infinity"
DIVERGED = "The run diverged: after step {step}, a loss, gradient or weight was not finite."


@attrs.frozen
class NonFinite:
    """What a run's records show of NaN and infinity."""

    step: int  # where the trouble that lasts began; or else the first that passed
    lasts: bool  # whether the last sample or a last loss is not finite
    sentence: str


@attrs.frozen
class _Spell:
    """Consecutive records in which the weights, or one loss, were not finite."""

    first_step: int
    what: str
    lasts: bool = True


def find_non_finite(
    folder: "RunFolder", stored: "StoredAnalysis | None" = None
) -> NonFinite | None:
    """None if every sampled matrix and every logged loss is finite."""
    if stored is None:
        stored = folder.analysis(folder.manifest().analysis)
    spells = _spells((step, about_weights(rows)) for step, rows in stored.by_step())

    by_loss: dict[str, list[tuple[int, str]]] = {}
    for row in folder.read_table("metrics"):
        for name, what in _losses(row):
            by_loss.setdefault(name, []).append((row["step"], what))
    for records in by_loss.values():
        spells += _spells(records)
    if not spells:
        return None

    spells.sort(key=lambda spell: spell.first_step)
    lasting = [spell for spell in spells if spell.lasts]
    if not lasting:
        first = spells[0]
        sentence = f"At step {first.first_step:,}, {first.what}. Later values are finite."
        return NonFinite(first.first_step, lasts=False, sentence=sentence)
    facts = [f"At step {spell.first_step:,}, {spell.what}." for spell in lasting]
    sentence = " ".join(["The latest results are not finite.", *facts])
    return NonFinite(lasting[0].first_step, lasts=True, sentence=sentence)


def non_finite_matrices(rows: Sequence[FitRow]) -> list[str]:
    """The matrices that hold NaN or infinity, among the rows of one step.

    A matrix that has any spectrum is finite, whatever its gradient or its past.
    """
    finite = {row.matrix for row in rows if row.fit.n_values}
    marked = dict.fromkeys(row.matrix for row in rows if row.fit.reason == _OF_THE_MATRIX)
    return [name for name in marked if name not in finite]


def about_weights(rows: Sequence[FitRow]) -> str:
    """Which matrices of one step are not finite, or "" if all are."""
    names = non_finite_matrices(rows)
    if not names:
        return ""
    if len(names) == 1:
        return f"{names[0]} holds NaN or infinity"
    count = len({row.matrix for row in rows})
    return f"{len(names):,} of {count:,} matrices hold NaN or infinity, such as {names[0]}"


class NonFiniteWarnings:
    """Warns in the terminal as soon as the weights or a loss are seen not to be finite."""

    def __init__(self) -> None:
        self._warned: set[str] = set()

    def see_fits(self, step: int, rows: Sequence[FitRow]) -> None:
        self._warn_once("weights", step, about_weights(rows))

    def see_metrics(self, row: Row) -> None:
        for name, what in _losses(row):
            self._warn_once(name, row["step"], what)

    def _warn_once(self, subject: str, step: int, what: str) -> None:
        if what and subject not in self._warned:
            self._warned.add(subject)
            note(f"Warning: at step {step:,}, {what}.")


def _losses(row: Row) -> Iterator[tuple[str, str]]:
    """The name of each loss in the row, and what is wrong with it, or "" if nothing is."""
    for name, value in row.items():
        if not (isinstance(value, int | float) and _LOSS.fullmatch(name)):
            continue
        if math.isnan(value):
            yield name, f"{name} is NaN"
        elif math.isinf(value):
            yield name, f"{name} is infinite"
        else:
            yield name, ""


def _spells(records: Iterable[tuple[int, str]]) -> list[_Spell]:
    """Group the records of one subject. Each is a step, and what was wrong then or ""."""
    spells: list[_Spell] = []
    for step, what in records:
        is_in_spell = bool(spells) and spells[-1].lasts
        if what and not is_in_spell:
            spells.append(_Spell(step, what))
        elif is_in_spell and not what:
            spells[-1] = attrs.evolve(spells[-1], lasts=False)
    return spells
