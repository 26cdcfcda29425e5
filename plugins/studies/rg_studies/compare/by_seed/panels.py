"""The plots of a comparison of arms. An arm has one colour in all of them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import attrs

from rg_reports.api import ALPHA, GREY, DepthLine, FigureKey, Panel, Series, colour, depth_panel
from rgcore import Column

from ...stats.families import LOSS, Family, is_rate
from ...stats.intervals import Interval, t_interval
from ..figures import with_exponents
from ..members import Trained
from ..phrases import cut_title, some
from .comparison import Comparison
from .contrasts import Contrast
from .outcomes import Quantity, plugin_metrics
from .pooled import PooledSummary
from .spectral import Curve

MAX_ARMS_DRAWN = 8
MAX_FOREST_ROWS = 28


class Panels:
    """Describes each plot; the page draws those that it is given."""

    def __init__(self, comparison: Comparison) -> None:
        self._comparison = comparison
        self._contest = comparison.contest
        self._columns = {column.name: column for column in with_exponents(comparison.columns)}

        order = list(dict.fromkeys([*self._contest.entered_arms, *comparison.ranking]))
        self._colours = {arm: colour(index) for index, arm in enumerate(order)}
        self.drawn = [arm for arm in order if arm in comparison.followed][:MAX_ARMS_DRAWN]

        self._curves: dict[FigureKey, dict[str, Curve]] = defaultdict(dict)
        for curve in comparison.curves:
            self._curves[curve.key][curve.arm] = curve

    # The contest.

    def standing(self) -> Panel | None:
        """The leader against each other entrant; where there is no interval, their curves."""
        entered = self._contest.entered_arms
        leader = entered[0]
        results = [
            result
            for result in self._contest.on(LOSS)
            if result.arm == leader and result.difference.n > 1
        ]
        if not results:
            panel = self.metric_curve("val_loss", entered[:MAX_ARMS_DRAWN])
            title = cut_title("val_loss", MAX_ARMS_DRAWN, len(entered), "arms")
            return attrs.evolve(panel, title=title) if panel else None

        title = cut_title("lead in best val_loss", MAX_ARMS_DRAWN, len(results), "rivals")
        series = []
        pairs = []
        for row, result in enumerate(results[:MAX_ARMS_DRAWN]):
            series.append(_bars([result.difference], self._colours[result.versus_arm], row))
            pairs.append(f"{leader} - {result.versus_arm}")
        return Panel(title, series, "difference; below 0, the first leads", level=0, rows=pairs)

    def race(self, target: float) -> Panel | None:
        """The curves of the loss, near the target."""
        racing = [setting.arm for setting in self._contest.soonest("steps")]
        panel = self.metric_curve("val_loss", racing[:MAX_ARMS_DRAWN])
        if not panel:
            return None
        title = cut_title("val_loss and its target", MAX_ARMS_DRAWN, len(racing), "arms")
        limits = _limits_around(target, panel.series)
        return attrs.evolve(panel, title=title, level=target, y_limits=limits)

    def forests(self, contrasts: Sequence[Contrast]) -> Iterator[Panel]:
        """Forest plots of the contrasts in validation loss and in the test scores."""
        metrics = [contrast.quantity.metric for contrast in contrasts]
        for metric in _with_prefixes(metrics, ("val_loss", "test_")):
            for checkpoint in ("best", "final"):
                own = [each for each in contrasts if each.quantity == Quantity(checkpoint, metric)]
                if not own:
                    continue
                title = cut_title(f"{checkpoint} {metric}", MAX_FOREST_ROWS, len(own), "pairs")
                shown = own[:MAX_FOREST_ROWS]
                bars = _bars([contrast.test for contrast in shown], colour(0))
                names = [f"{contrast.arm} - {contrast.versus}" for contrast in shown]
                yield Panel(title, [bars], "difference", level=0, rows=names)

    # The tuning.

    def tuning(self) -> Panel | None:
        """Every family along the key that most of them vary."""
        families = self._contest.families
        keys = [next(iter(family.axes)) for family in families if family.axes]
        if not keys:
            return None
        key = max(keys, key=keys.count)
        title = cut_title(f"loss against {key}", MAX_ARMS_DRAWN, len(families), "families")
        return self._profile(title, families[:MAX_ARMS_DRAWN], key, with_bands=False)

    def profiles(self) -> Iterator[Panel]:
        """Each family along each key that it varies."""
        for family in self._contest.families:
            for key in family.axes:
                title = f"{family.name}: loss against {key}"
                panel = self._profile(title, [family], key, with_bands=True)
                if panel:
                    yield panel

    def _profile(
        self, title: str, families: Sequence[Family], key: str, with_bands: bool
    ) -> Panel | None:
        """At each value of the key, the least mean loss. A cross marks one that has diverged."""
        lines = []
        divergences = []
        for family in families:
            shade = self._colours[family.best.arm] if family.candidates else GREY
            losses, diverged_at = _profile_of(family, key)
            divergences += [(value, shade) for value in diverged_at]
            if losses:
                line = band(family.name, list(losses), list(losses.values()), shade)
                lines.append(line if with_bands else _without_band(line))
        if not lines:
            return None

        # The crosses go a little above the highest loss.
        low = min(min(line.y) for line in lines)
        high = max(max(line.y) for line in lines)
        log_y = low > 0 and high > 3 * low
        top = high * 1.3 if log_y else high + (high - low) / 10
        crosses = [Series("", [value], [top], "crosses", shade) for value, shade in divergences]

        values = [value for series in lines + crosses for value in series.x]
        log_x = min(values) > 0 and (is_rate(key) or max(values) > 8 * min(values))
        x_label = f"{key}; a cross marks a divergence" if crosses else key
        hidden = dict.fromkeys(other for family in families for other in family.keys_beside(key))
        if hidden:
            title += f", each point the least over {some(hidden, 3)}"
        return Panel(title, lines + crosses, x_label, "best val_loss", log_x, log_y)

    # The metrics.

    def metric_curves(self) -> Iterator[Panel]:
        """The scores and the plugins' metrics, against step."""
        final_rows = [self._comparison.complete[arm][0].metrics[-1] for arm in self.drawn]
        names = [name for row in final_rows for name in row]
        scores = _with_prefixes(names, ("val_", "train_", "test_"))
        added = [name for row in final_rows for name in plugin_metrics(row)]
        peaks = [name for name in _with_prefixes(names, ("max_",)) if name != "max_update_ratio"]

        for metric in dict.fromkeys([*scores, "update_ratio", *added, *peaks]):
            panel = self.metric_curve(metric, self.drawn)
            if panel:
                yield panel

    def metric_curve(self, metric: str, arms: Sequence[str]) -> Panel | None:
        """One column of metrics.csv against step, as each arm's mean with its band."""
        log_y = metric == "update_ratio"
        series = []
        for arm in arms:
            means = _mean_metric(self._comparison.complete[arm], metric)
            if means:
                line = band(arm, list(means), list(means.values()), self._colours[arm])
                # A band that passes zero cannot be drawn on a log scale.
                series.append(_without_band(line) if log_y else line)
        return Panel(metric, series, log_y=log_y) if series else None

    # The spectra.

    def spectral_curve(self, key: FigureKey) -> Panel:
        """One figure against step, over all matrices or those of one type."""
        series = []
        for arm in self.drawn:
            curve = self._curves[key].get(arm)
            if curve:
                intervals = list(curve.by_step.values())
                series.append(band(arm, curve.steps, intervals, self._colours[arm]))
        title = self._columns[key.figure].title
        return Panel(f"{key.spectrum}, {key.type or 'all layers'}: {title}", series)

    def spectral_curves(self, by_type: bool) -> list[Panel]:
        """By type, they come a figure at a time, so that a cut list still has every type."""
        keys = [key for key in self._curves if (key.type is not None) == by_type]
        spectra = list(dict.fromkeys(key.spectrum for key in keys))
        figures = list(self._columns)
        keys.sort(key=lambda key: (spectra.index(key.spectrum), figures.index(key.figure)))
        return [self.spectral_curve(key) for key in keys]

    def last_spectra(self) -> Iterator[Panel]:
        """Each figure at the last step: against depth, or else arm by arm."""
        summaries = [
            summary
            for summary in self._comparison.summaries
            if summary.subject.matrix and summary.arm in self.drawn
        ]
        groups = defaultdict(list)
        for column in (ALPHA, *self._comparison.columns):
            for summary in summaries:
                subject = summary.subject
                place = subject.matrix if subject.block is None else subject.type
                if column.name in summary.figures:
                    groups[column, subject.spectrum, place].append(summary)

        for (column, spectrum, place), own in groups.items():
            title = f"{place} {spectrum}: {column.title}"
            if len({summary.subject.block for summary in own}) == 1:
                yield _by_arm(title, own, column)
            else:
                lines = [self._depth_line(arm, own, column) for arm in self.drawn]
                yield depth_panel(title, lines, level=column.level)

    def _depth_line(
        self, arm: str, summaries: Sequence[PooledSummary], column: Column
    ) -> DepthLine:
        own = [summary for summary in summaries if summary.arm == arm]
        own.sort(key=lambda summary: summary.subject.block or 0)
        intervals = [summary.figures[column.name] for summary in own]
        return DepthLine(
            arm,
            blocks=[summary.subject.block for summary in own],
            values=[interval.mean for interval in intervals],
            colour=self._colours[arm],
            low=[interval.low for interval in intervals],
            high=[interval.high for interval in intervals],
        )


def _by_arm(title: str, summaries: Sequence[PooledSummary], column: Column) -> Panel:
    """A bar for each arm. Beside alpha, a cross marks the null's alpha."""
    series = [_bars([summary.figures[column.name] for summary in summaries], colour(0))]
    nulls = [summary.mean_of("null_alpha") for summary in summaries]
    if column is ALPHA and any(nulls):
        series.append(Series("null", nulls, range(len(summaries)), "crosses", GREY))
    arms = [summary.arm for summary in summaries]
    return Panel(title, series, column.name, level=column.level, rows=arms)


def _profile_of(family: Family, key: str) -> tuple[dict[float, Interval], list[float]]:
    """The least mean loss at each value of a key, ascending, and the values that diverged."""
    losses = defaultdict(list)
    diverged_at = []
    for setting in family.settings:
        value = setting.values.get(key)
        if not isinstance(value, int | float):
            continue
        if setting.losses:
            losses[value].append(t_interval(list(setting.losses.values())))
        if setting.diverged:
            diverged_at.append(value)

    least = {value: min(losses[value], key=lambda loss: loss.mean) for value in sorted(losses)}
    return least, diverged_at


def _mean_metric(runs: Sequence[Trained], metric: str) -> dict[int, Interval]:
    """The metric's mean at each step at which every run has it."""
    values_by_step = defaultdict(list)
    for run in runs:
        for row in run.metrics:
            if row.get(metric) is not None and row["step"] > 0:  # step 0 would squash the rest
                values_by_step[row["step"]].append(row[metric])

    steps = sorted(step for step, values in values_by_step.items() if len(values) == len(runs))
    return {step: t_interval(values_by_step[step]) for step in steps}


def _limits_around(target: float, curves: Sequence[Series]) -> tuple[float, float]:
    """Limits that show the target and each curve's lowest point, and cut off the early losses."""
    minima = [min(curve.y) for curve in curves]
    bottom = min(target, *minima)
    top = max(target, *minima)
    highest = max(max(curve.y) for curve in curves)
    span = max(top - bottom, (highest - bottom) / 10) or 1.0
    return bottom - span / 5, max(top + span / 5, min(highest, top + 3 * span))


def _with_prefixes(metrics: Iterable[str], prefixes: Sequence[str]) -> list[str]:
    """In the order of the prefixes. A perplexity says nothing that its loss does not."""
    names = [name for name in dict.fromkeys(metrics) if "_perplexity" not in name]
    chosen = []
    for prefix in prefixes:
        chosen += [name for name in names if name.startswith(prefix)]
    return chosen


def band(label: str, x: Sequence[float], intervals: Sequence[Interval], shade: str) -> Series:
    """A line of means, with a band between their limits."""
    means = [interval.mean_or_none for interval in intervals]
    lows = [interval.low for interval in intervals]
    highs = [interval.high for interval in intervals]
    return Series(label, x, means, "line", shade, lows, highs)


def _without_band(line: Series) -> Series:
    return attrs.evolve(line, low=None, high=None)


def _bars(intervals: Sequence[Interval], shade: str, first_row: int = 0) -> Series:
    """A horizontal bar for each interval, one to a row."""
    rows = range(first_row, first_row + len(intervals))
    line = band("", rows, intervals, shade)
    return Series("", line.y, rows, "intervals", shade, line.low, line.high)
