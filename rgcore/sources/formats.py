"""Reads the tensors of one weight file, one at a time."""

import contextlib
import functools
import io
import os
import pickle
import re
import threading
import warnings
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import attrs
import numpy as np
import safetensors
import torch
from torch import Tensor

from ..base.errors import InputError, is_out_of_memory
from ..base.memory import in_binary_units, memory_limit
from ..plugin.weights import StoredTensor, dtype_name
from .layouts import unsuitable

MAX_MAPPED_BYTES = 2**26
BYTES_PER_LISTING = 2**14  # opening lists every tensor, so a long list is opened less often
MAX_NESTING = 20
_WRAPPERS = re.compile(r"^((module|_orig_mod)\.)+|(?<=\.)_orig_mod\.")
_OPTIMIZER = re.compile(r"optim|^opts?(_|$)|^exp_avg|^momentum_buffer$", re.I)
Keys = tuple[str, ...]  # the way to a tensor through nested dicts and lists


@attrs.frozen
class Entry:
    """A tensor that has not been read yet."""

    keys: Keys
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], Tensor]
    memory: Hashable = None  # equal for two names of one tensor
    problem: str = ""

    def stored(self) -> StoredTensor:
        is_state = len(self.keys) > 1 and any(map(_OPTIMIZER.search, self.keys))
        problem = self.problem or "it is optimizer state" * is_state
        return StoredTensor(
            self.shape, self.dtype, lambda index: self.read().detach()[index], self.memory, problem
        )


def read_entries(path: Path) -> list[Entry]:
    with path.open("rb") as file:
        start = file.read(9)
    if start.startswith(b"version h"):
        raise InputError(f"{path} is a Git LFS pointer, not the weights. Run: git lfs pull")
    with _explained(path):
        if start[8:] == b"{" or path.suffix.lower() == ".safetensors":
            return _safetensors(path)
        return _numpy(path) if path.suffix.lower() in (".npz", ".npy") else _torch(path)


def memory_entries(state: Any) -> list[Entry]:
    return [_entry(keys, t, functools.partial(_copy, t)) for keys, t in _tensors(state)]


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except pickle.UnpicklingError as error:
        if not (needed := re.search(r"GLOBAL (\S+)", str(error))):
            raise InputError(f"{path} is not a checkpoint that rg can read safely.") from error
        raise InputError(
            f"{path} is a pickle that needs code ({needed[1]}) to load, and rg never runs any. "
            "If you trust it, load it yourself and save only the weights, with "
            'torch.save(model.state_dict(), "weights.pt").'
        ) from error
    except (
        *(safetensors.SafetensorError, zipfile.BadZipFile, zlib.error, OSError),
        *(RuntimeError, ValueError, EOFError, LookupError, MemoryError),
    ) as error:
        if is_out_of_memory(error):
            limit, whose = memory_limit()
            raise InputError(
                f"There is not enough memory to read {path} "
                f"({in_binary_units(path.stat().st_size)}): {whose} {in_binary_units(limit)}."
            ) from error
        cause = "" if isinstance(error, LookupError) else str(error).partition(". ")[0][:200]
        detail = f" ({cause})" if cause else ""
        raise InputError(f"{path} is damaged, or is not a checkpoint{detail}.") from error


class _Mapped:
    """A memory-mapped file. Pages that were read count as ours until it is closed and reopened."""

    def __init__(
        self, path: Path, count: int, open_file: Callable[[], Callable[[Any], Tensor]]
    ) -> None:
        self._path, self._open, self._lock = path, open_file, threading.Lock()
        self._get: Callable[[Any], Tensor] | None = None
        self._bytes_read, self._worth_opening = 0, count * BYTES_PER_LISTING

    def read(self, key: Any) -> Tensor:
        with self._lock, _explained(self._path):
            get = self._get = self._get or self._open()
            tensor = get(key)
            self._bytes_read += tensor.nbytes
            is_much = self._bytes_read > MAX_MAPPED_BYTES or tensor.nbytes > MAX_MAPPED_BYTES // 64
            if is_much and self._bytes_read > self._worth_opening:
                self._get, self._bytes_read = None, 0
            return tensor


def _safetensors(path: Path) -> list[Entry]:
    names = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
    names |= {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
    with safetensors.safe_open(path, "pt") as file:
        slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        mapped = _Mapped(path, len(slices), lambda: safetensors.safe_open(path, "pt").get_tensor)
        return [
            Entry(
                (name,),
                tuple(part.get_shape()),
                names.get(part.get_dtype(), part.get_dtype()),
                functools.partial(mapped.read, name),
            )
            for name, part in slices.items()
        ]


def _torch(path: Path) -> list[Entry]:
    def load(mmap: bool) -> Any:
        with warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)

    if not zipfile.is_zipfile(path):  # the format before torch 1.6 can only be read whole
        return memory_entries(load(mmap=False))
    tensors = list(_tensors(load(mmap=True)))
    mapped = _Mapped(path, len(tensors), lambda: dict(_tensors(load(mmap=True))).__getitem__)
    return [_entry(keys, tensor, functools.partial(mapped.read, keys)) for keys, tensor in tensors]


class _Unheld(io.RawIOBase):
    """A file that is open only during each read, since a series may have thousands of them."""

    def __init__(self, path: Path) -> None:
        self._path, self._position = path, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        end = self._path.stat().st_size if whence == io.SEEK_END else 0
        self._position = max(0, offset + (self._position if whence == io.SEEK_CUR else end))
        return self._position

    def readinto(self, buffer: Any) -> int:
        with self._path.open("rb") as file:
            file.seek(self._position)
            count = file.readinto(buffer)
        self._position += count
        return count


def _numpy(path: Path) -> list[Entry]:
    def read(open_array: Callable[[], IO[bytes]]) -> Tensor:
        with _explained(path), open_array() as file:
            return _from_numpy(np.lib.format.read_array(file, allow_pickle=False))

    def describe(name: str, open_array: Callable[[], IO[bytes]]) -> Entry:
        headers = np.lib.format
        with open_array() as file:
            is_short = headers.read_magic(file) == (1, 0)
            header = headers.read_array_header_1_0 if is_short else headers.read_array_header_2_0
            shape, _, dtype = header(file)
        return Entry((name,), shape, dtype.name, functools.partial(read, open_array))

    if not zipfile.is_zipfile(path):
        return [describe("matrix", lambda: path.open("rb"))]
    archive = zipfile.ZipFile(_Unheld(path))  # its list of members is read once
    return [
        describe(name.removesuffix(".npy"), functools.partial(archive.open, name))
        for name in archive.namelist()
        if name.endswith(".npy")
    ]


def _from_numpy(array: np.ndarray) -> Tensor:
    return torch.from_numpy(np.array(array, dtype=array.dtype.newbyteorder("="), order="C"))


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu()


def _tensors(node: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Tensor]]:
    if isinstance(node, np.ndarray) and node.dtype.kind in "fiubc":
        node = _from_numpy(node)
    if isinstance(node, Tensor):
        yield keys or ("matrix",), node
    elif isinstance(node, Mapping | list | tuple) and len(keys) < MAX_NESTING:
        for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from _tensors(child, (*keys, str(key)))


def _entry(keys: Keys, tensor: Tensor, read: Callable[[], Tensor]) -> Entry:
    dtype = dtype_name(tensor.dtype)
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        return Entry(keys, (), dtype, read, problem="it holds no data")
    if tensor.layout != torch.strided or tensor.is_nested:
        return Entry(keys, (), dtype, read, problem="it is not a dense tensor")
    # The same whichever way round the two names see it.
    memory = (
        tensor.device,
        tensor.data_ptr(),
        *sorted(zip(tensor.stride(), tensor.shape, strict=True)),
    )
    return Entry(keys, tuple(tensor.shape), dtype, read, memory)


def named(entries: Sequence[Entry]) -> dict[str, StoredTensor]:
    return {name: entry.stored() for name, entry in zip(_names(entries), entries, strict=True)}


def _names(entries: Sequence[Entry]) -> list[str]:
    """Without wrappers' prefixes, and without the key that all the weights are nested under."""
    paths = [entry.keys[:-1] for entry in entries if not unsuitable(entry.stored())]
    outer = tuple(os.path.commonprefix(paths))  # noqa: RUF071
    depth = len(outer)
    inner = [
        entry.keys[depth:] if entry.keys[:-1][:depth] == outer else entry.keys for entry in entries
    ]
    short = [_WRAPPERS.sub("", ".".join(keys)) for keys in inner]
    counts = Counter(short)
    return [
        name if counts[name] == 1 else "/".join(entry.keys)
        for name, entry in zip(short, entries, strict=True)
    ]
