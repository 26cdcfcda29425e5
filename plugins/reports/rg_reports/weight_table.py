"""The weights' figures by layer type, with the heaviest tails first."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import median

from rgcore.base.console import Row

from .findings.estimates import pooled
from .findings.evidence import Weights
from .findings.tails import comparable
from .fits import SIZES, WEIGHTS

WEIGHT_HEADINGS = {
    "type": "type",
    "matrices": "matrices",
    "tail_excess": "tail excess (95%)",
    "stable_rank": "stable rank",
    "spectral_norm": "spectral norm",
    "alpha": "alpha",
}


def weight_table(weights: Sequence[Weights], summary: Sequence[Row]) -> list[Row]:
    """Medians over each type's matrices. The types of a single matrix come last.

    A type has an alpha only if most of its tails are long, and a tail excess only where that was
    measured in the model's usual window.
    """
    groups = defaultdict(list)
    for each in weights:
        groups[each.type].append(each)
    tails = {each.name: each.tail for each in comparable(weights) if each.tail}
    alphas = {
        row["matrix"]: row["alpha_median"]
        for row in summary
        if row["spectrum"] == WEIGHTS and row["tail"] == "long" and row["status"] == "ok"
    }

    ranked = []
    for layer_type, members in groups.items():
        row: Row = {"type": layer_type, "matrices": len(members)}
        for column in SIZES:
            values = [each.sizes[column.name] for each in members if column.name in each.sizes]
            row[column.name] = median(values) if values else None

        long = [alphas[each.name] for each in members if each.name in alphas]
        if 2 * len(long) > len(members):
            row["alpha"] = median(long)

        measured = [tails[each.name] for each in members if each.name in tails]
        excess = -1.0  # the least that there can be
        if measured:
            tail = pooled(measured)
            row["tail_excess"] = tail.in_words()
            excess = tail.value
        ranked.append((len(members) == 1, -excess, row))
    ranked.sort(key=lambda entry: entry[:2])
    return [row for _, _, row in ranked]
