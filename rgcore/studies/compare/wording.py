"""A comparison in sentences and in tables that fit a screen."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from ...base.console import Row, cell
from ...plugin.analysis import Column
from .comparison import SELECTION, Comparison, unequal_lengths
from .gather import CODE
from .intervals import UNDETECTABLE, interval_keys

Tables = Mapping[str, list[Row]]
MAX_NAMES = 8
MAX_ARMS_AS_COLUMNS = 6


def with_interval(row: Row, column: str = "mean") -> str:
    mean, low, high = map(row.get, interval_keys(column))
    return cell(mean) if low is None else f"{cell(mean)} ({cell(low)} to {cell(high)})"


def findings(comparison: Comparison, tables: Tables) -> list[str]:
    sentences = []
    left_out = [run for run in tables["runs"] if not run["used"]]
    for status, count in Counter(run["status"] for run in left_out).items():
        names = _some([f"{r['arm']} seed {r['seed']}" for r in left_out if r["status"] == status])
        sentences.append(f"Not in the figures, being {status} ({count}): {names}.")
    if odd := [run for run in tables["runs"] if run["used"] and run["note"]]:
        names = _some([f"{run['arm']} seed {run['seed']}" for run in odd])
        sentences.append(f"Not in the spectra's figures, being analysed in another way: {names}.")
    if not comparison.ranking:
        return ["No run is complete, so there is nothing to compare.", *sentences]
    keys = dict.fromkeys(row["key"] for row in tables["differences"])
    if edited := [key for key in keys if key.startswith(CODE)]:
        sentences.append(f"The arms differ in the {_some(edited)}.")
    if any(key.startswith("analysis.fitter") for key in keys):
        sentences.append(
            "The arms were fitted in different ways, so their alphas may differ by that."
        )
    if joined := [
        f"{arm} seed {member.seed}"
        for arm, runs in comparison.complete.items()
        for member in runs
        if any("+" in digests for digests in member.code.values())
    ]:
        sentences.append(f"A plugin's code changed part-way through {_some(joined)}.")
    lengths = unequal_lengths(comparison.complete)
    caveat = [f"The arms trained for different lengths, so this is no even contest: {lengths}."]
    return [*(caveat if lengths else []), *_standing(comparison, tables), *sentences]


def _standing(comparison: Comparison, tables: Tables) -> list[str]:
    leader, *others = comparison.ranking
    if len(comparison.complete[leader]) == 1:
        return ["No arm has more than one seed, so there are no intervals and no winner."]
    by_reading = defaultdict(list)
    for row in tables["contrasts"]:
        if (
            row["arm"] == leader
            and (row["checkpoint"], row["metric"]) == SELECTION
            and row["n"] > 1
        ):
            by_reading[row["reading"]].append(row["versus"])
    sentences = [
        f"{leader} has a detectably {side} best validation loss than {_some(by_reading[side])}."
        for side in ("lower", "higher")
        if by_reading[side]
    ]
    if by_reading[UNDETECTABLE]:
        sentences.append(
            f"In best validation loss there is no detectable difference between {leader} and "
            f"{_some(by_reading[UNDETECTABLE])}."
        )
    paired = {name for names in by_reading.values() for name in names}
    if unpaired := [name for name in others if name not in paired]:
        sentences.append(
            f"{leader} shares fewer than two seeds with {_some(unpaired)}, so there is no interval "
            "and no winner between them."
        )
    if lost := sum(member.status == "diverged" for member in comparison.members[leader]):
        sentences.append(f"But {leader} diverged in {lost} of its runs, which this leaves out.")
    sentences.append(
        "Intervals are 95% Student-t, for a pair of arms over the seeds that it shares. They are "
        "not corrected for the number of comparisons."
    )
    return sentences


def _some(names: Sequence[str]) -> str:
    if len(names) > MAX_NAMES:
        names = [*names[:MAX_NAMES], f"{len(names) - MAX_NAMES} more"]
    *first, last = names
    return f"{', '.join(first)} and {last}" if first else last


def side_by_side(cells: Sequence[tuple[str, str, str]]) -> list[Row]:
    """(label, arm, text) as a table, with a column for each arm or, if there are many, a row."""
    across = len({arm for _, arm, _ in cells}) <= MAX_ARMS_AS_COLUMNS
    rows: dict[str, Row] = {}
    for label, arm, text in cells:
        row, column = (label, arm) if across else (arm, label)
        rows.setdefault(row, {"": row})[column] = text
    return list(rows.values())


def outcome_table(tables: Tables, brief: bool = False) -> list[Row]:
    """`brief` keeps only the validation figures."""
    return side_by_side(
        [
            (
                f"{row['checkpoint']} {row['metric']}".removeprefix("run "),
                row["arm"],
                with_interval(row),
            )
            for row in tables["arms"]
            if not brief or row["metric"].startswith("val_")
        ]
    )


def difference_table(tables: Tables) -> list[Row]:
    return side_by_side([(row["key"], row["arm"], row["value"]) for row in tables["differences"]])


def contrast_table(tables: Tables, metrics: Sequence[str]) -> list[Row]:
    return [
        {"arm": row["arm"], "minus": row["versus"], "in": f"{row['checkpoint']} {row['metric']}"}
        | {"difference": with_interval(row), "seeds": row["n"], "reading": row["reading"]}
        for row in tables["contrasts"]
        if row["metric"] in metrics
    ]


def spectrum_table(rows: Sequence[Row], columns: Sequence[Column]) -> list[Row]:
    return [
        {key: row.get(key) for key in ("spectrum", "matrix" if "matrix" in row else "block", "arm")}
        | {"status": row["status"], "final alpha": with_interval(row, "alpha")}
        | {column.title: with_interval(row, column.name) for column in columns}
        | {
            "short tails": row["short_tails"] or None,
            "window alpha": row.get("window_alpha"),
            "null": row.get("null_alpha"),
        }
        | {"exponent": row["verdict"], "shape and scale": row["spectrum_verdict"]}
        for row in sorted(
            rows, key=lambda row: (row["spectrum"], row["block"] or 0, row.get("matrix", ""))
        )
    ]


def left_out_table(tables: Tables) -> list[Row]:
    keys = ("arm", "seed", "status", "note")
    runs = (run for run in tables["runs"] if run["note"] or not run["used"])
    return [{key: run[key] for key in keys} for run in runs]
