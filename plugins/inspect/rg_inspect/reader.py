"""What rg asks of a file format, and the `Checkpoint` that a reader gives."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from rgcore import Tensors

if TYPE_CHECKING:
    from torch import Tensor, nn


@attrs.frozen(eq=False)
class Checkpoint:
    """One state of a model."""

    label: str  # what messages and tables call it
    tensors: Tensors  # by name
    files: tuple[Path, ...] = ()  # all that it is read from
    step: int | None = None  # if it stores one
    config: Mapping[str, Any] = attrs.Factory(dict)  # what was saved with it, by file name
    metrics: Sequence[Mapping[str, Any]] = ()  # rows of metrics.csv, each with a "step"
    module: nn.Module | None = None  # if it is live

    @classmethod
    def of(cls, label: str, state: Any, files: Sequence[Path] = ()) -> Checkpoint:
        """From nested dicts and lists of tensors, arrays or `StoredTensor`s.

        It names the tensors, marks optimizer state, and finds the step if the state has one.
        """
        from .state_dicts import named_tensors, stored_step  # torch loads here

        return cls(label, named_tensors(label, state), tuple(files), stored_step(state))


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
