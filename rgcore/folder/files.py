"""Writes that are whole or absent, whenever the process dies."""

import contextlib
import csv
import json
import os
import shutil
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from ..console import finite_json

TEMPORARY = ".tmp"


def sync_folder(folder: Path) -> None:
    if os.name == "posix":  # elsewhere a folder cannot be opened
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def uncache(path: str) -> None:
    """Let the system reuse the memory that holds a file which is already on disk."""
    if hasattr(os, "posix_fadvise"):
        with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:  # only advice
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextlib.contextmanager
def replacing(path: Path, text: bool = False) -> Iterator[IO[Any]]:
    """A file that takes the place of `path` once it is complete and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.getpid()}{TEMPORARY}")
    try:
        with (
            temporary.open("w", encoding="utf-8", newline="")
            if text
            else temporary.open("wb") as file
        ):
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
        sync_folder(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


def write_bytes(path: Path, data: bytes | memoryview) -> None:
    with replacing(path) as file:
        file.write(data)


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, json.dumps(finite_json(value), indent=2).encode() + b"\n")


def write_csv(
    path: Path,
    rows: Sequence[Mapping[str, Any]] | Callable[[], Iterable[Mapping[str, Any]]],
    first_columns: Iterable[str] = (),
) -> None:
    """`rows` may be a function, called twice, so that a long table is never all in memory."""
    read = rows if callable(rows) else lambda: rows
    columns = dict.fromkeys(first_columns)
    for row in read():
        columns |= dict.fromkeys(row)
    with replacing(path, text=True) as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(map(_inert, columns))
        writer.writerows([_inert(row.get(column)) for column in columns] for row in read())


def read_csv(path: Path, text_columns: Container[str]) -> list[dict[str, Any]]:
    """A table that `write_csv` wrote, with its numbers as floats and its blanks as None."""

    def value(column: str, cell: str) -> Any:
        if column not in text_columns:
            with contextlib.suppress(ValueError):
                return float(cell)
        return cell[1:] if cell[:1] == "'" and _inert(cell[1:]) == cell else cell

    with path.open(encoding="utf-8-sig", newline="") as file:
        return [
            {k: value(k, x) if x else None for k, x in row.items()} for row in csv.DictReader(file)
        ]


def _inert(value: Any) -> Any:
    """Spreadsheets run text that starts like a formula; a leading apostrophe stops them."""
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def safe_name(text: str) -> str:
    """Any text as one harmless file name. Different texts stay different."""
    from urllib.parse import quote

    name = quote(text, safe="=,+")
    if len(name) > 120:
        import hashlib

        name = f"{name[:100]}~{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    return f"%{ord(name[0]):02X}{name[1:]}" if name.startswith((".", "-")) else name
