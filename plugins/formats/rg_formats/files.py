"""What every format needs of its files: finding the shards, and explaining a failure."""

import contextlib
import re
import struct
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import attrs

from rgcore import InputError, RgError, is_out_of_memory

MAX_SHARDS = 100_000
SHARD = re.compile(r"(.*)-([0-9]+)-of-([0-9]+)(\.\w+)")


@attrs.frozen
class Contents:
    """What a format finds in the files of one checkpoint, before its tensors are named."""

    format: str
    path: Path  # what to call it; for shards, a name that no one of them has
    state: Any  # nested dicts and lists, with `StoredTensor`s
    files: Sequence[Path]
    config: dict[str, Any] = attrs.Factory(dict)
    step: int | None = None


@contextlib.contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turn an error in reading the file into one message for the user.

    The parsers of these formats raise nearly every kind of error on a damaged file.
    """
    try:
        yield
    except RgError:
        raise
    except Exception as error:
        raise InputError(_explanation(path, error)) from error


def _explanation(path: Path, error: Exception) -> str:
    if is_out_of_memory(error):
        size = f"{path.stat().st_size / 2**30:.3g} GiB"
        return f"There is not enough memory to read {path} ({size})."
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."

    damaged = f"{path} is damaged, or is not a checkpoint"
    first_line = str(error).partition("\n")[0]
    first_sentence = first_line.partition(". ")[0][:200]
    # These errors speak of the parser's own variables, which would tell a user nothing.
    is_internal = isinstance(error, LookupError | AttributeError | TypeError | struct.error)
    if is_internal or not first_sentence:
        return f"{damaged}."
    return f"{damaged} ({first_sentence.rstrip('.')})."


def first_bytes(path: Path) -> bytes:
    """The start of a file, which tells its format. A Git LFS pointer is refused."""
    with explained(path), path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the weights. Run: git lfs pull")
    return start


def all_shards(path: Path) -> tuple[Path, list[Path]]:
    """For model-00001-of-00003.x, the name model.x and the three files. Else the file itself."""
    match = SHARD.fullmatch(path.name)
    if not match:
        return path, [path]
    stem, number, count, suffix = match.groups()

    def sibling(index: int) -> Path:
        return path.with_name(f"{stem}-{index:0{len(number)}}-of-{count}{suffix}")

    whole = path.with_name(stem + suffix)
    if int(count) > MAX_SHARDS:
        raise InputError(f"{whole} would have {count} shards; rg reads up to {MAX_SHARDS:,}.")

    # Shards are numbered from 0 or from 1.
    first = 0 if sibling(0).exists() else 1
    last = max(first + int(count) - 1, int(number))
    if sibling(int(count)).exists():  # some count from 0 up to and including the second number
        last = max(last, int(count))
    return whole, all_present(whole, [sibling(index) for index in range(first, last + 1)])


def all_present(whole: Path, shards: list[Path]) -> list[Path]:
    """Return the shards, or raise an error that lists the missing ones."""
    missing = [shard.name for shard in shards if not shard.is_file()]
    if missing:
        raise InputError(f"{whole} lacks {len(missing)} of its shards: {', '.join(missing[:20])}.")
    return shards


def check_one_save(steps: Mapping[Path, int | None]) -> None:
    """Refuse shards that record different steps."""
    file_of_step = {step: file for file, step in steps.items() if step is not None}
    if len(file_of_step) > 1:
        first, second = sorted(file_of_step)[:2]
        raise InputError(
            f"These shards are of two saves: {file_of_step[first]} is of step {first}, and "
            f"{file_of_step[second]} of step {second}. If a job is saving them, wait for it."
        )


def inside(folder: Path, name: str, named_by: Path) -> Path:
    """A file that another file names, which must not lead out of their folder."""
    leads_out = Path(name).is_absolute() or ".." in Path(name).parts
    if leads_out or "\0" in name or len(name) > 255:
        raise InputError(f'{named_by} names "{name[:255]}", which is not a file in its folder.')
    return folder / name


def member_offset(file: IO[bytes], member: zipfile.ZipInfo) -> int:
    """Where a zip member's bytes start: after a header that ends with two lengths."""
    file.seek(member.header_offset)
    mark, name_length, extra_length = struct.unpack("<4s22xHH", file.read(30))
    if mark != b"PK\x03\x04":
        raise zipfile.BadZipFile(f"{member.filename} is not where the archive says")
    return int(member.header_offset + 30 + name_length + extra_length)
