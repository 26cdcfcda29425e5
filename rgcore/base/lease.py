"""One writer for a folder, on any file system.

Locks may be missing, or seen by one host only. So a writer also leaves a file that names its
process, and touches it every few seconds. On its own host the process is looked up; from another,
the heartbeat is watched.
"""

import contextlib
import errno
import json
import os
import socket
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from .errors import InputError, RgError

LOCK_FILE, LEASE_FILE = ".writer.lock", ".writer.json"
SECONDS_BETWEEN_BEATS = 2.0
SECONDS_UNTIL_DEAD = 60.0
PATIENCE = 0.2  # seconds; outlasts a reader that holds the lock only to ask if there is a writer


@contextlib.contextmanager
def locked(path: Path, seconds: float = float("inf")) -> Iterator[bool]:
    """Yields False if another process keeps the lock that long. Without locks, nobody does."""
    with path.open("a") as file:
        deadline = time.monotonic() + seconds
        while not (held := _try_lock(file.fileno())) and time.monotonic() < deadline:
            time.sleep(0.02)
        yield held


def _try_lock(descriptor: int) -> bool:
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in (errno.EAGAIN, errno.EACCES)
    return True


class Lease:
    """The right to write to one folder."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._file = folder, folder / LEASE_FILE
        self._own: dict[str, Any] | None = None

    def is_taken(self) -> bool:
        """Whether a writer seems to be at work. It never waits."""
        if self._own or self._holder_lives(watch=False):
            return True
        try:
            if (self._folder / LOCK_FILE).exists():
                with locked(self._folder / LOCK_FILE, 0) as free:
                    return not free
        except OSError:  # a read-only copy
            pass
        return False

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Raises BusyError if there is a live writer. A dead one's lease is taken over."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with locked(self._folder / LOCK_FILE, PATIENCE) as free:
            stale = self._read()
            if not free or self._holder_lives(watch=True):
                raise BusyError(f"Another process is writing to {self._folder}.")
            if stale is not None and self._read() == stale:
                self._file.unlink(missing_ok=True)
            self._own, ended = self._create(), threading.Event()
            threading.Thread(target=_beat, args=(self._file, ended), daemon=True).start()
            try:
                yield
            finally:
                ended.set()
                if self._read() == self._own and self._own["pid"] == os.getpid():  # not a fork
                    self._file.unlink()
                self._own = None

    def check(self) -> None:
        """For a writer, which may have been suspended for long enough to be taken for dead."""
        if self._own and self._read() != self._own:
            raise RgError(f"Another process has taken over {self._folder}, so this one stops.")

    def _create(self) -> dict[str, Any]:
        try:
            with self._file.open("x") as file:
                own = {"host": _host(), "pid": os.getpid(), "started": _started(os.getpid())}
                own["inode"] = os.fstat(file.fileno()).st_ino  # tells the folder from a copy of it
                file.write(json.dumps(own))
        except FileExistsError:
            raise BusyError(f"Another process is writing to {self._folder}.") from None
        except OSError:
            self._file.unlink(missing_ok=True)
            raise
        return own

    def _read(self) -> dict[str, Any] | None:
        try:
            return dict(json.loads(self._file.read_bytes()))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, TypeError):  # it is being written
            return {}

    def _holder_lives(self, watch: bool) -> bool:
        holder, first = self._read(), self._stat()
        if holder is None or first is None:
            return False
        if holder.get("host") == _host():
            return holder["inode"] == first.st_ino and holder["started"] == _started(holder["pid"])
        left = SECONDS_UNTIL_DEAD - max(0.0, time.time() - first.st_mtime)
        if not watch:
            return left > 0
        # Two hosts' clocks may differ, so even an old heartbeat is watched for a few beats.
        deadline = time.monotonic() + max(left, 3 * SECONDS_BETWEEN_BEATS)
        while time.monotonic() < deadline:
            time.sleep(SECONDS_BETWEEN_BEATS / 10)
            if (now := self._stat()) is None or now.st_mtime_ns != first.st_mtime_ns:
                return now is not None
        return False

    def _stat(self) -> os.stat_result | None:
        try:
            with self._file.open("rb") as file:  # opening makes NFS drop its cached times
                return os.fstat(file.fileno())
        except (FileNotFoundError, NotADirectoryError):
            return None


class BusyError(InputError):
    """The folder has a live writer."""


def _beat(file: Path, ended: threading.Event) -> None:
    while not ended.wait(SECONDS_BETWEEN_BEATS):
        with contextlib.suppress(OSError):
            os.utime(file)


def _host() -> str:
    """Equal for two processes that can look each other up. Containers may share a host name."""
    try:
        return f"{socket.gethostname()} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return socket.gethostname()


def _started(pid: int) -> int | None:
    """When a live process began, which tells it from a later one with its number."""
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        return round(
            100 * (process.create_time() - psutil.boot_time())
        )  # setting the clock moves both
    except psutil.Error:
        return None
