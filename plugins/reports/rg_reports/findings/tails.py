"""Findings on the tail excess of the weights: over training, by layer type and by depth."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence

import attrs
import numpy as np

from ..depth import DepthLine, depth_panel
from ..figures import Panel
from ..fits import TAIL_EXCESS
from ..layer_panels import strip_panel
from ..wording import listed
from .claim import LEVEL, Claim
from .estimates import Estimate, decimals, pooled, rank_correlation, slope
from .evidence import Evidence, Weights

NOTABLE = 0.03  # a smaller tail excess, or difference of two, is not worth a finding
MIN_BLOCKS = 4  # for a trend
MIN_BLOCKS_FOR_RANKS = 12
MIN_CORRELATION = 0.6  # Spearman's, with depth; under it, a trend is no fair account of the blocks


def comparable(weights: Sequence[Weights]) -> list[Weights]:
    """The matrices whose tail excess was measured in the model's most common window."""
    measured = [each for each in weights if each.tail]
    windows = Counter(each.window for each in measured)
    usual = max(windows, key=lambda window: (windows[window], window or 0), default=None)
    return [each for each in measured if each.window == usual]


def _tail_of(weights: Sequence[Weights]) -> Estimate:
    return pooled([each.tail for each in weights if each.tail])


def _by_type(weights: Sequence[Weights]) -> dict[str, list[Weights]]:
    """The types that can be set against each other.

    An embedding or a head is no match for a type that has a matrix in every block.
    """
    groups = defaultdict(list)
    for each in comparable(weights):
        if each.has_type:
            groups[each.type].append(each)
    repeated = {name: members for name, members in groups.items() if len(members) > 1}
    return repeated if len(repeated) > 1 else dict(groups)


def type_panel(weights: Sequence[Weights]) -> Panel:
    """A row of dots for each type, the heaviest first."""
    groups = _by_type(weights) or {"all matrices": comparable(weights)}
    ranked = sorted(groups, key=lambda name: -_tail_of(groups[name]).value)
    values = {name: np.array([_tail_of([each]).value for each in groups[name]]) for name in ranked}
    return strip_panel("tail excess by type", TAIL_EXCESS, values, colours={})


def about_types(weights: Sequence[Weights]) -> Claim | None:
    """That one type has heavier tails than another. Of the pairs that pass, the furthest apart."""
    tails = {name: _tail_of(members) for name, members in _by_type(weights).items()}
    gaps = {}
    for heavy, light in itertools.permutations(tails, 2):
        gap = tails[heavy].minus(tails[light])
        is_apart = gap.value >= NOTABLE and gap.p < LEVEL / math.comb(len(tails), 2)
        # An orthogonal matrix is lighter than noise, and noise beside it must not be called heavy.
        if is_apart and _is_heavy(tails[heavy], len(tails)):
            gaps[heavy, light] = gap.value
    if not gaps:
        return None

    heavy, light = max(gaps, key=lambda pair: gaps[pair])
    text = (
        f"Tails are heavier in {heavy} than in {light}. Their tail excess is "
        f"{tails[heavy].in_words()} and {tails[light].in_words()}, where noise has 0."
    )
    return Claim("types", f"{heavy}, {light}", text, type_panel(weights))


def _is_heavy(tail: Estimate, n_tests: int) -> bool:
    return tail.value >= NOTABLE and tail.p < LEVEL / n_tests


def about_excess(weights: Sequence[Weights]) -> Claim | None:
    """That the typical matrix has a heavier tail than noise, or else that one matrix has."""
    measured = comparable(weights)
    if not measured:
        return None
    typical = _tail_of(measured)
    if len(measured) > 1 and _is_heavy(typical, n_tests=2):
        text = (
            f"Tails are heavier than those of noise. The median tail excess of {len(measured):,} "
            f"matrices is {typical.in_words()}, where noise has 0."
        )
        return Claim("tails", "", text, type_panel(weights))

    heavy = [each for each in weights if each.tail and _is_heavy(each.tail, 2 * len(weights))]
    if not heavy:
        return None
    heaviest = max(heavy, key=lambda each: _tail_of([each]).value)
    text = (
        f"{heaviest.name} has a heavier tail than noise. Its tail excess is "
        f"{_tail_of([heaviest]).in_words()}, where noise has 0."
    )
    return Claim("tails", heaviest.name, text, type_panel(weights))


@attrs.frozen
class _Trend:
    """One type's tail excess along the blocks."""

    type: str
    blocks: list[int]
    tails: list[Estimate]

    @classmethod
    def of(cls, layer_type: str, members: Sequence[Weights]) -> "_Trend":
        by_block = defaultdict(list)
        for each in members:
            if each.block is not None:
                by_block[each.block].append(each)
        blocks = sorted(by_block)
        return cls(layer_type, blocks, [_tail_of(by_block[block]) for block in blocks])

    @property
    def early(self) -> float:
        """The median in the first third of the blocks."""
        return pooled(self.tails[: len(self.tails) // 3]).value

    @property
    def late(self) -> float:
        """And in the last third."""
        return pooled(self.tails[-(len(self.tails) // 3) :]).value

    def passes(self, level: float) -> bool:
        """Whether the blocks are in order, by more than chance gives and by enough to matter."""
        correlation = rank_correlation([each.value for each in self.tails])
        change = math.copysign(1, correlation) * (self.late - self.early)
        if abs(correlation) < MIN_CORRELATION or change < NOTABLE:
            return False
        if max(self.early, self.late) < NOTABLE:
            return False

        # A few blocks have too few orders for their ranks to prove anything, so the slope is
        # tested. But one odd block, often the first, hides a slope, and not an order.
        p = slope(self.blocks, self.tails).p
        count = len(self.blocks)
        if count >= MIN_BLOCKS_FOR_RANKS:
            fisher_z = math.atanh(min(abs(correlation), 0.999))
            p = 2 * min(p, Estimate(fisher_z, math.sqrt(1.06 / (count - 3)), freedom=1000).p)
        return p < level


def about_depth(weights: Sequence[Weights]) -> Claim | None:
    """The types whose tails become heavier, or lighter, from block to block."""
    candidates = [_Trend.of(name, members) for name, members in _by_type(weights).items()]
    candidates = [each for each in candidates if len(each.blocks) >= MIN_BLOCKS]
    trends = [each for each in candidates if each.passes(LEVEL / len(candidates))]
    if not trends:
        return None
    trends.sort(key=lambda each: -abs(each.late - each.early))

    clauses = []
    heavier = [each.type for each in trends if each.late > each.early]
    lighter = [each.type for each in trends if each.late < each.early]
    if heavier:
        clauses.append(f"heavier in {listed(heavier)}")
    if lighter:
        clauses.append(f"lighter in {listed(lighter)}")
    largest = trends[0]
    text = (
        f"With depth, tails become {', and '.join(clauses)}. The tail excess of {largest.type} "
        f"goes from {decimals(largest.early)} in the first third of the blocks to "
        f"{decimals(largest.late)} in the last."
    )

    lines = [
        DepthLine(each.type, each.blocks, [tail.value for tail in each.tails]) for each in trends
    ]
    panel = depth_panel("trends in tail excess", lines, TAIL_EXCESS.title, level=0, smooth=True)
    return Claim("depth", ", ".join(each.type for each in trends), text, panel)


def tail_change(before: Sequence[Estimate], after: Sequence[Estimate]) -> Estimate | None:
    """The median change of the same matrices' tail excess, if it is beyond chance and notable."""
    if not before:
        return None
    change = pooled([new.minus(old) for old, new in zip(before, after, strict=True)])
    return change if change.p < LEVEL and abs(change.value) >= NOTABLE else None


def about_steps(evidence: Evidence) -> Claim | None:
    """That the tails have become heavier, or lighter, between the first step and the last."""
    at_first = {each.name: each for each in evidence.weights_of(evidence.first_rows) if each.tail}
    late = [each for each in comparable(evidence.weights) if each.name in at_first]
    early = [at_first[each.name] for each in late]
    before = [_tail_of([each]) for each in early]
    after = [_tail_of([each]) for each in late]
    change = tail_change(before, after)
    if change is None:
        return None

    first_step = evidence.first_rows[0]["step"]
    last_step = evidence.last_rows[0]["step"]
    figure = "median tail excess" if len(late) > 1 else f"tail excess of {late[0].name}"
    text = (
        f"Tails became {'heavier' if change.value > 0 else 'lighter'} between steps "
        f"{first_step:,} and {last_step:,}. The {figure} went from "
        f"{decimals(pooled(before).value)} to {decimals(pooled(after).value)}."
    )
    groups = {
        f"step {first_step:,}": np.array([each.value for each in before]),
        f"step {last_step:,}": np.array([each.value for each in after]),
    }
    panel = strip_panel("tail excess, first and last", TAIL_EXCESS, groups, colours={})
    return Claim("steps", "", text, panel)
