"""Puts a tensor together from the blocks that the ranks of a distributed job saved."""

import math
from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

from rgcore import InputError, StoredTensor

from .regions import Index, checked_sizes, drop_indexed_axes, picked_ranges

Box = tuple[range, ...]  # the positions that a block covers on each axis of the whole


@attrs.frozen
class Piece:
    """One rank's block of a larger tensor."""

    corner: tuple[int, ...] = attrs.field(converter=checked_sizes)  # where its first entry lies
    tensor: StoredTensor

    def box(self) -> Box:
        axes = zip(self.corner, self.tensor.shape, strict=True)
        return tuple(range(first, first + side) for first, side in axes)


def assembled(where: str, shape: Sequence[int], pieces: Sequence[Piece]) -> StoredTensor:
    """The tensor that the pieces tile. Of a block that several ranks saved, one copy is used."""
    shape = tuple(shape)
    dtype = pieces[0].tensor.dtype if pieces else "float32"
    blocks = {piece.box(): piece.tensor for piece in pieces if all(piece.tensor.shape)}
    if not _could_tile(list(blocks), shape) or any(x.dtype != dtype for x in blocks.values()):
        raise _mismatch(where)

    if len(blocks) == 1:
        return next(iter(blocks.values()))
    for block in blocks.values():
        if block.problem:
            return StoredTensor.unreadable(block.problem, shape, dtype)

    def read(index: Index) -> Tensor:
        wanted = picked_ranges(shape, index)
        part = torch.empty(tuple(map(len, wanted)), dtype=getattr(torch, dtype))
        is_filled = torch.zeros(part.shape, dtype=torch.bool)
        for box, block in blocks.items():
            overlaps = [_overlap(picked, held) for picked, held in zip(wanted, box, strict=True)]
            target, source = zip(*overlaps, strict=True)
            if is_filled[target].numel():  # the block holds some of the part
                part[target] = block.read(source)
                is_filled[target] = True
        if not is_filled.all():  # blocks of the right total size overlap, and leave a gap
            raise _mismatch(where)
        return drop_indexed_axes(part, index)

    return StoredTensor(shape, dtype, read)


def _mismatch(where: str) -> InputError:
    return InputError(
        f"The ranks' parts of {where} do not make up a whole tensor. A rank's file is missing, or "
        "is left over from another save."
    )


def _could_tile(boxes: list[Box], shape: tuple[int, ...]) -> bool:
    """Whether the boxes have as many entries as the whole, and lie within it."""
    entries = sum(math.prod(map(len, box)) for box in boxes)
    if entries != math.prod(shape):
        return False
    for box in boxes:
        if any(held.stop > side for held, side in zip(box, shape, strict=True)):
            return False
    return True


def _overlap(wanted: range, held: range) -> tuple[slice, slice]:
    """The positions that both have: as a slice of the wanted ones, and of the held ones."""
    first = len(range(wanted.start, held.start, wanted.step))
    last = len(range(wanted.start, held.stop, wanted.step))
    common = wanted[first:last]
    of_held = slice(common.start - held.start, common.stop - held.start, common.step)
    return slice(first, last), of_held
