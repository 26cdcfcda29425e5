"""Judges a run's readings, and keeps them and its alerts in the run folder.

Every reading is judged, but a long run does not store them all. The first `ROWS_IN_FULL` rows are
stored in full. After that, the gap between stored readings doubles whenever the step does. So each
doubling of a run's length adds half as many rows again, and nothing is ever removed.
"""

import math
from collections.abc import Mapping

import attrs

import rgcore
from rgcore.base.console import note
from rgcore.seams.writer import RunWriter

from .contract import Alert, Reading
from .tables import readings_in, rows_of
from .triage import Triage

ROWS_IN_FULL = 30_000
FEWEST_READINGS_IN_FULL = 16


class HealthLog:
    """Make it once the writer is running, and again whenever that has been rewound."""

    def __init__(self, writer: RunWriter, rules: Mapping[str, rgcore.Component], every: int) -> None:
        self._writer = writer
        self._every = every
        self._failures: list[str] = []  # of rules, until they are announced
        built = {name: chosen.build() for name, chosen in rules.items()}
        self._triage = Triage(built, on_failure=self._failures.append)
        self.last_step = -1  # of the latest reading that was judged
        self._last_stored = -1

        folder = writer.folder
        self._said = {row["message"] for row in folder.read_table("events")}
        self.alerts = [Alert(**row) for row in folder.read_table("alerts")]
        for reading in readings_in(folder.read_table("health")):
            given = [alert for alert in self.alerts if alert.step == reading.step]
            self._triage.judge(reading)
            self._triage.remember(given)
            self.last_step = reading.step
            self._last_stored = reading.step

    def add(self, reading: Reading, is_last: bool = False) -> list[Alert]:
        """Judge the reading, and tell the user of its alerts."""
        alerts = self._triage.judge(reading)
        self.last_step = reading.step
        self.alerts += alerts

        alert_rows = [attrs.asdict(alert) for alert in alerts]
        if alerts or is_last or self._is_stored(reading):
            self._writer.add_health(rows_of(reading), alert_rows)
            self._last_stored = reading.step
        for alert in alerts:
            note(f"Alert: {alert.message}")
        while self._failures:
            self.say_once(reading.step, self._failures.pop(0))
        return alerts

    def say_once(self, step: int, message: str) -> None:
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
