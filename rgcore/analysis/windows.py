"""Which sampled steps are pooled in one row of a summary.

Clauset's alpha jumps from sample to sample, so a summary gives medians over a window of samples.
A median stands for the window's last step only while the matrix stays in one state. So a window is
short beside the run, and is cut again for each matrix and spectrum wherever that one has changed.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from .rows import FitRow

WINDOW = 10  # samples
MAX_SHARE_OF_RUN = 0.25
# These scatter little between samples, so a change by this factor is a change of the matrix.
STEADY_COLUMNS = ("alpha_hill", "effective_rank")
MAX_CHANGE = 1.25


def window_ends(steps: Sequence[int], size: int) -> set[int]:
    """The last step of each window, counted back from the end.

    A window has up to `size` samples, all from the last quarter of the run up to its end.
    """
    ends = set()
    room = 0
    earliest = 0.0
    for step in reversed(steps):
        if room == 0 or step < earliest:
            ends.add(step)
            room = size
            earliest = step - MAX_SHARE_OF_RUN * (step - steps[0])
        room -= 1
    return ends


def split_at_changes(window: Iterable[FitRow]) -> list[list[FitRow]]:
    """The window's rows in parts, oldest first, in each of which no spectrum changes its state.

    The last part has the present state of every matrix and spectrum.
    """
    series = by_series(window)
    latest = [rows[-1] for rows in series]
    non_finite_at = {row.matrix: row.step for row in latest if row.fit.status == "non-finite"}
    parts: dict[int, list[FitRow]] = defaultdict(list)  # by the number of changes since
    for rows, last in zip(series, latest, strict=True):
        # A spectrum that was last sampled before its matrix went NaN is no present state.
        is_outdated = last.step < non_finite_at.get(last.matrix, last.step)
        first = 1 if is_outdated else 0
        for changes_since, alike in enumerate(_states_newest_first(rows), first):
            parts[changes_since] += alike
    return [parts[changes_since] for changes_since in sorted(parts, reverse=True)]


def by_series(rows: Iterable[FitRow]) -> list[list[FitRow]]:
    """The rows of each matrix and spectrum."""
    series = defaultdict(list)
    for row in rows:
        series[row.matrix, row.spectrum].append(row)
    return list(series.values())


def _states_newest_first(rows: Sequence[FitRow]) -> list[list[FitRow]]:
    states: list[list[FitRow]] = []
    for row in reversed(rows):
        if states and _is_alike(row, latest=states[-1][-1]):
            states[-1].insert(0, row)
        else:
            states.append([row])
    return states


def _is_alike(row: FitRow, latest: FitRow) -> bool:
    if row.fit.status != latest.fit.status:
        return False
    for column in STEADY_COLUMNS:
        then = row.columns.get(column)
        now = latest.columns.get(column)
        if then and now and max(then / now, now / then) > MAX_CHANGE:
            return False
    return True
