"""The spectral figures that a comparison follows. A figure is a numeric column of fits.csv."""

from collections.abc import Iterable

from rg_reports.api import ALPHA, HILL, WEIGHTS
from rgcore import Column

__all__ = ["WEIGHTS", "with_exponents"]


def with_exponents(columns: Iterable[Column]) -> list[Column]:
    """Alpha and the Hill exponent, which every fit has, and then the plugins' figures."""
    by_name = {column.name: column for column in (ALPHA, HILL, *columns)}
    return list(by_name.values())
