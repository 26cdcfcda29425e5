"""Writes that are whole or absent, whenever the process dies."""

import contextlib
import csv
import errno
import json
import os
import shutil
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

from .console import finite_json
from .links import refuse_links

TEMPORARY = ".tmp"


def user_path(path: str | os.PathLike[str]) -> Path:
    """One absolute spelling of a path, which outlasts a change of the working folder."""
    return Path(os.path.realpath(os.path.expanduser(path)))


def sync_folder(folder: Path) -> bool:
    """False where the system or the file system has no such call."""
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
    write_bytes(path, json.dumps(finite_json(value), indent=2, default=str).encode() + b"\n")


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
        # The writer quotes only the line endings that it uses itself, so it gets to use both.
        writer = csv.writer(SimpleNamespace(write=lambda line: file.write(line[:-2] + "\n")))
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


def remove_if_empty(folder: Path) -> None:
    """A link to a folder stays."""
    with contextlib.suppress(OSError):
        folder.rmdir()


def safe_name(text: str) -> str:
    """Any text as one harmless file name. Different texts stay different."""
    from urllib.parse import quote

    name = quote(text, safe="=,+", errors="surrogatepass")
    if len(name) > 120:
        import hashlib

        name = (
            f"{name[:100]}~{hashlib.sha256(text.encode(errors='surrogatepass')).hexdigest()[:16]}"
        )
    return f"%{ord(name[0]):02X}{name[1:]}" if name.startswith((".", "-")) else name
