"""How captures lie on disk.

    zarr.json             marks the folder as a Zarr group
    index.jsonl           the steps that are whole, with a hash of each matrix
    MATRIX/zarr.json      an array of shape [step, ...]
    MATRIX/c.STEP.0.0     its chunk for one step

A user may keep other files there, so rg changes only arrays that have its own encoding.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rgcore import write_bytes

METADATA = "zarr.json"
_GROUP = {"zarr_format": 3, "node_type": "group"}
_ENCODING = {
    # With "/" each chunk would make folders, which tensorstore does not sync.
    "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
    "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}],
    "fill_value": "NaN",  # what other readers see at a step that was not captured
}
_CHUNK = re.compile(r"c\.(?P<step>[0-9]+)(\.0)*")


def array_metadata(capture: np.ndarray) -> dict[str, Any]:
    """The metadata, apart from the shape, of an array that has one such capture in each chunk."""
    chunk_shape = [1, *capture.shape]
    return {
        "data_type": capture.dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk_shape}},
        **_ENCODING,
    }


def chunk_name(step: int, axes: int) -> str:
    """The file of one step, in an array with so many axes, that of the steps included."""
    return f"c.{step}" + ".0" * (axes - 1)


def chunk_step(file: Path) -> int | None:
    """The step that a file holds, or None if it is no chunk."""
    match = _CHUNK.fullmatch(file.name)
    return int(match["step"]) if match else None


def our_arrays(folder: Path) -> Iterator[Path]:
    """The folders of the arrays that rg wrote."""
    for file in folder.glob(f"*/{METADATA}"):
        metadata = _read_metadata(file)
        if all(metadata.get(key) == value for key, value in _ENCODING.items()):
            yield file.parent


def write_group(folder: Path) -> None:
    write_bytes(folder / METADATA, json.dumps(_GROUP).encode())


def remove_group(folder: Path) -> None:
    """Remove the group's marker, unless a user has added to it."""
    if _read_metadata(folder / METADATA) == _GROUP:
        (folder / METADATA).unlink()


def _read_metadata(file: Path) -> dict[str, Any]:
    """The file's JSON object, or an empty one if it has none."""
    try:
        metadata = json.loads(file.read_bytes())
    except (OSError, ValueError):
        return {}
    return metadata if isinstance(metadata, dict) else {}
