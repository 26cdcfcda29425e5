"""Notices that a checkpoint is saved again while it is being read.

Tensors are read one by one, over minutes, and a job may replace `last.ckpt` at any time.
"""

from collections.abc import Iterable
from pathlib import Path

import attrs
from torch import Tensor

from rgcore import Checkpoint, StoredTensor
from rgcore.base.errors import InputError
from rgcore.seams.writer import Index

from .reader import Reader

Stamp = tuple[int, int, int] | None  # inode, size and time of writing; None for an absent file


def open_watched(reader: Reader, path: Path) -> Checkpoint:
    """A checkpoint whose tensors refuse to be read once any of its files has changed."""
    # Which files belong to it is known only afterwards, but these may change while it is opened.
    before = _stamps(path.iterdir() if path.is_dir() else [path])
    checkpoint = reader.open(path)
    stamps = {file: before.get(file) or _stamp(file) for file in checkpoint.files}
    _check(stamps)
    tensors = {name: _watched(tensor, stamps) for name, tensor in checkpoint.tensors.items()}
    return attrs.evolve(checkpoint, tensors=tensors)


def _watched(tensor: StoredTensor, stamps: dict[Path, Stamp]) -> StoredTensor:
    def read(index: Index) -> Tensor:
        try:
            return tensor.read(index)
        finally:  # also after a failure, which would otherwise call the file damaged
            _check(stamps)

    return attrs.evolve(tensor, read=read)


def _check(stamps: dict[Path, Stamp]) -> None:
    for file, stamp in stamps.items():
        now = _stamp(file)
        if now != stamp:
            event = "saved again" if now else "removed"
            raise InputError(
                f"{file} was {event} while rg was reading it. Inspect a copy, or a checkpoint "
                "that the job will leave alone."
            )


def _stamps(files: Iterable[Path]) -> dict[Path, Stamp]:
    return {file: _stamp(file) for file in files}


def _stamp(file: Path) -> Stamp:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
