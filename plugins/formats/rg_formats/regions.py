"""Reads a part of a tensor straight from a file, without loading the rest.

Every format comes down to the same two things: a `Stretch`, which is a run of bytes, and a
`Region`, which is a strided tensor within a stretch.
"""

import contextlib
import io
import math
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import attrs
import torch
from torch import Tensor

from rgcore import StoredTensor, check_memory, dtype_name

from .files import explained, member_offset

Index = tuple[int | slice, ...]
MAX_GAPS = 2**24  # bytes that one read may pass over, between the entries that it wants


def checked_sizes(numbers: Sequence[int]) -> tuple[int, ...]:
    """Sizes, strides or offsets from a file, which must be whole numbers that torch can hold."""
    if not all(isinstance(number, int) and 0 <= number < 2**63 for number in numbers):
        raise ValueError("a tensor has an impossible shape")
    return tuple(numbers)


@attrs.frozen
class Stretch:
    """Some of the bytes of a file, of a compressed member of an archive, or in memory."""

    path: Path
    offset: int
    size: int
    member: tuple[zipfile.ZipFile, str] | None = None  # the archive and the name, if compressed
    data: bytes | None = attrs.field(default=None, eq=id, repr=False)  # if it is in memory

    @contextlib.contextmanager
    def opened(self) -> Iterator[Any]:
        """The file that the bytes are in. The caller seeks to `offset`."""
        if self.data is not None:
            yield io.BytesIO(self.data)
        elif self.member:
            archive, name = self.member
            with archive.open(name) as member:
                yield member
        else:
            with self.path.open("rb") as file:
                yield file

    def read(self, start: int, count: int) -> Tensor:
        """`count` bytes from `start` on, as a tensor of uint8."""
        check_memory(count, f"Reading a tensor of {self.path}", "Leave it out with --matrices.")
        data = torch.empty(count, dtype=torch.uint8)
        with explained(self.path), self.opened() as file:
            file.seek(self.offset + start)
            buffer = data.numpy().data
            # In chunks, since a compressed member makes a copy of whatever is read at once.
            for first in range(0, count, MAX_GAPS):
                chunk = buffer[first : first + MAX_GAPS]
                if file.readinto(chunk) < len(chunk):
                    raise EOFError("it ends too soon")
        return data


class Window(io.RawIOBase):
    """A stretch of a file as a file, open only during each read: a series may have thousands."""

    def __init__(self, stretch: Stretch) -> None:
        self._stretch = stretch
        self._position = 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._stretch.size}
        self._position = max(0, origins[whence] + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        remaining = max(0, self._stretch.size - self._position)
        with self._stretch.path.open("rb") as file:
            file.seek(self._stretch.offset + self._position)
            count = file.readinto(memoryview(buffer)[:remaining])
        self._position += count
        return count


def whole_file(path: Path) -> Stretch:
    return Stretch(path, 0, path.stat().st_size)


class Archive:
    """A zip file whose members are listed once, and read in place unless they are compressed."""

    def __init__(self, stretch: Stretch) -> None:
        self._stretch = stretch
        self._window: IO[bytes] = Window(stretch)  # type: ignore[assignment]
        self.zip = zipfile.ZipFile(self._window)

    def member(self, name: str) -> Stretch:
        """Where the member's bytes are."""
        info = self.zip.getinfo(name)
        outer = self._stretch
        if info.compress_type != zipfile.ZIP_STORED:
            return Stretch(outer.path, 0, info.file_size, (self.zip, name))
        offset = member_offset(self._window, info)
        if offset + info.file_size > outer.size:
            raise EOFError("it ends too soon")
        return Stretch(outer.path, outer.offset + offset, info.file_size)


@attrs.frozen
class Region:
    """A strided tensor in a stretch of bytes. `start` and `strides` count entries."""

    stretch: Stretch
    dtype: torch.dtype
    shape: tuple[int, ...] = attrs.field(converter=checked_sizes)
    strides: tuple[int, ...] = attrs.field(converter=checked_sizes)
    start: int = 0
    is_big_endian: bool = False

    def __attrs_post_init__(self) -> None:
        checked_sizes([self.start])
        span = self._span()
        if span and (self.start + span) * self.dtype.itemsize > self.stretch.size:
            raise EOFError("a tensor is larger than its data")

    @classmethod
    def packed(cls, stretch: Stretch, dtype: torch.dtype, shape: Sequence[int]) -> "Region":
        """A tensor that is stored row by row, with no gaps."""
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        return cls(stretch, dtype, shape, strides)

    def stored(self) -> StoredTensor:
        # `memory` shows which tensors are tied. With sorted axes, a transpose has the same one.
        axes = sorted(zip(self.strides, self.shape, strict=True))
        memory = (self.stretch, self.dtype, self.start, *axes)
        return StoredTensor(self.shape, dtype_name(self.dtype), self.read, memory)

    def read(self, index: Index) -> Tensor:
        """Read the part that the index picks, which is itself a region."""
        shape = []
        strides = []
        start = self.start
        for picked, stride in zip(picked_ranges(self.shape, index), self.strides, strict=True):
            shape.append(len(picked))
            strides.append(picked.step * stride)
            start += picked.start * stride
        part = attrs.evolve(self, shape=shape, strides=strides, start=start)
        return drop_indexed_axes(part._read_all(), index)

    def _span(self) -> int:
        """How many entries lie from its first to its last."""
        if not all(self.shape):
            return 0
        axes = zip(self.shape, self.strides, strict=True)
        return 1 + sum((side - 1) * stride for side, stride in axes)

    def _read_all(self) -> Tensor:
        span = self._span()
        if not span:
            return torch.empty(self.shape, dtype=self.dtype)
        itemsize = self.dtype.itemsize
        gap_bytes = (span - math.prod(self.shape)) * itemsize
        if gap_bytes > MAX_GAPS:
            return self._read_in_halves()

        data = self.stretch.read(self.start * itemsize, span * itemsize)
        if self.is_big_endian:
            # The two parts of a complex number are swapped each on its own.
            number_size = itemsize // 2 if self.dtype.is_complex else itemsize
            data = data.view(-1, number_size).flip(1).flatten()
        tensor = data.view(self.dtype).as_strided(self.shape, self.strides)
        return tensor.clone() if gap_bytes > 0 else tensor  # the copy lets the gaps be freed

    def _read_in_halves(self) -> Tensor:
        """Cut along the axis with the longest stride, so that each read passes over less."""
        long_axes = [axis for axis, side in enumerate(self.shape) if side > 1]
        axis = max(long_axes, key=lambda axis: self.strides[axis])
        earlier_axes = (slice(None),) * axis
        middle = self.shape[axis] // 2
        first_half = self.read((*earlier_axes, slice(middle)))
        second_half = self.read((*earlier_axes, slice(middle, None)))
        return torch.cat([first_half, second_half], axis)


def picked_ranges(shape: Sequence[int], index: Index) -> list[range]:
    """The positions that an index picks on each axis."""
    padding = (slice(None),) * (len(shape) - len(index))
    ranges = []
    for side, part in zip(shape, (*index, *padding), strict=True):
        picked = range(side)[part]
        ranges.append(picked if isinstance(picked, range) else range(picked, picked + 1))
    return ranges


def drop_indexed_axes(tensor: Tensor, index: Index) -> Tensor:
    """Remove the axes, by now of length 1, on which the index has a number and not a slice."""
    return tensor[tuple(slice(None) if isinstance(part, slice) else 0 for part in index)]
