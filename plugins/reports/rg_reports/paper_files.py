"""Saves a paper's figure, and replaces no file that rg could not draw again.

Each figure carries a stamp in its metadata: a digest of the file as it is with a blank stamp. So rg
knows its own figures, and also notices one that has been edited, since editors keep the metadata.
"""

import hashlib
import io
import os
import re
import zlib
from pathlib import Path

from matplotlib.figure import Figure

from rgcore import InputError, write_bytes
from rgcore.base.files import user_path

_BLANK = "rg figure 0000000000000000"
_STAMP = re.compile(rb"rg figure [0-9a-f]{16}")
# The metadata by file ending. It keeps the date out, so that equal figures are equal files.
_METADATA: dict[str, dict[str, str | None]] = {
    ".pdf": {"Creator": _BLANK, "CreationDate": None},
    ".svg": {"Creator": _BLANK, "Date": None},
    ".png": {"Software": _BLANK},
}


def output_path(out: str | os.PathLike[str]) -> Path:
    """The path, if a figure may be saved there."""
    path = user_path(out)
    if path.suffix.lower() not in _METADATA or path.is_dir():
        raise InputError(f"{out} must be a file whose name ends in {' or '.join(_METADATA)}.")
    if path.is_file() and not _is_replaceable(path.read_bytes()):
        raise InputError(
            f"{out} exists, and it has been edited or was not drawn by rg figure (0.4.0 or later). "
            "Delete it, or choose another --out."
        )
    return path


def save(figure: Figure, path: Path) -> None:
    """Write the file whole or not at all, in the format that its ending names."""
    ending = path.suffix.lower()
    buffer = io.BytesIO()
    figure.savefig(buffer, format=ending.removeprefix("."), metadata=_METADATA[ending])
    write_bytes(path, _stamped(buffer.getvalue()))


def _is_replaceable(content: bytes) -> bool:
    """Whether the file is empty, as a new temporary file is, or is just as `save` wrote it."""
    if not content:
        return True
    stamp = _STAMP.search(content)
    if stamp is None:
        return False
    blank = _replace_stamp(content, stamp[0], _BLANK.encode())
    return _stamped(blank) == content


def _stamped(blank: bytes) -> bytes:
    digest = hashlib.sha256(blank).hexdigest()[:16]
    return _replace_stamp(blank, _BLANK.encode(), f"rg figure {digest}".encode())


def _replace_stamp(content: bytes, old: bytes, new: bytes) -> bytes:
    """All stamps are equally long, so the offsets inside a PDF stay right."""
    if content.startswith(b"\x89PNG"):
        return content.replace(_png_chunk(old), _png_chunk(new), 1)
    return content.replace(old, new, 1)


def _png_chunk(stamp: bytes) -> bytes:
    """A PNG follows each text with its checksum."""
    chunk = b"tEXtSoftware\0" + stamp
    return chunk + zlib.crc32(chunk).to_bytes(4, "big")
