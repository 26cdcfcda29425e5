"""The spectral figures that a comparison follows. A figure is a numeric column of fits.csv."""

from collections.abc import Iterable

from rg_reports.api import ALPHA, HILL
from rgcore import Column

WEIGHTS = "weight-esd"  # the spectrum that a finding is about, if there is a choice


def with_exponents(columns: Iterable[Column]) -> list[Column]:
    """Alpha and the Hill exponent, which every fit has, and then the plugins' figures."""
    by_name = {column.name: column for column in (ALPHA, HILL, *columns)}
    return list(by_name.values())
