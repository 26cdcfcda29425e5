"""Tensors that lie in a stretch of bytes, and tensors made of pieces. A part is read alone."""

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

from rgcore import InputError, StoredTensor, check_memory, dtype_name

from .files import explained, member_offset

Index = tuple[int | slice, ...]
MAX_GAPS = 2**24  # bytes that one read may pass over, between the entries that it wants


def _integers(numbers: Sequence[int]) -> tuple[int, ...]:
    if not all(isinstance(number, int) and 0 <= number < 2**63 for number in numbers):
        raise ValueError("a tensor has an impossible shape")
    return tuple(numbers)


@attrs.frozen
class Stretch:
    """Some of the bytes of a file, of a compressed member of an archive, or in memory."""

    path: Path
    offset: int
    size: int
    member: tuple[zipfile.ZipFile, str] | None = None
    data: bytes | None = attrs.field(default=None, eq=id, repr=False)

    @contextlib.contextmanager
    def opened(self) -> Iterator[Any]:
        if self.data is not None:
            yield io.BytesIO(self.data)
        else:
            with self.member[0].open(self.member[1]) if self.member else self.path.open("rb") as f:
                yield f

    def read(self, start: int, count: int) -> Tensor:
        check_memory(count, f"Reading a tensor of {self.path}", "Leave it out with --matrices.")
        found = torch.empty(count, dtype=torch.uint8)
        with explained(self.path), self.opened() as file:
            file.seek(self.offset + start)
            view = found.numpy().data
            for at in range(0, count, MAX_GAPS):  # a compressed member makes a copy of each part
                if file.readinto(part := view[at : at + MAX_GAPS]) < len(part):
                    raise EOFError("it ends too soon")
        return found


class Window(io.RawIOBase):
    """A stretch of a file as a file, open only during each read: a series may have thousands."""

    def __init__(self, stretch: Stretch) -> None:
        self._stretch, self._position = stretch, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._stretch.size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        with self._stretch.path.open("rb") as file:
            file.seek(self._stretch.offset + self._position)
            count = file.readinto(memoryview(buffer)[: max(0, self._stretch.size - self._position)])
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
        info, outer = self.zip.getinfo(name), self._stretch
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
    shape: tuple[int, ...] = attrs.field(converter=_integers)
    strides: tuple[int, ...] = attrs.field(converter=_integers)
    start: int = 0
    is_big_endian: bool = False

    def __attrs_post_init__(self) -> None:
        _integers([self.start])
        if self._span() and (self.start + self._span()) * self.dtype.itemsize > self.stretch.size:
            raise EOFError("a tensor is larger than its data")

    @classmethod
    def packed(cls, stretch: Stretch, dtype: torch.dtype, shape: Sequence[int]) -> "Region":
        """Row by row, with no gaps."""
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        return cls(stretch, dtype, shape, strides)

    def stored(self) -> StoredTensor:
        # The same whichever way round two names see it.
        axes = sorted(zip(self.strides, self.shape, strict=True))
        memory = (self.stretch, self.dtype, self.start, *axes)
        return StoredTensor(self.shape, dtype_name(self.dtype), self.read, memory)

    def read(self, index: Index) -> Tensor:
        wanted = _ranges(self.shape, index)
        part = attrs.evolve(
            self,
            shape=[len(each) for each in wanted],
            strides=[each.step * stride for each, stride in zip(wanted, self.strides, strict=True)],
            start=self.start + sum(x.start * y for x, y in zip(wanted, self.strides, strict=True)),
        )
        return _drop_axes(part._read_all(), index)

    def _span(self) -> int:
        """How many entries lie from its first to its last."""
        pairs = zip(self.shape, self.strides, strict=True)
        return 1 + sum((side - 1) * stride for side, stride in pairs) if all(self.shape) else 0

    def _read_all(self) -> Tensor:
        width, span = self.dtype.itemsize, self._span()
        gaps = (span - math.prod(self.shape)) * width
        if not span:
            return torch.empty(self.shape, dtype=self.dtype)
        if gaps > MAX_GAPS:
            axis = max(range(len(self.shape)), key=lambda a: self.strides[a] * (self.shape[a] > 1))
            before, half = (slice(None),) * axis, self.shape[axis] // 2
            halves = [self.read((*before, part)) for part in (slice(half), slice(half, None))]
            return torch.cat(halves, axis)
        data = self.stretch.read(self.start * width, span * width)
        if self.is_big_endian:
            data = data.view(-1, width // (1 + self.dtype.is_complex)).flip(1).flatten()
        found = data.view(self.dtype).as_strided(self.shape, self.strides)
        return found.clone() if gaps > 0 else found


@attrs.frozen
class Piece:
    """One rank's block of a larger tensor."""

    corner: tuple[int, ...] = attrs.field(converter=_integers)
    tensor: StoredTensor

    def box(self) -> tuple[range, ...]:
        pairs = zip(self.corner, self.tensor.shape, strict=True)
        return tuple(range(first, first + side) for first, side in pairs)


def assembled(where: str, shape: Sequence[int], pieces: Sequence[Piece]) -> StoredTensor:
    """The tensor that the pieces tile. Of a block that several ranks saved, one copy is used."""
    boxes = {piece.box(): piece.tensor for piece in pieces if all(piece.tensor.shape)}
    dtype, full = pieces[0].tensor.dtype if pieces else "float32", tuple(shape)
    mismatch = InputError(
        f"The ranks' parts of {where} do not make up a whole tensor. A rank's file is missing, or "
        "is left over from another save."
    )
    if (
        sum(math.prod(map(len, box)) for box in boxes) != math.prod(full)
        or any(x.stop > n for box in boxes for x, n in zip(box, full, strict=True))
        or any(tensor.dtype != dtype for tensor in boxes.values())
    ):
        raise mismatch
    if len(boxes) == 1:
        return next(iter(boxes.values()))
    if problem := next((tensor.problem for tensor in boxes.values() if tensor.problem), ""):
        return StoredTensor.unreadable(problem, full, dtype)

    def read(index: Index) -> Tensor:
        wanted = _ranges(full, index)
        found = torch.empty(tuple(map(len, wanted)), dtype=getattr(torch, dtype))
        filled = torch.zeros(found.shape, dtype=torch.bool)
        for box, tensor in boxes.items():
            overlaps = [_overlap(each, held) for each, held in zip(wanted, box, strict=True)]
            target, source = zip(*overlaps, strict=True)
            if filled[target].numel():
                found[target], filled[target] = tensor.read(source), True
        if not filled.all():
            raise mismatch
        return _drop_axes(found, index)

    return StoredTensor(full, dtype, read)


def _ranges(shape: Sequence[int], index: Index) -> list[range]:
    """The positions that an index picks on each axis."""
    padded = (*index, *[slice(None)] * (len(shape) - len(index)))
    picked = [range(side)[each] for side, each in zip(shape, padded, strict=True)]
    return [each if isinstance(each, range) else range(each, each + 1) for each in picked]


def _drop_axes(tensor: Tensor, index: Index) -> Tensor:
    return tensor[tuple(slice(None) if isinstance(each, slice) else 0 for each in index)]


def _overlap(wanted: range, held: range) -> tuple[slice, slice]:
    """The positions that both have: as a slice of the wanted ones, and of the held ones."""
    first, last = (len(range(wanted.start, end, wanted.step)) for end in (held.start, held.stop))
    common = wanted[first:last]
    return slice(first, last), slice(
        common.start - held.start, common.stop - held.start, common.step
    )
