"""A comparison's rows as tables that fit a screen."""

from collections.abc import Container, Mapping, Sequence

from rgcore.base.console import Row, cell
from rgcore.plugin.analysis import Column

from .contest import UNKNOWN
from .intervals import interval_keys
from .tuning import LOSS

Tables = Mapping[str, list[Row]]
MAX_NAMES = 8
MAX_ARMS_AS_COLUMNS = 6


def with_interval(row: Row, column: str = "mean") -> str:
    mean, low, high = map(row.get, interval_keys(column))
    return cell(mean) if low is None else f"{cell(mean)} ({cell(low)} to {cell(high)})"


def speedup(row: Row) -> str:
    """A row of winners.csv as a factor, with as much of its interval as is known."""
    if row["bound"] == UNKNOWN:
        return UNKNOWN
    ends = [f"{row[end]:.3g}" for end in ("low", "high") if row[end] is not None]
    side = "" if len(ends) == 2 else "from " if row["high"] is None else "up to "
    factor = f"{row['bound'] or ''} {row['mean']:.3g}x".strip()
    return f"{factor} ({side}{' to '.join(ends)})" if ends else factor


def some(names: Sequence[str], most: int = MAX_NAMES) -> str:
    """A list in words, cut short if it is long."""
    if len(names) > most:
        names = [*names[:most], f"{len(names) - most} more"]
    *first, last = names
    return f"{', '.join(first)} and {last}" if first else last


def cut_title(title: str, most: int, count: int, things: str) -> str:
    """The title of a plot or table that has room for only `most` of `count` things."""
    return title if count <= most else f"{title} ({most} of {count} {things})"


def side_by_side(cells: Sequence[tuple[str, str, str]]) -> list[Row]:
    """(label, arm, text) as a table, with a column for each arm or, if there are many, a row."""
    across = len({arm for _, arm, _ in cells}) <= MAX_ARMS_AS_COLUMNS
    rows: dict[str, Row] = {}
    for label, arm, text in cells:
        row, column = (label, arm) if across else (arm, label)
        rows.setdefault(row, {"": row})[column] = text
    return list(rows.values())


def outcome_table(tables: Tables, arms: Container[str], brief: bool = False) -> list[Row]:
    """`brief` keeps only the validation figures."""
    return side_by_side(
        [
            (
                f"{row['checkpoint']} {row['metric']}".removeprefix("run "),
                row["arm"],
                with_interval(row),
            )
            for row in tables["arms"]
            if row["arm"] in arms and (not brief or row["metric"].startswith("val_"))
        ]
    )


def tuned_table(tables: Tables) -> list[Row]:
    """Empty unless some family has several settings."""
    if all(row["tried"] == 1 for row in tables["tuned"]):
        return []
    return [
        {"family": row["family"], "best setting": row["arm"], "loss": with_interval(row, "loss")}
        | {"held out": row.get("held_out_loss"), "tried": row["tried"]}
        | {"diverged runs": row["diverged"] or None, "at edge": "yes" if row["at_edge"] else "no"}
        | {"rival": row.get("rival"), "Holm's p": row.get("p_holm")}
        for row in tables["tuned"]
    ]


def winner_table(rows: Sequence[Row]) -> list[Row]:
    """Of rows of winners.csv."""
    return [
        {
            "arm": row["arm"],
            "against": row["versus_arm"],
            "in": row["metric"].replace("_speedup", ""),
        }
        | {"difference": with_interval(row) if row["metric"] == LOSS else None}
        | {"speed-up": None if row["metric"] == LOSS else speedup(row), "seeds": row["n"]}
        | {"p": row["p"], "Holm's p": row["p_holm"], "reading": row["reading"]}
        for row in rows
    ]


def target_table(tables: Tables, arms: Container[str]) -> list[Row]:
    return [
        {"arm": row["arm"], "reached by": f"{row['reached']} of {row['runs']} runs"}
        | {clock: with_interval(row, clock) for clock in ("steps", "seconds")}
        for row in tables.get("target", [])
        if row["arm"] in arms
    ]


def difference_table(tables: Tables) -> list[Row]:
    return side_by_side([(row["key"], row["arm"], row["value"]) for row in tables["differences"]])


def contrast_table(rows: Sequence[Row]) -> list[Row]:
    """Of rows of contrasts.csv."""
    return [
        {"arm": row["arm"], "minus": row["versus"], "in": f"{row['checkpoint']} {row['metric']}"}
        | {"difference": with_interval(row), "seeds": row["n"], "p": row["p"]}
        | {"Holm's p": row["p_holm"], "reading": row["reading"]}
        for row in rows
    ]


def figure_table(tables: Tables, columns: Sequence[Column]) -> list[Row]:
    """The end of each curve that is over all matrices."""
    titles = {column.name: column.title for column in columns}
    return side_by_side(
        [
            (f"{row['spectrum']} {titles[row['figure']]}", row["arm"], with_interval(row))
            for row in tables["curves"]  # a later step takes the place of an earlier
            if row["type"] is None
        ]
    )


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


def candidate_table(rows: Sequence[Row]) -> list[Row]:
    """Of a qualification's stage."""
    keys = ("rank", "mean_best", "worst_seed", "deviation", "drift")
    return [
        {"arm": row["arm"], "passed": "yes" if row["passed"] else "no"}
        | {key.replace("_", " "): row.get(key) for key in keys}
        | {"seeds that chose": row.get("chosen"), "fresh seeds": with_interval(row, "fresh")}
        | {"Holm's p": row.get("p_holm"), "against the first": row.get("reading")}
        | {"reason": row["reason"]}
        for row in rows
    ]


def left_out_table(tables: Tables) -> list[Row]:
    keys = ("arm", "seed", "status", "note")
    runs = (run for run in tables["runs"] if run["note"] or not run["used"])
    return [{key: run[key] for key in keys} for run in runs]
