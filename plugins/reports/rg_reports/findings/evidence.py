"""What the findings of a run are made from."""

import functools
import math
from collections.abc import Iterable

import attrs

from rgcore import FitRow, Run
from rgcore.base.console import Row
from rgcore.seams.runs import NonFinite, last_fits

from ..changes import Changes, read_changes
from ..fits import SIZES, TAIL_EXCESS, WEIGHTS
from ..layer_types import UNTYPED, type_names
from .estimates import Estimate


@attrs.frozen
class Weights:
    """The figures of one weight matrix at one step."""

    name: str
    type: str  # as `type_names` calls it
    block: int | None
    sides: tuple[int, int] | None
    sizes: dict[str, float]  # those of `SIZES` that it has
    tail: Estimate | None  # its tail excess
    window: int | None  # that the tail excess was measured in

    @property
    def has_type(self) -> bool:
        """Whether its type says anything of what it does."""
        return self.type != UNTYPED


class Evidence:
    """Reads each part of a run once, when a finding or the page first asks for it."""

    def __init__(self, run: Run) -> None:
        self.run = run

    @functools.cached_property
    def summary(self) -> list[Row]:
        """The rows of summary.csv. A quick look has none."""
        return self.run.rows("summary")

    @functools.cached_property
    def metrics(self) -> list[Row]:
        """The rows of metrics.csv."""
        return self.run.rows("metrics")

    @functools.cached_property
    def non_finite(self) -> NonFinite | None:
        """What the fits and the losses show of NaN and infinity."""
        return self.run.non_finite

    @functools.cached_property
    def last_fits(self) -> list[FitRow]:
        """The fits of the last sampled step."""
        return last_fits(self.run)

    @functools.cached_property
    def last_rows(self) -> list[Row]:
        """A row for each weight matrix at the last step: from its fit, or else from health.csv."""
        return _weight_rows(self.last_fits) or self._health_at(-1)

    @functools.cached_property
    def first_rows(self) -> list[Row]:
        """Likewise, at the first step."""
        _, fits = next(self.run.fits_by_step(), (0, []))
        return _weight_rows(fits) or self._health_at(0)

    @functools.cached_property
    def weights(self) -> list[Weights]:
        """The model as it is now."""
        return self.weights_of(self.last_rows)

    @functools.cached_property
    def changes(self) -> Changes:
        """What differs between the last two checkpoints of an inspection."""
        return read_changes(self.run, self.last_fits)

    def weights_of(self, rows: Iterable[Row]) -> list[Weights]:
        """The records of one step's rows."""
        by_name = {row["matrix"]: row for row in rows}
        types = type_names(by_name)
        sides = {matrix.name: matrix.sides for matrix in self.run.matrices}
        return [
            Weights(
                name=name,
                type=types[name],
                block=row.get("block"),
                sides=sides.get(name),
                sizes=_sizes(row),
                tail=Estimate.of_row(row, TAIL_EXCESS.name),
                window=row.get("tail_window"),
            )
            for name, row in by_name.items()
        ]

    @functools.cached_property
    def _health(self) -> list[Row]:
        rows = self.run.rows("health")
        return [row for row in rows if row.get("kind") in (None, "matrix")]

    def _health_at(self, position: int) -> list[Row]:
        if not self._health:
            return []
        step = self._health[position]["step"]
        return [row for row in self._health if row["step"] == step]


def _weight_rows(fits: Iterable[FitRow]) -> list[Row]:
    return [row.flat() for row in fits if row.spectrum == WEIGHTS]


def _sizes(row: Row) -> dict[str, float]:
    sizes = {}
    for column in SIZES:
        value = row.get(column.name)
        log_of_square = row.get(f"log_{column.name}")
        if value is None and log_of_square is not None:  # all that releases before 0.4.0 stored
            value = 10 ** (log_of_square / 2)
        if value is not None and math.isfinite(value):
            sizes[column.name] = float(value)
    return sizes
