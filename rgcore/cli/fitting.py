"""Commands on values and weights from elsewhere."""

from pathlib import Path
from typing import Any

import click

from ..base.console import print_json, print_table
from .shared import PATH, json_option


@click.command()
@click.argument("file", type=PATH)
@click.option("--column", metavar="NAME", help="A heading, or a number counted from 1.")
@click.option("--fitter", default="clauset", show_default=True, metavar="NAME")
@click.option("--alpha-min", type=float, help="Keep alpha at least this; at-bound if that binds.")
@click.option("--alpha-max", type=float, help="Keep alpha at most this; at-bound if that binds.")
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
@click.option("--drop-largest", default=0, metavar="K", help="Also fit without the top K values.")
@click.option("--seed", default=1337, show_default=True, help="Of the resamples.")
@json_option
def fit(file: Path, column: str | None, fitter: str, as_json: bool, **options: Any) -> None:
    """Fit a power law to the numbers in a text, CSV or .npy file."""
    from ..analysis.fit_array import fit as fit_array
    from .values_file import read_values

    bounds = {key: options.pop(key) for key in ("alpha_min", "alpha_max")}
    chosen = {"use": fitter} | {key: value for key, value in bounds.items() if value is not None}
    row = fit_array(read_values(file, column), fitter=chosen, **options)
    if as_json:
        print_json(row)
    else:
        print_table([{"": k, "value": v} for k, v in row.items() if v not in (None, "")])
