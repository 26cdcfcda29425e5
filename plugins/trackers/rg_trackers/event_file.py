"""One TensorBoard event file that holds each point of the run once.

TensorBoard can hide what a restart has undone, but only from one step on for all names, and other
readers of event files hide nothing. So a rewind copies the points that stay to a new file, and
empties the old one.
"""

import re
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

import rgcore

_NAME = re.compile(r"events\.out\.tfevents\.([0-9]+)\.rg")
_STAGED = "tensorboard.partial"  # a name that TensorBoard passes over


class EventFile(rgcore.Tracker):
    """Writes an event for each row. The `node_name` of its first value names the row's table."""

    _records: Any = None

    def open(self, folder: Path, spec: Mapping[str, Any], claim: Callable[[str], Path]) -> None:
        self._folder, self._claim = folder, claim

    def rewind(self, kept: Mapping[str, int]) -> Mapping[str, int]:
        self._close_file()
        earlier, held = self._own_files(), dict.fromkeys(kept, -1)
        staged = self._claim(_STAGED)
        self._records = RecordWriter(staged.open("wb"))
        self._write(Event(wall_time=time.time(), file_version="brain.Event:2"))
        # Tells a TensorBoard that is running to drop what it has read so far.
        self._write(Event(wall_time=time.time(), session_log=SessionLog(status=SessionLog.START)))
        for event in _rows(earlier[max(earlier)]) if earlier else ():
            if event.step <= kept[table := event.summary.value[0].node_name]:
                self._write(event)
                held[table] = event.step
        self._records.flush()
        # TensorBoard reads files in the order of their names, and another node's clock may be late.
        stamp = max(time.time_ns(), max(earlier, default=0) + 1)
        staged.replace(self._claim(f"events.out.tfevents.{stamp}.rg"))
        for file in earlier.values():  # a TensorBoard that loses its file never reads on
            if file.stat().st_nlink > 1:  # a backup shares it, and keeps its points
                file.unlink()
            file.write_bytes(b"")
        return held

    def add(self, table: str, step: int, values: Mapping[str, float]) -> None:
        points = [Summary.Value(tag=name, simple_value=value) for name, value in values.items()]
        points[0].node_name = table
        self._write(Event(wall_time=time.time(), step=step, summary=Summary(value=points)))
        self._records.flush()

    def close(self, status: str) -> None:
        self._close_file()

    def _own_files(self) -> dict[int, Path]:
        """By their stamps. The last has all the points."""
        found = {}
        for file in self._folder.iterdir():
            if named := _NAME.fullmatch(file.name):
                try:
                    found[int(named[1])] = self._claim(file.name)
                except rgcore.InputError:  # the user has put it there
                    continue
        return found

    def _write(self, event: Any) -> None:
        self._records.write(event.SerializeToString())

    def _close_file(self) -> None:
        if self._records:
            self._records.close()


def _rows(file: Path) -> Iterator[Any]:
    """Up to the first record that is torn or damaged."""
    events = map(Event.FromString, RawEventFileLoader(str(file)).Load())
    return (event for event in events if event.summary.value)
