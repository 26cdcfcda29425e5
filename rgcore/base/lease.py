"""One writer for a folder, on any file system.

The writer leaves a file that names its process, and touches it every few seconds. On its own host
the process is looked up; from another, the heartbeat is watched. It holds no lock of the system's:
those may be missing or local to one host, and a forked child, such as a data loader's worker, would
keep one after the writer has ended.

filelock's SoftFileLease is the same idea, but it cannot tell a reader whether its holder lives, and
a contender on another host has to wait out the whole lease, however long ago the holder died.
"""

import contextlib
import errno
import json
import os
import secrets
import socket
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from .errors import InputError, RgError
from .links import refuse_links

LOCK_FILE = ".writer.lock"  # held for a moment, to remove a dead writer's lease
LEASE_FILE = ".writer.json"
SECONDS_BETWEEN_BEATS = 2.0
SECONDS_UNTIL_DEAD = 60.0
SECONDS_BETWEEN_TRIES = 0.02


@contextlib.contextmanager
def locked(path: Path, seconds: float = float("inf")) -> Iterator[None]:
    """Hold the system's lock on a file. It goes on without, after `seconds` or if there is none."""
    refuse_links(path.parent, [path])
    with path.open("a") as file:
        deadline = time.monotonic() + seconds
        while not _try_lock(file.fileno()) and time.monotonic() < deadline:
            time.sleep(SECONDS_BETWEEN_TRIES)
        try:
            yield
        finally:
            _unlock(file.fileno())


def _try_lock(descriptor: int) -> bool:
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in (errno.EAGAIN, errno.EACCES)
    return True


def _unlock(descriptor: int) -> None:
    """Closing the file is not enough, since a child that was forked meanwhile has it open too."""
    if sys.platform != "win32":
        import fcntl

        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)


class Lease:
    """The right to write to one folder. A lease of another `name` guards something else in it."""

    def __init__(self, folder: Path, name: str = LEASE_FILE) -> None:
        self._folder = folder
        self._file = folder / name
        self._own: dict[str, Any] | None = None

    def is_taken(self) -> bool:
        """Whether a writer seems to be at work. It never waits, and writes nothing."""
        if self._own is not None:
            return True
        holder = self._read()
        file = self._stat()
        if holder is None or file is None:
            return False
        if holder.get("host") == _host():
            return _is_running(holder, file)
        return _seconds_silent(file) < SECONDS_UNTIL_DEAD

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Raises BusyError if there is a live writer. A dead one's lease is taken over."""
        self._folder.mkdir(parents=True, exist_ok=True)
        refuse_links(self._folder, [self._file])
        self._remove_if_dead()
        own = self._create()
        ended = threading.Event()
        try:
            self._own = own
            threading.Thread(target=_beat, args=(self._file, ended), daemon=True).start()
            yield
        finally:
            ended.set()
            is_fork = own["pid"] != os.getpid()
            if not is_fork and self._read() == own:
                self._file.unlink()
            self._own = None

    @contextlib.contextmanager
    def awaited(self) -> Iterator[None]:
        """As `held`, for work of a moment: it waits for its turn."""
        deadline = time.monotonic() + SECONDS_UNTIL_DEAD
        with contextlib.ExitStack() as stack:
            while self._own is None:
                try:
                    stack.enter_context(self.held())
                except BusyError:
                    if time.monotonic() > deadline:
                        raise
                    time.sleep(SECONDS_BETWEEN_TRIES)
            yield

    def check(self) -> None:
        """For a writer, which may have been suspended for long enough to be taken for dead."""
        if self._own and self._read() != self._own:
            raise RgError(f"Another process has taken over {self._folder}, so this one stops.")

    def _remove_if_dead(self) -> None:
        holder = self._read()
        file = self._stat()
        if holder is None or file is None:
            return
        if holder.get("host") == _host():
            is_dead = not _is_running(holder, file)
        else:
            is_dead = self._stays_silent(file)
        if not is_dead:
            return
        # Two processes may have found it dead, and the second must not remove the first's lease.
        with locked(self._folder / LOCK_FILE, SECONDS_BETWEEN_BEATS):
            if self._read() == holder:
                self._file.unlink(missing_ok=True)

    def _create(self) -> dict[str, Any]:
        try:
            with self._file.open("x") as file:
                own = {"host": _host(), "pid": os.getpid(), "started": _started(os.getpid())}
                own["inode"] = os.fstat(file.fileno()).st_ino  # tells the folder from a copy of it
                own["token"] = secrets.token_hex(8)  # tells it from this process's next lease
                file.write(json.dumps(own))
        except FileExistsError:
            raise BusyError(f"Another process is writing to {self._folder}.") from None
        except (OSError, KeyboardInterrupt):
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

    def _stays_silent(self, first: os.stat_result) -> bool:
        """Watch the heartbeat until the holder counts as dead, or it beats, or it ends."""
        left = SECONDS_UNTIL_DEAD - _seconds_silent(first)
        # Two hosts' clocks may differ, so even an old heartbeat is watched for a few beats.
        deadline = time.monotonic() + max(left, 3 * SECONDS_BETWEEN_BEATS)
        while time.monotonic() < deadline:
            time.sleep(SECONDS_BETWEEN_BEATS / 10)
            now = self._stat()
            if now is None or now.st_mtime_ns != first.st_mtime_ns:
                return False
        return True

    def _stat(self) -> os.stat_result | None:
        try:
            with self._file.open("rb") as file:  # opening makes NFS drop its cached times
                return os.fstat(file.fileno())
        except (FileNotFoundError, NotADirectoryError):
            return None


class BusyError(InputError):
    """The folder has a live writer."""


def _is_running(holder: dict[str, Any], file: os.stat_result) -> bool:
    """Of a holder on this host. A copy of its folder is not its own."""
    return holder["inode"] == file.st_ino and holder["started"] == _started(holder["pid"])


def _seconds_silent(file: os.stat_result) -> float:
    return max(0.0, time.time() - file.st_mtime)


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
        seconds_since_boot = process.create_time() - psutil.boot_time()  # immune to a new clock
        return round(100 * seconds_since_boot)
    except psutil.Error:
        return None
