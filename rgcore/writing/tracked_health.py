"""The curves that trackers get of a job's health.

A small model gets one for each layer and figure. A large one would get thousands, which no
dashboard can show. So it gets the worst value among the layers of each type.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

from ..base.console import Row

MOST_LAYERS = 64  # with curves of their own
# Which end of each figure's range is the worrying one.
WORST: dict[str, Callable[[list[float]], float]] = {
    "norm": max,
    "spectral_norm": max,
    "stable_rank": min,
    "grad_norm": max,
    "update_ratio": max,
    "dead_rows": max,
    "max_logit": max,
    "attention_entropy": min,
    "output_rms": max,
}


def named_health(rows: Sequence[Row]) -> dict[str, float]:
    """One step's rows of health.csv, under names of the form health.FIGURE/LAYER."""
    is_large = len(rows) > MOST_LAYERS
    values: dict[tuple[str, str], list[float]] = defaultdict(list)
    for row in rows:
        for figure, worst in WORST.items():
            value = row.get(figure)
            if value is None or not math.isfinite(value):
                continue
            layer = row["matrix"]
            if is_large and layer != "(all)":
                layer = f"{worst.__name__} of {row.get('type') or 'the rest'}"
            values[figure, layer].append(value)
    return {
        f"health.{figure}/{layer}": WORST[figure](each) for (figure, layer), each in values.items()
    }
