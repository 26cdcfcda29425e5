"""The columns that spectra and metrics add to a row. Each column has one owner."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from ..base.errors import PluginError
from ..plugin.options import Component
from .rows import collision

# A spectrum may describe its matrix by these, and a metric may give them too. The metric's stand.
COMMON_COLUMNS = ("norm", "spectral_norm", "stable_rank")


class ColumnTakenError(PluginError):
    """A plugin's column would overwrite another."""


def claim_columns(
    owners: dict[str, str], chosen: Component, function: Callable[..., Any], *arguments: Any
) -> dict[str, Any]:
    """Call a component's function for its columns, and enter it in `owners` as their owner."""
    columns: dict[str, Any] = chosen.call(_as_plain_numbers, function, *arguments)
    problem = collision(columns, owners)
    if problem:
        raise ColumnTakenError(f"{chosen}: its {problem}")
    owners.update(dict.fromkeys(columns, str(chosen)))
    return columns


def release_common_columns(owners: dict[str, str]) -> None:
    """Call this between a spectrum's columns and those of its metrics."""
    for name in COMMON_COLUMNS:
        owners.pop(name, None)


def _as_plain_numbers(
    function: Callable[..., Mapping[str, Any]], *arguments: Any
) -> dict[str, Any]:
    """The function's columns as Python's numbers, whether it gave those, numpy's or torch's."""
    columns = {}
    for name, value in function(*arguments).items():
        scalar = value if isinstance(value, Tensor) else np.asarray(value)
        columns[name] = scalar.item()
    return columns
