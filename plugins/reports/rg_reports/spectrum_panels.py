"""Plots of one spectrum's values: its tail and its density, beside its null and any theory."""

import functools
from collections.abc import Iterable, Iterator

import attrs
import numpy as np

from rgcore import FitRow, Run, SpectrumValues
from rgcore.seams.runs import tail_length

from .figures import AMBER, GREEN, GREY, Panel, Series, Style, colour

MAX_DRAWS_SHOWN = 4
BINS = 40
TAIL_POINTS = 100
TAIL_AXIS = "share at least as large"
LEFT_OUT = 0.005  # the share of smallest values that a density omits; they can span many decades
LIGHT_GREY = "#b5b5b5"


@attrs.frozen
class Curves:
    """The values behind a fit, and those that it is set beside. Every array is ascending."""

    row: FitRow
    values: np.ndarray
    null: str | None  # the first that applied
    draws: list[np.ndarray]  # of that null
    predictions: dict[str, np.ndarray]  # by theory

    @classmethod
    def of(cls, spectrum: SpectrumValues) -> "Curves":
        """What can be drawn of a spectrum on a logarithmic axis."""
        null = next(iter(spectrum.draws), None)
        draws = []
        if null:
            draws = [draw for draw in spectrum.draws[null] if len(draw)]

        predictions = {}
        for theory, values in spectrum.predictions.items():
            positive = values[np.isfinite(values) & (values > 0)]
            if len(positive):
                predictions[theory] = np.sort(positive)
        return cls(spectrum.row, spectrum.values, null, draws, predictions)

    def pooled_draws(self) -> np.ndarray:
        """The draws as one ascending sample. There must be a draw."""
        if len(self.draws) == 1:
            return self.draws[0]
        return np.sort(np.concatenate(self.draws))

    def fitted_line(self) -> Series | None:
        """The fitted law, as the share of values at least as large. A short tail says so."""
        fit = self.row.fit
        if fit.alpha is None or not fit.xmin or not fit.n_tail:
            return None

        first_share = fit.n_tail / fit.n_values
        last_value = float(self.values[-1])
        last_share = first_share * (last_value / fit.xmin) ** (1 - fit.alpha)
        # A steep law would go on for decades below the data, and squash them.
        least_share = 0.3 / len(self.values)
        if last_share < least_share:
            last_value = fit.xmin * (least_share / first_share) ** (1 / (1 - fit.alpha))
            last_share = least_share

        is_short = tail_length(fit.n_tail, self.row.columns.get("decades")) == "short"
        tail = "short tail" if is_short else "tail"
        label = f"alpha {fit.alpha:.2f}, {tail} of {fit.n_tail}"
        if fit.status == "at-bound":
            label += ", at-bound"
        shade = AMBER if is_short else GREEN
        return Series(label, [fit.xmin, last_value], [first_share, last_share], "dashes", shade)


def read_curves(run: Run, rows: Iterable[FitRow]) -> Iterator[Curves]:
    """The curves of those fits that have values. Give the rows of one step together."""
    for spectrum in run.spectra(rows):
        if len(spectrum.values):
            yield Curves.of(spectrum)


@functools.lru_cache(256)
def tail_ranks(count: int, points: int = TAIL_POINTS) -> np.ndarray:
    """The ranks to draw, with 1 for the largest value: all at first, and then ever fewer."""
    return np.unique(np.geomspace(1, count, points).round().astype(int))


def log_range(samples: Iterable[np.ndarray]) -> tuple[float, float]:
    """The ends of a density's axis, in log10."""
    ends = [(values[int(LEFT_OUT * len(values))], values[-1]) for values in samples]
    logs = np.log10(ends, dtype=float)
    low = float(logs.min())
    high = float(logs.max())
    margin = 0.01 * (high - low) if high - low > 1e-9 else 0.01
    return low - margin, high + margin


def bin_count(n_values: int, most: int = BINS) -> int:
    """Fewer bins for fewer values."""
    return min(most, max(6, round(2 * n_values**0.5)))


def tail_panel(curves: Curves) -> Panel:
    """The share of values at least as large, on axes where a power law is a straight line."""
    series = []
    for index, draw in enumerate(curves.draws[:MAX_DRAWS_SHOWN]):
        label = f"{curves.null} null" if index == 0 else ""
        series.append(_tail(label, draw, "line", LIGHT_GREY))
    series.append(_tail("measured", curves.values, "points", colour(0)))
    for theory, values in curves.predictions.items():
        series.append(_tail(theory, values, "line", "black"))
    fitted_line = curves.fitted_line()
    if fitted_line:
        series.append(fitted_line)

    # The smallest fifth of the values would leave the tail a sliver of the axis.
    start = min(values[len(values) // 5] for values in (curves.values, *curves.draws))
    if curves.row.fit.xmin:
        start = min(start, curves.row.fit.xmin)
    series = [_cut_below(start, each) for each in series]
    return Panel(_title(curves), series, curves.row.spectrum, TAIL_AXIS, log_x=True, log_y=True)


def density_panel(curves: Curves) -> Panel:
    """The whole spectrum as a histogram."""
    low, high = log_range([curves.values, *curves.draws])
    edges = np.linspace(low, high, bin_count(len(curves.values)) + 1)

    series = []
    if curves.draws:
        series.append(_density(f"{curves.null} null", curves.pooled_draws(), edges, GREY))
    series.append(_density("measured", curves.values, edges, colour(0)))
    for theory, values in curves.predictions.items():
        series.append(_density(theory, values, edges, "black"))
    return Panel(_title(curves), series, curves.row.spectrum, "density of log10", log_x=True)


def _tail(label: str, values: np.ndarray, style: Style, shade: str) -> Series:
    ranks = tail_ranks(len(values))
    return Series(label, values[-ranks], ranks / len(values), style, shade)


def _density(label: str, values: np.ndarray, log_edges: np.ndarray, shade: str) -> Series:
    """A histogram of log10 of the values, in which all of them would have an area of 1."""
    counts = np.diff(np.searchsorted(values, 10**log_edges))
    heights = counts / len(values) / np.diff(log_edges)
    centres = 10 ** ((log_edges[1:] + log_edges[:-1]) / 2)
    return Series(label, centres, heights, "stairs", shade)


def _cut_below(start: float, series: Series) -> Series:
    x = np.asarray(series.x)
    y = np.asarray(series.y)
    is_kept = x >= start
    return attrs.evolve(series, x=x[is_kept], y=y[is_kept])


def _title(curves: Curves) -> str:
    return f"{curves.row.matrix}: step {curves.row.step}"
