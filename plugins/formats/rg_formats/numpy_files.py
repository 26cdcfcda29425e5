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
    """A zip archive's arrays by their names, or a .npy file's one array as "matrix"."""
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
    """The array that the bytes hold. `by_columns` means that it is in Fortran order."""
    if dtype.hasobject:
        return StoredTensor.unreadable("it holds pickled objects, which rg does not load", shape)
    if dtype.kind not in "fiubc" or not hasattr(torch, dtype.name):
        return StoredTensor.unreadable(f"it holds {dtype.name}, not weights", shape, dtype.name)

    stored_shape = shape[::-1] if by_columns else shape
    region = Region.packed(stretch, getattr(torch, dtype.name), stored_shape)
    if by_columns:
        region = attrs.evolve(region, shape=region.shape[::-1], strides=region.strides[::-1])
    return attrs.evolve(region, is_big_endian=dtype.byteorder == ">").stored()


def _checked(path: Path, archive: Archive, name: str) -> StoredTensor:
    """A member whose checksum is verified before its first read."""
    array = _array(archive.member(name))

    @functools.cache
    def verify() -> None:
        with explained(path), archive.zip.open(name) as member:
            while member.read(2**20):  # zipfile compares the checksum at the end
                pass

    def read(index: Index) -> torch.Tensor:
        verify()
        return array.read(index)

    return attrs.evolve(array, read=read)


def _array(stretch: Stretch) -> StoredTensor:
    """The array of a .npy file. Only its header is read."""
    npy = np.lib.format
    with stretch.opened() as file:
        file.seek(stretch.offset)
        if npy.read_magic(file) == (1, 0):
            shape, by_columns, dtype = npy.read_array_header_1_0(file)
        else:
            shape, by_columns, dtype = npy.read_array_header_2_0(file)
        data_start = file.tell()

    end = stretch.offset + stretch.size
    data = attrs.evolve(stretch, offset=data_start, size=end - data_start)
    return array_in(data, dtype, shape, by_columns)
