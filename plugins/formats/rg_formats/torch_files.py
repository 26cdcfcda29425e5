"""What torch.save writes: a zip archive with a pickle, or before torch 1.6 a row of pickles."""

import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs

from rgcore import InputError, StoredTensor, check_memory

from . import inert
from .files import Contents, explained
from .pickled_state import PlainState, RankPart, Storage, dtype_of, plain_state
from .pieces import Piece, assembled
from .regions import Archive, Stretch, whole_file

OLD_MAGIC = 0x1950A86A20F9469CFC6C
_TENSOR_PARALLEL = re.compile(r"(.*\b(?:consolidated\.|mp_rank_))([0-9]{2})(\D.*)")
_RANK = re.compile(r"(.*rank[-_=]?)[0-9]+(.*)", re.I)


def read_torch(path: Path, start: bytes) -> Contents:
    """Read a file. If it has one rank's parts of DTensors, the other ranks' files are read too."""
    _check_is_no_slice(path)
    with explained(path):
        loaded = _load(path, start)
        if not loaded.has_rank_parts:
            return Contents("torch", path, loaded.state, [path])
        whole, files = _files_of_all_ranks(path)

    states = []
    for file in files:
        with explained(file):
            states.append(loaded.state if file == path else _load(file, start).state)
    with explained(whole):
        return Contents("torch", whole, _joined(whole, "", states, {}), files)


def _files_of_all_ranks(path: Path) -> tuple[Path, list[Path]]:
    """For model_rank0.pt, the name model_ranks.pt and every rank's file. Else the file itself."""
    match = _RANK.fullmatch(path.name)
    if not match:
        return path, [path]
    before, after = match.groups()
    alike = re.compile(f"{re.escape(before)}[0-9]+{re.escape(after)}")
    files = sorted(file for file in path.parent.iterdir() if alike.fullmatch(file.name))
    return path.with_name(f"{before}s{after}"), files


def _check_is_no_slice(path: Path) -> None:
    """Meta's, Megatron's and DeepSpeed's files do not say along which axis each matrix is cut."""
    folder = path.absolute().parent
    named = _TENSOR_PARALLEL.fullmatch(f"{folder.name}/{path.name}")
    if named and (folder.parent / f"{named[1]}01{named[3]}").exists():
        raise InputError(
            f"{path} is one rank's slice of a tensor-parallel model. Merge the ranks' files with "
            "the library that saved them."
        )


def _load(path: Path, start: bytes) -> PlainState:
    is_archive = start.startswith(b"PK")
    root = unpickle_archive(whole_file(path)) if is_archive else _unpickle_old(path)
    return plain_state(path, root)


def unpickle_archive(stretch: Stretch) -> Any:
    """The stand-ins of an archive's pickle. The tensors' data stays in the file."""
    archive = Archive(stretch)
    names = set(archive.zip.namelist())
    pickles = [name for name in names if re.fullmatch("[^/]*/data.pkl", name)]
    if len(pickles) != 1:
        raise ValueError("it is an archive, but not one from torch.save")
    folder = pickles[0].removesuffix("data.pkl")
    if f"{folder}constants.pkl" in names:
        raise InputError(
            f"{stretch.path} is a TorchScript program, and rg never runs one. If you trust it, "
            'save its weights with torch.save(torch.jit.load(path).state_dict(), "weights.pt").'
        )

    def record(name: str) -> bytes:
        info = archive.zip.getinfo(folder + name)
        check_memory(info.file_size, f"Opening {stretch.path}", "Save its weights on their own.")
        if info.CRC:  # torch can be told to leave checksums out
            return archive.zip.read(info)
        return archive.member(info.filename).read(0, info.file_size).numpy().tobytes()

    is_big_endian = f"{folder}byteorder" in names and record("byteorder") == b"big"

    def storage(identity: Any) -> Storage:
        _, kind, key, _, _ = identity
        return Storage(dtype_of(kind), archive.member(f"{folder}data/{key}"), is_big_endian)

    return inert.load(io.BytesIO(record("data.pkl")), storage)


def _unpickle_old(path: Path) -> Any:
    """The stand-ins of a file from before torch 1.6, which is five pickles and then the data."""
    storages: dict[str, Storage] = {}

    def persistent(identity: Any) -> Any:
        if identity[0] == "module":  # a class, with its source
            return identity[1]
        _, kind, key, _, _, view = identity
        if view is not None:
            raise ValueError("it has views of storages, from before torch 0.4")
        return storages.setdefault(key, Storage(dtype_of(kind)))

    with path.open("rb") as file:
        if file.peek(1)[:1] != b"\x80" or inert.load(file) != OLD_MAGIC:
            raise ValueError("torch.save did not write it")
        inert.load(file)  # the format's version
        inert.load(file)  # facts about the machine that saved it
        root = inert.load(file, persistent)
        for key in inert.load(file):  # each storage is its length, and then its entries
            length = int.from_bytes(file.read(8), "little")
            size = length * storages[key].dtype.itemsize
            storages[key].stretch = Stretch(path, file.tell(), size)
            if file.seek(size, io.SEEK_CUR) > path.stat().st_size:
                raise EOFError("it ends too soon")
    return root


def _joined(path: Path, name: str, nodes: Sequence[Any], done: dict[int, Any]) -> Any:
    """The first rank's state, with each DTensor put together from the parts of all the ranks."""
    first = nodes[0]
    if isinstance(first, RankPart):
        return _whole(f"{name} in {path}", nodes)
    if not isinstance(first, dict | list):
        return first

    if id(first) not in done:  # a state may hold one container in many places
        tables = [node if isinstance(node, dict) else dict(enumerate(node)) for node in nodes]
        joined = {}
        for key in tables[0]:
            children = [table[key] for table in tables if key in table]
            joined[key] = _joined(path, str(key), children, done)
        done[id(first)] = joined
    return done[id(first)]


def _whole(where: str, parts: Sequence[Any]) -> StoredTensor:
    """One DTensor, from what each rank saved of it."""
    for part in parts:
        if isinstance(part, StoredTensor):
            return part  # one rank has all of it, and the other ranks' blocks are empty

    shape = parts[0].shape
    if len(parts) == 1:
        problem = "it is one rank's part of a DTensor; put each rank's file here, as NAME_rank0.pt"
        return StoredTensor.unreadable(f"{problem} and so on", shape, parts[0].local.dtype)

    offsets = [_block_offsets(parts, axis) for axis in range(len(shape))]
    pieces = []
    for part in parts:
        corner = [offsets[axis][position] for axis, position in enumerate(part.position)]
        pieces.append(Piece(corner, part.local))
    return attrs.evolve(assembled(where, shape, pieces), memory=parts[0].local.memory)


def _block_offsets(parts: Sequence[RankPart], axis: int) -> dict[int, int]:
    """Where each block starts along an axis, by its position. Blocks may differ in size."""
    sides = dict(sorted((part.position[axis], part.local.shape[axis]) for part in parts))
    offsets = {}
    offset = 0
    for position, side in sides.items():
        offsets[position] = offset
        offset += side
    return offsets
