"""Bases for the config classes that many plugins write."""

from typing import Literal

import attrs

from .options import option


@attrs.frozen(kw_only=True)
class Lagged:
    """For a spectrum that compares two steps."""

    lag: int | Literal["start"] = option(
        1, 'Compare step t with step t - lag, or with "start", step 0.', ge=1
    )


def check_floor(config: object, prefix: str = "") -> None:
    """For `__attrs_post_init__`: a floor above the peak would make the rate climb."""
    peak, floor = getattr(config, f"{prefix}lr"), getattr(config, f"{prefix}min_lr")
    if floor > peak:
        raise ValueError(f"{prefix}min_lr ({floor}) is above {prefix}lr ({peak}). Lower it.")
