"""Every matrix's spectra and history, as compact data that viewer.js draws on demand.

A large model has thousands of spectra, so the data are lists of small integers where they can be:

    entry      {text, null, snapshots}, and for a series of steps {steps, trends, band} too
    snapshot   {step, range, values, null, theories, fit or status}; `range` is in log10
    curve      [count of values, counts in the bins, tail, tail, ...]
    tail       [count of values, level of the largest, drop to each next level, ...]

A level is one of `LEVELS` places along the snapshot's range. A tail has only the values of some
ranks, which `ranks` lists for each count.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import numpy as np

from rgcore import FitRow, Run
from rgcore.base.console import Row, printable

from .browser_plots import rounded
from .fits import AT_BOUND, OWN_COLUMNS
from .history import History
from .spectrum_panels import (
    BINS,
    MAX_DRAWS_SHOWN,
    TAIL_POINTS,
    Curves,
    bin_count,
    log_range,
    read_curves,
    tail_ranks,
)
from .wording import sentence

LEVELS = 5_000
MANY_SNAPSHOTS = 3_000  # past it, each is drawn from fewer points
MAX_STEPS = 200  # of one history
MAX_NUMBERS = 400_000  # of all histories

Json = dict[str, Any]
Trends = dict[str, list[float | None]]  # by column


@attrs.frozen
class Resolution:
    """How much of a spectrum a snapshot keeps."""

    bins: int
    tail_points: int
    draws: int


FINE = Resolution(bins=BINS, tail_points=TAIL_POINTS, draws=MAX_DRAWS_SHOWN)
COARSE = Resolution(bins=20, tail_points=24, draws=1)


def viewer_data(run: Run, summary: Sequence[Row], histories: dict[str, History]) -> Json:
    """What the viewer needs. It has an entry for each row of the summary, in the same order."""
    columns = [*OWN_COLUMNS, *run.columns]

    landmarks = _landmarks_by_step(histories.values())
    encoder = _SnapshotEncoder(COARSE if len(landmarks) > MANY_SNAPSHOTS else FINE)
    snapshots = defaultdict(list)
    for curves in read_curves(run, landmarks):
        snapshots[curves.row.matrix, curves.row.spectrum].append(encoder.snapshot(curves))

    affordable_steps = MAX_NUMBERS // (len(summary) * len(columns))
    most_steps = max(3, min(MAX_STEPS, affordable_steps))
    step_lists: list[list[int]] = []
    step_list_of: dict[str, int] = {}  # by spectrum, an index into step_lists
    trends: dict[str, dict[str, Trends]] = defaultdict(dict)  # by spectrum and matrix
    for spectrum, history in histories.items():
        if len(history.steps) > 1:
            kept = _evenly_spaced(len(history.steps), most_steps)
            step_list_of[spectrum] = len(step_lists)
            step_lists.append(history.steps[kept].tolist())
            trends[spectrum] = _trends(history, kept)
    bands = _null_bands(run.rows("verdicts")) if step_lists else {}

    entries = []
    for row in summary:
        matrix = row["matrix"]
        spectrum = row["spectrum"]
        entry = {
            "text": printable(sentence(row)),
            "null": row["null"],
            "snapshots": snapshots[matrix, spectrum],
        }
        if matrix in trends[spectrum]:
            entry["steps"] = step_list_of[spectrum]
            entry["trends"] = trends[spectrum][matrix]
            entry["band"] = bands.get((matrix, spectrum, row["null"]), [])
        entries.append(entry)

    return {
        "levels": LEVELS,
        "ranks": encoder.ranks,
        "steps": step_lists,
        "columns": [[column.name, column.title, column.level] for column in columns],
        "entries": entries,
    }


class _SnapshotEncoder:
    """Encodes spectra, and notes which ranks their tails have."""

    def __init__(self, resolution: Resolution) -> None:
        self.ranks: dict[int, list[int]] = {}  # by the count of a spectrum's values
        self._resolution = resolution

    def snapshot(self, curves: Curves) -> Json:
        """One spectrum at one step, with its null, its theories and its fit."""
        span = log_range([curves.values, *curves.draws])
        low, high = span
        n_bins = bin_count(len(curves.values), self._resolution.bins)
        edges = 10 ** (low + (high - low) / n_bins * np.arange(n_bins + 1))
        digits = 4 - min(0, int(np.log10(high - low)))  # a narrow spectrum needs more

        def curve(whole: np.ndarray, parts: Sequence[np.ndarray]) -> list[Any]:
            """The histogram of the whole, and the tail of each part."""
            below = whole.searchsorted(edges)
            counts = below[1:] - below[:-1]
            tails = [self._tail(part, low, high) for part in parts]
            return [len(whole), counts.tolist(), *tails]

        snapshot: Json = {
            "step": curves.row.step,
            "range": [round(end, digits) for end in span],
            "values": curve(curves.values, [curves.values]),
        }
        if curves.draws:
            snapshot["null"] = curve(curves.pooled_draws(), curves.draws[: self._resolution.draws])
        if curves.predictions:
            snapshot["theories"] = [
                [theory, curve(values, [values])] for theory, values in curves.predictions.items()
            ]

        line = curves.fitted_line()
        if line:
            log_x = [round(float(x), digits) for x in np.log10(line.x)]
            snapshot["fit"] = [line.label, line.colour, log_x, rounded(line.y)]
        else:
            snapshot["status"] = curves.row.fit.status
        return snapshot

    def _tail(self, values: np.ndarray, low: float, high: float) -> list[int]:
        count = len(values)
        ranks = tail_ranks(count, self._resolution.tail_points)
        if count not in self.ranks:
            self.ranks[count] = ranks.tolist()

        logs = np.log10(values[-ranks], dtype=float)  # descending
        levels = np.rint((logs - low) * (LEVELS / (high - low))).astype(int)
        drops = levels[:-1] - levels[1:]
        return [count, int(levels[0]), *drops.tolist()]


def _landmarks_by_step(histories: Iterable[History]) -> list[FitRow]:
    """The fits that get a snapshot. They are in order of step, so that each file is read once."""
    rows = []
    for history in histories:
        for landmarks in history.landmarks.values():
            rows += landmarks.rows()
    return sorted(rows, key=lambda row: row.step)


def _evenly_spaced(count: int, most: int) -> np.ndarray:
    """At most `most` indices below `count`, with the first and the last."""
    return np.unique(np.linspace(0, count - 1, most).round().astype(int))


def _trends(history: History, kept_steps: np.ndarray) -> dict[str, Trends]:
    """By matrix, each column in which it has anything to draw."""
    trends: dict[str, Trends] = {layer.name: {} for layer in history.layers}
    for column, all_values in history.values.items():
        values = all_values[:, kept_steps]  # [layers, steps]
        is_drawn = values == 1 if column == AT_BOUND.name else np.isfinite(values)
        for index in np.flatnonzero(is_drawn.any(axis=1)):
            trends[history.layers[index].name][column] = rounded(values[index])
    return trends


def _null_bands(verdicts: Sequence[Row]) -> dict[tuple[str, str, str], list[list[Any]]]:
    """By matrix, spectrum and null: each window's steps, and the range of the null's alpha."""
    if 4 * len(verdicts) >= MAX_NUMBERS:  # a window takes four numbers
        return {}
    bands = defaultdict(list)
    for row in verdicts:
        if row["null_alpha_low"] is not None:
            low, high = rounded([row["null_alpha_low"], row["null_alpha_high"]])
            window = [row["first_step"], row["last_step"], low, high]
            bands[row["matrix"], row["spectrum"], row["null"]].append(window)
    return bands
