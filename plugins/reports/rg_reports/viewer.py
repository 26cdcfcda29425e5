"""Every matrix's spectra and history, as compact data that viewer.js draws on demand."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from rgcore.analysis.rows import FitRow
from rgcore.base.console import Row, printable
from rgcore.plugin.analysis import Column
from rgcore.store.analyses import StoredAnalysis

from .history import History
from .spectrum_panels import (
    BINS,
    MAX_DRAWS_SHOWN,
    TAIL_POINTS,
    Curves,
    bin_count,
    log_range,
    tail_ranks,
)
from .wording import sentence

LEVELS = 5_000  # a value is kept as one of so many places along its density's axis
MANY_SNAPSHOTS = 3_000  # past it, each is drawn from fewer points
COARSE_BINS, COARSE_TAIL_POINTS = 20, 24
MAX_STEPS, MAX_NUMBERS = 200, 400_000  # of one history, and of all of them
Key = tuple[str, str]  # matrix and spectrum
Trends = dict[str, list[float | None]]  # by column


class Snapshots:
    """Encodes spectra, and holds the last curves of one of them, for a finding to draw."""

    def __init__(self, stored: StoredAnalysis, histories: dict[str, History], wanted: Key | None):
        by_step: dict[int, list[FitRow]] = defaultdict(list)
        for history in histories.values():
            for row in (row for rows in history.landmarks.values() for row in rows):
                by_step[row.step].append(row)
        self._is_coarse = sum(map(len, by_step.values())) > MANY_SNAPSHOTS
        self.ranks: dict[int, list[int]] = {}  # of the values kept, by how many there were
        self.encoded: dict[Key, list[Row]] = defaultdict(list)
        self.latest: Curves | None = None  # of the `wanted` matrix and spectrum
        for step, rows in sorted(by_step.items()):
            spectra = stored.spectra(step)  # one step in memory at a time
            for curves in filter(None, (Curves.read(row, spectra) for row in rows)):
                key = (curves.row.matrix, curves.row.spectrum)
                self.encoded[key].append(self._encode(curves))
                self.latest = curves if key == wanted else self.latest

    def _encode(self, curves: Curves) -> Row:
        low, high = log_range([curves.values, *curves.draws])
        bins = bin_count(len(curves.values), COARSE_BINS if self._is_coarse else BINS)
        edges = 10 ** (low + (high - low) / bins * np.arange(bins + 1))

        def tail(values: np.ndarray) -> list[int]:
            """The count, the largest value's place, and how far below the last each other is."""
            ranks = tail_ranks(len(values), COARSE_TAIL_POINTS if self._is_coarse else TAIL_POINTS)
            if len(values) not in self.ranks:
                self.ranks[len(values)] = ranks.tolist()
            logs = np.log10(values[-ranks], dtype=float)
            places = np.rint((logs - low) * (LEVELS / (high - low))).astype(int)
            return [len(values), int(places[0]), *(places[:-1] - places[1:]).tolist()]

        def curve(whole: np.ndarray, parts: Sequence[np.ndarray]) -> list[Any]:
            """The count, the counts in the bins, and the tail of each part."""
            below = whole.searchsorted(edges)
            return [len(whole), (below[1:] - below[:-1]).tolist(), *map(tail, parts)]

        digits = 4 - min(0, int(np.log10(high - low)))  # a narrow spectrum needs more
        encoded: Row = {"step": curves.row.step, "range": [round(low, digits), round(high, digits)]}
        encoded["values"] = curve(curves.values, [curves.values])
        if curves.draws:
            shown = curves.draws[: 1 if self._is_coarse else MAX_DRAWS_SHOWN]
            encoded["null"] = curve(curves.pooled_draws(), shown)
        if curves.predictions:
            encoded["theories"] = [[k, curve(x, [x])] for k, x in curves.predictions.items()]
        if line := curves.fitted_line():
            logs = [round(float(x), digits) for x in np.log10(line.x)]
            encoded["fit"] = [line.label, line.colour, logs, _rounded(line.y)]
        else:
            encoded["status"] = curves.row.fit.status
        return encoded


def viewer_data(
    final: Sequence[Row],
    verdicts: Sequence[Row],
    histories: dict[str, History],
    snapshots: Snapshots,
    columns: Sequence[Column],
) -> dict[str, Any]:
    """It has an entry for each row of `final`, in their order."""
    most = max(3, min(MAX_STEPS, MAX_NUMBERS // (len(final) * len(columns))))
    steps: dict[str, list[int]] = {}
    trends: dict[Key, Trends] = {}
    for spectrum, history in histories.items():
        if (count := len(history.steps)) > 1:
            kept = np.unique(np.linspace(0, count - 1, most).round().astype(int))
            steps[spectrum] = history.steps[kept].tolist()
            trends |= _trends(history, kept)
    bands = defaultdict(list)
    for row in verdicts if steps and len(verdicts) * 4 < MAX_NUMBERS else ():
        if row["null_alpha_low"] is not None:
            ends = _rounded([row["null_alpha_low"], row["null_alpha_high"]])
            band = [row["first_step"], row["last_step"], *ends]
            bands[row["matrix"], row["spectrum"], row["null"]].append(band)
    order = list(steps)
    entries = [
        {
            "text": printable(sentence(row)),
            "null": row["null"],
            "snapshots": snapshots.encoded[key := (row["matrix"], row["spectrum"])],
        }
        | (
            {"steps": order.index(key[1]), "trends": trends[key], "band": bands[*key, row["null"]]}
            if key in trends
            else {}
        )
        for row in final
    ]
    return {
        "levels": LEVELS,
        "ranks": snapshots.ranks,
        "steps": list(steps.values()),
        "columns": [[column.name, column.title, column.level] for column in columns],
        "entries": entries,
    }


def _trends(history: History, kept: np.ndarray) -> dict[Key, Trends]:
    trends: list[Trends] = [{} for _ in history.layers]
    for name, values in history.values.items():
        values = values[:, kept]
        present = values == 1 if name == "at_bound" else np.isfinite(values)
        for index in np.flatnonzero(present.any(1)):
            trends[index][name] = _rounded(values[index].tolist())
    keys = [(layer.name, history.spectrum) for layer in history.layers]
    return dict(zip(keys, trends, strict=True))


def _rounded(values: Sequence[float] | np.ndarray) -> list[float | None]:
    return [float(f"{x:.4g}") if math.isfinite(x) else None for x in values]
