"""Plots of one spectrum's values: its tail and its density, beside its null and any theory."""

import functools
from collections.abc import Iterable

import attrs
import numpy as np

from rgcore.analysis.rows import FitRow, tail_length
from rgcore.store.analyses import StoredSpectra

from .figures import AMBER, GREY, RED, Panel, Series, Style, colour

MAX_DRAWS_SHOWN = 4
BINS, TAIL_POINTS = 40, 100
TAIL_AXIS = "share at least as large"
LEFT_OUT = 0.005  # the share of smallest values that a density omits; they can span many decades


@attrs.frozen
class Curves:
    """The ascending values behind a fit, and those that it is set beside."""

    row: FitRow
    values: np.ndarray
    null: str | None  # the first that applied
    draws: list[np.ndarray]
    predictions: dict[str, np.ndarray]  # by theory

    @classmethod
    def read(cls, row: FitRow, spectra: StoredSpectra) -> "Curves | None":
        """None if the row has no values."""
        sample, null = spectra.sample(row), next(iter(row.nulls), None)
        if not isinstance(sample.values, np.ndarray) or not len(sample.values):
            return None
        draws = [draw for draw in spectra.draws(row, null) if len(draw)] if null else []
        theories = {k: np.sort(x[np.isfinite(x) & (x > 0)]) for k, x in sample.predictions.items()}
        return cls(row, sample.values, null, draws, {k: x for k, x in theories.items() if len(x)})

    def pooled_draws(self) -> np.ndarray:
        """As one ascending sample; there must be a draw."""
        return np.sort(np.concatenate(self.draws)) if len(self.draws) > 1 else self.draws[0]

    def fitted_line(self) -> Series | None:
        """The fitted law, as the share of values at least as large. A short tail says so."""
        fit = self.row.fit
        if fit.alpha is None or not fit.xmin or not fit.n_tail:
            return None
        end, start = float(self.values[-1]), fit.n_tail / fit.n_values
        share = start * (end / fit.xmin) ** (1 - fit.alpha)
        # A steep law would go on for decades below the data, and squash them.
        if share < (floor := 0.3 / len(self.values)):
            end, share = fit.xmin * (floor / start) ** (1 / (1 - fit.alpha)), floor
        is_short = tail_length(fit.n_tail, self.row.columns.get("decades")) == "short"
        label = f"alpha {fit.alpha:.2f}, {'short ' * is_short}tail of {fit.n_tail}"
        label += ", at-bound" if fit.status == "at-bound" else ""
        return Series(label, [fit.xmin, end], [start, share], "dashes", AMBER if is_short else RED)


@functools.lru_cache(256)
def tail_ranks(count: int, points: int = TAIL_POINTS) -> np.ndarray:
    """From the top: every one of the largest values, and ever fewer towards the bulk."""
    return np.unique(np.geomspace(1, count, points).round().astype(int))


def log_range(samples: Iterable[np.ndarray]) -> tuple[float, float]:
    """The ends of a density's axis, in log10."""
    ends = np.log10([(each[int(LEFT_OUT * len(each))], each[-1]) for each in samples], dtype=float)
    low, high = float(ends.min()), float(ends.max())
    margin = 0.01 * (high - low) if high - low > 1e-9 else 0.01
    return low - margin, high + margin


def bin_count(count: int, most: int = BINS) -> int:
    """Fewer bins for fewer values."""
    return min(most, max(6, round(2 * count**0.5)))


def tail(label: str, values: np.ndarray, style: Style, shade: str) -> Series:
    """The share of the values that are at least as large as each."""
    ranks = tail_ranks(len(values))
    return Series(label, values[-ranks], ranks / len(values), style, shade)


def density(label: str, values: np.ndarray, edges: np.ndarray, shade: str) -> Series:
    """A histogram of log10 of the values, in which all of them would have an area of 1."""
    counts = np.diff(np.searchsorted(values, 10**edges))
    heights = counts / len(values) / np.diff(edges)
    return Series(label, 10 ** ((edges[1:] + edges[:-1]) / 2), heights, "stairs", shade)


def tail_panel(curves: Curves) -> Panel:
    """On logarithmic axes, where a power law is a straight line."""
    series = [
        tail("" if index else f"{curves.null} null", draw, "line", "#b5b5b5")
        for index, draw in enumerate(curves.draws[:MAX_DRAWS_SHOWN])
    ]
    series.append(tail("measured", curves.values, "points", colour(0)))
    series += [tail(name, x, "line", "black") for name, x in curves.predictions.items()]
    series += filter(None, [curves.fitted_line()])
    # The bulk's smallest values would leave the tail a sliver of the axis.
    start = min(each[len(each) // 5] for each in (curves.values, *curves.draws))
    start = min(start, curves.row.fit.xmin or start)
    series = [_from(start, each) for each in series]
    return Panel(_title(curves), series, curves.row.spectrum, TAIL_AXIS, log_x=True, log_y=True)


def density_panel(curves: Curves) -> Panel:
    """The whole spectrum as a histogram."""
    low, high = log_range([curves.values, *curves.draws])
    edges = np.linspace(low, high, bin_count(len(curves.values)) + 1)
    series = [density("measured", curves.values, edges, colour(0))]
    if curves.draws:
        series.insert(0, density(f"{curves.null} null", curves.pooled_draws(), edges, GREY))
    series += [density(name, x, edges, "black") for name, x in curves.predictions.items()]
    return Panel(_title(curves), series, curves.row.spectrum, "density of log10", log_x=True)


def _from(start: float, series: Series) -> Series:
    kept = (x := np.asarray(series.x)) >= start
    return attrs.evolve(series, x=x[kept], y=np.asarray(series.y)[kept])


def _title(curves: Curves) -> str:
    return f"{curves.row.matrix}: step {curves.row.step}"
