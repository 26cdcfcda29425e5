"""rg audit-retraction"""

import re
from pathlib import Path

import click

import rgcore

MAX_ENTRIES = 2**26
TITLES = {
    "factors": "The run's factors at its last step",
    "spread": "Error after retraction, with all columns but the first shrunk by the spread",
    "drift": "Error without retraction, after a random change of that Frobenius norm",
    "cost": "Time for one pass over the factors, after a small drift",
}


def _shapes(_: object, __: object, texts: tuple[str, ...]) -> list[tuple[int, int]]:
    shapes = []
    for text in texts:
        found = re.fullmatch(r"([0-9]{1,9})[xX,]([0-9]{1,9})", text.replace(" ", ""))
        if not found or not int(found[1]) >= int(found[2]) >= 1:
            raise click.BadParameter(
                f'"{text}" is not ROWSxRANK, such as 768x64, with no fewer rows.'
            )
        shapes.append((int(found[1]), int(found[2])))
    if sum(rows * rank for rows, rank in shapes) > MAX_ENTRIES or any(k > 2048 for _, k in shapes):
        raise click.BadParameter("the limits are a rank of 2,048 and 2^26 entries in all.")
    return shapes


@click.command("audit-retraction")
@click.argument("run", required=False, type=click.Path(path_type=Path))
@click.option(
    "--shape",
    "shapes",
    multiple=True,
    metavar="ROWSxRANK",
    callback=_shapes,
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
    from .audit import audit, factors_of

    tables = audit(factors_of(run) if run else None, shapes, seed)
    if as_json:
        rgcore.print_json(tables)
        return
    ladder: dict[tuple[str, str], dict[str, object]] = {}
    for row in tables["spread"]:
        line = ladder.setdefault(
            (row["shape"], row["method"]), {"shape": row["shape"], "method": row["method"]}
        )
        line[f"{row['spread']}:1"] = "refused" if row["error"] is None else f"{row['error']:.3e}"
    for name, rows in (tables | {"spread": list(ladder.values())}).items():
        rgcore.print_table(rows, title=TITLES[name])
