"""Finds and reads IDX files of unsigned bytes.

An IDX file starts with two zero bytes, a byte for the type of its values, and a byte for its
number of axes. Each axis's length follows in four big-endian bytes, and then come the values.
"""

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
UNSIGNED_BYTES = b"\0\0\x08"
_SPLIT_WORDS = {"train": "train", "test": "(t10k|test)"}
# In the folder itself, where torchvision puts them, or in any folder just below.
_PLACES = ("*", "raw/*", "*/raw/*", "*/*")


def find(folder: Path, split: str, part: str) -> Path:
    """The file that holds the "images" or "labels" of the split "train" or "test"."""
    if not folder.is_dir():
        raise InputError(f"data.path: {folder} is not a folder.")

    pattern = re.compile(
        rf"(.*[-_])?{_SPLIT_WORDS[split]}[-_]{part}[-_.]idx\d[-_]ubyte(\.gz)?", re.IGNORECASE
    )
    for place in _PLACES:
        named = [path for path in folder.glob(place) if pattern.fullmatch(path.name)]
        files = sorted(path for path in named if path.is_file())
        # torchvision keeps each file both packed and unpacked.
        distinct = {re.sub(r"\.gz$", "", str(file), flags=re.IGNORECASE) for file in files}
        if len(distinct) > 1:
            raise InputError(f"data.path holds several data sets: {', '.join(sorted(distinct))}.")
        if files:
            return files[0]

    prefix = "train" if split == "train" else "t10k"
    axes = 3 if part == "images" else 1
    example = f"{prefix}-{part}-idx{axes}-ubyte(.gz)"
    raise InputError(f"data.path: {folder} has no {split} {part}, such as {example}.")


def shape(path: Path) -> tuple[int, ...]:
    """The shape of the file's array, from its header alone."""
    with _opened(path) as file:
        return _read_header(file, path)


def read(path: Path) -> np.ndarray:
    """The file's array. A file that is shorter or longer than its header says is refused."""
    with _opened(path) as file:
        array = np.empty(_read_header(file, path), np.uint8)
        count = file.readinto(array.data)
        if count != array.size or file.read(1):
            raise InputError(
                f"{path} does not hold the {array.size:,} values that its header lists."
            )
    return array


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[BufferedIOBase]:
    """Open a plain or gzipped file, and report damage that reading it brings to light."""
    is_packed = path.suffix.lower() == ".gz"
    try:
        with gzip.open(path) if is_packed else path.open("rb") as file:
            yield file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is damaged: {error}") from error


def _read_header(file: BufferedIOBase, path: Path) -> tuple[int, ...]:
    """Read up to the first value, and return the array's shape."""
    magic = file.read(3)
    axes = int.from_bytes(file.read(1))
    if magic != UNSIGNED_BYTES or axes == 0:
        raise InputError(f"{path} is not an IDX file of unsigned bytes.")

    dimensions = tuple(int.from_bytes(file.read(4)) for _ in range(axes))
    if not 0 < math.prod(dimensions) <= MAX_BYTES:
        raise InputError(f"{path} lists the shape {dimensions}; it is empty or over 4 GiB.")
    return dimensions
