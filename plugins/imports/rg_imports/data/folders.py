"""Finds the images in a folder, and the split and the class of each."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from rgcore import InputError, Split, suggest

from .splits import SPLITS, split_named

Classes = dict[str, list[Path]]  # the files of each class
# What often lies beside images. Any other file must be an image, so that none is silently left out.
_OTHER_SUFFIXES = {".txt", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".yaml", ".yml", ".toml"}
_OTHER_SUFFIXES |= {".md", ".html", ".py", ".ipynb", ".zip", ".db", ".ini", ".xmp", ".aae"}
_OTHER_SUFFIXES |= {".tar", ".tgz"}
_OTHER_SUFFIXES |= {".identifier"}  # WSL puts NAME:Zone.Identifier beside each downloaded file
_OTHER_NAMES = {"__MACOSX", "__pycache__", "@eaDir", "Icon\r", "LICENSE", "README"}
_LAYOUT = (
    "rg reads PATH/CLASS/IMAGE, or PATH/SPLIT/CLASS/IMAGE with the splits train, val and test."
)


def find_images(root: Path) -> dict[Split, Classes]:
    """The classes of each split. If there are no split folders, all images are for training."""
    if not root.is_dir():
        problem = "is not a folder" if root.exists() else "does not exist"
        raise InputError(f"data.path: {root} {problem}.")

    folders = _folders_with_images(root)
    if not folders:
        raise InputError(f"data.path: {root} has no subfolders with images. {_LAYOUT}")

    if _are_splits(folders):
        parts = _split_folders(root, folders)
    else:
        _check_one_level(folders)
        parts = {"train": _classes(root)}
    _check_classes(root, parts)
    return parts


def _are_splits(folders: list[Path]) -> bool:
    """A class may be called "train" too, as in a set of vehicles, but it then has no subfolders."""
    named_as_splits = [folder for folder in folders if split_named(folder.name)]
    if len(named_as_splits) == len(folders):
        return True
    if any(split_named(folder.name) != "train" for folder in named_as_splits):
        return True
    return any(_folders_with_images(folder) for folder in named_as_splits)


def _split_folders(root: Path, folders: list[Path]) -> dict[Split, Classes]:
    by_split: dict[Split, Path] = {}
    for folder in folders:
        split = split_named(folder.name)
        if split is None:
            raise InputError(
                f"data.path: {root} mixes split folders with others, such as {folder.name}. "
                f"{_LAYOUT}"
            )
        if split in by_split:
            raise InputError(
                f"data.path: {by_split[split]} and {folder} are both the {split} split."
            )
        by_split[split] = folder
    if "train" not in by_split:
        raise InputError(f"data.path: {root} has no train folder. {_LAYOUT}")
    return {split: _classes(by_split[split]) for split in SPLITS if split in by_split}


def _check_one_level(folders: list[Path]) -> None:
    """Otherwise a path that is one level too high would make classes of "set1" and "set2"."""
    for folder in folders:
        inner = _folders_with_images(folder)
        if inner:
            raise InputError(
                f"data.path: {folder} holds the folder {inner[0].name}, so it is not clear which "
                f"of the two is the class. {_LAYOUT}"
            )


def _classes(folder: Path) -> Classes:
    classes = {}
    for entry in _entries(folder):
        if not entry.is_dir():
            raise InputError(f"data.path: {entry} is not in a class folder. {_LAYOUT}")
        files = list(_files_under(entry))
        if files:
            classes[_name(entry)] = files
    return classes


def _check_classes(root: Path, parts: dict[Split, Classes]) -> None:
    known = parts["train"]
    if len(known) < 2:
        raise InputError(f"data.path: {root} has one class to train on, and needs two. {_LAYOUT}")
    for split, classes in parts.items():
        for name in classes:
            if name not in known:
                raise InputError(
                    f'data.path: the {split} split of {root} has the class "{name}", which the '
                    f"train split lacks. {suggest(name, known)}"
                )


def _folders_with_images(folder: Path) -> list[Path]:
    return [entry for entry in _entries(folder) if entry.is_dir() and any(_files_under(entry))]


def _files_under(folder: Path) -> Iterator[Path]:
    for entry in _entries(folder):
        if not entry.is_dir():
            yield entry
        elif folder.resolve().is_relative_to(entry.resolve()):
            raise InputError(f"data.path: {entry} is a link to a folder that holds it. Remove it.")
        else:
            yield from _files_under(entry)


def _entries(folder: Path) -> list[Path]:
    """A folder's subfolders and images, in the same order on every file system."""
    entries = []
    with os.scandir(folder) as listing:
        for entry in listing:
            path = Path(entry)
            is_hidden = entry.name.startswith(".") or entry.name in _OTHER_NAMES
            is_no_image = path.suffix.lower() in _OTHER_SUFFIXES and not entry.is_dir()
            if not (is_hidden or is_no_image):
                entries.append(path)
    return sorted(entries, key=_name)


def _name(path: Path) -> str:
    """macOS and Linux may spell an accent in different ways."""
    return unicodedata.normalize("NFC", path.name)
