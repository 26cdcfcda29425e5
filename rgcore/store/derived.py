"""Files and tables that plugins derive from a run, and add to its folder.

A derived table is two files. NAME.csv is for people. log/NAME.json is what rg reads back, because
a CSV file cannot tell the text "7" from the number.
"""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from ..base.console import Row
from ..base.errors import DamagedError, InputError
from ..base.files import safe_name, write_bytes, write_csv
from .folder import RunFolder

_RECORD_ENDINGS = (".jsonl", ".pt", ".safetensors")
_OWN_NAMES = ("manifest.json", "spec.toml", "captures", "log", "analysis", "plots", "set-aside")
_OWN_TABLES = ("fits", "summary", "verdicts", "metrics", "timing", "events", "skipped")
_TABLE_RECORD = re.compile(r"log/(.+)\.json")

# While a third party's hook runs: its plugin's name, and the plugin that has each file name.
_writer: ContextVar[tuple[str, dict[str, str]] | None] = ContextVar("writer", default=None)


@contextlib.contextmanager
def written_by(plugin: str, owners: dict[str, str]) -> Iterator[None]:
    """Keep the plugin from replacing the files of others, and enter its own in `owners`.

    `owners` has a plugin's name for each file name, in lower case.
    """
    token = _writer.set((plugin, owners))
    try:
        yield
    finally:
        _writer.reset(token)


def write_file(folder: RunFolder, name: str, content: bytes) -> None:
    """Write a file at the top of the folder, unless somebody else's file has that name."""
    _check_name(folder, name)
    vacant = folder.ledger.claim_vacant([name])
    if name in vacant:
        write_bytes(vacant[name], content)


def write_table(
    folder: RunFolder, name: str, rows: Iterable[Mapping[str, Any]], first_columns: Sequence[str]
) -> None:
    """Write both files of a table, in place of any earlier version."""
    csv_name = f"{name}.csv"
    record_name = f"log/{name}.json"
    _check_name(folder, csv_name)

    plain_rows = [_plain_row(name, row) for row in rows]
    columns = dict.fromkeys(first_columns)
    for row in plain_rows:
        columns |= dict.fromkeys(row)

    vacant = folder.ledger.claim_vacant([record_name, csv_name])
    if record_name in vacant:
        record = {"columns": list(columns), "rows": plain_rows}
        write_bytes(vacant[record_name], json.dumps(record).encode())
    if csv_name in vacant:
        write_csv(vacant[csv_name], plain_rows, columns)


def table_names(folder: RunFolder) -> list[str]:
    """The names of the folder's derived tables."""
    names = []
    for file in folder.ledger.names():
        match = _TABLE_RECORD.fullmatch(file)
        # The ledger lists a file before it is written, so a crash can leave the name alone.
        if match and (folder.path / file).is_file():
            names.append(match[1])
    return sorted(names)


def read_table(folder: RunFolder, name: str) -> tuple[list[str], list[Row]]:
    """The columns of a derived table, and its rows, each of which has every column."""
    path = folder.path / "log" / f"{name}.json"
    try:
        record = json.loads(path.read_bytes())
        columns = list(record["columns"])
        blank = dict.fromkeys(columns)
        return columns, [blank | row for row in record["rows"]]
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedError(f"{path} is damaged. `rg report` derives it again.") from error


def _check_name(folder: RunFolder, name: str) -> None:
    if name != safe_name(name) or name.startswith(".") or name.endswith(_RECORD_ENDINGS):
        raise InputError(f'"{name}" cannot name a derived file. Use one such as notes.txt.')

    # Some file systems ignore case.
    own_tables = [f"{table.lower()}.csv" for table in (*_OWN_TABLES, *folder.tables())]
    if name.lower() in (*_OWN_NAMES, *own_tables):
        raise InputError(f"{name} is one of rg's own files. Choose another name.")

    writer = _writer.get()
    if writer:
        plugin, owners = writer
        owner = owners.setdefault(name.lower(), plugin)
        if owner != plugin:
            raise InputError(f'{name} is a file of the plugin "{owner}". Choose another name.')


def _plain_row(table: str, row: Mapping[str, Any]) -> Row:
    """The row with Python's own scalars in place of numpy's. Any other value is refused."""
    plain = {}
    for column, cell in row.items():
        value = cell.item() if isinstance(cell, np.generic) else cell
        if not isinstance(value, str | int | float | None):
            raise InputError(
                f'Column "{column}" of the table "{table}" holds a {type(value).__name__}. '
                "A cell must be a number, a text or None."
            )
        plain[str(column)] = value
    return plain
