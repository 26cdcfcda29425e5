"""A summary's rows, gathered by the type of their layer."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import median

from rgcore.base.console import Row
from rgcore.seams.runs import DIFFERS

MAX_UNTYPED = 12  # matrices of no type that each count as a type of their own
UNTYPED = "(no type)"
TYPE_HEADINGS = {
    "spectrum": "spectrum",
    "type": "type",
    "matrices": "matrices",
    "tail_excess_median": "tail excess",
    "stable_rank_median": "stable rank",
    "spectral_norm_median": "spectral norm",
    "alpha_median": "alpha",
    "null_alpha_median": "null's alpha",
    "short": "short",
    "spectrum_effect": "distance from null",
    "verdict": "exponent differs",
    "spectrum_verdict": "shape differs",
}
_MEDIANS = ("tail_excess_median", "alpha_median", "null_alpha_median", "spectrum_effect")

# The parts of a matrix's name that come before its block's number, such as ("encoder", "layers").
Stack = tuple[str, ...]


def type_names(rows: Mapping[str, Row]) -> dict[str, str]:
    """What each matrix's type is called. `rows` has any one row of each matrix, by its name."""
    types = {name: row["type"] for name, row in rows.items() if row.get("type")}
    types |= _types_by_stack(types, rows)

    n_untyped = len(rows) - len(types)
    if n_untyped <= MAX_UNTYPED:
        return {name: types.get(name, name) for name in rows}
    return {name: types.get(name, UNTYPED) for name in rows}


def _types_by_stack(types: Mapping[str, str], rows: Mapping[str, Row]) -> dict[str, str]:
    """Names such as "encoder fc1", if any type occurs in two stacks of blocks.

    An encoder and a decoder each count their blocks from 0, so their types must stay apart.
    """
    stacks: dict[str, Stack] = {}
    stacks_of_type: dict[str, set[Stack]] = defaultdict(set)
    for name, layer_type in types.items():
        stack = _stack(name, rows[name].get("block"))
        if stack:
            stacks[name] = stack
            stacks_of_type[layer_type].add(stack)
    if all(len(own) == 1 for own in stacks_of_type.values()):
        return {}

    common_parts = set.intersection(*(set(stack) for stack in stacks.values()))
    renamed = {}
    for name, stack in stacks.items():
        prefix = ".".join(part for part in stack if part not in common_parts)
        renamed[name] = f"{prefix} {types[name]}".strip()
    return renamed


def _stack(name: str, block: int | None) -> Stack:
    parts = name.split(".")
    if str(block) not in parts:
        return ()
    return tuple(parts[: parts.index(str(block))])


def type_table(summary: Sequence[Row], more_columns: Iterable[str] = ()) -> list[Row]:
    """Medians and counts for each spectrum and type, those of most tail excess first.

    The table is empty if no two matrices share a type. It has the medians of `more_columns` too.
    """
    types = type_names({row["matrix"]: row for row in summary})
    if len(set(types.values())) == len(types):
        return []

    groups: dict[str, dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in summary:
        groups[row["spectrum"]][types[row["matrix"]]].append(row)

    columns = [*_MEDIANS, *more_columns]
    table = []
    for spectrum, by_type in groups.items():
        rows: list[Row] = [
            {"spectrum": spectrum, "type": layer_type} | _medians_and_counts(members, columns)
            for layer_type, members in by_type.items()
        ]
        table += sorted(rows, key=lambda row: -(row["tail_excess_median"] or -math.inf))
    return table


def _medians_and_counts(rows: Sequence[Row], columns: Sequence[str]) -> Row:
    condensed: Row = {
        "matrices": len(rows),
        "short": sum(row["tail"] == "short" for row in rows),
    }
    if any(row["null"] for row in rows):
        for verdict in ("verdict", "spectrum_verdict"):
            condensed[verdict] = sum(row[verdict] == DIFFERS for row in rows)
    for column in columns:
        condensed[column] = _median(rows, column)
    return condensed


def _median(rows: Sequence[Row], column: str) -> float | None:
    present = [row[column] for row in rows if row.get(column) is not None]
    return median(present) if present else None
