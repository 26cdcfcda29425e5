"""Safetensors files, and the ones that each rank of a distributed save writes."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import safetensors
import torch

from rgcore import InputError, StoredTensor, note

from .files import Contents, check_one_save, explained, first_bytes
from .regions import Piece, Region, Stretch, assembled

RANK_FILE = re.compile(r"shard-([0-9]+)-model-([0-9]+)-of-([0-9]+)\.safetensors")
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


def is_safetensors(start: bytes) -> bool:
    return start[4:9] == b"\0\0\0\0{"  # the end of the header's length, and the header's start


def read_safetensors(path: Path) -> Contents:
    pieces, metadata = _pieces(path)
    return Contents("safetensors", path, _joined(path, [pieces]), [path], step=_step(metadata))


def _step(metadata: dict[str, str]) -> int | None:
    step = metadata.get("global_step") or metadata.get("step") or ""
    return int(step) if step.isdecimal() and len(step) < 16 else None


def read_ranks(folder: Path) -> Contents:
    """What HuggingFaceStorageWriter(save_distributed=True) leaves."""
    found = {x: name for x in sorted(folder.iterdir()) if (name := RANK_FILE.fullmatch(x.name))}
    counts = {int(name[3]) for name in found.values()}
    if counts != {len({name[2] for name in found.values()})}:
        raise InputError(f"{folder} lacks some of its ranks' files, or holds two saves.")
    headers = {file: _pieces(file) for file in found}
    check_one_save({file: _step(metadata) for file, (_, metadata) in headers.items()})
    state = _joined(folder, [pieces for pieces, _ in headers.values()])
    # The files record neither the number of ranks nor the tensors' whole shapes.
    ranks = len({name[1] for name in found.values()})
    note(f"{folder} has the files of {ranks} rank{'s' * (ranks > 1)}, taken to be all of them.")
    return Contents("safetensors", folder, state, list(found))


def _joined(where: Path, files: Sequence[dict[str, Piece]]) -> dict[str, StoredTensor]:
    by_name = defaultdict(list)
    for pieces in files:
        for name, piece in pieces.items():
            by_name[name].append(piece)
    tensors = {}
    with explained(where):
        for name, own in by_name.items():
            sides = zip(*(piece.box() for piece in own), strict=True)
            shape = [max(each.stop for each in side) for side in sides]
            tensors[name] = assembled(f"{name} in {where}", shape, own)
    return tensors


def _pieces(path: Path) -> tuple[dict[str, Piece], dict[str, str]]:
    first_bytes(path)
    with explained(path):
        # The library checks the header. It is not asked for tensors, since it keeps the whole
        # file mapped, and lists every tensor again each time that it is opened.
        with safetensors.safe_open(path, "numpy") as checked:
            metadata = checked.metadata() or {}
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            data_start = file.tell()
        header.pop("__metadata__", None)
        places = json.loads(metadata.get("DCP_SHARDING_INFO", "{}"))
        pieces = {}
        for name, entry in header.items():
            (first, last), shape, code = entry["data_offsets"], entry["shape"], entry["dtype"]
            if code == "F4":
                shape[-1] //= 2  # torch counts pairs
            if code in _DTYPES:
                stretch = Stretch(path, data_start + first, last - first)
                tensor = Region.packed(stretch, getattr(torch, _DTYPES[code]), shape).stored()
            else:
                tensor = StoredTensor.unreadable(f"torch has no type for {code}", shape, code)
            corner = places.get(name, {}).get("saved_offsets") or [0] * len(shape)
            pieces[name] = Piece(corner, tensor)
        return pieces, metadata
