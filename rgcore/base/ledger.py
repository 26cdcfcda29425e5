"""Which files in a folder are rg's. It replaces and removes no others."""

import contextlib
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from .console import note
from .errors import InputError
from .files import TEMPORARY, remove_if_empty, sync_folder

LEDGER = ".written"
# A run may come from anyone, so its markers must not reach outside it.
_OWN_PLACES = re.compile(r"(log/|plots/|analysis/[0-9]+/)?[^/\\.][^/\\]*")


class Ledger:
    """Has an empty marker for each of rg's files, made before the file itself.

    Markers need no lock, so a reader can add to them beside a writer. A folder from before there
    were any has its files told by their content, by `recognise`.
    """

    def __init__(self, folder: Path, recognise: Callable[[], Iterable[str]]) -> None:
        self.folder, self._markers, self._recognise = folder, folder / LEDGER, recognise

    def names(self) -> set[str]:
        """Paths within the folder."""
        if not self._markers.is_dir():
            return set(self._recognise())
        names = (marker.replace("@", "/") for marker in os.listdir(self._markers))
        return set(filter(_OWN_PLACES.fullmatch, names))

    def foreign(self, names: Iterable[str]) -> list[str]:
        """Those of the names that somebody else's files have."""
        own = self.names()
        return [n for n in names if n not in own and os.path.lexists(self.folder / n)]

    def check(self, names: Iterable[str]) -> None:
        if taken := self.foreign(names):
            raise InputError(
                f"rg did not write {', '.join(str(self.folder / name) for name in taken)}, and "
                "would have to replace it. Move it away, or choose another folder."
            )

    def claim(self, *names: str) -> None:
        """Call it before writing to these."""
        self.check(names)
        self._start()
        if new := [name for name in names if not self._marker(name).exists()]:
            for name in new:
                self._marker(name).touch()
            sync_folder(self._markers)

    def claim_vacant(self, names: Iterable[str]) -> dict[str, Path]:
        """For what can be derived again: the paths to write to, less those that are taken."""
        paths = {name: self.folder / name for name in names}
        for name in self.foreign(paths):
            note(f"{paths.pop(name)} stays as it is: rg did not write it. Move it to get rg's own.")
        self.claim(*paths)
        return paths

    def remove(self, *names: str) -> None:
        """Those that are rg's, and any folder that this leaves empty."""
        self._start()
        for name in self.names().intersection(names):
            (self.folder / name).unlink(missing_ok=True)
            self._marker(name).unlink(missing_ok=True)
            for parent in Path(name).parents[:-1]:
                remove_if_empty(self.folder / parent)

    def remove_leftovers(self) -> None:
        """The temporary files of writes that a crash cut short."""
        own = self.names()
        for parent in {Path(name).parent for name in own}:
            for file in (self.folder / parent).glob(f".*{TEMPORARY}"):
                found = re.fullmatch(rf"\.(.+)\.[0-9]+{TEMPORARY}", file.name)
                if found and (parent / found[1]).as_posix() in own:
                    file.unlink(missing_ok=True)

    def _marker(self, name: str) -> Path:
        return self._markers / name.replace("/", "@")  # which `safe_name` leaves in no name

    def _start(self) -> None:
        if self._markers.is_dir():
            return
        if not (names := list(self._recognise())):
            self._markers.mkdir(parents=True, exist_ok=True)
        else:
            (staged := self.folder / f"{LEDGER}{TEMPORARY}").mkdir(exist_ok=True)
            for name in names:
                (staged / self._marker(name).name).touch()
            sync_folder(staged)
            with contextlib.suppress(FileNotFoundError):  # another process was first
                staged.rename(self._markers)
        sync_folder(self.folder)
