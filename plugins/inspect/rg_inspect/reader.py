"""What rg asks of a file format."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rgcore import Checkpoint

if TYPE_CHECKING:
    from torch import Tensor


class Reader(ABC):
    """Opens one checkpoint of its format. rg itself finds the series in a folder, and its steps.

    Opening reads no weights, writes nothing and never runs code from a file. A damaged file
    raises InputError, when it is opened or read. Tensors are read from several threads at once.
    """

    suffixes: tuple[str, ...] = ()  # of its files, in lower case
    rank: int = 0  # the lowest wins where readers claim one path, or one name in two formats

    def claims(self, path: Path) -> bool:
        """Whether this file or folder is a checkpoint of its format, or a part of one."""
        return path.name.lower().endswith(self.suffixes) and path.is_file()

    def recognises(self, start: bytes) -> bool:
        """Asked with the first bytes of a file that the user named and no reader claims."""
        return False

    @abstractmethod
    def open(self, path: Path) -> Checkpoint:
        """The whole checkpoint that `path` is or is a part of, with every tensor of any dtype.

        Its label is a path, its `files` are all that it reads, and `config["format"]` names it.
        """

    def fetch(self, name: str) -> Sequence[Checkpoint]:
        """The checkpoints, in any order, for a name that is no path. None if it knows no such."""
        return ()

    @abstractmethod
    def write_sample(self, stem: Path, tensors: Mapping[str, Tensor]) -> Path:
        """For the contract suite: save float32 tensors under that name, and return the path."""
