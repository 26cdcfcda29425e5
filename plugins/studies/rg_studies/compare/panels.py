"""The plots of a comparison of arms. An arm has one colour in all of them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import attrs

from rg_reports.figures import GREY, Panel, Series, colour
from rgcore.base.console import Row

from .comparison import Comparison, plugin_metrics
from .gather import is_rate
from .intervals import interval, interval_keys
from .spectral import ALPHA, with_own
from .tuning import LOSS, Family
from .wording import Tables, cut_title

MAX_ARMS_DRAWN = 8
MAX_FOREST_ROWS = 28


class Panels:
    """Describes each plot; the page draws those that it is given."""

    def __init__(self, comparison: Comparison, tables: Tables) -> None:
        self._comparison, self._tables = comparison, tables
        self._entered = [entrant.best.arm for entrant in comparison.contest.entrants]
        order = list(dict.fromkeys([*self._entered, *comparison.ranking]))
        self._colours = {arm: colour(index) for index, arm in enumerate(order)}
        self.drawn = [arm for arm in order if arm in comparison.followed][:MAX_ARMS_DRAWN]
        self._columns = {column.name: column for column in with_own(comparison.columns)}
        self._curves: dict[Any, dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
        for row in tables["curves"]:
            self._curves[row["spectrum"], row["type"], row["figure"]][row["arm"]].append(row)

    def standing(self) -> Panel | None:
        """The leader against each other entrant; where there is no interval, their curves."""
        leader = self._entered[0]
        rows = [r for r in self._comparison.contest.on(LOSS) if r["arm"] == leader and r["n"] > 1]
        if not rows:
            panel = self._curve("val_loss", self._entered[:MAX_ARMS_DRAWN])
            title = cut_title("val_loss", MAX_ARMS_DRAWN, len(self._entered), "arms")
            return attrs.evolve(panel, title=title) if panel else None
        title = cut_title("lead in best val_loss", MAX_ARMS_DRAWN, len(rows), "rivals")
        rows = rows[:MAX_ARMS_DRAWN]
        series = [
            _bars([row], self._colours[row["versus_arm"]], first=at) for at, row in enumerate(rows)
        ]
        names = [row["versus_arm"] for row in rows]
        return Panel(title, series, f"{leader} minus each", level=0, rows=names)

    def race(self, target: float) -> Panel | None:
        """The curves of the loss, near the target."""
        racing = [setting.arm for setting in self._comparison.contest.soonest("steps")]
        panel = self._curve("val_loss", racing[:MAX_ARMS_DRAWN])
        if not panel:
            return None
        lowest = min(target, *(min(series.y) for series in panel.series))
        ends = max(target, *(min(series.y) for series in panel.series))
        highest = max(max(series.y) for series in panel.series)
        span = max(ends - lowest, (highest - lowest) / 10) or 1.0
        limits = lowest - span / 5, max(ends + span / 5, min(highest, ends + 3 * span))
        title = cut_title("val_loss and its target", MAX_ARMS_DRAWN, len(racing), "arms")
        return attrs.evolve(panel, title=title, level=target, y_limits=limits)

    def tuning(self) -> Panel | None:
        """Every family along the key that most of them vary."""
        families = self._comparison.contest.families
        keys = [next(iter(family.axes)) for family in families if family.axes]
        if not keys:
            return None
        key = max(keys, key=keys.count)
        title = cut_title(f"loss against {key}", MAX_ARMS_DRAWN, len(families), "families")
        return self._profile(title, families[:MAX_ARMS_DRAWN], key, bands=False)

    def profiles(self) -> Iterator[Panel]:
        """Each family along each key that it varies."""
        for family in self._comparison.contest.families:
            for key in family.axes:
                if panel := self._profile(f"{family.name}: loss against {key}", [family], key):
                    yield panel

    def _profile(
        self, title: str, families: Sequence[Family], key: str, bands: bool = True
    ) -> Panel | None:
        """At each value of the key, the least mean loss. A cross marks one that has diverged."""
        lines, failures = [], []
        for family in families:
            shade = self._colours[family.best.arm] if family.candidates else GREY
            by_value = defaultdict(list)
            for each in family.settings:
                if isinstance(value := each.values.get(key), int | float):
                    if each.losses:
                        by_value[value].append(interval(list(each.losses.values())))
                    if each.diverged:
                        failures.append((value, shade))
            if values := sorted(by_value):
                rows = [min(by_value[value], key=lambda row: row["mean"]) for value in values]
                line = _band(family.name, values, rows, shade)
                lines.append(line if bands else attrs.evolve(line, low=None, high=None))
        if not lines:
            return None
        low, high = (pick(y for line in lines for y in line.y) for pick in (min, max))
        is_steep = high > 3 * low > 0
        top = high * 1.3 if is_steep else high + (high - low) / 10
        crosses = [Series("", [value], [top], "crosses", shade) for value, shade in failures]
        values = [x for series in (*lines, *crosses) for x in series.x]
        is_wide = min(values) > 0 and (is_rate(key) or max(values) > 8 * min(values))
        label = key + "; a cross marks a divergence" * bool(crosses)
        return Panel(title, [*lines, *crosses], label, "best val_loss", is_wide, is_steep)

    def curves(self) -> Iterator[Panel]:
        """Of the scores and the plugins' metrics."""
        finals = [self._comparison.complete[arm][0].metrics[-1] for arm in self.drawn]
        scores = _shown((key for row in finals for key in row), ("val_", "train_", "test_"))
        added = dict.fromkeys(key for row in finals for key in plugin_metrics(row))
        peaks = _shown((key for row in finals for key in row), ("max_",))
        added |= dict.fromkeys(key for key in peaks if key != "max_update_ratio")
        panels = (self._curve(metric, self.drawn) for metric in (*scores, "update_ratio", *added))
        return filter(None, panels)

    def _curve(self, metric: str, arms: Sequence[str]) -> Panel | None:
        series = []
        for arm in arms:
            runs, by_step = self._comparison.complete[arm], defaultdict(list)
            for row in (row for run in runs for row in run.metrics):
                if row.get(metric) is not None and row["step"]:  # step 0 would squash the rest
                    by_step[row["step"]].append(row[metric])
            if steps := sorted(step for step, found in by_step.items() if len(found) == len(runs)):
                rows = [interval(by_step[step]) for step in steps]
                series.append(_band(arm, steps, rows, self._colours[arm]))
        if is_log := metric == "update_ratio":  # where a band that passes zero cannot be drawn
            series = [attrs.evolve(line, low=None, high=None) for line in series]
        return Panel(metric, series, log_y=is_log) if series else None

    def spectral_curve(self, spectrum: str, kind: str | None, figure: str) -> Panel:
        """One figure against step, over all matrices or those of one type."""
        by_arm, column = self._curves[spectrum, kind, figure], self._columns[figure]
        series = [
            _band(arm, [row["step"] for row in by_arm[arm]], by_arm[arm], self._colours[arm])
            for arm in self.drawn
            if arm in by_arm
        ]
        return Panel(f"{spectrum}, {kind or 'all layers'}: {column.title}", series)

    def spectral_curves(self, by_type: bool) -> list[Panel]:
        """By type, they come a figure at a time, so that a cut list still has every type."""
        places = [place for place in self._curves if (place[1] is not None) == by_type]
        spectra, figures = list(dict.fromkeys(p[0] for p in places)), list(self._columns)
        places.sort(key=lambda place: (spectra.index(place[0]), figures.index(place[2])))
        return [self.spectral_curve(*place) for place in places]

    def forests(self, contrasts: Sequence[Row]) -> Iterator[Panel]:
        """Of the validation loss and the test scores."""
        for metric in _shown((row["metric"] for row in contrasts), ("val_loss", "test_")):
            for checkpoint in ("best", "final"):
                wanted = checkpoint, metric
                rows = [row for row in contrasts if (row["checkpoint"], row["metric"]) == wanted]
                title = cut_title(f"{checkpoint} {metric}", MAX_FOREST_ROWS, len(rows), "pairs")
                rows = rows[:MAX_FOREST_ROWS]
                if rows:
                    names = [f"{row['arm']} - {row['versus']}" for row in rows]
                    yield Panel(title, [_bars(rows, colour(0))], "difference", level=0, rows=names)

    def last_spectra(self) -> Iterator[Panel]:
        """Each figure at the last step: against depth, or else arm by arm."""
        groups = defaultdict(list)
        for column in (ALPHA, *self._comparison.columns):
            for row in self._tables["spectra"]:
                if row["arm"] in self.drawn and column.name in row:
                    place = row["matrix"] if row["block"] is None else row["type"]
                    groups[column, row["spectrum"], place].append(row)
        for (column, spectrum, place), rows in groups.items():
            title, level, key = f"{place} {spectrum}: {column.title}", column.level, column.name
            if len({row["block"] for row in rows}) == 1:
                series = [_bars(rows, colour(0), key)]
                if column is ALPHA and any(nulls := [row.get("null_alpha") for row in rows]):
                    series.append(Series("null", nulls, range(len(rows)), "crosses", GREY))
                yield Panel(title, series, key, level=level, rows=[row["arm"] for row in rows])
                continue
            series = []
            for arm in self.drawn:
                own = sorted(
                    (r for r in rows if r["arm"] == arm), key=lambda row: row["block"] or 0
                )
                series.append(_band(arm, [r["block"] for r in own], own, self._colours[arm], key))
            yield Panel(title, series, "block", level=level)


def _shown(metrics: Iterable[str], prefixes: Sequence[str]) -> list[str]:
    """In the order of the prefixes. A perplexity says nothing that its loss does not."""
    names = [name for name in dict.fromkeys(metrics) if "_perplexity" not in name]
    return [name for prefix in prefixes for name in names if name.startswith(prefix)]


def _band(
    label: str, x: Sequence[Any], rows: Sequence[Row], shade: str, key: str = "mean"
) -> Series:
    mean, low, high = ([row.get(name) for row in rows] for name in interval_keys(key))
    return Series(label, x, mean, "line", shade, low, high)


def _bars(rows: Sequence[Row], shade: str, key: str = "mean", first: int = 0) -> Series:
    band = _band("", range(first, first + len(rows)), rows, shade, key)
    return Series("", band.y, band.x, "intervals", shade, band.low, band.high)
