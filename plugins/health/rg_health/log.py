"""Judges a run's readings, and keeps them and its alerts in the run folder.

Every reading is judged, but a long run does not store them all. The first `ROWS_IN_FULL` rows are
stored in full. After that, the gap between stored readings doubles whenever the step does. So each
doubling of a run's length adds half as many rows again, and nothing is ever removed.
"""

import math
from collections.abc import Mapping, Sequence

import attrs

import rgcore
from rgcore.base.console import note
from rgcore.seams.writer import RunWriter

from .contract import Alert, Reading
from .tables import readings_in, rows_of
from .triage import Triage

ROWS_IN_FULL = 30_000
FEWEST_READINGS_IN_FULL = 16


@attrs.frozen(kw_only=True)
class Checkup:
    """What a job's watcher has found at one step."""

    reading: Reading | None = None  # None if measuring has failed
    opening: Reading | None = None  # of the weights that the launch began with
    gaps: Sequence[str] = ()  # a sentence for each thing that cannot be seen
    is_last: bool = False


class HealthLog:
    """Make it once the writer is running, and again whenever that has been rewound."""

    def __init__(
        self, writer: RunWriter, rules: Mapping[str, rgcore.Component], every: int
    ) -> None:
        self._writer = writer
        self._every = every
        self._failures: list[str] = []  # of rules
        built = {name: chosen.build() for name, chosen in rules.items()}
        self._triage = Triage(built, on_failure=self._failures.append)
        self._last_stored = -1

        folder = writer.folder
        self._said = {row["message"] for row in folder.read_table("events")}
        alerts = [Alert(**row) for row in folder.read_table("alerts")]
        for reading in readings_in(folder.read_table("health")):
            given = [alert for alert in alerts if alert.step == reading.step]
            self._triage.judge(reading)
            self._triage.remember(given)
            self._last_stored = reading.step

    def add(self, step: int, checkup: Checkup) -> list[Alert]:
        """Judge the checkup, and tell the user of its alerts and its gaps."""
        alerts = []
        if checkup.opening and self._last_stored < 0:
            alerts += self._add_reading(checkup.opening, is_last=False)
        if checkup.reading:
            alerts += self._add_reading(checkup.reading, checkup.is_last)
        for message in [*checkup.gaps, *self._failures]:
            self._say_once(step, message)
        return alerts

    def _add_reading(self, reading: Reading, is_last: bool) -> list[Alert]:
        alerts = self._triage.judge(reading)
        if alerts or is_last or self._is_stored(reading):
            rows = rows_of(reading)
            alert_rows = [attrs.asdict(alert) for alert in alerts]
            self._writer.tracking.add_health(reading.step, rows, alert_rows)
            self._writer.log.extend("health", rows)
            self._writer.log.extend("alerts", alert_rows)
            self._last_stored = reading.step
        for alert in alerts:
            note(f"Alert: {alert.message}")
        return alerts

    def _say_once(self, step: int, message: str) -> None:
        """Announce it, unless any launch of this run has."""
        if message not in self._said:
            self._said.add(message)
            self._writer.log.announce(step, "health", message)

    def _is_stored(self, reading: Reading) -> bool:
        if self._last_stored < 0:
            return True
        rows = 1 + len(reading.matrices) + len(reading.attention) + len(reading.blocks)
        in_full = self._every * max(FEWEST_READINGS_IN_FULL, ROWS_IN_FULL // rows)
        if reading.step <= in_full:
            return True
        gap = self._every * 2 ** math.ceil(math.log2(reading.step / in_full))
        return reading.step // gap > self._last_stored // gap
