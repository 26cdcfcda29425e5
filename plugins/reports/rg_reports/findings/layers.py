"""Findings about one spectrum over a whole model: by layer type, by depth and by step."""

from collections.abc import Sequence
from statistics import NormalDist

import attrs
import numpy as np

from .. import wording
from ..depth import MAX_LINES
from ..fits import ALPHA, HILL, medians
from ..layer_types import early_and_late
from ..overview import Overview
from ..page import Finding
from ..wording import number

MAX_NAMED = 3  # types in one clause
NOTABLE = 1.2  # the least ratio between two alphas that a finding calls a difference
FALSE_TRENDS = 0.05  # the chance that blocks in random order give any type a trend


@attrs.frozen
class Change:
    """An exponent at the start and at the end, of the blocks or of the steps."""

    start: float
    end: float

    @property
    def factor(self) -> float:
        """Its size, whichever way it goes: at least 1."""
        return max(self.start, self.end) / min(self.start, self.end)

    def in_words(self) -> str:
        """Such as "went from 3.1 to 2.4"."""
        if number(self.start) == number(self.end):
            return f"began and ended at {number(self.end)}"
        return f"went from {number(self.start)} to {number(self.end)}"


def lead_overview(overviews: Sequence[Overview]) -> Overview | None:
    """The spectrum that these findings are of: the weights', or else the one fitted most often."""
    for overview in overviews:
        if overview.spectrum == "weight-esd" and _count_alphas(overview) > 0:
            return overview
    return max(overviews, key=_count_alphas, default=None)


def _count_alphas(overview: Overview) -> int:
    return int(np.isfinite(overview.history.values[ALPHA.name]).sum())


def about_types(overview: Overview) -> Finding | None:
    """Which types have the heaviest tails."""
    alphas = overview.panels.ranked(overview.comparable_types, overview.final(ALPHA))
    if len(alphas) < 2:
        return None
    types = list(alphas)
    heaviest = types[0]
    lightest = types[-1]
    lowest = number(alphas[heaviest])
    highest = number(alphas[lightest])
    figure = "median alpha" if len(overview.panels.types[heaviest]) > 1 else "alpha"

    details = ["A lower alpha is a heavier tail."]
    if alphas[lightest] < NOTABLE * alphas[heaviest]:
        claim = f"are much alike: {figure} {lowest} in {heaviest}, to {highest} in {lightest}"
    else:
        claim = f"are heaviest in {heaviest} ({figure} {lowest})"
        if len(types) > 3:
            claim += f", then {types[1]} ({number(alphas[types[1]])})"
        claim += f", and lightest in {lightest} ({highest})"

        by_hill = list(overview.panels.ranked(overview.comparable_types, overview.final(HILL)))
        if len(by_hill) > 3:
            details.append(f"The steadier Hill exponent puts {_listed(by_hill[:2])} first.")
    details.append(wording.caveats(overview.rows))

    text = f"Tails of {overview.spectrum} {claim}."
    return Finding(text, overview.alpha_by_type, " ".join(details))


def about_depth(overview: Overview) -> Finding | None:
    """How each type's alpha differs between the first third of the blocks and the last."""
    changes = _changes_with_depth(overview)
    if not changes:
        return None

    alphas = overview.final(ALPHA)
    lines = [overview.panels.along_depth(layer_type, alphas) for layer_type in changes]
    # A two-sided test of each type, with Bonferroni's correction.
    threshold = NormalDist().inv_cdf(1 - FALSE_TRENDS / 2 / len(lines))
    trending = [
        line.label for line in lines if abs(trend_score(np.asarray(line.values))) > threshold
    ]
    n_blocks = max(len(line.blocks) for line in lines)

    opening = "With depth"
    if trending:
        trend = f"From block to block, the trend is beyond chance in {_listed(trending)}."
    elif n_blocks - 1 <= threshold**2:  # even a perfect order would not pass
        opening = f"Over only {n_blocks} blocks"
        trend = "They are too few to tell a trend from chance."
    else:
        trend = "Alpha jumps from block to block, and no type has a trend beyond chance."

    text = f"{opening}, {_claim_about_depth(changes)}."
    detail = f"Numbers are the median alpha in the first and last third of the blocks. {trend}"
    return Finding(text, overview.by_depth[ALPHA], detail)


def _changes_with_depth(overview: Overview) -> dict[str, Change]:
    """By type, the largest change first."""
    changes = {}
    for layer_type in overview.panels.deep_types:
        names = [layer.name for layer in overview.history.layers if layer.type == layer_type]
        rows = [overview.by_matrix[name] for name in names if name in overview.by_matrix]
        early, late = early_and_late(rows)
        if early and late:
            changes[layer_type] = Change(early, late)
    return dict(sorted(changes.items(), key=lambda item: -item[1].factor))


def _claim_about_depth(changes: dict[str, Change]) -> str:
    heavier = []
    lighter = []
    for layer_type, change in changes.items():
        if change.factor < NOTABLE:
            continue
        named = f"{layer_type} ({number(change.start)} to {number(change.end)})"
        if change.end < change.start:
            heavier.append(named)
        else:
            lighter.append(named)

    clauses = []
    if heavier:
        clauses.append(f"heavier (alpha falls) in {_listed(heavier)}")
    if lighter:
        clauses.append(f"lighter in {_listed(lighter)}")
    if not clauses:
        return f"no type's alpha changes by a factor of {NOTABLE} or more"
    return f"tails become {'; '.join(clauses)}"


def trend_score(values: np.ndarray) -> float:
    """Spearman's correlation of values with their order, over its standard deviation by chance."""
    from scipy import stats  # slow to load, so not at the top

    values = values[np.isfinite(values)]
    if len(set(values)) < 2:
        return 0.0
    correlation = stats.spearmanr(np.arange(len(values)), values).statistic
    return float(correlation * np.sqrt(len(values) - 1))


def about_steps(overview: Overview) -> Finding | None:
    """How the exponents moved between the first step that has an alpha and the last."""
    history = overview.history
    fitted_steps = np.flatnonzero(np.isfinite(history.values[ALPHA.name]).any(axis=0))
    if len(fitted_steps) < 2:
        return None
    ends = fitted_steps[[0, -1]]
    alpha_change = _median_change(history.values[ALPHA.name][:, ends])
    if alpha_change is None:
        return None

    first_step, last_step = history.steps[ends]
    figure = "median alpha" if len(history.layers) > 1 else "alpha"
    text = (
        f"Between steps {first_step:,} and {last_step:,}, "
        f"the {figure} of {overview.spectrum} {alpha_change.in_words()}."
    )
    panels = overview.maps if len(history.layers) > MAX_LINES else overview.by_step
    detail = _about_hill(history.values[HILL.name][:, ends], overview.panels.step_groups)
    return Finding(text, panels[ALPHA], detail)


def _about_hill(exponents: np.ndarray, groups: dict[str, list[int]]) -> str:
    """How the Hill exponents [layers, 2] moved, in all and in the group where they moved most."""
    sentences = []
    overall = _median_change(exponents)
    if overall:
        sentences.append(f"The steadier Hill exponent {overall.in_words()}.")

    changes = {}
    for name, members in groups.items():
        change = _median_change(exponents[members])
        if change:
            changes[name] = change
    if len(changes) > 1:
        most = max(changes, key=lambda name: changes[name].factor)
        sentences.append(f"It moved most in {most}, where it {changes[most].in_words()}.")
    return " ".join(sentences)


def _median_change(exponents: np.ndarray) -> Change | None:
    """Of [layers, 2], among the layers that have a number at both ends."""
    complete = exponents[np.isfinite(exponents).all(axis=1)]
    if len(complete) == 0:
        return None
    start, end = medians(complete)
    return Change(start, end)


def _listed(items: Sequence[str]) -> str:
    """Such as "a, b and c", or "a, b, c and 2 more"."""
    if len(items) > MAX_NAMED:
        items = [*items[:MAX_NAMED], f"{len(items) - MAX_NAMED} more"]
    if len(items) == 1:
        return items[0]
    return f"{', '.join(items[:-1])} and {items[-1]}"
