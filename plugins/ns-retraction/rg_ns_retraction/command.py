"""The command `rg audit-retraction`."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import rgcore

if TYPE_CHECKING:
    from .audit import Audit, SpreadRow

MAX_RANK = 2048
MAX_ENTRIES = 2**26
_SHAPE = re.compile(r"(?P<rows>[0-9]{1,9})[xX,](?P<rank>[0-9]{1,9})")
TITLES = {
    "factors": "The run's factors at its last step",
    "spread": "Error after retraction, with all columns but the first shrunk by the spread",
    "drift": "Error without retraction, after a random change of that Frobenius norm",
    "cost": "Time for one pass over the factors, after a small drift",
}


def _parse_shape(text: str) -> tuple[int, int]:
    match = _SHAPE.fullmatch(text.replace(" ", ""))
    if match:
        rows = int(match["rows"])
        rank = int(match["rank"])
        if rows >= rank >= 1:
            return rows, rank
    raise click.BadParameter(f'"{text}" is not ROWSxRANK, such as 768x64, with no fewer rows.')


def _parse_shapes(
    _context: object, _option: object, texts: tuple[str, ...]
) -> list[tuple[int, int]]:
    shapes = [_parse_shape(text) for text in texts]
    entries = sum(rows * rank for rows, rank in shapes)
    if entries > MAX_ENTRIES or any(rank > MAX_RANK for _, rank in shapes):
        raise click.BadParameter("the limits are a rank of 2,048 and 2^26 entries in all.")
    return shapes


@click.command("audit-retraction")
@click.argument("run", required=False, type=click.Path(path_type=Path))
@click.option(
    "--shape",
    "shapes",
    multiple=True,
    metavar="ROWSxRANK",
    callback=_parse_shapes,
    help="[default: 768x64, and 16 factors of rank 64 for the cost]",
)
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=1337, show_default=True)
@click.option("--json", "as_json", is_flag=True, help="Print JSON, and nothing else.")
def audit_retraction(
    run: Path | None, shapes: list[tuple[int, int]], seed: int, as_json: bool
) -> None:
    """Measure each retraction's error and cost, on given shapes or a run's own factors."""
    if run and shapes:
        raise rgcore.InputError("Give a run or --shape, not both.")
    from .audit import audit, factors_of  # torch loads here, not at discovery

    run_factors = factors_of(run) if run else {}
    tables = audit(run_factors, shapes, seed)
    if as_json:
        rgcore.print_json(tables)
    else:
        _print_tables(tables)


def _print_tables(tables: "Audit") -> None:
    printed: dict[str, Any] = dict(tables)
    printed["spread"] = _column_per_spread(tables["spread"])
    for name, rows in printed.items():
        rgcore.print_table(rows, title=TITLES[name])


def _column_per_spread(rows: "list[SpreadRow]") -> list[dict[str, str]]:
    """Pivot the errors to one line for each shape and method."""
    lines: dict[tuple[str, str], dict[str, str]] = {}
    for row in rows:
        key = (row["shape"], row["method"])
        line = lines.setdefault(key, {"shape": row["shape"], "method": row["method"]})
        error = row["error"]
        line[f"{row['spread']}:1"] = "refused" if error is None else f"{error:.3e}"
    return list(lines.values())
