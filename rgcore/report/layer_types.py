"""A summary's rows, gathered by the type of their layer. Nothing here imports a heavy library."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import median

from ..base.console import Row
from ..plugin.analysis import DIFFERS

MAX_UNTYPED = 12  # matrices of no type that each count as a type of their own
UNTYPED = "(no type)"
TYPE_HEADINGS = {
    "spectrum": "spectrum",
    "type": "type",
    "matrices": "matrices",
    "alpha_median": "alpha",
    "alpha_early": "early",
    "alpha_late": "late",
    "null_alpha_median": "null's",
    "short": "short",
    "spectrum_effect": "effect",
    "verdict": "exponent differs",
    "spectrum_verdict": "shape differs",
}
ABOUT_TYPES = "early and late are alpha in the first and last third of the blocks"


def type_names(types: dict[str, str | None]) -> dict[str, str]:
    """By matrix, with a name for those that have no type."""
    are_few = sum(not kind for kind in types.values()) <= MAX_UNTYPED
    return {name: kind or (name if are_few else UNTYPED) for name, kind in types.items()}


def type_table(summary: Sequence[Row], medians: Iterable[str] = ()) -> list[Row]:
    """Medians and counts for each spectrum and type, heaviest tails first.

    It is empty if no two matrices share a type. `medians` names further columns.
    """
    names = type_names({row["matrix"]: row.get("type") for row in summary})
    groups: dict[str, dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in summary:
        groups[row["spectrum"]][names[row["matrix"]]].append(row)
    if len(set(names.values())) == len(names):
        return []
    keys, table = ("alpha_median", "null_alpha_median", "spectrum_effect", *medians), []
    for spectrum, types in groups.items():
        rows = [
            {"spectrum": spectrum, "type": kind} | _condense(members, keys)
            for kind, members in types.items()
        ]
        table += sorted(rows, key=lambda row: row["alpha_median"] or float("inf"))
    return table


def early_and_late(rows: Sequence[Row]) -> tuple[float | None, float | None]:
    """The median alpha in the first third of these rows' blocks, and in the last third."""
    blocks = sorted({row["block"] for row in rows if row.get("block") is not None})
    if len(blocks) < 2:
        return None, None
    third = max(1, len(blocks) // 3)
    early, late = (
        _median([row for row in rows if row["block"] in part], "alpha_median")
        for part in (set(blocks[:third]), set(blocks[-third:]))
    )
    return early, late


def _condense(rows: Sequence[Row], keys: Sequence[str]) -> Row:
    early, late = early_and_late(rows)
    condensed: Row = {"matrices": len(rows), "alpha_early": early, "alpha_late": late}
    condensed["short"] = sum(row["tail"] == "short" for row in rows)
    if any(row["null"] for row in rows):
        for key in ("verdict", "spectrum_verdict"):
            condensed[key] = sum(row[key] == DIFFERS for row in rows)
    return condensed | {key: _median(rows, key) for key in keys}


def _median(rows: Sequence[Row], key: str) -> float | None:
    present = [row[key] for row in rows if row.get(key) is not None]
    return median(present) if present else None
