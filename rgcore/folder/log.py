"""The tables that a run adds rows to as it goes."""

import re
from collections import Counter
from typing import Any

from ..errors import RgError
from .files import remove
from .run_folder import RESULT_TABLES, RunFolder


class Log:
    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._counts: Counter[str] = Counter()

    def add(self, table: str, row: dict[str, Any]) -> None:
        plain = {
            key: value.item() if hasattr(value, "item") else value  # from torch or numpy
            for key, value in row.items()
        }
        self._run.table(table).append(plain, sync=False)
        self._counts[table] += 1

    def add_for_plugin(self, table: str, row: dict[str, Any]) -> None:
        if table in (*RESULT_TABLES, "metrics", "events", "skipped") or not re.fullmatch(
            r"[a-z][\w-]*", table
        ):
            raise RgError(f'"{table}" cannot name a table: it is taken, or not a plain word.')
        self.add(table, row)

    def commit(self) -> dict[str, int]:
        """Put every row on disk. Returns what `rewind` takes."""
        for table in self._counts:
            self._run.table(table).append()
        return dict(self._counts)

    def rewind(self, counts: dict[str, int]) -> None:
        for table in {*self._run.tables(), *counts}:
            self._run.table(table).keep_first(counts.get(table, 0))
            if table not in counts:
                remove(self._run.path / f"{table}.csv")
                remove(self._run.table(table).path)
        self._counts = Counter(counts)
