"""rg never writes or deletes through a link that it finds inside a folder.

A folder may come from anyone, and a link in it may lead anywhere. A path that the user has typed is
another matter: `user_path` follows that.
"""

import os
from collections.abc import Iterable
from pathlib import Path

from .errors import InputError


def first_link(folder: Path, path: Path) -> Path | None:
    """The first symbolic link on the way from `folder` down to `path`, which may be one itself."""
    place = folder
    for part in path.relative_to(folder).parts:
        place = place / part
        if place.is_symlink():
            return place
    return None


def refuse_links(folder: Path, paths: Iterable[Path]) -> None:
    """Call it before writing to, or deleting, these paths within `folder`."""
    for path in paths:
        link = first_link(folder, path)
        if link is not None:
            raise _refusal(link)


def refuse_links_in(folders: Iterable[Path], typed: str | os.PathLike[str]) -> None:
    """Refuse an output path that passes through a link inside one of a command's input folders."""
    path = Path(os.path.expanduser(typed)).absolute()
    links = [place for place in (path, *path.parents) if place.is_symlink()]
    for folder in folders:
        for link in links:
            if link.parent.resolve().is_relative_to(folder.resolve()):
                raise _refusal(link)


def _refusal(link: Path) -> InputError:
    return InputError(
        f"{link} is a link, and rg does not write or delete through one. "
        "Put a copy of what it points to in its place, or remove it."
    )
