"""An append-only file of JSON lines, each with a checksum. A line exists once it is whole."""

import itertools
import json
import os
import zlib
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .errors import DamagedError
from .files import sync_folder, unshare

# The checksum is each line's last key, so the file is still JSON lines to any other reader.
_TAIL = len(b',"crc":"00000000"}\n')


def _seal(body: bytes) -> bytes:
    """A whole line, from a record's JSON without its closing brace."""
    return body + b',"crc":"%08x"}\n' % zlib.crc32(body)


def _record(line: bytes) -> dict[str, Any]:
    return json.loads(line[:-_TAIL] + b"}")


class Journal:
    """Every record has a "step", and steps never go down."""

    def __init__(self, path: Path) -> None:
        self.path = path  # of its file

    def append(self, *records: dict[str, Any], sync: bool = True) -> None:
        """With `sync`, it returns once the whole file is on disk."""
        unshare(self.path)
        is_new = not self.path.exists()
        if is_new:
            self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("ab") as file:
            for record in records:
                # NaN is written as NaN, since null stands for a value that was never there.
                text = json.dumps(record, separators=(",", ":"))
                file.write(_seal(text[:-1].encode()))
            if sync:
                file.flush()
                os.fsync(file.fileno())
        if is_new:
            sync_folder(self.path.parent)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (_record(line) for line, _ in self._lines())

    def __len__(self) -> int:
        return sum(1 for _ in self._lines())

    def last(self) -> dict[str, Any] | None:
        """The last whole record, if there is one."""
        lines = deque(self._lines(), maxlen=1)
        return _record(lines[0][0]) if lines else None

    def begins_sealed(self) -> bool:
        """Whether the file is a journal at all, and not somebody else's JSON lines."""
        try:
            return next(self._lines(), None) is not None
        except (DamagedError, IsADirectoryError):
            return False

    def keep_first(self, count: int) -> None:
        """Cut it back to that many records."""
        kept = [end for _, end in itertools.islice(self._lines(), count)]
        if len(kept) < count:
            raise DamagedError(f"{self.path} has {len(kept)} lines, and should have {count}.")
        self._cut(kept[-1] if kept else 0)

    def forget_after(self, step: int) -> None:
        """Also removes a torn last line, so call it before appending to an old journal."""
        size = 0
        if step >= 0:  # otherwise nothing is read, so that a damaged journal can still be emptied
            for line, end in self._lines():
                if _record(line)["step"] > step:
                    break
                size = end
        self._cut(size)

    def _cut(self, size: int) -> None:
        unshare(self.path)
        if self.path.exists():
            os.truncate(self.path, size)

    def _lines(self) -> Iterator[tuple[bytes, int]]:
        """Each whole line, with the offset in the file at which it ends."""
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            end = 0
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n"):  # torn: the writer died in it, or is still in it
                    return
                if line != _seal(line[:-_TAIL]):
                    raise DamagedError(f"{self.path}, line {number}, fails its checksum.")
                end += len(line)
                yield line, end
