"""Finds and reads IDX files of unsigned bytes."""

import contextlib
import gzip
import math
import re
import zlib
from collections.abc import Iterator
from io import BufferedIOBase
from pathlib import Path

import numpy as np

from rgcore import InputError

MAX_BYTES = 2**32
_SPLIT_WORDS = {"train": "train", "test": "(t10k|test)"}


def find(folder: Path, split: str, part: str) -> Path:
    """In the folder itself, or where torchvision puts them: raw/ or NAME/raw/."""
    if not folder.is_dir():
        raise InputError(f"data.path: {folder} is not a folder.")
    pattern = re.compile(
        rf"(.*[-_])?{_SPLIT_WORDS[split]}[-_]{part}[-_.]idx\d[-_]ubyte(\.gz)?", re.I
    )
    for place in ("*", "raw/*", "*/raw/*", "*/*"):
        files = sorted(f for f in folder.glob(place) if pattern.fullmatch(f.name) and f.is_file())
        # torchvision keeps each file both packed and unpacked.
        distinct = {re.sub(r"\.gz$", "", str(file), flags=re.I) for file in files}
        if len(distinct) > 1:
            raise InputError(f"data.path holds several data sets: {', '.join(sorted(distinct))}.")
        if files:
            return files[0]
    example = f"{'train' if split == 'train' else 't10k'}-{part}-idx{3 if part == 'images' else 1}"
    raise InputError(f"data.path: {folder} has no {split} {part}, such as {example}-ubyte(.gz).")


def shape(path: Path) -> tuple[int, ...]:
    with _opened(path) as (_, dimensions):
        return dimensions


def read(path: Path) -> np.ndarray:
    with _opened(path) as (file, dimensions):
        array = np.empty(dimensions, np.uint8)
        if file.readinto(array.data) != array.size or file.read(1):
            raise InputError(
                f"{path} does not hold the {array.size:,} values that its header lists."
            )
    return array


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[BufferedIOBase, tuple[int, ...]]]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            magic = file.read(4)
            if magic[:3] != b"\0\0\x08" or not magic[3:].strip(b"\0"):
                raise InputError(f"{path} is not an IDX file of unsigned bytes.")
            dimensions = tuple(int.from_bytes(file.read(4)) for _ in range(magic[3]))
            if not 0 < math.prod(dimensions) <= MAX_BYTES:
                raise InputError(f"{path} lists the shape {dimensions}; it is empty or over 4 GiB.")
            yield file, dimensions
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is damaged: {error}") from error
