"""One spectrum over a whole model: its plots, and the findings that they show."""

from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from rgcore.base.console import Row
from rgcore.plugin.analysis import Column

from . import wording
from .figures import Panel
from .history import ALPHA, EFFECT, HILL, OWN_COLUMNS, History, medians
from .layer_panels import MAX_LINES, LayerPanels
from .layer_types import early_and_late
from .page import Finding, Section
from .wording import number

MAX_NAMED = 3  # types in one clause
NOTABLE = 1.2  # the least ratio between two alphas that a finding calls a difference
FALSE_TRENDS = 0.05  # the chance that blocks in random order give any type a trend


class Overview:
    """Plots by depth and by type are of the summary, which is of the last steps."""

    def __init__(self, history: History, final: Sequence[Row], followed: Sequence[Column]) -> None:
        self.history, self.name = history, history.spectrum
        self._by_matrix = {row["matrix"]: row for row in final if row["spectrum"] == self.name}
        self.rows = list(self._by_matrix.values())
        self._layers = layers = LayerPanels(history)
        # An embedding or a head is no match for a type that has a matrix in every block.
        self._kinds = layers.deep_types if len(layers.deep_types) > 1 else list(layers.types)
        self._alphas = self._summarised("alpha_median")
        nulls = self._summarised("null_alpha_median")
        effects = self._summarised(EFFECT.name)
        self.alpha_by_type = layers.by_type(ALPHA, self._alphas, self._kinds, nulls)
        self.effect_by_type = layers.by_type(EFFECT, effects, layers.types)

        columns, count = [*OWN_COLUMNS, *followed], len(history.layers)
        is_series = len(history.steps) > 1
        ends = {
            c: effects if c == EFFECT else self._summarised(f"{c.name}_median") for c in columns
        }
        self._by_depth = {c: layers.by_depth(c, ends[c]) for c in columns if layers.deep_types}
        # Each plot takes time, and the page has every column of any one matrix anyway.
        drawn = columns if count > 1 else [ALPHA, *followed]
        self._by_step = {c: layers.by_step(c) for c in drawn if is_series}
        mapped = [ALPHA, HILL, EFFECT, *followed] if count > MAX_LINES else [ALPHA] * (count > 1)
        self._maps = {c: layers.map(c) for c in mapped if is_series}
        self._by_type: list[Panel] = []
        if count > 1 and not layers.deep_types and (count > MAX_LINES or not is_series):
            self._by_type = [self.alpha_by_type, self.effect_by_type]
            self._by_type += [layers.by_type(c, ends[c], layers.types) for c in followed]

    def section(self) -> Section:
        """Every plot that has something in it."""
        panels = [*self._by_depth.values(), *self._by_type]
        panels += [*self._by_step.values(), *self._maps.values()]
        parts = [*wording.unfitted(self.rows), wording.caveats(self.rows)]
        if self._maps and self._layers.deep_types:
            parts.append("In a map of layer by step, each type's blocks run downwards.")
        return Section(
            self.name, " ".join(parts).strip(), panels=list(filter(_has_content, panels))
        )

    def heaviest(self) -> Finding | None:
        """Which types have the heaviest tails."""
        ranked = list(self._layers.ranked(self._kinds, self._alphas).items())
        if len(ranked) < 2:
            return None
        (first, lowest), (second, next_lowest), (last, highest) = *ranked[:2], ranked[-1]
        what = "median alpha" if len(self._layers.types[first]) > 1 else "alpha"
        detail = ["A lower alpha is a heavier tail.", wording.caveats(self.rows)]
        if highest < NOTABLE * lowest:
            text = f"are much alike: {what} {number(lowest)} in {first}, "
            text += f"to {number(highest)} in {last}"
        else:
            then = f", then {second} ({number(next_lowest)})" if len(ranked) > 3 else ""
            text = f"are heaviest in {first} ({what} {number(lowest)}){then}, "
            text += f"and lightest in {last} ({number(highest)})"
            hills = self._layers.ranked(self._kinds, self._summarised(f"{HILL.name}_median"))
            if len(hills) > 3:
                leaders = _listed(list(hills)[:2])
                detail.insert(1, f"The steadier Hill exponent puts {leaders} first.")
        return Finding(f"Tails of {self.name} {text}.", self.alpha_by_type, " ".join(detail))

    def depth(self) -> Finding | None:
        """How each type's alpha differs between the first third of the blocks and the last."""
        changes = {}
        for kind in self._layers.deep_types:
            names = (self.history.layers[index].name for index in self._layers.types[kind])
            early, late = early_and_late(
                [self._by_matrix[n] for n in names if n in self._by_matrix]
            )
            if early and late:
                changes[kind] = (early, late)
        if not changes:
            return None
        ratios = {kind: late / early for kind, (early, late) in changes.items()}
        ordered = sorted(ratios, key=lambda kind: -abs(np.log(ratios[kind])))
        clauses = []
        for word, power in (("heavier (alpha falls)", -1), ("lighter", 1)):
            moved = [kind for kind in ordered if ratios[kind] ** power >= NOTABLE]
            named = [
                f"{kind} ({number(changes[kind][0])} to {number(changes[kind][1])})"
                for kind in moved
            ]
            clauses += [f"{word} in {_listed(named)}"] if named else []
        start, text = "With depth", f"tails become {'; '.join(clauses)}"
        if not clauses:
            text = f"no type's alpha changes by a factor of {NOTABLE} or more"
        limit = NormalDist().inv_cdf(1 - FALSE_TRENDS / 2 / len(changes))
        lines = {kind: self._layers.along_depth(kind, self._alphas)[1] for kind in ordered}
        if steady := [kind for kind, line in lines.items() if abs(trend_score(line)) > limit]:
            trend = f"From block to block, the trend is beyond chance in {_listed(steady)}."
        elif (blocks := max(map(len, lines.values()))) - 1 <= limit**2:
            start = f"Over only {blocks} blocks"
            trend = "They are too few to tell a trend from chance."
        else:
            trend = "Alpha jumps from block to block, and no type has a trend beyond chance."
        detail = f"Numbers are the median alpha in the first and last third of the blocks. {trend}"
        return Finding(f"{start}, {text}.", self._by_depth[ALPHA], detail)

    def over_steps(self) -> Finding | None:
        """How the exponents moved, among the matrices that have one at both ends."""
        alphas = self.history.values[ALPHA.name]
        if len(fitted := np.flatnonzero(np.isfinite(alphas).any(0))) < 2:
            return None
        ends = fitted[[0, -1]]

        def moved(column: Column, members: Sequence[int] | slice) -> tuple[float, float] | None:
            pairs = self.history.values[column.name][members][:, ends]
            pairs = pairs[np.isfinite(pairs).all(1)]
            return tuple(medians(pairs)) if len(pairs) else None

        if not (alpha := moved(ALPHA, slice(None))):
            return None
        first, last = self.history.steps[ends]
        what = "median alpha" if len(alphas) > 1 else "alpha"
        text = f"Between steps {first:,} and {last:,}, the {what} of {self.name} {_went(*alpha)}."
        detail = []
        if hill := moved(HILL, slice(None)):
            detail.append(f"The steadier Hill exponent {_went(*hill)}.")
        groups = {k: x for k, at in self._layers.step_groups.items() if (x := moved(HILL, at))}
        if len(groups) > 1:
            most = max(groups, key=lambda name: max(groups[name]) / min(groups[name]))
            detail.append(f"It moved most in {most}, where it {_went(*groups[most])}.")
        panels = self._maps if len(alphas) > MAX_LINES else self._by_step
        return Finding(text, panels[ALPHA], " ".join(detail))

    def _summarised(self, key: str) -> np.ndarray:
        rows = (self._by_matrix.get(layer.name, {}) for layer in self.history.layers)
        return np.array([row.get(key) for row in rows], dtype=float)


def trend_score(values: np.ndarray) -> float:
    """Spearman's correlation with their order, in standard deviations of a random order's."""
    from scipy import stats  # slow to load, so not at the top

    values = values[np.isfinite(values)]
    if len(set(values)) < 2:
        return 0.0
    correlation = stats.spearmanr(np.arange(len(values)), values).statistic
    return float(correlation * np.sqrt(len(values) - 1))


def _went(start: float, end: float) -> str:
    if number(start) == number(end):
        return f"began and ended at {number(end)}"
    return f"went from {number(start)} to {number(end)}"


def _listed(items: Sequence[str]) -> str:
    if len(items) > MAX_NAMED:
        items = [*items[:MAX_NAMED], f"{len(items) - MAX_NAMED} more"]
    return " and ".join([", ".join(items[:-1]), items[-1]] if len(items) > 1 else items)


def _has_content(panel: Panel) -> bool:
    return bool(panel.series or panel.cells)
