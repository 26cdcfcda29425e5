"""Reads the tensors of one weight file, one at a time."""

import contextlib
import functools
import pickle
import re
import threading
import warnings
import zipfile
import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import safetensors
import torch
from torch import Tensor

from ..analysis.analyzer import dtype_name
from ..errors import InputError

MAX_MAPPED_BYTES = 2**26
MAX_NESTING = 20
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
        *(RuntimeError, ValueError, EOFError, LookupError),
    ) as error:
        cause = "" if isinstance(error, LookupError) else str(error).partition(". ")[0][:200]
        detail = f" ({cause})" if cause else ""
        raise InputError(f"{path} is damaged, or is not a checkpoint{detail}.") from error


class _Mapped:
    """A memory-mapped file. Pages that were read count as ours until it is closed and reopened."""

    def __init__(self, path: Path, open_file: Callable[[], Callable[[Any], Tensor]]) -> None:
        self._path, self._open, self._lock = path, open_file, threading.Lock()
        self._get: Callable[[Any], Tensor] | None = None
        self._bytes_read = 0

    def read(self, key: Any) -> Tensor:
        with self._lock, _explained(self._path):
            get = self._get = self._get or self._open()
            tensor = get(key)
            self._bytes_read += tensor.nbytes
            if self._bytes_read > MAX_MAPPED_BYTES or tensor.nbytes > MAX_MAPPED_BYTES // 64:
                self._get, self._bytes_read = None, 0
            return tensor


def _safetensors(path: Path) -> list[Entry]:
    mapped = _Mapped(path, lambda: safetensors.safe_open(path, "pt").get_tensor)
    names = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
    names |= {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
    with safetensors.safe_open(path, "pt") as file:
        slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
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
    mapped = _Mapped(path, lambda: dict(_tensors(load(mmap=True))).__getitem__)
    return [
        _entry(keys, tensor, functools.partial(mapped.read, keys))
        for keys, tensor in _tensors(load(mmap=True))
    ]


def _numpy(path: Path) -> list[Entry]:
    def read(name: str) -> Tensor:
        with _explained(path):
            loaded = np.load(path, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return _from_numpy(loaded)
            with loaded:
                return _from_numpy(loaded[name])

    def describe(name: str, file: Any) -> Entry:
        headers = np.lib.format
        is_short = headers.read_magic(file) == (1, 0)
        header = headers.read_array_header_1_0 if is_short else headers.read_array_header_2_0
        shape, _, dtype = header(file)
        return Entry((name,), shape, dtype.name, functools.partial(read, name))

    if not zipfile.is_zipfile(path):
        with path.open("rb") as file:
            return [describe("matrix", file)]
    with zipfile.ZipFile(path) as archive:
        members = [name for name in archive.namelist() if name.endswith(".npy")]
        return [describe(name.removesuffix(".npy"), archive.open(name)) for name in members]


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
