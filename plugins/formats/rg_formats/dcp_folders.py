"""Folders from torch.distributed.checkpoint.

A pickled .metadata says where each block of each tensor is, and a block is a torch.save of its
own. torch's reader would run that pickle, so it is read here like any other.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rgcore import InputError, StoredTensor, dtype_name

from . import inert
from .files import Contents, all_present, explained, inside
from .inert import attributes
from .pickled_state import dtype_of, plain_state, shape_of
from .pieces import Piece, assembled
from .regions import Index, Stretch
from .safetensors_files import is_safetensors
from .torch_files import unpickle_archive

Keys = tuple[Any, ...]  # the way to a value through the nested state
# Where each block is, by its tensor's name and its corner. A value that is no tensor has no corner.
Places = dict[tuple[str, tuple[int, ...] | None], Stretch]


def metadata_files(folder: Path) -> list[Path]:
    """One for all the ranks; or one each, if they saved without talking to each other."""
    shared = folder / ".metadata"
    if shared.is_file():
        return [shared]
    return sorted(folder.glob("__*.metadata"))


def read_dcp(folder: Path) -> Contents:
    """The nested state that was saved, with each tensor put together from its blocks."""
    indexes = metadata_files(folder)
    if not indexes:
        raise InputError(
            f"{folder} has no .metadata, which names the tensors in its .distcp files. The save "
            "did not finish, or the hidden file was not copied."
        )

    # Each of these is by the flat name that the save gave to a value.
    sizes: dict[str, Any] = {}
    keys: dict[str, Keys] = {}
    pieces: dict[str, list[Piece]] = defaultdict(list)

    state: dict[Any, Any] = {}
    files = list(indexes)
    for index in indexes:
        with explained(index), index.open("rb") as file:
            metadata = attributes(inert.load(file).state)
            keys |= metadata.get("planner_data") or {}
            places = _places(index, metadata["storage_data"])
            files += dict.fromkeys(stretch.path for stretch in places.values())
            _refuse_safetensors(places.values())

            for name, described in metadata["state_dict_metadata"].items():
                entry = attributes(described.state)
                keys.setdefault(name, (name,))
                if "chunks" in entry:
                    sizes[name] = entry["size"]
                    pieces[name] += _pieces(name, entry, places)
                elif _may_be_the_step(keys[name], places[name, None]):
                    _set_nested(state, keys[name], _load_value(places[name, None]))

    with explained(folder):
        for name, of_tensor in pieces.items():
            tensor = assembled(f"{name} in {folder}", shape_of(sizes[name]), of_tensor)
            _set_nested(state, keys[name], tensor)
    return Contents("dcp", folder, state, files)


def _places(index: Path, storage_data: dict[Any, Any]) -> Places:
    """Read where the blocks are, and check that their files are all there and long enough."""
    folder = index.parent
    records = [
        (attributes(key.state), attributes(info.state)) for key, info in storage_data.items()
    ]
    names = sorted({info["relative_path"] for _, info in records})
    paths = {name: inside(folder, name, index) for name in names}
    all_present(folder, list(paths.values()))
    file_sizes = {path: path.stat().st_size for path in paths.values()}

    places: Places = {}
    for key, info in records:
        transforms = info.get("transform_descriptors")
        if transforms:
            raise InputError(
                f"{folder} was saved with the extension {transforms[0]}, which rg cannot "
                "undo. Save it again without."
            )
        path = paths[info["relative_path"]]
        if info["offset"] + info["length"] > file_sizes[path]:
            raise InputError(f"{path} is damaged (it ends too soon).")
        corner = None if key.get("offset") is None else shape_of(key["offset"])
        places[key["fqn"], corner] = Stretch(path, info["offset"], info["length"])
    return places


def _refuse_safetensors(places: Iterable[Stretch]) -> None:
    """Such a save's .metadata does not say where in a file its tensors are."""
    for path in {stretch.path for stretch in places}:
        with path.open("rb") as file:
            if is_safetensors(file.read(9)):
                raise InputError(
                    f"{path.parent} was saved with serialization_format=SAFETENSORS, which rg does "
                    "not read. Save it in the default format, or with HuggingFaceStorageWriter."
                )


def _pieces(name: str, entry: dict[str, Any], places: Places) -> list[Piece]:
    """The blocks of one tensor that a .metadata lists."""
    properties = entry["properties"].state  # a dict or a tuple, by the version of torch
    dtype = dtype_of(properties["dtype"] if isinstance(properties, dict) else properties[0])
    pieces = []
    for described in entry["chunks"]:
        chunk = attributes(described.state)
        corner = shape_of(chunk["offsets"])
        shape = shape_of(chunk["sizes"])
        pieces.append(Piece(corner, _block(name, places[name, corner], shape, dtype)))
    return pieces


def _block(name: str, stretch: Stretch, shape: tuple[int, ...], dtype: torch.dtype) -> StoredTensor:
    """A block whose archive is opened only when it is read."""

    def read(index: Index) -> Tensor:
        block = _load_value(stretch)
        if isinstance(block, StoredTensor) and block.problem:
            raise InputError(f"{name} in {stretch.path} cannot be read: {block.problem}.")
        if not isinstance(block, StoredTensor) or block.shape != shape:
            raise InputError(f"{stretch.path} does not hold the {name} that .metadata lists.")
        return block.read(index).to(dtype)

    return StoredTensor(shape, dtype_name(dtype), read)


def _may_be_the_step(keys: Keys, stretch: Stretch) -> bool:
    """An optimizer's settings make thousands of values that are not worth opening."""
    is_counter = re.search("step|iter|updates", str(keys[-1]))
    return bool(is_counter) and len(keys) < 3 and stretch.size < 2**14


def _load_value(stretch: Stretch) -> Any:
    with explained(stretch.path):
        return plain_state(stretch.path, unpickle_archive(stretch)).state


def _set_nested(state: dict[Any, Any], keys: Keys, value: Any) -> None:
    for key in keys[:-1]:
        state = state.setdefault(key, {})
    state[keys[-1]] = value
