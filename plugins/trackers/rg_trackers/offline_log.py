"""Reads the history in an offline run's .wandb file, for which W&B has no interface.

The file is a LevelDB log: a header, then blocks of 32 KiB that hold the pieces of records.
"""

import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]

_BLOCK_SIZE = 2**15
_FILE_HEADER_SIZE = 7
_PIECE_HEADER = struct.Struct("<IHB")  # a checksum, a length and a kind
# The two kinds of piece that end a record: its only one, and the last of several.
_WHOLE = 1
_LAST = 4


def history(file: Path) -> Iterator[dict[str, Any]]:
    """The rows that reached the disk. A kill may have cut the file anywhere."""
    for record in map(Record.FromString, _records(file)):
        row = {}
        for item in record.history.item:
            name = item.key or ".".join(item.nested_key)
            row[name] = json.loads(item.value_json)
        if row:
            yield row


def _records(file: Path) -> Iterator[bytes]:
    """Each complete record, joined from its pieces."""
    record = b""
    position = _FILE_HEADER_SIZE
    with file.open("rb") as opened:
        for block in iter(lambda: opened.read(_BLOCK_SIZE), b""):
            # A block ends in padding where there is no room for another header.
            while position + _PIECE_HEADER.size <= len(block):
                _, length, kind = _PIECE_HEADER.unpack_from(block, position)
                start = position + _PIECE_HEADER.size
                position = start + length
                if position > len(block):  # the file was cut here
                    return
                record += block[start:position]
                if kind in (_WHOLE, _LAST):
                    yield record
                    record = b""
            position = 0
