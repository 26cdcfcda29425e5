"""Safetensors files, and the ones that each rank of a distributed save writes."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch

from rgcore import InputError, StoredTensor, note

from .files import Contents, check_one_save, explained, first_bytes
from .pieces import Piece, assembled
from .regions import Region, Stretch

RANK_FILE = re.compile(
    r"shard-(?P<rank>[0-9]+)-model-(?P<number>[0-9]+)-of-(?P<count>[0-9]+)\.safetensors"
)
_DTYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "BF16": "bfloat16",
    "BOOL": "bool",
    "C64": "complex64",
    "F4": "float4_e2m1fn_x2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}


class _Header(NamedTuple):
    """What one file says of itself."""

    pieces: dict[str, Piece]  # by name; outside a distributed save, each is a whole tensor
    step: int | None


def is_safetensors(start: bytes) -> bool:
    return start[4:9] == b"\0\0\0\0{"  # the end of the header's length, and the header's start


def read_safetensors(path: Path) -> Contents:
    header = _read_header(path)
    return Contents("safetensors", path, _joined(path, [header]), [path], step=header.step)


def read_ranks(folder: Path) -> Contents:
    """Read the files that HuggingFaceStorageWriter(save_distributed=True) leaves."""
    files = []
    ranks = set()
    numbers = set()
    counts = set()
    for file in sorted(folder.iterdir()):
        match = RANK_FILE.fullmatch(file.name)
        if match:
            files.append(file)
            ranks.add(match["rank"])
            numbers.add(match["number"])
            counts.add(int(match["count"]))
    if counts != {len(numbers)}:
        raise InputError(f"{folder} lacks some of its ranks' files, or holds two saves.")

    headers = {file: _read_header(file) for file in files}
    check_one_save({file: header.step for file, header in headers.items()})
    state = _joined(folder, list(headers.values()))

    # The files record neither the number of ranks nor the tensors' whole shapes.
    noun = "ranks" if len(ranks) > 1 else "rank"
    note(f"{folder} has the files of {len(ranks)} {noun}, taken to be all of them.")
    return Contents("safetensors", folder, state, files)


def _joined(where: Path, headers: Sequence[_Header]) -> dict[str, StoredTensor]:
    """Put each tensor together from its pieces. It is as large as they reach on each axis."""
    by_name = defaultdict(list)
    for header in headers:
        for name, piece in header.pieces.items():
            by_name[name].append(piece)

    tensors = {}
    with explained(where):
        for name, pieces in by_name.items():
            ranges_by_axis = zip(*(piece.box() for piece in pieces), strict=True)
            shape = [max(held.stop for held in ranges) for ranges in ranges_by_axis]
            tensors[name] = assembled(f"{name} in {where}", shape, pieces)
    return tensors


def _read_header(path: Path) -> _Header:
    first_bytes(path)  # which refuses a Git LFS pointer
    with explained(path):
        # The library checks the header. It is not asked for tensors, since it keeps the whole
        # file mapped, and lists every tensor again each time that it is opened.
        with safetensors.safe_open(path, "numpy") as checked:
            metadata = checked.metadata() or {}
        with path.open("rb") as file:
            header_size = int.from_bytes(file.read(8), "little")
            entries = json.loads(file.read(header_size))
            data_start = file.tell()
        entries.pop("__metadata__", None)

        sharding = json.loads(metadata.get("DCP_SHARDING_INFO", "{}"))
        pieces = {}
        for name, entry in entries.items():
            tensor = _tensor(path, data_start, entry)
            corner = sharding.get(name, {}).get("saved_offsets") or [0] * len(tensor.shape)
            pieces[name] = Piece(corner, tensor)
    return _Header(pieces, _step(metadata))


def _tensor(path: Path, data_start: int, entry: dict[str, Any]) -> StoredTensor:
    """The tensor that one entry of a header describes."""
    shape = entry["shape"]
    code = entry["dtype"]
    if code not in _DTYPES:
        return StoredTensor.unreadable(f"torch has no type for {code}", shape, code)
    if code == "F4":
        shape[-1] //= 2  # torch counts pairs

    first, last = entry["data_offsets"]
    stretch = Stretch(path, data_start + first, last - first)
    return Region.packed(stretch, getattr(torch, _DTYPES[code]), shape).stored()


def _step(metadata: dict[str, str]) -> int | None:
    step = metadata.get("global_step") or metadata.get("step") or ""
    return int(step) if step.isdecimal() and len(step) < 16 else None
