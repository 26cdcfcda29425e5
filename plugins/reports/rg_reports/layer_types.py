"""A summary's rows, gathered by the type of their layer. Nothing here imports a heavy library."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import median

from rgcore.base.console import Row
from rgcore.plugin.analysis import DIFFERS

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


def type_names(rows: Mapping[str, Row]) -> dict[str, str]:
    """What each matrix's type is called, from any row of it.

    An encoder and a decoder each count their blocks from 0, so their types must stay apart.
    """
    types = {name: row["type"] for name, row in rows.items() if row.get("type")}
    stacks = {name: stack for name in types if (stack := _stack(name, rows[name].get("block")))}
    if len({(types[name], x) for name, x in stacks.items()}) > len({types[x] for x in stacks}):
        common = set.intersection(*map(set, set(stacks.values())))
        for name, stack in stacks.items():
            types[name] = f"{'.'.join(x for x in stack if x not in common)} {types[name]}".strip()
    are_few = len(rows) - len(types) <= MAX_UNTYPED
    return {name: types.get(name, name if are_few else UNTYPED) for name in rows}


def _stack(name: str, block: int | None) -> tuple[str, ...]:
    """The parts of a name that come before its block's number."""
    parts = name.split(".")
    return tuple(parts[: parts.index(str(block))]) if str(block) in parts else ()


def type_table(summary: Sequence[Row], medians: Iterable[str] = ()) -> list[Row]:
    """Medians and counts for each spectrum and type, heaviest tails first.

    It is empty if no two matrices share a type. `medians` names further columns.
    """
    names = type_names({row["matrix"]: row for row in summary})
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
