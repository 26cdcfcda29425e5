"""Folders from torch.distributed.checkpoint.

A pickled .metadata says where each block of each tensor is, and a block is a torch.save of its
own. torch's reader would run that pickle, so it is read here like any other.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from rgcore import InputError, StoredTensor, dtype_name

from . import inert
from .files import Contents, all_present, explained, inside
from .inert import attributes
from .pickled_state import dtype_of, plain_state, shape_of
from .regions import Index, Piece, Stretch, assembled
from .safetensors_files import is_safetensors
from .torch_files import unpickle_archive


def metadata_files(folder: Path) -> list[Path]:
    """One for all the ranks; or one each, if they saved without talking to each other."""
    shared = folder / ".metadata"
    return [shared] if shared.is_file() else sorted(folder.glob("__*.metadata"))


def read_dcp(folder: Path) -> Contents:
    if not (indexes := metadata_files(folder)):
        raise InputError(
            f"{folder} has no .metadata, which names the tensors in its .distcp files. The save "
            "did not finish, or the hidden file was not copied."
        )
    entries: dict[str, dict[str, Any]] = {}
    keys: dict[str, tuple[Any, ...]] = {}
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
                entries[name] = entry = attributes(described.state)
                path = keys.setdefault(name, (name,))
                if "chunks" in entry:
                    pieces[name] += _pieces(name, entry, places)
                elif _may_be_the_step(path, places[name, None]):
                    _place(state, path, _value(places[name, None]))
    with explained(folder):
        for name, own in pieces.items():
            shape = shape_of(entries[name]["size"])
            _place(state, keys[name], assembled(f"{name} in {folder}", shape, own))
    return Contents("dcp", folder, state, files)


def _places(index: Path, storage_data: dict[Any, Any]) -> dict[tuple[str, Any], Stretch]:
    """By a tensor's name and a block's corner."""
    records = [(attributes(key.state), attributes(x.state)) for key, x in storage_data.items()]
    names = sorted({info["relative_path"] for _, info in records})
    paths = all_present(index.parent, [inside(index.parent, name, index) for name in names])
    files = {name: (path, path.stat().st_size) for name, path in zip(names, paths, strict=True)}
    places = {}
    for key, info in records:
        if transforms := info.get("transform_descriptors"):
            raise InputError(
                f"{index.parent} was saved with the extension {transforms[0]}, which rg cannot "
                "undo. Save it again without."
            )
        path, size = files[info["relative_path"]]
        if info["offset"] + info["length"] > size:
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


def _pieces(
    name: str, entry: dict[str, Any], places: dict[tuple[str, Any], Stretch]
) -> list[Piece]:
    properties = entry["properties"].state
    dtype = dtype_of(properties["dtype"] if isinstance(properties, dict) else properties[0])

    def piece(chunk: dict[str, Any]) -> Piece:
        corner, shape = shape_of(chunk["offsets"]), shape_of(chunk["sizes"])
        stretch = places[name, corner]

        def read(index: Index) -> Tensor:
            block = _value(stretch)
            if isinstance(block, StoredTensor) and block.problem:
                raise InputError(f"{name} in {stretch.path} cannot be read: {block.problem}.")
            if not isinstance(block, StoredTensor) or block.shape != shape:
                raise InputError(f"{stretch.path} does not hold the {name} that .metadata lists.")
            return block.read(index).to(dtype)

        return Piece(corner, StoredTensor(shape, dtype_name(dtype), read))

    return [piece(attributes(chunk.state)) for chunk in entry["chunks"]]


def _may_be_the_step(keys: tuple[Any, ...], stretch: Stretch) -> bool:
    """An optimizer's settings make thousands of values that are not worth opening."""
    is_counter = re.search("step|iter|updates", str(keys[-1]))
    return bool(is_counter) and len(keys) < 3 and stretch.size < 2**14


def _value(stretch: Stretch) -> Any:
    with explained(stretch.path):
        return plain_state(stretch.path, unpickle_archive(stretch))[0]


def _place(state: dict[Any, Any], keys: tuple[Any, ...], value: Any) -> None:
    for key in keys[:-1]:
        state = state.setdefault(key, {})
    state[keys[-1]] = value
