"""The matrices that stand out among their like, in norm, spectral norm or stable rank.

A matrix's *peers* are the model's matrices of the same type and shape. An expert is first set
against the other experts of its own block. A figure is unusual if it is both far from the peers'
median and well outside their scatter.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import attrs
import numpy as np

from rgcore import Column
from rgcore.base.console import Row

from ..depth import DepthLine, depth_panel
from ..figures import RED, Panel, Series
from ..fits import SIZES
from ..layer_panels import strip_panel
from ..wording import listed, number
from .claim import Claim
from .estimates import robust_deviation
from .evidence import Weights

COLUMNS = ("matrix", "figure", "ratio", "value", "median", "peers")  # of unusual.csv
MIN_PEERS = 3  # with the matrix itself; of two, neither is the odd one
MIN_RATIO = 2
MIN_DEVIATIONS = 4
MAX_CLAIMS = 3
MAX_WHERE = 8  # names in findings.csv; unusual.csv has them all


@attrs.frozen
class Outlier:
    """One figure of one matrix. This is a row of unusual.csv."""

    matrix: Weights
    figure: Column
    median: float  # of its peers
    peers: Sequence[Weights] = attrs.field(eq=False)

    @property
    def value(self) -> float:
        """The matrix's own figure."""
        return self.matrix.sizes[self.figure.name]

    @property
    def ratio(self) -> float:
        """Its figure over its peers' median."""
        return self.value / self.median

    @property
    def factor(self) -> float:
        """The ratio's size, whichever way it goes: at least 1."""
        return max(self.ratio, 1 / self.ratio) if self.ratio else math.inf

    def row(self) -> Row:
        """As in unusual.csv."""
        cells = (self.matrix.name, self.figure.name, self.ratio, self.value, self.median)
        return dict(zip(COLUMNS, (*cells, len(self.peers)), strict=True))


def find_outliers(weights: Sequence[Weights]) -> list[Outlier]:
    """Every unusual figure, the most unusual first."""
    found: dict[tuple[str, str], Outlier] = {}
    for peers in _peer_groups(weights):
        for figure in SIZES:
            for outlier in _outliers_among(peers, figure):
                found.setdefault((outlier.matrix.name, figure.name), outlier)
    return sorted(found.values(), key=lambda outlier: -outlier.factor)


def peers_agree(weights: Sequence[Weights]) -> bool:
    """Whether some matrices have peers, and every figure is near the median of its peers'.

    That no outlier was found does not show this: if half of the peers are odd, none stands out.
    """
    groups = [peers for peers in _peer_groups(weights) if len(peers) >= MIN_PEERS]
    return bool(groups) and all(_agree(peers, figure) for peers in groups for figure in SIZES)


def _agree(peers: Sequence[Weights], figure: Column) -> bool:
    values = [each.sizes[figure.name] for each in peers if figure.name in each.sizes]
    if not values:
        return True
    median = float(np.median(values))
    return median / MIN_RATIO <= min(values) and max(values) <= median * MIN_RATIO


def _peer_groups(weights: Sequence[Weights]) -> list[list[Weights]]:
    """Those within one block come first."""
    in_block = defaultdict(list)
    in_model = defaultdict(list)
    for each in weights:
        if each.has_type and each.sides:
            in_block[each.type, each.sides, each.block].append(each)
            in_model[each.type, each.sides].append(each)
    return [*in_block.values(), *in_model.values()]


def _outliers_among(group: Sequence[Weights], figure: Column) -> Iterator[Outlier]:
    peers = [each for each in group if figure.name in each.sizes]
    if len(peers) < MIN_PEERS:
        return
    values = np.array([each.sizes[figure.name] for each in peers])
    if 2 * (values == 0).sum() >= len(values):  # zero is usual here, as at the start of LoRA
        return

    median = float(np.median(values))
    with np.errstate(divide="ignore"):
        logs = np.log(values / median)
    # A few small matrices may agree more closely than chance lets another one.
    by_chance = 1 / math.sqrt(max(peers[0].sides or (1,)))
    deviation = max(robust_deviation(logs), by_chance)
    limit = max(MIN_DEVIATIONS * deviation, math.log(MIN_RATIO))
    for index in np.flatnonzero(np.abs(logs) > limit):
        yield Outlier(peers[index], figure, median, peers)


def about_outliers(outliers: Sequence[Outlier]) -> list[Claim]:
    """A claim for each of the few places that stand out most. A place is a block or a type."""
    strongest: dict[str, Outlier] = {}  # of each matrix
    for outlier in outliers:
        strongest.setdefault(outlier.matrix.name, outlier)
    left = list(strongest.values())

    claims: list[Claim] = []
    while left and len(claims) < MAX_CLAIMS:
        place, members = _place_around(left[0], left)
        left = [each for each in left if each not in members]
        where = ", ".join(each.matrix.name for each in members[:MAX_WHERE])
        text = f"{place}. {_size_in_words(members)}"
        if left and len(claims) == MAX_CLAIMS - 1:
            text += f" The table unusual.csv has {len(left):,} more."
        claims.append(Claim("unusual", where, text, _panel(members)))
    return claims


def _place_around(first: Outlier, outliers: Sequence[Outlier]) -> tuple[str, list[Outlier]]:
    """The outliers of its block, or those of its type that stand out in its way, if more do."""
    in_block = [each for each in outliers if _share_a_block(each.matrix, first.matrix)]
    alike = [each for each in outliers if _way(each) == _way(first)]
    if len(in_block) > 1 and len(in_block) >= len(alike):
        return _block_in_words(in_block), in_block

    blocks = sorted({each.matrix.block for each in alike if each.matrix.block is not None})
    if len(alike) == 1:
        return f"{first.matrix.name} stands out", alike
    if len(blocks) == len(alike):
        named = listed([str(block) for block in blocks], most=5)
        return f"{first.matrix.type} stands out in blocks {named}", alike
    return f"{len(alike):,} matrices of the type {first.matrix.type} stand out", alike


def _way(outlier: Outlier) -> tuple[str, str, bool]:
    return outlier.matrix.type, outlier.figure.name, outlier.ratio > 1


def _share_a_block(one: Weights, other: Weights) -> bool:
    """An encoder and a decoder each have a block 0, so the names must agree up to its number."""
    if one.block is None or one.block != other.block:
        return False
    marker = f".{one.block}."
    return f".{one.name}".partition(marker)[0] == f".{other.name}".partition(marker)[0]


def _block_in_words(members: Sequence[Outlier]) -> str:
    block = members[0].matrix.block
    types = list(dict.fromkeys(each.matrix.type for each in members))
    if len(types) < len(members):
        return f"Block {block} stands out, in {len(members):,} matrices"
    if all("attn" in name.lower() or "attention" in name.lower() for name in types):
        return f"Block {block}'s attention stands out, in {listed(types, most=4)}"
    return f"Block {block} stands out, in {listed(types, most=4)}"


def _size_in_words(members: Sequence[Outlier]) -> str:
    first = members[0]
    opening = "Its" if len(members) == 1 else f"The most extreme is {first.matrix.name}: its"
    if first.value == 0:
        return f"{opening} entries are all zeros, unlike those of most matrices of the same type."
    return (
        f"{opening} {first.figure.title} is {number(first.value)}, against a median of "
        f"{number(first.median)} over {len(first.peers):,} matrices of the same type."
    )


def _panel(members: Sequence[Outlier]) -> Panel:
    """The first outlier's figure among its peers, with the outliers marked."""
    first = members[0]
    figure = first.figure
    title = f"{figure.title} of {first.matrix.type}"
    values = np.array([each.sizes[figure.name] for each in first.peers])
    marked = [each for each in members if _way(each) == _way(first)]
    heights = [each.value for each in marked]

    blocks = [each.block for each in first.peers if each.block is not None]
    if len(set(blocks)) < len(first.peers):
        panel = strip_panel(title, figure, {first.matrix.type: values}, colours={})
        panel.series.append(Series("unusual", heights, np.zeros(len(marked)), "crosses", RED))
        return panel

    line = DepthLine.of_medians(first.matrix.type, blocks, values)
    panel = depth_panel(title, [line], figure.title, log=bool(values.min() > 0))
    places = [each.matrix.block for each in marked]
    panel.series.append(Series("unusual", places, heights, "crosses", RED))
    return panel
