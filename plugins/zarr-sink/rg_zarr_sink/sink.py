"""Captures as Zarr v3 arrays of shape [step, ...], written by tensorstore.

A step is first *pending*, while tensorstore writes its chunks in the background. Once they are all
on disk it is *committed*: it enters the index, with a hash of each chunk. The index is the only
truth. So a crash loses only pending steps, and a chunk that is intact but in the wrong place is
caught as well.
"""

import contextlib
import errno
import os
import re
import threading
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorstore
import torch
import xxhash
from torch import Tensor

from rgcore import (
    DamagedError,
    InputError,
    Journal,
    RgError,
    Sink,
    safe_name,
    sync_folder,
    write_bytes,
)

from . import layout

MAX_PENDING_BYTES = 2**26
MAX_PENDING_STEPS = 64
FIRST_CAPACITY = 1024  # steps; an array is lengthened when it is full
_UNUSABLE_PATH = re.compile(r"[\\\ud800-\udfff]|\.__lock/")
# Without these, a lost chunk reads as the fill value. They are not stored with the array.
_NO_SILENT_FILL = {"fill_missing_data_reads": False, "store_data_equal_to_fill_value": True}
# The codes of tensorstore's errors that can mean a damaged chunk.
_DAMAGE = {
    "NOT_FOUND": "is missing",
    "DATA_LOSS": "fails its checksum",
    "FAILED_PRECONDITION": "is cut short",
}
_SIGNS_OF_FULL_DISK = ("ENOSPC", "No space left", "EDQUOT")


class PendingStep(NamedTuple):
    """A step whose chunks may not be on disk yet."""

    step: int
    hashes: dict[str, str]  # by matrix
    writes: list[Any]  # tensorstore's futures
    nbytes: int

    def is_written(self) -> bool:
        return all(write.commit.done() for write in self.writes)


class ZarrSink(Sink):
    """One Zarr v3 array for each matrix, behind an append-only index with checksums."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()  # tensorstore takes no ".."
        if _UNUSABLE_PATH.search(f"{self._folder.as_posix()}/"):
            raise InputError(
                f"tensorstore cannot use {self._folder}: the path holds a backslash, .__lock, or "
                "bytes that are not UTF-8. Rename the folder."
            )
        self._index = Journal(self._folder / "index.jsonl")
        self._arrays: dict[str, Any] = {}  # the open ones, by matrix

        self._pending: deque[PendingStep] = deque()
        self._last_step: int | None = None
        # tensorstore syncs files and their folders, or neither. Some file systems cannot sync a
        # folder, and there the chunks are synced here.
        self._tensorstore_syncs = True

        self._hashes: dict[int, dict[str, str]] = {}  # the index, as it was last read
        self._lock = threading.Lock()  # reads come from several threads

    def append(self, step: int, tensors: Mapping[str, Tensor]) -> None:
        self._pending.append(self._start_writing(step, tensors))

        pending_bytes = sum(pending.nbytes for pending in self._pending)
        if len(self._pending) >= MAX_PENDING_STEPS or pending_bytes > MAX_PENDING_BYTES:
            self._commit_oldest(max(1, len(self._pending) // 2, self._count_written()))
        elif step - 1 != self._last_step:
            # The run captures seldom, so a reader would wait long for the queue to fill.
            self._commit_oldest(self._count_written())
        self._last_step = step

    def commit(self) -> None:
        self._commit_oldest(len(self._pending))

    def contents(self) -> dict[int, list[str]]:
        self._hashes = {record["step"]: record["hashes"] for record in self._index}
        return {step: list(hashes) for step, hashes in self._hashes.items()}

    def read(self, step: int, name: str) -> Tensor:
        subject = f"The capture of {name} at step {step}"
        with self._lock:
            if step not in self._hashes:  # a live run may have added it
                self.contents()
        expected_hash = self._hashes.get(step, {}).get(name)
        if expected_hash is None:
            raise DamagedError(f"{subject} is not in the index.")

        try:
            if name not in self._arrays or step >= self._arrays[name].shape[0]:
                self._arrays[name] = tensorstore.open(self._spec(name, {}), open=True).result()
            data = self._arrays[name][step].read().result()
        except IndexError as error:
            raise DamagedError(f"{subject} is missing.") from error
        except ValueError as error:
            raise _read_error(subject, error) from error

        if _hash(data) != expected_hash:
            raise DamagedError(f"{subject} holds other data than was written.")
        return torch.from_numpy(data)

    def forget_after(self, step: int) -> None:
        # The index goes first, so that it never lists a chunk that is gone.
        self._index.forget_after(step)
        self._hashes = {}
        for array in layout.our_arrays(self._folder):
            _remove_chunks_after(array, step)
        if step < 0:
            self._remove_empty_store()

    def copy_to(self, other: Sink) -> None:
        """Chunks are written once, so the two sinks can share them by hard links."""
        assert isinstance(other, ZarrSink)
        steps = self.contents()
        layout.write_group(other._folder)
        for array in layout.our_arrays(self._folder):
            target = other._folder / array.name
            write_bytes(target / layout.METADATA, (array / layout.METADATA).read_bytes())
            for file in array.iterdir():
                if layout.chunk_step(file) in steps:
                    _link_or_copy(file, target / file.name)
            sync_folder(target)
        other._index.append(*self._index)

    def close(self) -> None:
        """Commit, and trim the arrays' spare capacity, which other readers would see."""
        self.commit()
        if self._last_step is not None:
            for name in self._arrays:
                self._resize(name, self._last_step + 1)

    def _start_writing(self, step: int, tensors: Mapping[str, Tensor]) -> PendingStep:
        hashes = {}
        writes = []
        nbytes = 0
        try:
            for name, tensor in tensors.items():
                data = np.ascontiguousarray(tensor.numpy())
                array = self._array_for(name, step, data)
                writes.append(array[step].write(data, can_reference_source_data_indefinitely=True))
                hashes[name] = _hash(data)
                nbytes += data.nbytes
        except ValueError as error:
            raise self._write_error(error) from error
        return PendingStep(step, hashes, writes, nbytes)

    def _count_written(self) -> int:
        """How many of the oldest pending steps can be committed without waiting."""
        for count, pending in enumerate(self._pending):
            if not pending.is_written():
                return count
        return len(self._pending)

    def _commit_oldest(self, count: int) -> None:
        """Wait for the oldest pending steps, and enter them in the index together."""
        oldest = [self._pending.popleft() for _ in range(count)]
        try:
            for pending in oldest:
                for write in pending.writes:
                    write.commit.result()  # only here does a full disk show
        except ValueError as error:
            self._pending.clear()  # the index must have no holes
            raise self._write_error(error) from error

        if not self._tensorstore_syncs:
            for pending in oldest:
                self._sync_chunks(pending)
        records = [{"step": pending.step, "hashes": pending.hashes} for pending in oldest]
        if records:
            self._index.append(*records)

    def _sync_chunks(self, pending: PendingStep) -> None:
        for name in pending.hashes:
            array = self._arrays[name]
            path = Path(array.kvstore.path, layout.chunk_name(pending.step, array.rank))
            with path.open("rb") as chunk:
                os.fsync(chunk.fileno())

    def _array_for(self, name: str, step: int, data: np.ndarray) -> Any:
        """The matrix's array, made or lengthened so that it has room for this step."""
        if name not in self._arrays:
            self._arrays[name] = self._open_for_writing(name, data)
        if step >= self._arrays[name].shape[0]:
            self.commit()
            self._resize(name, max(FIRST_CAPACITY, 2 * step))

        array = self._arrays[name]
        if array.shape[1:] != data.shape:  # tensorstore would broadcast
            raise RgError(f"{name} has changed its shape from {array.shape[1:]} to {data.shape}.")
        return array

    def _open_for_writing(self, name: str, data: np.ndarray) -> Any:
        if not (self._folder / layout.METADATA).exists():
            layout.write_group(self._folder)
        self._tensorstore_syncs = sync_folder(self._folder)

        # A resumed run's array has its own length.
        exists = (self._folder / safe_name(name) / layout.METADATA).exists()
        shape = None if exists else [FIRST_CAPACITY, *data.shape]
        spec = self._spec(name, layout.array_metadata(data))
        array = tensorstore.open(spec, shape=shape, create=True, open=True).result()
        sync_folder(self._folder)
        return array

    def _spec(self, name: str, metadata: dict[str, Any]) -> dict[str, Any]:
        """What tensorstore needs to open the matrix's array."""
        return {
            "driver": "zarr3",
            "kvstore": {"driver": "file", "path": f"{self._folder / safe_name(name)}/"},
            "metadata": metadata,
            "context": {
                # There is one writer, so it needs no locks, which some file systems lack.
                "file_io_locking": {"mode": "none"},
                "file_io_sync": self._tensorstore_syncs,
            },
            **_NO_SILENT_FILL,
        }

    def _resize(self, name: str, steps: int) -> None:
        array = self._arrays[name]
        bounds = [steps, *[None] * (array.rank - 1)]  # None leaves an axis as it is
        try:
            resized = array.resize(exclusive_max=bounds, resize_metadata_only=True).result()
        except ValueError as error:
            raise self._write_error(error) from error
        self._arrays[name] = resized

    def _remove_empty_store(self) -> None:
        """Remove what is left of rg's own once the chunks are gone."""
        for array in list(layout.our_arrays(self._folder)):
            (array / layout.METADATA).unlink()
            with contextlib.suppress(OSError):  # it holds a user's files, or is a link
                array.rmdir()
        self._arrays = {}
        self._index.path.unlink(missing_ok=True)
        layout.remove_group(self._folder)

    def _write_error(self, error: ValueError) -> Exception:
        """tensorstore raises ValueError for everything, so the cause is read from its text."""
        message = str(error)
        if any(sign in message for sign in _SIGNS_OF_FULL_DISK):
            return OSError(errno.ENOSPC, "No space left on device", str(self._folder))
        return RgError(f"Could not write to {self._folder}: {_without_details(message)}")


def _read_error(subject: str, error: ValueError) -> RgError:
    """Tell a damaged chunk from one that the system would not read, as for want of permission."""
    code, _, cause = str(error).partition(": ")
    is_system_error = code != "NOT_FOUND" and "os_error_code" in cause
    if code in _DAMAGE and not is_system_error:
        return DamagedError(f"{subject} {_DAMAGE[code]}.")
    return RgError(f"{subject} could not be read: {_without_details(cause)}")


def _without_details(message: str) -> str:
    """tensorstore ends its messages with specs and source locations, in brackets."""
    return message.partition(" [")[0]


def _hash(data: np.ndarray) -> str:
    return xxhash.xxh3_64_hexdigest(data.data)


def _remove_chunks_after(array: Path, step: int) -> None:
    for file in array.iterdir():
        is_half_written = file.suffix == ".__lock"
        chunk_step = layout.chunk_step(file)
        if is_half_written or (chunk_step is not None and chunk_step > step):
            file.unlink()


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # a file system without hard links
        write_bytes(target, source.read_bytes())
