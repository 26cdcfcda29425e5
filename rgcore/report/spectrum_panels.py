"""The figures of a run's spectra and fits."""

import functools
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from ..analysis.rows import FitRow
from ..base.console import Row
from ..plugin.analysis import DIFFERS, Column
from ..store.analyses import StoredAnalysis, StoredSpectra
from .figures import GREY, RED, Numbers, Panel, Series, colour
from .page import Section

AMBER = "#d98e04"
MAX_DETAILED = 30  # spectra that get figures of their own
MAX_DRAWS_SHOWN = 8
MAX_LINEAR_ALPHA = 12  # past it the axis is logarithmic, so that 2 and 3 stay apart
_IN_ORDER = "matrix, in the table's order"
_TRENDS = (
    Column("n_tail", "tail size"),
    Column("ks", "KS distance"),
    Column("alpha_hill", "Hill exponent"),
)
History = dict[str, "array[float]"]  # by column


def spectrum_sections(
    stored: StoredAnalysis, final: Sequence[Row], verdicts: Sequence[Row]
) -> list[Section]:
    histories: dict[tuple[str, str], History] = defaultdict(lambda: defaultdict(lambda: array("d")))
    latest: dict[tuple[str, str], FitRow] = {}
    trends = [*_TRENDS, *stored.record.columns]
    for each in stored.rows():
        history, flat = histories[key := (each.matrix, each.spectrum)], each.flat()
        for column in ("step", "alpha", *(trend.name for trend in trends)):
            value = flat.get(column)
            history[column].append(value if isinstance(value, int | float) else np.nan)
        if each.fit.status == "at-bound":
            history["bound_steps"].append(each.step)
            history["bound_alphas"].append(history["alpha"][-1])
        if each.fit.n_values and each.fit.status != "non-finite":
            latest[key] = each
    drawable = [row for row in final if (row["matrix"], row["spectrum"]) in latest]
    detailed = sorted(drawable, key=lambda row: row["verdict"] != DIFFERS)[:MAX_DETAILED]
    spectra_at = functools.lru_cache(1)(stored.spectra)
    sections = []
    for spectrum in dict.fromkeys(row["spectrum"] for row in drawable):
        rows = [row for row in drawable if row["spectrum"] == spectrum]
        shown, panels = [row for row in rows if row in detailed], []
        by_matrix = {row["matrix"]: histories[row["matrix"], spectrum] for row in rows}
        over_time = {name: each for name, each in by_matrix.items() if len(each["step"]) > 1}
        if len(rows) > 3 or not over_time:
            panels.append(_alpha_by_matrix(spectrum, rows))
            panels += [_by_matrix(spectrum, column, rows) for column in stored.record.columns]
        for row in shown:
            key = (row["matrix"], spectrum)
            if row["matrix"] in over_time:
                panels.append(_alpha_by_step(row, histories[key], verdicts))
            panels.append(_log_log(latest[key], row["null"], spectra_at(latest[key].step)))
        panels += [_trend(spectrum, column, over_time) for column in trends]
        panels = [panel for panel in panels if panel.series]
        text = "Grey is the null, whose range may run off the top. The dotted line is alpha = 2."
        text += " A fit in amber has too short a tail to be evidence of a power law."
        if len(shown) < len(rows):
            text += f" {len(shown)} of {len(rows)} matrices have figures; fits.csv has them all."
        sections.append(Section(spectrum, text, panels=panels))
    return sections


def _alpha_by_matrix(spectrum: str, rows: Sequence[Row]) -> Panel:
    def column(key: str) -> list[float | None]:
        return [row[key] for row in rows]

    places = range(1, len(rows) + 1)
    series = [Series("alpha", places, column("alpha_median"), "points", colour(0))]
    if any(null := column("null_alpha_median")):
        low, high = column("null_alpha_low"), column("null_alpha_high")
        series.insert(0, Series("null", places, null, "points", GREY, low, high))
    bound = {i: row for i, row in enumerate(rows, 1) if row["status"] == "at-bound"}
    series += _bound_marks(list(bound), [row["alpha_median"] for row in bound.values()])
    return _alpha_panel(f"{spectrum}: alpha by matrix", series, _IN_ORDER)


def _alpha_by_step(row: Row, history: History, verdicts: Sequence[Row]) -> Panel:
    series = []
    same = ("matrix", "spectrum", "null")
    if row["null"] and (windows := [v for v in verdicts if all(v[k] == row[k] for k in same)]):
        steps = [window[end] for window in windows for end in ("first_step", "last_step")]
        centre, low, high = (
            np.array([window[f"null_alpha_{key}"] for window in windows], dtype=float).repeat(2)
            for key in ("median", "low", "high")
        )
        series.append(Series(row["null"], steps, centre, "dashes", GREY, low, high))
    series.append(Series("alpha", history["step"], history["alpha"], colour=colour(0)))
    series += _bound_marks(history["bound_steps"], history["bound_alphas"])
    return _alpha_panel(f"{row['matrix']} {row['spectrum']}: alpha", series, "step")


def _bound_marks(places: Numbers, alphas: Numbers) -> list[Series]:
    """At-bound fits: crosses on the alphas that they kept, and ticks at 1 where they kept none."""
    x, y = np.array(places, dtype=float), np.array(alphas, dtype=float)
    kept = np.isfinite(y)
    marks = [
        Series("at-bound: best in range", x[kept], y[kept], "crosses", RED),
        Series("at-bound: none in range", x[~kept], np.ones((~kept).sum()), "ticks", RED),
    ]
    return [series for series in marks if len(series.x)]


def _alpha_panel(title: str, series: list[Series], x_label: str) -> Panel:
    """Every alpha is in view. A null's range, which can be vast, is not let squash them."""

    def largest(groups: Iterable[Numbers | None]) -> float:
        arrays = [np.array(group, dtype=float) for group in groups if group is not None]
        return float(np.nanmax(np.concatenate([[2.0], *arrays])))

    steepest = largest(each.y for each in series)
    log_y = steepest > MAX_LINEAR_ALPHA
    room = 2 * steepest if log_y else 1.1 * MAX_LINEAR_ALPHA
    limits = (0.9, room) if largest(each.high for each in series) > room else None
    return Panel(title, series, x_label, log_y=log_y, level=2, y_limits=limits)


def _log_log(row: FitRow, null: str | None, spectra: StoredSpectra) -> Panel:
    def survival(label: str, values: np.ndarray, style: str, shade: str) -> Series:
        # Every one of the largest values, and ever fewer towards the bulk.
        ranks = np.unique(np.geomspace(1, len(values), 160).round().astype(int))
        return Series(label, values[-ranks], ranks / len(values), style, shade)  # type: ignore[arg-type]

    draws = spectra.draws(row, null)[:MAX_DRAWS_SHOWN] if null else []
    series = [
        survival("" if index else str(null), draw, "line", "#bbbbbb")
        for index, draw in enumerate(draws)
        if len(draw)
    ]
    values, fit = (sample := spectra.sample(row)).values, row.fit
    assert isinstance(values, np.ndarray)
    series.append(survival("spectrum", values, "points", colour(0)))
    series += [survival(name, x, "line", "black") for name, x in sample.predictions.items()]
    if fit.alpha is not None and fit.xmin and fit.n_tail:
        ends = np.array([fit.xmin, values[-1]])
        shares = fit.n_tail / fit.n_values * (ends / fit.xmin) ** (1 - fit.alpha)
        is_short = row.flat()["tail"] == "short"
        label = f"alpha {fit.alpha:.2f}, {'short ' * is_short}tail of {fit.n_tail}"
        label += ", at-bound" if fit.status == "at-bound" else ""
        # A steep law would go on for decades below the data, and squash them.
        floor = 0.1 / len(values)
        if shares[-1] < floor:
            ends[-1] = fit.xmin * (floor / shares[0]) ** (1 / (1 - fit.alpha))
            shares[-1] = floor
        series.append(Series(label, ends, shares, "dashes", AMBER if is_short else RED))
    title = f"{row.matrix} {row.spectrum}: step {row.step}"
    return Panel(title, series, "value", "share at least as large", log_x=True, log_y=True)


def _trend(spectrum: str, column: Column, histories: dict[str, History]) -> Panel:
    series = [
        Series(matrix, history["step"], history[column.name], colour=colour(index))
        for index, (matrix, history) in enumerate(histories.items())
        if np.isfinite(history[column.name]).any()
    ]
    return Panel(f"{spectrum}: {column.title}", series, level=column.level)


def _by_matrix(spectrum: str, column: Column, rows: Sequence[Row]) -> Panel:
    values = [row.get(f"{column.name}_median") for row in rows]
    series = [Series(column.title, range(1, len(rows) + 1), values, "points")]
    title, present = f"{spectrum}: {column.title} by matrix", set(values) != {None}
    return Panel(title, series if present else [], _IN_ORDER, level=column.level)
