"""Feeds a run's trackers, so that they hold what its folder does and cannot harm it.

The folder is the truth, and a tracker is a copy of its metrics, fits and health. The copies are in
one of two states:

- In step. Each new row is sent just before the folder gets it.
- Behind: at the start, and after the folder has been rewound. Before the next row or commit, each
  tracker is told to forget what the folder has lost, and is sent what it lacks.

A tracker that raises is dropped with a warning, and the run goes on.
"""

import contextlib
import copy
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import attrs

from ..analysis.rows import FitRow
from ..base.console import Row, note
from ..base.errors import InputError, describe
from ..contracts.analysis import Column
from ..contracts.trackers import Tracker
from ..plugin.options import Component
from ..store.folder import RunFolder
from ..store.manifest import Manifest
from .tracked_health import named_health

FIGURES = ("alpha", "alpha_hill", "null_alpha", "ks", "n_tail", "decades")  # of every fit
NOTHING = -1  # the last step of an empty table


@attrs.define
class _Outlet:
    """One tracker, and the step of each table after which it wants rows."""

    chosen: Component
    tracker: Tracker
    held: dict[str, int] = attrs.Factory(dict)


class Tracking:
    """All the trackers of one run. Making it builds them, and `start` opens them."""

    _manifest: Manifest

    def __init__(
        self, trackers: Sequence[Component], folder: RunFolder, followed: Sequence[Column]
    ) -> None:
        self._folder = folder
        self._figures = [*FIGURES, *(column.name for column in followed)]
        self._unopened: list[_Outlet] = []
        self._outlets: list[_Outlet] = []
        self._is_behind = True  # the trackers may hold other rows than the folder
        for chosen in trackers:
            try:
                self._unopened.append(_Outlet(chosen, chosen.build()))
            except InputError as error:  # such as a missing library
                raise InputError(f"{chosen}: {error}") from error
            except Exception as error:
                _warn(chosen, error)

    def start(self, manifest: Manifest) -> None:
        """Open those that are not open yet. A run may be started again, after a rewind."""
        self._manifest = manifest
        while self._unopened:
            outlet = self._unopened.pop(0)
            self._outlets.append(outlet)
            with self._guarding(outlet):
                spec = {"kind": manifest.kind} | copy.deepcopy(manifest.spec)
                outlet.tracker.open(self._folder.path, spec, self._folder.claim_file)

    def wound_back(self) -> None:
        """The folder has lost rows. The trackers hear of it later, when it has settled."""
        self._is_behind = True

    def add_metrics(self, row: Row) -> None:
        if self._outlets:
            self._add("metrics", row["step"], _numbers(row))

    def add_fits(self, step: int, rows: Sequence[FitRow]) -> None:
        if self._outlets and rows:
            self._add("fits", step, self._named(rows))

    def add_health(self, step: int, rows: Sequence[Row], alerts: Sequence[Row]) -> None:
        if not self._outlets:
            return
        if self._is_behind:
            self._catch_up(self._last_steps())
        self._send_health(step, rows, alerts)

    def forget_fits(self) -> None:
        """Another analysis has replaced the one that was sent."""
        if self._outlets:
            self._catch_up(self._last_steps() | {"fits": NOTHING})
            self.wound_back()

    def flush(self) -> None:
        if self._outlets and self._is_behind:
            self._catch_up(self._last_steps())
        for outlet in list(self._outlets):
            with self._guarding(outlet):
                outlet.tracker.flush()

    def close(self, status: str) -> None:
        while self._outlets:
            outlet = self._outlets.pop()
            try:
                outlet.tracker.close(status)
            except Exception as error:
                _warn(outlet.chosen, error)

    def _add(self, table: str, step: int, values: Mapping[str, float]) -> None:
        if self._is_behind:
            self._catch_up(self._last_steps())
        self._send(table, step, values)

    def _send(self, table: str, step: int, values: Mapping[str, float]) -> None:
        if not values:
            return
        for outlet in list(self._outlets):  # a copy, since one that fails is removed
            if step > outlet.held.get(table, math.inf):
                with self._guarding(outlet):
                    outlet.tracker.add(table, step, dict(values))

    def _send_health(self, step: int, rows: Sequence[Row], alerts: Sequence[Row]) -> None:
        wanting = [each for each in self._outlets if step > each.held.get("health", math.inf)]
        if not wanting:
            return
        values = _numbers(named_health(rows))
        values |= {f"alerts/{alert['kind']}": 1.0 for alert in alerts}
        for outlet in wanting:
            with self._guarding(outlet):
                if values:
                    outlet.tracker.add("health", step, dict(values))
                for alert in alerts:
                    outlet.tracker.alert(step, alert["kind"], alert["message"])

    def _catch_up(self, kept: dict[str, int]) -> None:
        """Have each tracker forget all after the steps in `kept`, and send it what it lacks."""
        self._is_behind = False
        for outlet in list(self._outlets):
            with self._guarding(outlet):
                tables = dict(kept)
                if not (outlet.tracker.takes_health and self._manifest.kind != "inspection"):
                    del tables["health"]
                held = outlet.tracker.rewind(dict(tables))
                outlet.held = {table: int(held[table]) for table in tables}
        for row in self._folder.read_table("metrics"):
            self._send("metrics", row["step"], _numbers(row))
        for step, rows in self._folder.analysis(self._manifest.analysis).by_step():
            if any(step > outlet.held["fits"] for outlet in self._outlets):
                self._send("fits", step, self._named(rows))

        alerts = list(self._folder.read_table("alerts"))
        health = self._folder.read_table("health")
        for step, rows_of_step in itertools.groupby(health, key=lambda row: row["step"]):
            self._send_health(step, list(rows_of_step), [a for a in alerts if a["step"] == step])

    def _last_steps(self) -> dict[str, int]:
        """The last step that the folder has of each table."""
        journals = {
            "metrics": self._folder.table("metrics"),
            "fits": self._folder.analysis(self._manifest.analysis).journal,
            "health": self._folder.table("health"),
        }
        steps = {}
        for table, journal in journals.items():
            line = journal.last()
            steps[table] = line["step"] if line else NOTHING
        return steps

    def _named(self, rows: Iterable[FitRow]) -> dict[str, float]:
        """The figures of one step's fits, under names of the form SPECTRUM.FIGURE/MATRIX."""
        named = {}
        for row in rows:
            columns = row.flat()
            for figure in self._figures:
                named[f"{row.spectrum}.{figure}/{row.matrix}"] = columns.get(figure)
        return _numbers(named)

    @contextlib.contextmanager
    def _guarding(self, outlet: _Outlet) -> Iterator[None]:
        """Drop the tracker if the block raises."""
        try:
            yield
        except Exception as error:
            self._outlets.remove(outlet)
            _warn(outlet.chosen, error)
            with contextlib.suppress(Exception):  # so that it lets go of its files and processes
                outlet.tracker.close("failed")


def _numbers(row: Row) -> dict[str, float]:
    """The finite numbers in a row, which are all that a tracker takes."""
    return {
        name: float(value)
        for name, value in row.items()
        if name != "step" and isinstance(value, int | float) and math.isfinite(value)
    }


def _warn(chosen: Component, error: Exception) -> None:
    note(f"Warning: the {chosen} failed, and the run goes on without it: {describe(error)}")
