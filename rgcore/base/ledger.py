"""Which files in a folder are rg's. It replaces and removes no others.

One JSON list names them. A name enters the list before its file is made, and leaves it after the
file is gone, so no crash leaves a file of rg's unlisted.

Release 0.3.0 kept an empty marker for each file instead, and earlier releases kept nothing. Such a
folder is read as it is, and gets its list when rg first writes to it.
"""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from .console import note
from .errors import InputError
from .files import TEMPORARY, remove_if_empty, write_json
from .lease import Lease
from .links import first_link, refuse_links

LEDGER = ".written.json"
_GUARD = ".written.lock"
_MARKERS = ".written"
# A run may come from anyone, so its list must not reach outside it.
_OWN_PLACES = re.compile(r"(log/|plots/|analysis/[0-9]+/)?[^/\\.\0][^/\\\0]*")


def is_ledger_file(name: str) -> bool:
    """Whether this name is the list, or something that keeping it can leave in the folder."""
    return name in (LEDGER, _GUARD, _MARKERS) or name.startswith(f".{LEDGER}.")


class Ledger:
    """The list of rg's files in `folder`. `recognise` tells them by content, if there is none."""

    def __init__(self, folder: Path, recognise: Callable[[], Iterable[str]]) -> None:
        self.folder = folder
        self._file = folder / LEDGER
        self._markers = folder / _MARKERS
        self._recognise = recognise

    def names(self) -> set[str]:
        """Paths within the folder."""
        # Markers first: another process removes them only after it has written the list.
        marked = self._marked()
        listed = self._listed()
        if listed is not None:
            names = listed | marked
        elif marked:
            names = marked
        else:  # also a copy that has dropped the empty markers, or the hidden files
            names = set(self._recognise())
        return set(filter(_OWN_PLACES.fullmatch, names))

    def foreign(self, names: Iterable[str]) -> list[str]:
        """Those of the names that somebody else's files have."""
        own = self.names()
        return [name for name in names if name not in own and os.path.lexists(self.folder / name)]

    def check(self, names: Iterable[str]) -> None:
        """Refuse names that rg may not write to."""
        names = list(names)
        refuse_links(self.folder, (self.folder / name for name in names))
        taken = [str(self.folder / name) for name in self.foreign(names)]
        if taken:
            raise InputError(
                f"rg did not write {', '.join(taken)}, and would have to replace it. "
                "Move it away, or choose another folder."
            )

    def claim(self, *names: str) -> None:
        """Call it before writing to these."""
        self.check(names)
        self._update(added=names)

    def claim_vacant(self, names: Iterable[str]) -> dict[str, Path]:
        """For what can be derived again: the paths to write to, less those that are taken."""
        names = list(names)
        foreign = self.foreign(names)
        paths = {}
        obstacles = {}
        for name in names:
            path = self.folder / name
            link = first_link(self.folder, path)
            if link is not None:
                obstacles[link] = "it is a link"
            elif name in foreign:
                obstacles[path] = "rg did not write it"
            else:
                paths[name] = path
        for path, reason in obstacles.items():
            note(f"{path} stays as it is: {reason}. Move it to get rg's own.")
        self._update(added=paths)
        return paths

    def remove(self, *names: str) -> None:
        """Those that are rg's, and any folder that this leaves empty."""
        self._update()  # while all the files that an old folder is recognised by are there
        removed = self.names().intersection(names)
        for name in removed:
            path = self.folder / name
            if first_link(self.folder, path) is None:
                path.unlink(missing_ok=True)
                for parent in Path(name).parents[:-1]:
                    remove_if_empty(self.folder / parent)
        self._update(removed=removed)

    def remove_leftovers(self) -> None:
        """The temporary files of writes that a crash cut short."""
        own = self.names()
        for parent in {Path(name).parent for name in own}:
            if first_link(self.folder, self.folder / parent) is not None:
                continue
            for file in (self.folder / parent).glob(f".*{TEMPORARY}"):
                found = re.fullmatch(rf"\.(.+)\.[0-9]+{TEMPORARY}", file.name)
                if found and (parent / found[1]).as_posix() in own:
                    file.unlink(missing_ok=True)

    def _update(self, added: Iterable[str] = (), removed: Iterable[str] = ()) -> None:
        def wanted() -> set[str]:
            return self.names().union(added).difference(removed)

        if wanted() == self._listed() and not self._marked():
            return
        # `rg report` adds to the list beside a live writer, perhaps from another host.
        with Lease(self.folder, _GUARD).awaited():
            write_json(self._file, sorted(wanted()))
            self._remove_markers()

    def _listed(self) -> set[str] | None:
        """None if the list is missing or unreadable. It can be made again from the files."""
        try:
            names = json.loads(self._file.read_bytes())
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return None
        if isinstance(names, list) and all(isinstance(name, str) for name in names):
            return set(names)
        return None

    def _marked(self) -> set[str]:
        return {marker.replace("@", "/") for marker in self._marker_names()}

    def _marker_names(self) -> list[str]:
        if self._markers.is_symlink():
            return []
        try:
            return os.listdir(self._markers)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def _remove_markers(self) -> None:
        for marker in self._marker_names():
            with contextlib.suppress(OSError):  # one that stays does no harm
                (self._markers / marker).unlink()
        remove_if_empty(self._markers)
