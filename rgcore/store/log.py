"""The tables that a run adds rows to as it goes."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from ..base.console import Row, note
from ..base.errors import RgError
from .folder import RESULT_TABLES, RunFolder


class Log:
    """Appends rows to a run's tables, and counts them so that a resume can cut them back."""

    def __init__(
        self, run: RunFolder, before_metrics: Callable[[Row], None], on_rewind: Callable[[], None]
    ) -> None:
        self._run, self._before_metrics, self._on_rewind = run, before_metrics, on_rewind
        self._counts: Counter[str] = Counter()

    def add(self, table: str, row: dict[str, Any]) -> None:
        plain = {
            key: value.item() if hasattr(value, "item") else value  # from torch or numpy
            for key, value in row.items()
        }
        if table == "metrics":
            self._before_metrics(plain)
        if table not in self._counts:
            self._run.ledger.claim(f"log/{table}.jsonl")
        self._run.table(table).append(plain, sync=False)
        self._counts[table] += 1

    def announce(self, step: int, event: str, message: str) -> None:
        note(f"Step {step}: {message}")
        self.add("events", {"step": step, "event": event, "message": message})

    def add_for_plugin(self, table: str, row: dict[str, Any]) -> None:
        taken = (*RESULT_TABLES, "metrics", "events", "skipped", "timing")
        if table.lower() in taken or not re.fullmatch(r"[a-z][\w-]*", table):
            raise RgError(f'"{table}" cannot name a table: it is taken, or not a plain word.')
        self.add(table, row)

    def commit(self) -> dict[str, int]:
        """Put every row on disk. Returns what `rewind` takes."""
        for table in self._counts:
            self._run.table(table).append()
        return dict(self._counts)

    def rewind(self, counts: Mapping[str, int]) -> None:
        for table in {*self._run.tables(), *counts}:
            self._run.table(table).keep_first(counts.get(table, 0))
            if table not in counts:
                self._run.ledger.remove(f"{table}.csv", f"log/{table}.jsonl")
        self._counts = Counter(counts)
        self._on_rewind()
