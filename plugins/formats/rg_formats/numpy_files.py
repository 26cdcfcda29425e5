"""Arrays in .npy and .npz files."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import torch

from rgcore import StoredTensor

from .files import Contents, explained
from .regions import Archive, Index, Region, Stretch, whole_file

MAGIC = b"\x93NUMPY"


def read_numpy(path: Path, start: bytes) -> Contents:
    with explained(path):
        if not start.startswith(b"PK"):
            return Contents("numpy", path, {"matrix": _array(whole_file(path))}, [path])
        archive = Archive(whole_file(path))
        names = [name for name in archive.zip.namelist() if name.endswith(".npy")]
        state = {name.removesuffix(".npy"): _checked(path, archive, name) for name in names}
    return Contents("numpy", path, state, [path])


def array_in(
    stretch: Stretch, dtype: np.dtype[Any], shape: Sequence[int], by_columns: bool
) -> StoredTensor:
    if dtype.hasobject:
        return StoredTensor.unreadable("it holds pickled objects, which rg does not load", shape)
    if dtype.kind not in "fiubc" or not hasattr(torch, dtype.name):
        return StoredTensor.unreadable(f"it holds {dtype.name}, not weights", shape, dtype.name)
    region = Region.packed(
        stretch, getattr(torch, dtype.name), shape[::-1] if by_columns else shape
    )
    if by_columns:
        region = attrs.evolve(region, shape=region.shape[::-1], strides=region.strides[::-1])
    return attrs.evolve(region, is_big_endian=dtype.byteorder == ">").stored()


def _checked(path: Path, archive: Archive, name: str) -> StoredTensor:
    """A member whose checksum is verified before its first read."""
    array = _array(archive.member(name))

    @functools.cache
    def verify() -> None:
        with explained(path), archive.zip.open(name) as member:
            while member.read(2**20):
                pass

    def read(index: Index) -> torch.Tensor:
        verify()
        return array.read(index)

    return attrs.evolve(array, read=read)


def _array(stretch: Stretch) -> StoredTensor:
    headers = np.lib.format
    with stretch.opened() as file:
        file.seek(stretch.offset)
        is_short = headers.read_magic(file) == (1, 0)
        header = headers.read_array_header_1_0 if is_short else headers.read_array_header_2_0
        shape, by_columns, dtype = header(file)
        offset = file.tell()
    data = attrs.evolve(stretch, offset=offset, size=stretch.offset + stretch.size - offset)
    return array_in(data, dtype, shape, by_columns)
