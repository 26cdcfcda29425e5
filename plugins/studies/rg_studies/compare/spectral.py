"""The spectral figures of runs, such as alpha, by step and by matrix."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean

from rgcore.analysis.rows import FitRow
from rgcore.base.console import Row, note
from rgcore.base.errors import DamagedError
from rgcore.plugin.analysis import Column

from .gather import Trained
from .intervals import interval, paired_tests

ALPHA = Column("alpha", level=2)
HILL = Column("alpha_hill", "Hill exponent")
LAST = "last"  # the checkpoint of a spectral contrast: the last sampled step that has the figure
Place = tuple[str, str | None, str]  # spectrum, layer type (None for all), figure
ByMatrix = dict[str, float]


def with_own(columns: Iterable[Column]) -> list[Column]:
    """The fit's own figures, and then the plugins', each once."""
    return list({column.name: column for column in (ALPHA, HILL, *columns)}.values())


def figures_of(row: FitRow, columns: Iterable[Column]) -> dict[str, float]:
    """Those that the row has."""
    found = ((c.name, row.fit.alpha if c is ALPHA else row.columns.get(c.name)) for c in columns)
    return {name: value for name, value in found if isinstance(value, int | float)}


class RunFigures:
    """One run's figures: their means over matrices at each step, and each matrix's at the last.

    A figure's last step may come before the run's: a final rate of 0 leaves no update to fit.
    """

    def __init__(self, by_step: Iterable[tuple[int, list[FitRow]]], columns: list[Column]) -> None:
        self.means: dict[Place, dict[int, float]] = defaultdict(dict)
        self.last: dict[Place, ByMatrix] = {}
        self.age: dict[Place, int] = {}  # of `last`, in sampled steps before the run's end
        self.end = 0  # the last sampled step
        for step, rows in by_step:
            self.end = step
            now: dict[Place, ByMatrix] = defaultdict(dict)
            for row in rows:
                for name, value in figures_of(row, columns).items():
                    for kind in dict.fromkeys((None, row.columns.get("type"))):
                        now[row.spectrum, kind, name][row.matrix] = value
            for place, by_matrix in now.items():
                self.means[place][step] = sum(by_matrix.values()) / len(by_matrix)
            self.last |= now
            self.age = {place: 0 if place in now else self.age[place] + 1 for place in self.last}

    def minus(self, other: "RunFigures", place: Place) -> float | None:
        """The mean over the matrices for which both have the figure, at like moments.

        Runs of one length must have it at the same step. Others need be equally near their ends.
        """
        if place not in self.last or place not in other.last:
            return None
        if self.end == other.end:
            are_alike = max(self.means[place]) == max(other.means[place])
        else:
            are_alike = self.age[place] == other.age[place]
        if not are_alike:
            return None
        theirs = other.last[place]
        shared = [x - theirs[name] for name, x in self.last[place].items() if name in theirs]
        return fmean(shared) if shared else None


def read_figures(runs: Iterable[Trained], columns: list[Column]) -> dict[int | None, RunFigures]:
    """By seed, of the runs whose spectra may be pooled."""
    found = {}
    for member in (member for member in runs if member.pools_spectra):
        try:
            stored = member.run.analysis(member.manifest.analysis)
            found[member.seed] = RunFigures(stored.by_step(), with_own(columns))
        except DamagedError as error:
            note(f"{error} That run is left out of the spectral curves and contrasts.")
    return found


def _places(runs: Iterable[RunFigures]) -> list[Place]:
    """Means over all matrices first. A lone type would only repeat them."""
    places = list(dict.fromkeys(place for run in runs for place in run.means))
    several = len({kind for _, kind, _ in places} - {None}) > 1
    return [p for p in places if p[1] is None] + [p for p in places if p[1] is not None and several]


def _label(place: Place) -> Row:
    return dict(zip(("spectrum", "type", "figure"), place, strict=True))


def curve_rows(arms: Mapping[str, Mapping[int | None, RunFigures]]) -> Iterator[Row]:
    """curves.csv: averaged within each run, and then over the runs."""
    for place in _places(run for runs in arms.values() for run in runs.values()):
        for arm, runs in arms.items():
            by_step = defaultdict(list)
            for run in runs.values():
                for step, mean in run.means.get(place, {}).items():
                    by_step[step].append(mean)
            label = {"arm": arm} | _label(place)
            yield from (label | {"step": s} | interval(by_step[s]) for s in sorted(by_step))


def figure_contrasts(
    arms: Mapping[str, Mapping[int | None, RunFigures]], listed: Sequence[tuple[str, str]]
) -> list[Row]:
    """The rows of contrasts.csv for these pairs, before their correction."""
    places = _places(run for runs in arms.values() for run in runs.values())
    samples = {}
    for arm, other in listed:
        matched = [(run, arms[other][s]) for s, run in arms[arm].items() if s in arms[other]]
        for place in places:
            by_seed = [ours.minus(theirs, place) for ours, theirs in matched]
            differences = [each for each in by_seed if each is not None]
            if differences:
                samples[arm, other, place] = differences

    rows = []
    tests = paired_tests(list(samples.values()))
    for (arm, other, place), test in zip(samples, tests, strict=True):
        metric = ":".join(filter(None, place))
        label = {"arm": arm, "versus": other, "checkpoint": LAST, "metric": metric}
        rows.append(label | test | _label(place))
    return rows
