"""Rules that compare a matrix with its like: the matrices of its type in the other blocks.

Pretrained models have layers that are far from their like from the start, and in a healthy job
all layers may grow many times over. So a layer must both stand out and have moved to get there.
"""

import collections
import statistics
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ..contract import Reading, Rule, Symptom
from .memory import Onsets, Point, Reference, figure

FEWEST_ALIKE = 3  # counting the matrix itself; of two, neither is the odd one
GROWTH = 4.0
COLLAPSE = 4.0
MOVED = 3.0  # how far it must have moved from its like, as a factor
STILL_GOOD = 1.5
READINGS = 2
NEARLY_ONE = 1.15  # as a stable rank: one direction has 87% of the squared norm
LASTING = 5  # readings; a healthy matrix may pass through a rank of nearly one on its way


class _Standing(NamedTuple):
    """Where a matrix's figure stands among its like."""

    median: float  # of the others
    ratio: float  # its figure over that median
    moved: float  # that ratio over what it used to be


class _Comparison:
    """Follows one figure of each matrix beside that of its like."""

    def __init__(self) -> None:
        self._reference = Reference()

    def standings(self, reading: Reading, values: Mapping[str, float]) -> dict[str, _Standing]:
        """Of those matrices that have enough of their like. The values must be positive."""
        by_type = collections.defaultdict(list)
        for name in values:
            matrix = reading.matrices[name]
            # Experts get unequal shares of the tokens, so they drift apart in healthy jobs.
            if matrix.type is not None and matrix.block is not None and matrix.role != "expert":
                by_type[matrix.type].append(name)

        medians: dict[str, float] = {}
        for names in by_type.values():
            if len(names) >= FEWEST_ALIKE:
                medians |= _medians_of_others({name: values[name] for name in names})
        ratios = {name: values[name] / median for name, median in medians.items()}
        self._reference.update(reading.step, ratios)
        return {
            name: _Standing(medians[name], ratio, ratio / self._reference[name].value)
            for name, ratio in ratios.items()
        }


def _medians_of_others(values: Mapping[str, float]) -> dict[str, float]:
    """Leaving out any of the lower half gives one median, so there are only three to work out."""
    names = sorted(values, key=values.__getitem__)
    ordered = [values[name] for name in names]
    middle = (len(names) - 1) / 2
    medians = {}
    for place, name in enumerate(names):
        if place == 0 or middle <= place <= middle + 1:
            median = statistics.median(ordered[:place] + ordered[place + 1 :])
        medians[name] = median
    return medians


class Outgrown(Rule):
    """A matrix whose spectral norm has grown far beyond that of its type in other blocks."""

    order = 30
    follows = ("non-finite", "attention-logits", "attention-collapse", "dead-units")

    def __init__(self) -> None:
        self._comparison = _Comparison()
        self._onsets = Onsets()

    def check(self, reading: Reading) -> Iterator[Symptom]:
        norms = {
            name: matrix.spectral_norm
            for name, matrix in reading.matrices.items()
            if matrix.spectral_norm
        }
        for name, standing in self._comparison.standings(reading, norms).items():
            point = Point(reading.step, norms[name])
            is_good = standing.moved < STILL_GOOD
            is_bad = standing.ratio > GROWTH and standing.moved > MOVED
            if self._onsets.count(name, point, is_good=is_good, is_bad=is_bad) < READINGS:
                continue
            yield Symptom(
                where=name,
                since=self._onsets.last_good[name].step,
                finding=(
                    f"the spectral norm of {name} has grown to {figure(norms[name])}, "
                    f"against a median of {figure(standing.median)} in the other layers of its type"
                ),
                advice="lower that layer's learning rate, or give it weight decay",
                severity=standing.moved,
            )


class RankCollapse(Rule):
    """A matrix whose stable rank has fallen far below that of its type, or nearly to 1."""

    order = 35
    follows = (*Outgrown.follows, "outgrown")

    def __init__(self) -> None:
        self._comparison = _Comparison()
        self._reference = Reference()
        self._onsets = Onsets()

    def check(self, reading: Reading) -> Iterator[Symptom]:
        # An adapter has a low rank by design, and often needs only one of its directions.
        ranks = {
            name: matrix.stable_rank
            for name, matrix in reading.matrices.items()
            if matrix.stable_rank and matrix.role != "adapter"
        }
        self._reference.update(reading.step, ranks)
        standings = self._comparison.standings(reading, ranks)
        # A compiled model's passes are not seen, so its head may be known only by coming last.
        last = next(reversed(list(reading.matrices)), None)
        for name, rank in ranks.items():
            earlier = self._reference[name]
            fall = earlier.value / rank
            # A healthy rank falls too, but gently.
            last_good = self._onsets.last_good.get(name, earlier)
            is_good = fall < STILL_GOOD or rank > max(COLLAPSE, last_good.value / STILL_GOOD)
            # A healthy table or head first learns how common each token is, which has rank one.
            is_hidden = name != last and reading.matrices[name].role not in ("embedding", "head")
            is_bad = is_hidden and rank < NEARLY_ONE and fall > COLLAPSE
            usual = f"{figure(earlier.value)} at step {earlier.step:,}"
            standing = standings.get(name)
            is_apart = False
            if standing:
                has_left = standing.ratio < 1 / COLLAPSE and standing.moved < 1 / MOVED
                is_apart = has_left and fall > MOVED
            if standing and not is_bad:
                is_good = standing.moved > 1 / STILL_GOOD
                is_bad = is_apart
                usual = f"a median of {figure(standing.median)} in the other layers of its type"

            # The layers that feed the head help it to learn those frequencies, and then recover.
            # So a fall that does not set a matrix apart from its like must last.
            needed = READINGS if is_apart else LASTING
            point = Point(reading.step, rank)
            if self._onsets.count(name, point, is_good=is_good, is_bad=is_bad) < needed:
                continue
            yield Symptom(
                where=name,
                since=self._onsets.last_good[name].step,
                finding=f"the stable rank of {name} has fallen to {figure(rank)}, against {usual}",
                advice="lower the learning rate, or lengthen the warm-up",
                severity=fall,
            )
