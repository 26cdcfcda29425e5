"""Captures as Zarr v3 arrays of shape [step, ...], written by tensorstore.

The index is the only truth. A step enters it once all its chunks are on disk, with a hash of each,
so a chunk that is intact but in the wrong place is caught as well.
"""

import contextlib
import errno
import json
import os
import re
import threading
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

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

MAX_PENDING_BYTES = 2**26
MAX_PENDING_STEPS = 64
FIRST_CAPACITY = 1024
# Without these, a lost chunk reads as the fill value. They are not stored with the array.
_NO_SILENT_FILL = {"fill_missing_data_reads": False, "store_data_equal_to_fill_value": True}
_GROUP = {"zarr_format": 3, "node_type": "group"}
_ENCODING = {
    # With "/" each chunk would make folders, which tensorstore does not sync.
    "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
    "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}],
    "fill_value": "NaN",  # what other readers see at a step that was not captured
}
_CHUNK = re.compile(r"c\.([0-9]+)(\.0)*")
_DAMAGE = {
    "NOT_FOUND": "is missing",
    "DATA_LOSS": "fails its checksum",
    "FAILED_PRECONDITION": "is cut short",
}


class ZarrSink(Sink):
    """Writes chunks in the background, and enters each step in the index once it is whole."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()  # tensorstore takes no ".."
        if re.search(r"[\\\ud800-\udfff]|\.__lock/", f"{self._folder.as_posix()}/"):
            raise InputError(
                f"tensorstore cannot use {self._folder}: the path holds a backslash, .__lock, or "
                "bytes that are not UTF-8. Rename the folder."
            )
        self._index = Journal(self._folder / "index.jsonl")
        self._syncs = True  # tensorstore syncs files and their folders, or neither
        self._arrays: dict[str, Any] = {}
        self._hashes: dict[int, dict[str, str]] = {}
        self._pending: deque[tuple[dict[str, Any], list[Any], int]] = deque()
        self._last_step: int | None = None
        self._lock = threading.Lock()

    def append(self, step: int, tensors: Mapping[str, Tensor]) -> None:
        hashes, writes, size = {}, [], 0
        try:
            for name, tensor in tensors.items():
                data = np.ascontiguousarray(tensor.numpy())
                array = self._array_for(name, step, data)
                writes.append(array[step].write(data, can_reference_source_data_indefinitely=True))
                hashes[name], size = xxhash.xxh3_64_hexdigest(data.data), size + data.nbytes
        except ValueError as error:
            raise self._write_error(error) from error
        self._pending.append(({"step": step, "hashes": hashes}, writes, size))
        if (
            len(self._pending) >= MAX_PENDING_STEPS
            or sum(size for *_, size in self._pending) > MAX_PENDING_BYTES
        ):
            self._commit_oldest(max(1, len(self._pending) // 2, self._finished()))
        else:  # so that a reader soon sees the steps of a run that captures seldom
            self._commit_oldest(self._finished() if step - 1 != self._last_step else 0)
        self._last_step = step

    def commit(self) -> None:
        self._commit_oldest(len(self._pending))

    def contents(self) -> dict[int, list[str]]:
        self._hashes = {record["step"]: record["hashes"] for record in self._index}
        return {step: list(hashes) for step, hashes in self._hashes.items()}

    def read(self, step: int, name: str) -> Tensor:
        where = f"The capture of {name} at step {step}"
        with self._lock:
            if step not in self._hashes:
                self.contents()
        if (expected := self._hashes.get(step, {}).get(name)) is None:
            raise DamagedError(f"{where} is not in the index.")
        try:
            if name not in self._arrays or step >= self._arrays[name].shape[0]:
                self._arrays[name] = self._open(name, open=True)
            data = self._arrays[name][step].read().result()
        except IndexError as error:
            raise DamagedError(f"{where} is missing.") from error
        except ValueError as error:
            code, _, cause = str(error).partition(": ")
            if code in _DAMAGE and (code == "NOT_FOUND" or "os_error_code" not in cause):
                raise DamagedError(f"{where} {_DAMAGE[code]}.") from error
            raise RgError(f"{where} could not be read: {cause.partition(' [')[0]}") from error
        if xxhash.xxh3_64_hexdigest(data.data) != expected:
            raise DamagedError(f"{where} holds other data than was written.")
        return torch.from_numpy(data)

    def forget_after(self, step: int) -> None:
        self._index.forget_after(step)
        self._hashes = {}
        for array in filter(_is_our_array, self._folder.glob("*/zarr.json")):
            for file in array.parent.iterdir():
                found = _CHUNK.fullmatch(file.name)
                if file.suffix == ".__lock" or (found and int(found[1]) > step):
                    file.unlink()
            if step < 0:
                array.unlink()
                with contextlib.suppress(OSError):  # it holds a user's files, or is a link
                    array.parent.rmdir()
        if step < 0:
            self._arrays = {}
            self._index.path.unlink(missing_ok=True)
            if _metadata(self._folder / "zarr.json") == _GROUP:
                (self._folder / "zarr.json").unlink()

    def copy_to(self, other: Sink) -> None:
        """Chunks are written once, so the two can share them by hard links."""
        assert isinstance(other, ZarrSink)
        steps = self.contents()
        write_bytes(other._folder / "zarr.json", json.dumps(_GROUP).encode())
        for array in filter(_is_our_array, self._folder.glob("*/zarr.json")):
            target = other._folder / array.parent.name
            write_bytes(target / "zarr.json", array.read_bytes())
            for file in array.parent.iterdir():
                found = _CHUNK.fullmatch(file.name)
                if found and int(found[1]) in steps:
                    _link_or_copy(file, target / file.name)
            sync_folder(target)
        other._index.append(*self._index)

    def close(self) -> None:
        self.commit()
        if self._last_step is not None:
            for name in self._arrays:
                self._resize(name, self._last_step + 1)

    def _finished(self) -> int:
        busy = (not all(write.commit.done() for write in writes) for _, writes, _ in self._pending)
        return next((count for count, waits in enumerate(busy) if waits), len(self._pending))

    def _commit_oldest(self, count: int) -> None:
        records = []
        try:
            for _ in range(count):
                record, writes, _ = self._pending.popleft()
                for write in writes:
                    write.commit.result()  # only here does a full disk show
                records.append(record)
        except ValueError as error:
            self._pending.clear()  # the index must have no holes
            raise self._write_error(error) from error
        for record in records if not self._syncs else ():
            for name in record["hashes"]:
                with open(self._chunk(name, record["step"]), "rb") as chunk:
                    os.fsync(chunk.fileno())
        if records:
            self._index.append(*records)

    def _chunk(self, name: str, step: int) -> str:
        array = self._arrays[name]
        return f"{array.kvstore.path}c.{step}{'.0' * (array.rank - 1)}"

    def _write_error(self, error: ValueError) -> Exception:
        cause = str(error).partition(" [")[0]
        if any(sign in str(error) for sign in ("ENOSPC", "No space left", "EDQUOT")):
            return OSError(errno.ENOSPC, "No space left on device", str(self._folder))
        return RgError(f"Could not write to {self._folder}: {cause}")

    def _array_for(self, name: str, step: int, data: np.ndarray) -> Any:
        if name not in self._arrays:
            if not (self._folder / "zarr.json").exists():
                write_bytes(self._folder / "zarr.json", json.dumps(_GROUP).encode())
            self._syncs = sync_folder(self._folder)
            self._arrays[name] = self._open(name, _layout(data), create=True, open=True)
            sync_folder(self._folder)
        if step >= self._arrays[name].shape[0]:
            self.commit()
            self._resize(name, max(FIRST_CAPACITY, 2 * step))
        array = self._arrays[name]
        if array.shape[1:] != data.shape:  # tensorstore would broadcast
            raise RgError(f"{name} has changed its shape from {array.shape[1:]} to {data.shape}.")
        return array

    def _resize(self, name: str, steps: int) -> None:
        array = self._arrays[name]
        bounds = [steps, *[None] * (array.rank - 1)]
        try:
            resized = array.resize(exclusive_max=bounds, resize_metadata_only=True).result()
        except ValueError as error:
            raise self._write_error(error) from error
        self._arrays[name] = resized

    def _open(self, name: str, metadata: dict[str, Any] | None = None, **mode: Any) -> Any:
        store = {"driver": "file", "path": f"{self._folder / safe_name(name)}/"}
        spec = {"driver": "zarr3", "kvstore": store, "metadata": metadata or {}, **_NO_SILENT_FILL}
        # There is one writer, so it needs no locks, which some file systems lack.
        spec["context"] = {"file_io_locking": {"mode": "none"}, "file_io_sync": self._syncs}
        shape = metadata.pop("shape") if metadata else None
        if shape and (self._folder / safe_name(name) / "zarr.json").exists():
            shape = None  # a resumed run's array has its own length
        return tensorstore.open(spec, shape=shape, **mode).result()


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # a file system without hard links
        write_bytes(target, source.read_bytes())


def _metadata(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except (OSError, ValueError):
        return None


def _is_our_array(file: Path) -> bool:
    found = _metadata(file)
    return isinstance(found, dict) and all(found.get(key) == x for key, x in _ENCODING.items())


def _layout(data: np.ndarray) -> dict[str, Any]:
    return {
        "shape": [FIRST_CAPACITY, *data.shape],
        "data_type": data.dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [1, *data.shape]}},
    } | _ENCODING
