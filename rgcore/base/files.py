"""Writes that are whole or absent, whenever the process dies."""

import contextlib
import csv
import errno
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any
from urllib.parse import quote

from .console import finite_json
from .links import refuse_links

TEMPORARY = ".tmp"
MAX_NAME_LENGTH = 120
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def user_path(path: str | os.PathLike[str]) -> Path:
    """One absolute spelling of a path, which outlasts a change of the working folder."""
    return Path(os.path.realpath(os.path.expanduser(path)))


def sync_folder(folder: Path) -> bool:
    """Make a folder's list of names durable. False where the system has no such call."""
    if os.name != "posix":
        return False
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EBADF):
            raise
        return False
    finally:
        os.close(descriptor)
    return True


@contextlib.contextmanager
def replacing(path: Path, text: bool = False) -> Iterator[IO[Any]]:
    """A file that takes the place of `path` once it is complete and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.getpid()}{TEMPORARY}")
    temporary.unlink(missing_ok=True)  # a leftover of that name could be a link
    try:
        with _open_new(temporary, text) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
        sync_folder(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


def _open_new(path: Path, text: bool) -> IO[Any]:
    if text:
        return path.open("w", encoding="utf-8", errors="backslashreplace", newline="")
    return path.open("wb")


def unshare(path: Path) -> None:
    """Call it before changing a file in place, so that the change reaches no other folder.

    A backup by `cp -al` or `rsync --link-dest` shares its files with the original by hard links.
    """
    refuse_links(path.parent, [path])
    if path.is_file() and path.stat().st_nlink > 1:
        with path.open("rb") as shared, replacing(path) as private:
            shutil.copyfileobj(shared, private)


def link_or_copy(source: Path, target: Path, *, link: bool = True) -> None:
    """Make a new file with the same contents: a hard link, if allowed and possible."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if link:
        with contextlib.suppress(OSError):  # another disk, or a file system without links
            os.link(source, target)
            return
    with source.open("rb") as original, replacing(target) as copy:
        shutil.copyfileobj(original, copy)


def write_bytes(path: Path, data: bytes | memoryview) -> None:
    """After any crash, the file is as it was or holds all of this."""
    with replacing(path) as file:
        file.write(data)


def write_json(path: Path, value: Any) -> None:
    """Write it whole or not at all, with null for what is not finite."""
    text = json.dumps(finite_json(value), indent=2, default=str)
    write_bytes(path, text.encode() + b"\n")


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
        # csv quotes only those line breaks in a cell that its own line ending has. So it keeps its
        # "\r\n", which has both, and each line gets a plain "\n" on its way to the file.
        def write_line(line: str) -> None:
            file.write(line.removesuffix("\r\n") + "\n")

        writer = csv.writer(SimpleNamespace(write=write_line))
        writer.writerow([_inert(column) for column in columns])
        for row in read():
            writer.writerow([_inert(row.get(column)) for column in columns])


def read_csv(path: Path, text_columns: Container[str]) -> list[dict[str, Any]]:
    """A table that `write_csv` wrote, with its numbers as floats and its blanks as None."""
    rows = []
    with path.open(encoding="utf-8-sig", newline="") as file:
        for cells in csv.DictReader(file):
            rows.append({key: _read_cell(cell, key in text_columns) for key, cell in cells.items()})
    return rows


def _read_cell(cell: str | None, is_text: bool) -> Any:
    if not cell:
        return None
    if not is_text:
        with contextlib.suppress(ValueError):
            return float(cell)
    if cell[:1] == "'" and cell[1:].startswith(_FORMULA_STARTS):  # `_inert` has added that
        return cell[1:]
    return cell


def _inert(value: Any) -> Any:
    """Spreadsheets run text that starts like a formula; a leading apostrophe stops them."""
    if isinstance(value, str) and value.startswith(_FORMULA_STARTS):
        return f"'{value}"
    return value


def remove_if_empty(folder: Path) -> None:
    """A link to a folder stays."""
    with contextlib.suppress(OSError):
        folder.rmdir()


def safe_name(text: str) -> str:
    """Any text as one harmless file name. Different texts stay different."""
    name = quote(text, safe="=,+", errors="surrogatepass")
    if len(name) > MAX_NAME_LENGTH:
        digest = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
        name = f"{name[:100]}~{digest[:16]}"
    if name.startswith((".", "-")):  # it would be hidden, or be taken for an option
        name = f"%{ord(name[0]):02X}{name[1:]}"
    return name
