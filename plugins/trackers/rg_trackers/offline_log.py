"""Reads the history in an offline run's .wandb file, for which W&B has no interface.

The file is a LevelDB log: a header, then blocks of 32 KiB that hold the pieces of records.
"""

import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]

_BLOCK, _FILE_HEADER = 2**15, 7
_PIECE = struct.Struct("<IHB")  # a checksum, a length and a kind
_WHOLE, _LAST = 1, 4  # the kinds of piece that end a record


def history(file: Path) -> Iterator[dict[str, Any]]:
    """The rows that reached the disk. A kill may have cut the file anywhere."""
    for record in map(Record.FromString, _records(file)):
        if items := record.history.item:
            yield {x.key or ".".join(x.nested_key): json.loads(x.value_json) for x in items}


def _records(file: Path) -> Iterator[bytes]:
    record, at = b"", _FILE_HEADER
    with file.open("rb") as opened:
        while block := opened.read(_BLOCK):
            while at + _PIECE.size <= len(block):
                _, length, kind = _PIECE.unpack_from(block, at)
                at += _PIECE.size + length
                if at > len(block):
                    return
                record += block[at - length : at]
                if kind in (_WHOLE, _LAST):
                    yield record
                    record = b""
            at = 0
