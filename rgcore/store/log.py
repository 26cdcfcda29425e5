"""The tables that a run adds rows to as it goes."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..base.console import Row, note
from ..base.errors import RgError
from .folder import RESULT_TABLES, RunFolder

_OWN_TABLES = (*RESULT_TABLES, "metrics", "events", "skipped", "timing", "health", "alerts")


class Log:
    """Appends rows to a run's tables, and counts them so that a resume can cut them back.

    `before_metrics` is shown each row of metrics before the folder gets it. `on_rewind` is called
    after rows have been removed.
    """

    def __init__(
        self,
        folder: RunFolder,
        before_metrics: Callable[[Row], None],
        on_rewind: Callable[[], None],
    ) -> None:
        self._folder = folder
        self._before_metrics = before_metrics
        self._on_rewind = on_rewind
        self._counts: Counter[str] = Counter()  # of the rows in each table

    def add(self, table: str, row: dict[str, Any]) -> None:
        """Append a row. It is safe from a crash only after the next `commit`."""
        plain = {key: _plain(value) for key, value in row.items()}
        if table == "metrics":
            self._before_metrics(plain)
        self.extend(table, [plain])

    def extend(self, table: str, rows: Sequence[Row]) -> None:
        """Append rows of Python's own values in one write. Metrics must go through `add`."""
        if not rows:
            return
        if table not in self._counts:
            self._folder.ledger.claim(f"log/{table}.jsonl")
        self._folder.table(table).append(*rows, sync=False)
        self._counts[table] += len(rows)

    def announce(self, step: int, event: str, message: str) -> None:
        """Tell the user now, and keep the message among the run's events."""
        note(f"Step {step}: {message}")
        self.add("events", {"step": step, "event": event, "message": message})

    def add_for_plugin(self, table: str, row: dict[str, Any]) -> None:
        """As `add`, for a table whose name a plugin has chosen, and which becomes a file's."""
        if table.lower() in _OWN_TABLES or not re.fullmatch(r"[a-z][\w-]*", table):
            raise RgError(f'"{table}" cannot name a table: it is taken, or not a plain word.')
        self.add(table, row)

    def commit(self) -> dict[str, int]:
        """Put every row on disk. Returns each table's count of rows, which `rewind` takes."""
        for table in self._counts:
            self._folder.table(table).append()  # with no row, this only syncs
        return dict(self._counts)

    def rewind(self, counts: Mapping[str, int]) -> None:
        """Keep so many rows of each table, and remove the tables that are not named."""
        for table in {*self._folder.tables(), *counts}:
            self._folder.table(table).keep_first(counts.get(table, 0))
            if table not in counts:
                self._folder.ledger.remove(f"{table}.csv", f"log/{table}.jsonl")
        self._counts = Counter(counts)
        self._on_rewind()


def _plain(value: Any) -> Any:
    """A scalar of torch or numpy as Python's own."""
    return value.item() if hasattr(value, "item") else value
