"""What the rules remember of earlier readings, and how they write a figure."""

from collections.abc import Mapping
from typing import NamedTuple

SHORTEST_MEMORY = 1000  # steps


class Point(NamedTuple):
    """A figure, and the step at which it was read."""

    step: int
    value: float


class Reference:
    """An earlier value of each layer's figure, to judge the present one by.

    At first that is the layer's first value. Healthy layers drift far apart in a long job, so
    later on it is a value from between a quarter and a half of the way to the present step.
    """

    def __init__(self) -> None:
        self._older: dict[str, Point] = {}
        self._newer: dict[str, Point] = {}

    def update(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            point = Point(step, value)
            self._older.setdefault(name, point)
            newer = self._newer.setdefault(name, point)
            if step >= max(2 * newer.step, newer.step + SHORTEST_MEMORY):
                self._older[name] = newer
                self._newer[name] = point

    def __getitem__(self, name: str) -> Point:
        return self._older[name]


class Onsets:
    """For each layer, its last good value, and at how many readings in a row it has been bad.

    A value may be neither. So the last good step is from before the figure began to move, and is
    not merely the last one before it crossed the threshold.
    """

    def __init__(self) -> None:
        self.last_good: dict[str, Point] = {}
        self._bad_readings: dict[str, int] = {}

    def count(self, name: str, point: Point, *, is_good: bool, is_bad: bool) -> int:
        """Take in one value, and return the number of bad readings in a row."""
        if is_good or name not in self.last_good:
            self.last_good[name] = point
        self._bad_readings[name] = self._bad_readings.get(name, 0) + 1 if is_bad else 0
        return self._bad_readings[name]


def figure(value: float) -> str:
    """Three significant digits, or a whole number where that is easier to read."""
    if 100 <= abs(value) < 1e7:
        return f"{value:,.0f}"
    return f"{value:.3g}"
