"""The command `rg fit`, which fits a power law to the numbers in a file."""

from pathlib import Path
from typing import Any

import click

import rgcore


def _number_or_word(context: click.Context, parameter: click.Parameter, text: str) -> int | str:
    """Parse --drop-largest. `rgcore.fit` checks which numbers and words are allowed."""
    try:
        return int(text)
    except ValueError:
        return text.lower()


@click.command()
@click.argument("file", type=click.Path(path_type=Path, readable=False))
@click.option("--column", metavar="NAME", help="A heading, or a number counted from 1.")
@click.option("--fitter", default="clauset", show_default=True, metavar="NAME")
@click.option("--alpha-min", type=float, help="The lowest alpha allowed.")
@click.option("--alpha-max", type=float, help="The highest alpha allowed.")
@click.option(
    "--xmax", type=float, metavar="X", help="Fit a law that ends at X; leave out the rest."
)
@click.option(
    "--discrete/--continuous",
    default=None,
    help="[default: discrete for whole numbers, where that matters]",
)
@click.option(
    "--bootstrap",
    default=0,
    metavar="N",
    help="Add intervals, goodness of fit and likelihood ratios, from N resamples.",
)
@click.option(
    "--drop-largest",
    default="0",
    metavar="K|auto",
    callback=_number_or_word,
    help="Also fit without the top K values, or without the outliers among them.",
)
@click.option("--seed", default=1337, show_default=True, help="Of the resamples.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, and nothing else.")
def fit(file: Path, column: str | None, fitter: str, as_json: bool, **options: Any) -> None:
    """Fit a power law to the numbers in a text, CSV or .npy file."""
    from .values_file import read_values  # it imports pandas, which `rg --help` does not need

    # The bounds are options of the fitter. All the other options are those of rgcore.fit.
    fitter_table: dict[str, Any] = {"use": fitter}
    for key in ("alpha_min", "alpha_max"):
        bound = options.pop(key)
        if bound is not None:
            fitter_table[key] = bound

    result = rgcore.fit(read_values(file, column), fitter=fitter_table, **options)
    if as_json:
        rgcore.print_json(result)
        return
    rows = [{"": name, "value": value} for name, value in result.items() if value not in (None, "")]
    rgcore.print_table(rows)
