"""rg never writes or deletes through a link that it finds inside a folder.

A folder may come from anyone, and a link in it may lead anywhere. A path that the user has typed is
another matter: `user_path` follows that.
"""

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
            raise InputError(
                f"{link} is a link, and rg does not write or delete through one. "
                "Put a copy of what it points to in its place, or remove it."
            )
