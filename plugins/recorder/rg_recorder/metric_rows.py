"""The rows of metrics that a loop hands to a recorder.

A row goes through these states, so that the loop never waits and a kill loses nothing:

    in flight   Some of its numbers are still on their way from the GPU.
    unlogged    It is in unlogged.jsonl, and the job can still add columns to it.
    logged      A later step has begun, and the row is in the run's log of metrics.
"""

import contextlib
import json
import math
import time
from collections import deque
from collections.abc import Mapping
from typing import IO, Any

import attrs
import torch
from torch import Tensor

from rg_inspect.shards import is_dtensor
from rgcore.base.errors import InputError
from rgcore.base.files import write_bytes
from rgcore.seams.writer import RunFolder, RunWriter

Metrics = dict[str, Any]  # by column; the job chooses the names

UNLOGGED = "unlogged.jsonl"
NO_VALUE = ("", "-", "n/a", "na", "none", "null")
MAX_WAITING_ROWS = 100
MAX_WAITING_SECONDS = 2


@attrs.frozen
class _FromGpu:
    """A number on its way to the CPU. Reading it at once would make the loop wait."""

    value: Tensor
    arrival: torch.cuda.Event

    def __float__(self) -> float:
        self.arrival.synchronize()
        return float(self.value.item())


def checked_metrics(metrics: Mapping[str, Any]) -> Metrics:
    return {key: _metric(key, value) for key, value in metrics.items()}


def _metric(key: str, value: Any) -> Any:
    """A number, text, or None for a blank cell."""
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
        if is_dtensor(value):  # such as the norm that clipping returns under FSDP
            value = value.detach().full_tensor()  # type: ignore[attr-defined]
        if not value.is_cuda:
            return value.item()
        copy = value.detach().to("cpu", non_blocking=True)
        return _FromGpu(copy, torch.cuda.current_stream(value.device).record_event())
    if getattr(value, "size", None) == 1:  # from numpy
        value = value.item()
    if isinstance(value, str) and value.strip().lower() == "nan":
        return math.nan
    if isinstance(value, str) and value.strip().lower() in NO_VALUE:
        return None
    if not isinstance(value, int | float | str | None):
        raise InputError(f"The metric {key} must be one real number, text or None.")
    return value


def unlogged_rows(run: RunFolder) -> dict[int, Metrics]:
    """By step, the rows that a killed recorder had not yet put in the log."""
    path = run.path / UNLOGGED
    if not path.exists():
        return {}
    last_logged = _last_logged_step(run)
    rows: dict[int, Metrics] = {}
    for line in path.read_bytes().splitlines():
        with contextlib.suppress(ValueError):  # a line that a kill has torn
            row = json.loads(line)
            if row["step"] > last_logged:
                rows.setdefault(row["step"], {}).update(row)
    return rows


class MetricRows:
    """Joins each step's metrics into one row, which enters the log once a later step has begun.

    A job may save a checkpoint and be killed before then. So every call also adds a line to a
    file, from which the next launch recovers the rows that the log lacks.
    """

    def __init__(self, writer: RunWriter) -> None:
        self._writer = writer
        self._path = writer.folder.claim_file(UNLOGGED)
        self._in_flight: deque[Metrics] = deque()
        self._rows = unlogged_rows(writer.folder)
        self._file: IO[str] | None = None
        self._written_at = time.monotonic()
        self._logged = _last_logged_step(writer.folder)
        self._restart_file()

    @property
    def last_step(self) -> int:
        return max(self._rows, default=self._logged)

    def add(self, step: int, row: Metrics) -> None:
        if row:
            self._in_flight.append({"step": step} | row)
        self._receive(wait=False)
        is_overdue = time.monotonic() - self._written_at > MAX_WAITING_SECONDS
        if is_overdue or len(self._rows) > MAX_WAITING_ROWS:
            self._write(before=step)

    def commit(self, step: int, wait: bool = True) -> None:
        """Put all on disk. The row of `step` can still grow.

        Without `wait`, the numbers that the GPU has not yet delivered are left for a later call.
        """
        self._receive(wait)
        self._write(before=step)
        self._writer.log.commit()
        self._restart_file()

    def forget_after(self, step: int) -> None:
        """Call it before the log is wound back, so that no crash can bring the rows back."""
        self._receive(wait=True)
        self._rows = {at: row for at, row in self._rows.items() if at <= step}
        self._logged = min(self._logged, step)
        self._restart_file()

    def finish(self) -> None:
        self._receive(wait=True)
        self.commit(self.last_step + 1)
        self.close()
        self._writer.folder.ledger.remove(UNLOGGED)

    def close(self) -> None:
        file = self._file
        self._file = None
        if file:
            file.close()

    def _receive(self, wait: bool) -> None:
        """Take the rows whose numbers have arrived from the GPU, in order."""
        while self._in_flight:
            late = {key: x for key, x in self._in_flight[0].items() if isinstance(x, _FromGpu)}
            pending = [each.arrival for each in late.values() if not each.arrival.query()]
            if pending and not wait:
                return
            for arrival in pending:
                arrival.synchronize()

            row = self._in_flight.popleft()
            row |= {key: each.value.item() for key, each in late.items()}
            self._writer.warnings.see_metrics(row)
            if row["step"] <= self._logged:
                self._reopen_row(row["step"])
            self._rows.setdefault(row["step"], {}).update(row)
            assert self._file
            print(json.dumps(row), file=self._file, flush=True)

    def _reopen_row(self, step: int) -> None:
        """After a restart, a job may add to the row of the step that it goes on from."""
        log = self._writer.log
        row = self._writer.folder.table("metrics").last()
        if row and row["step"] == step:
            self._rows[step] = row
            self._restart_file()
            counts = log.commit()
            log.rewind(counts | {"metrics": counts["metrics"] - 1})
        self._logged = step - 1

    def _write(self, before: int) -> None:
        """Move the rows of the steps before that one into the log."""
        if self._in_flight:  # its step's row is not whole yet
            before = min(before, self._in_flight[0]["step"])
        for step in [step for step in self._rows if step < before]:
            self._writer.log.add("metrics", self._rows.pop(step))
            self._logged = step
        self._written_at = time.monotonic()

    def _restart_file(self) -> None:
        """Write the file anew, with only the rows that are still unlogged."""
        self.close()
        lines = (json.dumps(row) + "\n" for row in self._rows.values())
        write_bytes(self._path, "".join(lines).encode())
        self._file = self._path.open("a")


def _last_logged_step(run: RunFolder) -> int:
    row = run.table("metrics").last()
    return int(row["step"]) if row else -1
