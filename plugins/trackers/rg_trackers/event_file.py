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
from tensorboard.compat.proto.summary_pb2 import Summary, SummaryMetadata
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.summary.writer.record_writer import RecordWriter

import rgcore

_NAME = re.compile(r"events\.out\.tfevents\.([0-9]+)\.rg")
_STAGED = "tensorboard.partial"  # a name that TensorBoard passes over


class EventFile(rgcore.Tracker):
    """Writes an event for each row. The `node_name` of its first value names the row's table."""

    takes_health = True
    _records: Any = None  # the open file's RecordWriter, from the first rewind on

    def open(self, folder: Path, spec: Mapping[str, Any], claim: Callable[[str], Path]) -> None:
        self._folder = folder
        self._claim = claim

    def rewind(self, kept: Mapping[str, int]) -> Mapping[str, int]:
        """Start a new file with the points that stay. Returns each table's last step in it."""
        self._close_file()
        earlier = self._own_files()
        latest_stamp = max(earlier, default=0)

        staged = self._claim(_STAGED)
        self._start_file(staged)
        last_steps = dict.fromkeys(kept, -1)
        if earlier:
            last_steps |= self._copy_rows(earlier[latest_stamp], kept)
        self._records.flush()

        # TensorBoard reads files in the order of their names, and another node's clock may be late.
        stamp = max(time.time_ns(), latest_stamp + 1)
        staged.replace(self._claim(f"events.out.tfevents.{stamp}.rg"))
        for file in earlier.values():
            _empty(file)
        return last_steps

    def add(self, table: str, step: int, values: Mapping[str, float]) -> None:
        points = [Summary.Value(tag=name, simple_value=value) for name, value in values.items()]
        points[0].node_name = table
        self._write(Event(wall_time=time.time(), step=step, summary=Summary(value=points)))
        self._records.flush()

    def alert(self, step: int, kind: str, message: str) -> None:
        """Add it to the Text tab, where an indented line is shown as it is and not as Markdown."""
        line = "    " + " ".join(message.split())
        text = TensorProto(dtype="DT_STRING", string_val=[line.encode()])
        metadata = SummaryMetadata(plugin_data=SummaryMetadata.PluginData(plugin_name="text"))
        point = Summary.Value(
            tag=f"alerts/{kind}/text", node_name="health", tensor=text, metadata=metadata
        )
        self._write(Event(wall_time=time.time(), step=step, summary=Summary(value=[point])))
        self._records.flush()

    def close(self, status: str) -> None:
        self._close_file()

    def _start_file(self, path: Path) -> None:
        self._records = RecordWriter(path.open("wb"))
        self._write(Event(wall_time=time.time(), file_version="brain.Event:2"))
        # This tells a TensorBoard that is running to drop what it has read so far.
        self._write(Event(wall_time=time.time(), session_log=SessionLog(status=SessionLog.START)))

    def _copy_rows(self, source: Path, kept: Mapping[str, int]) -> dict[str, int]:
        """Copy each table's rows up to its kept step. Returns the last step that was copied."""
        last_steps = {}
        for event in _rows(source):
            table = event.summary.value[0].node_name
            if event.step <= kept[table]:
                self._write(event)
                last_steps[table] = event.step
        return last_steps

    def _own_files(self) -> dict[int, Path]:
        """The event files that rg wrote, by their stamps. The latest has all the points."""
        files = {}
        for file in self._folder.iterdir():
            match = _NAME.fullmatch(file.name)
            if not match:
                continue
            try:
                files[int(match[1])] = self._claim(file.name)
            except rgcore.InputError:  # the user has put it there
                continue
        return files

    def _write(self, event: Any) -> None:
        self._records.write(event.SerializeToString())

    def _close_file(self) -> None:
        if self._records:
            self._records.close()


def _empty(file: Path) -> None:
    """Leave an empty file in its place, since a TensorBoard that loses its file never reads on."""
    if file.stat().st_nlink > 1:  # a backup shares it, and keeps its points
        file.unlink()
    file.write_bytes(b"")


def _rows(file: Path) -> Iterator[Any]:
    """The events that hold points, up to the first record that is torn or damaged."""
    events = map(Event.FromString, RawEventFileLoader(str(file)).Load())
    return (event for event in events if event.summary.value)
