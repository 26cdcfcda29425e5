"""The names of the columns that rg itself gives a row of fits. No plugin may take one."""

from collections.abc import Iterable, Mapping

FIT_COLUMNS = (
    *("step", "matrix", "spectrum", "status", "alpha", "xmin", "ks"),
    *("n_tail", "n_values", "tail_fraction", "null_alpha"),
)
TRIMMED = ("status", "alpha", "xmin", "ks", "n_tail")  # repeated for the fit without the largest
RESERVED = frozenset(
    (
        *FIT_COLUMNS,
        *(f"trimmed_{name}" for name in TRIMMED),
        *("bootstrap_fits", "alpha_low", "alpha_high", "xmin_low", "xmin_high", "gof_p"),
        *("lr_lognormal", "lr_exponential", "lr_truncated_power_law"),
        *("lr_lognormal_p", "lr_exponential_p", "lr_truncated_power_law_p"),
        *("type", "block", "shape", "dtype", "step_before", "checkpoint", "rounding_share"),
        *("reason", "measured", "nulls"),
    )
)


def collision(names: Iterable[str], owners: Mapping[str, str]) -> str | None:
    """Why a row cannot take these columns. `owners` says who gave it each of its others."""
    for name in names:
        if name in RESERVED or name in owners:
            owner = "rg itself" if name in RESERVED else owners[name]
            return f'column "{name}" is taken by {owner}'
    return None
